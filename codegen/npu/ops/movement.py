"""Operators that move data and compute nothing."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tvm_vx.codegen.npu.graph import Tensor
from tvm_vx.codegen.npu.graph_builder import (
    MAX_EXTENT,
    MAX_RANK,
    REAL_DTYPES,
    Lowering,
    Refusal,
    constant,
    lowers,
    merged_axes,
    merged_shape,
    npu_format,
    scalar,
    stored_format,
    with_short_axes,
    within_limit,
)
from tvm_vx.formats import Array, Format, Shape
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.copies import flat_range, is_contiguous
from tvm_vx.ir.analysis.indices import IN_RANGE
from tvm_vx.ir.analysis.views import permuted
from tvm_vx.ir.graph import Node
from tvm_vx.target.cost import rules

_VIEW_ALIGNMENT = 64


def _data(lowering: Lowering, node: Node) -> Tensor:
    if node.dtype != "bool":
        npu_format(node)
    return lowering.tensor(node)


def around(shape: Shape, axis: int) -> Shape:
    """The shape with one axis before `axis` and one after it."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _gathers(lowering: Lowering, x: Tensor, size: int | None = None) -> bool:
    """Whether a rearrangement of `x` with this many results is best left to the shader."""
    return x.dtype in REAL_DTYPES and x.size <= MAX_EXTENT and rules.sooner_on_the_shader(lowering.chip, size or x.size)


def _places(x: Tensor) -> Array:
    return np.arange(x.size).reshape(x.shape)


def _picked(lowering: Lowering, x: Tensor, places: Array) -> Tensor:
    """The elements at these flat positions. A pick from a pick reads the first one's source."""
    if earlier := lowering.picks.get(lowering.base(x)):
        x, places = earlier[0], earlier[1][places]
    if places.size == x.size and (places.ravel() == np.arange(x.size)).all():
        return lowering.reshape(x, places.shape)
    result = gathered(lowering, lowering.reshape(x, (x.size,)), places.ravel(), 0)
    lowering.picks[lowering.base(result)] = x, places.ravel()
    return lowering.reshape(result, places.shape)


def _changing(shape: Shape, changed: Sequence[bool]) -> list[list[int]]:
    """The runs of axes to work on: all axes singly if the NPU takes that many, else unchanged ones merged."""
    if len(shape) <= MAX_RANK and (len(shape) < MAX_RANK or not changed[0]):
        return [[axis] for axis in range(len(shape))]
    return merged_axes(changed, lambda kind: not kind, shape)


@lowers(ops.Reshape)
def reshape(lowering: Lowering, node: Node) -> Tensor:
    """Free."""
    return lowering.finish(lowering.tensor(node.args[0]), node)


def transposed(lowering: Lowering, x: Tensor, axes: Sequence[int]) -> Tensor:
    final = tuple(x.shape[axis] for axis in axes)
    if x.data is not None:
        return Tensor(final, x.dtype, x.format, np.ascontiguousarray(x.data.transpose(axes)))
    shape, order = permuted(x.shape, axes)
    if len(order) > 1 and _gathers(lowering, x):
        return _picked(lowering, x, _places(x).transpose(axes))
    if len(order) > MAX_RANK:
        # Putting two axes side by side leaves a transpose with one axis fewer. Whole rows move far faster.
        first, second = next(pair for pair in itertools.pairwise(order) if len(order) - 1 not in pair)
        step = [axis for axis in range(len(order)) if axis != first]
        step.insert(step.index(second), first)
        moved = transposed(lowering, lowering.reshape(x, shape), tuple(step))
        x = transposed(lowering, moved, tuple(step.index(axis) for axis in order))
    elif len(order) > 1:
        shape, order = with_short_axes(shape, order)
        x = lowering.reshape(x, shape)
        x = lowering.emit("Transpose", [x], x.like(tuple(shape[axis] for axis in order)), axes=order)
    return lowering.reshape(x, final)


@lowers(ops.Transpose)
def transpose(lowering: Lowering, node: Node) -> Tensor:
    """Of any rank, in steps of at most 4 axes. A small one is a gather on the shader."""
    return lowering.finish(transposed(lowering, _data(lowering, node.args[0]), node.as_(ops.Transpose).axes), node)


def _gathered_ranges(lowering: Lowering, x: Tensor, ranges: Sequence[range]) -> Tensor:
    for axis, kept in enumerate(ranges):
        x = gathered(lowering, x, np.array(kept), axis) if len(kept) < x.shape[axis] else x
    return x


def sliced(lowering: Lowering, x: Tensor, ranges: Sequence[range]) -> Tensor:
    final = tuple(map(len, ranges))
    changed = [length < has for length, has in zip(final, x.shape)]
    if max(each.step for each in ranges) > 1 or not is_contiguous(x.shape, final):
        if lowering.chip.has_fault("strided-slice"):
            return _gathered_ranges(lowering, x, ranges)
        if _gathers(lowering, x, math.prod(final)):
            return _picked(lowering, x, _places(x)[np.ix_(*ranges)])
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


@lowers(ops.Slice)
def cut(lowering: Lowering, node: Node) -> Tensor:
    """Free where the part lies in one piece. A time step at a byte offset that is no multiple of 64 is copied,
    where the driver needs that."""
    x = _data(lowering, node.args[0])
    piece, ranges = (
        flat_range(node),
        node.as_(ops.Slice).ranges,
    )
    if lowering.chip.has_fault("fusion-across-slice") and lowering.is_only_reader(node):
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
    if node.is_time_slice and offset % _VIEW_ALIGNMENT and lowering.chip.has_fault("unaligned-time-slice"):
        part = lowering.copy(part)
    return lowering.finish(part, node)


def _narrowest(lowering: Lowering, part: Tensor, inner: int) -> int:
    """The least extent of a concat's part."""
    least_bytes = 3 if lowering.chip.has_fault("narrow-concat-part") else 1
    return math.ceil(least_bytes / (inner * np.dtype(part.dtype).itemsize))


def joined(lowering: Lowering, parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    outer, _, inner = around(parts[0].shape, axis)
    if outer > 1 and _gathers(lowering, parts[0], math.prod(shape)):
        starts = np.cumsum([0, *(part.size for part in parts)])
        end_to_end = joined(lowering, [lowering.reshape(part, (part.size,)) for part in parts], 0)
        return _picked(lowering, end_to_end, np.concatenate([_places(p) + at for p, at in zip(parts, starts)], axis))
    if outer > 1 and any(part.shape[axis] < _narrowest(lowering, part, inner) for part in parts):
        rows = [transposed(lowering, lowering.reshape(part, (outer, part.size // outer)), (1, 0)) for part in parts]
        return lowering.reshape(transposed(lowering, joined(lowering, rows, 0), (1, 0)), shape)
    # The driver places each input inside the result, and a tensor cannot lie in two places.
    placed = [lowering.copy(part) if part.data is None and lowering.claim(part) else part for part in parts]
    if len(shape) > MAX_RANK or (len(shape) == MAX_RANK and axis == 0):
        placed, axis = [lowering.reshape(part, around(part.shape, axis)) for part in placed], 1
    whole = [*placed[0].shape[:axis], sum(part.shape[axis] for part in placed), *placed[0].shape[axis + 1 :]]
    return lowering.reshape(
        lowering.emit("Concat", placed, placed[0].like(tuple(whole)), axis=axis, count=len(placed)), shape
    )


@lowers(ops.Concat)
def concat(lowering: Lowering, node: Node) -> Tensor:
    """Free along the outermost axis."""
    parts = [_data(lowering, arg) for arg in node.args]
    halves = [narrow for part in parts if (narrow := lowering.before_widening(part))]
    if len(halves) == len(parts):  # One conversion serves them all.
        parts = [lowering.reshape(narrow, part.shape) for narrow, part in zip(halves, parts)]
    elif node.is_real:
        parts = [lowering.convert(part, npu_format(node)) for part in parts]
    return lowering.finish(joined(lowering, parts, node.as_(ops.AlongAxis).axis), node)


def _masked_pad(lowering: Lowering, x: Tensor, widths: list[tuple[int, int]], fill: float) -> Tensor:
    """The edges are repeated and then overwritten, where a concat would start the TP engine for each side."""
    grown = lowering.in_planes(_picked(lowering, x, np.pad(_places(x), widths, "edge")))
    inside = np.pad(np.ones(x.shape, bool), widths)
    mask, result = inside.reshape(grown.shape), grown.like(grown.shape)
    if x.format:
        lowering.emit("Multiply", [grown, constant(mask.astype(np.float32), Format.of(x.dtype, 1))], result)
    else:
        filling = scalar(fill, stored_format(x), grown)
        lowering.emit("Select", [Tensor(mask.shape, "bool", data=mask), grown, filling], result)
    return lowering.reshape(result, inside.shape)


@lowers(ops.Pad)
def pad(lowering: Lowering, node: Node) -> Tensor:
    """With a constant. The other modes arrive as gathers."""
    x, padding = lowering.convert(lowering.tensor(node.args[0]), npu_format(node)), node.as_(ops.Pad)
    before, after, fill = padding.before, padding.after, np.float32(padding.fill)
    if _gathers(lowering, x, node.size) and not (fill and x.format):
        return _masked_pad(lowering, x, list(zip(before, after)), float(fill))
    for axis in range(node.rank):
        if not (before[axis] or after[axis]):
            continue
        # Joining a narrow part takes two transposes; spare columns, cut off again, take none.
        outer, _, inner = around(x.shape, axis)
        least = _narrowest(lowering, x, inner) if outer > 1 else 0
        spare = [max(least - amount, 0) if amount else 0 for amount in (before[axis], after[axis])]
        shapes = [(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in np.add(spare, (before[axis], after[axis]))]
        head, tail = ([constant(np.full(shape, fill), stored_format(x))] if shape[axis] else [] for shape in shapes)
        x = joined(lowering, [*head, x, *tail], axis)
        if any(spare):
            x = gathered(lowering, x, np.arange(spare[0], x.shape[axis] - spare[1]), axis)
    return x


def gathered(lowering: Lowering, x: Tensor, indices: Array, axis: int) -> Tensor:
    outer, extent, inner = around(x.shape, axis)
    final = (*x.shape[:axis], len(indices), *x.shape[axis + 1 :])
    if len(columns := within_limit(inner)) == 2:
        indices = np.add.outer(indices * columns[0], np.arange(columns[0])).ravel()
        extent, inner = extent * columns[0], columns[1]
    rows, picks = lowering.reshape(x, (outer, extent, inner)), Tensor(indices.shape, "int32", data=indices.astype("i4"))
    return lowering.reshape(_rows_at(lowering, rows, picks), final)


def _rows_at(lowering: Lowering, rows: Tensor, picks: Tensor) -> Tensor:
    """Along the middle of three axes."""
    outer, extent, inner = rows.shape
    # The driver sees the first two axes as one.
    most = max(MAX_EXTENT // max(extent, picks.size), 1) if lowering.chip.has_fault("long-gather") else outer
    parts = []
    for start in range(0, outer, most):
        kept = range(start, min(start + most, outer))
        part = sliced(lowering, rows, [kept, range(extent), range(inner)]) if outer > most else rows
        parts.append(lowering.emit("Gather", [part, picks], part.like((len(kept), picks.size, inner)), axis=1))
    return joined(lowering, parts, 0) if outer > most else parts[0]


@lowers(ops.Take, ops.Flip, ops.Tile)
def gather(lowering: Lowering, node: Node) -> Tensor:
    """With constant indices, or with computed ones that were real numbers and are clipped to the axis."""
    x = _data(lowering, node.args[0])
    if node.is_a(ops.Take) and not node.args[1].is_const:
        if node.origin.role != IN_RANGE:
            remedy = "Clip them to the axis while they are real numbers, or accept the CPU."
            raise Refusal("its indices are known only at run time, and the NPU would not check them", remedy)
        rows = lowering.reshape(x, around(x.shape, node.as_(ops.Take).axis))
        picks = lowering.reshape(lowering.tensor(node.args[1]), (node.args[1].size,))
        return lowering.finish(_rows_at(lowering, rows, picks), node)
    if _gathers(lowering, x, node.size):
        places = node.operator.evaluate([_places(x), *(arg.value for arg in node.args[1:])])
        return lowering.finish(_picked(lowering, x, places), node)
    if node.is_a(ops.Take):
        x = gathered(lowering, x, node.args[1].value.ravel(), node.as_(ops.AlongAxis).axis)
    elif node.is_a(ops.Flip):
        x = gathered(lowering, x, np.arange(x.shape[node.as_(ops.AlongAxis).axis])[::-1], node.as_(ops.AlongAxis).axis)
    for axis, count in enumerate(node.operator.repeats if isinstance(node.operator, ops.Tile) else ()):
        x = gathered(lowering, x, np.tile(np.arange(x.shape[axis]), count), axis) if count > 1 else x
    return lowering.finish(x, node)
