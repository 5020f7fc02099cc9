"""Operators that move data and compute nothing."""

import math
from collections.abc import Sequence

import numpy as np

from tvm_vx.codegen.lowering import (
    MAX_EXTENT,
    MAX_RANK,
    Lowering,
    Refusal,
    constant,
    lowers,
    merged_axes,
    merged_shape,
    npu_format,
    stored_format,
)
from tvm_vx.codegen.npu_graph import Tensor
from tvm_vx.formats import Shape
from tvm_vx.relay_passes.graph import Node
from tvm_vx.relay_passes.operators import is_contiguous
from tvm_vx.relay_passes.simplify import flat_range
from tvm_vx.relay_passes.views import permuted

_VIEW_ALIGNMENT = 64


def _data(lowering: Lowering, node: Node) -> Tensor:
    if node.dtype != "bool":
        npu_format(node)
    return lowering.tensor(node)


def around(shape: Shape, axis: int) -> Shape:
    """The shape with one axis before `axis` and one after it."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _changing(shape: Shape, changed: Sequence[bool]) -> list[list[int]]:
    """The runs of axes to work on: all axes singly if the NPU takes that many, else unchanged ones merged."""
    if len(shape) <= MAX_RANK and (len(shape) < MAX_RANK or not changed[0]):
        return [[axis] for axis in range(len(shape))]
    return merged_axes(changed, lambda kind: not kind, shape)


@lowers("reshape")
def reshape(lowering: Lowering, node: Node) -> Tensor:
    """Free."""
    return lowering.finish(lowering.tensor(node.args[0]), node)


def transposed(lowering: Lowering, x: Tensor, axes: Shape) -> Tensor:
    final = tuple(x.shape[axis] for axis in axes)
    if x.data is not None:
        return Tensor(final, x.dtype, x.format, np.ascontiguousarray(x.data.transpose(axes)))
    shape, order = permuted(x.shape, axes)
    if len(order) > MAX_RANK:
        # Putting two axes side by side leaves a transpose with one axis fewer.
        last, before_last = order[-1], order[-2]
        step = [axis for axis in range(len(order)) if axis != last]
        step.insert(step.index(before_last) + 1, last)
        moved = transposed(lowering, lowering.reshape(x, shape), tuple(step))
        x = transposed(lowering, moved, tuple(step.index(axis) for axis in order))
    elif len(order) > 1:
        x = lowering.reshape(x, shape)
        x = lowering.emit("Transpose", [x], x.like(tuple(shape[axis] for axis in order)), axes=order)
    return lowering.reshape(x, final)


@lowers("transpose")
def transpose(lowering: Lowering, node: Node) -> Tensor:
    """Of any rank, in steps of at most 4 axes."""
    return lowering.finish(transposed(lowering, _data(lowering, node.args[0]), node["axes"]), node)


def _gathered_ranges(lowering: Lowering, x: Tensor, ranges: Sequence[range]) -> Tensor:
    for axis, kept in enumerate(ranges):
        x = gathered(lowering, x, np.array(kept), axis) if len(kept) < x.shape[axis] else x
    return x


def sliced(lowering: Lowering, x: Tensor, ranges: Sequence[range]) -> Tensor:
    final = tuple(map(len, ranges))
    changed = [length < has for length, has in zip(final, x.shape)]
    if lowering.chip.stream_processor and (max(each.step for each in ranges) > 1 or not is_contiguous(x.shape, final)):
        # These chips get a strided copy wrong.
        return _gathered_ranges(lowering, x, ranges)
    runs = _changing(x.shape, changed)
    if len(runs) > MAX_RANK:
        first = changed.index(True)
        x = sliced(
            lowering,
            x,
            [each if axis == first else range(has) for axis, (each, has) in enumerate(zip(ranges, x.shape))],
        )
        return sliced(lowering, x, [range(len(each)) if axis == first else each for axis, each in enumerate(ranges)])
    x = lowering.reshape(x, merged_shape(x.shape, runs))
    kept = [ranges[run[0]] if changed[run[0]] else range(has) for run, has in zip(runs, x.shape)]
    result, begin = x.like(tuple(map(len, kept))), [each.start for each in kept]
    if all(each.step == 1 for each in kept):
        lowering.emit("Slice", [x], result, rank=len(kept), start=begin, length=result.shape)
    else:
        bounds = {"begin": begin, "end": [each[-1] + 1 for each in kept], "strides": [each.step for each in kept]}
        lowering.emit("StridedSlice", [x], result, **bounds, begin_mask=0, end_mask=0, shrink_mask=0)
    return lowering.reshape(result, final)


@lowers("slice")
def cut(lowering: Lowering, node: Node) -> Tensor:
    """Free where the part lies in one piece. A time step at a byte offset that is no multiple of 64 is copied,
    on chips with no stream processor."""
    x = _data(lowering, node.args[0])
    piece, ranges = flat_range(node), [*map(range, node["begin"], node["end"], node["strides"])]
    if lowering.chip.stream_processor and lowering.is_only_reader(node):
        # The driver would fuse the calls on either side as if the slice were the whole.
        return lowering.finish(_gathered_ranges(lowering, x, ranges), node)
    offset = piece.start * np.dtype(x.dtype).itemsize if piece else 0
    if piece and sum(part < whole for part, whole in zip(node.shape, x.shape)) > 1:
        # The driver makes a view only of a cut along one axis.
        row = math.gcd(piece.start, piece.stop, x.size)
        if max(row, x.size // row) <= MAX_EXTENT:
            x, ranges = (
                lowering.reshape(x, (x.size // row, row)),
                [range(piece.start // row, piece.stop // row), range(row)],
            )
    part = sliced(lowering, x, ranges)
    if node.is_time_slice and offset % _VIEW_ALIGNMENT and not lowering.chip.stream_processor:
        part = lowering.copy(part)
    return lowering.finish(part, node)


def _joined(lowering: Lowering, parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    outer, _, inner = around(parts[0].shape, axis)
    if outer > 1 and inner == 1 and any(part.shape[axis] == 1 for part in parts):
        # The driver starts the next call before a part that is one column wide has been copied in.
        rows = [transposed(lowering, lowering.reshape(part, (outer, part.shape[axis])), (1, 0)) for part in parts]
        return lowering.reshape(transposed(lowering, _joined(lowering, rows, 0), (1, 0)), shape)
    # The driver places each input inside the result, and a tensor cannot lie in two places.
    placed = [lowering.copy(part) if part.data is None and lowering.claim(part) else part for part in parts]
    if len(shape) > MAX_RANK or (len(shape) == MAX_RANK and axis == 0):
        placed, axis = [lowering.reshape(part, around(part.shape, axis)) for part in placed], 1
    joined = [*placed[0].shape[:axis], sum(part.shape[axis] for part in placed), *placed[0].shape[axis + 1 :]]
    return lowering.reshape(
        lowering.emit("Concat", placed, placed[0].like(tuple(joined)), axis=axis, count=len(placed)), shape
    )


@lowers("concat")
def concat(lowering: Lowering, node: Node) -> Tensor:
    """Free along the outermost axis."""
    parts = [_data(lowering, arg) for arg in node.args]
    if node.is_real:
        parts = [lowering.convert(part, npu_format(node)) for part in parts]
    return _joined(lowering, parts, node["axis"])


@lowers("pad")
def pad(lowering: Lowering, node: Node) -> Tensor:
    """With a constant. The other modes arrive as gathers."""
    x, before, after = lowering.convert(lowering.tensor(node.args[0]), npu_format(node)), node["before"], node["after"]
    fill = np.float32(node["fill"])
    for axis in range(node.rank):
        if not (before[axis] or after[axis]):
            continue
        # Joining a single column takes two transposes; one more column, cut off again, takes none.
        outer, _, inner = around(x.shape, axis)
        spare = [int(amount == 1 == inner and outer > 1) for amount in (before[axis], after[axis])]
        shapes = [(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in np.add(spare, (before[axis], after[axis]))]
        head, tail = ([constant(np.full(shape, fill), stored_format(x))] if shape[axis] else [] for shape in shapes)
        x = _joined(lowering, [*head, x, *tail], axis)
        if any(spare):
            x = gathered(lowering, x, np.arange(spare[0], x.shape[axis] - spare[1]), axis)
    return x


def gathered(lowering: Lowering, x: Tensor, indices: np.ndarray, axis: int) -> Tensor:
    rows = lowering.reshape(x, around(x.shape, axis))
    picks = Tensor(indices.shape, "int32", data=indices.astype(np.int32))
    result = lowering.emit("Gather", [rows, picks], rows.like((rows.shape[0], len(indices), rows.shape[2])), axis=1)
    return lowering.reshape(result, (*x.shape[:axis], len(indices), *x.shape[axis + 1 :]))


@lowers("take", "flip", "tile")
def gather(lowering: Lowering, node: Node) -> Tensor:
    """With constant indices."""
    x = _data(lowering, node.args[0])
    if node.op == "take" and not node.args[1].is_const:
        raise Refusal("its indices are known only at run time, and the NPU would not check them", "Use --freeze.")
    if node.op == "take":
        x = gathered(lowering, x, node.args[1].value.ravel(), node["axis"])
    elif node.op == "flip":
        x = gathered(lowering, x, np.arange(x.shape[node["axis"]])[::-1], node["axis"])
    for axis, count in enumerate(node.attrs.get("repeats", ())):
        x = gathered(lowering, x, np.tile(np.arange(x.shape[axis]), count), axis) if count > 1 else x
    return lowering.finish(x, node)
