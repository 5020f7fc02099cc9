"""Reductions and softmax."""

import functools
import math

from tvm_vx.codegen.npu.graph import Tensor
from tvm_vx.codegen.npu.graph_builder import (
    Lowering,
    Refusal,
    float_for,
    lowers,
    npu_format,
    stored_format,
    tensor_in,
    with_short_axes,
    within_limit,
)
from tvm_vx.codegen.npu.ops.movement import around, sliced
from tvm_vx.formats import FP16, FP32, Shape
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node
from tvm_vx.target.cost import rules


def _neighbours(axes: Shape, shape: Shape, limit: int) -> list[list[int]]:
    """Runs of axes that are reduced as one."""
    runs: list[list[int]] = []
    for axis in axes:
        if runs and runs[-1][-1] == axis - 1 and math.prod(shape[runs[-1][0] : axis + 1]) <= limit:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def _rows(lowering: Lowering, x: Tensor, outer: int, extent: int) -> tuple[Tensor, int]:
    """`x` with as few axes as can be around one of `extent` elements, and which that is."""
    inner, before = x.size // outer // extent, within_limit(outer)
    after = within_limit(inner, lowering.longest_row)
    return lowering.reshape(x, (*before, extent, *(after if inner > 1 else ()))), len(before)


_SIDE_OF_A_BLOCK = 8
_LONGEST_FP16_SUM = 16
# Rounding a larger logit to fp16 moves its probability by more than half a percent.
_LARGEST_LOGIT_IN_FP16 = 16
_LONGEST_SOFTMAX = 8191
_PAIRWISE: dict[type[ops.Operator], str] = {
    ops.ReduceMax: "Maximum",
    ops.ReduceMean: "Add",
    ops.ReduceMin: "Minimum",
    ops.ReduceProd: "Multiply",
    ops.ReduceSum: "Add",
}


def _in_halves(lowering: Lowering, kind: type[ops.Operator], rows: Tensor, along: int) -> Tensor:
    """A reduction along one axis, for a driver that refuses its own."""

    def part(x: Tensor, begin: int, end: int) -> Tensor:
        return sliced(
            lowering, x, [range(begin, end) if axis == along else range(has) for axis, has in enumerate(x.shape)]
        )

    def combined(a: Tensor, b: Tensor) -> Tensor:
        return lowering.emit(_PAIRWISE[kind], [a, b], a.like(a.shape))

    leftovers, extent = [], rows.shape[along]
    while (count := rows.shape[along]) > 1:
        leftovers += [part(rows, count - 1, count)] if count % 2 else []
        rows = combined(part(rows, 0, count // 2), part(rows, count // 2, count // 2 * 2))
    total = functools.reduce(combined, leftovers, rows)
    return (
        lowering.emit("Linear", [total], total.like(total.shape), gain=1 / extent, offset=0.0)
        if kind is ops.ReduceMean
        else total
    )


def _averaged_planes(lowering: Lowering, node: Node) -> Tensor:
    """As a pool, whose ties round as they do in the source runtimes. A large plane is first pooled in blocks."""
    (x,), result = lowering.uniform([lowering.tensor(node.args[0])], npu_format(node), ("uint8", "float16"))
    block = tuple(max(side for side in range(1, _SIDE_OF_A_BLOCK + 1) if extent % side == 0) for extent in x.shape[2:])
    in_blocks = not rules.pools_cheaply(math.prod(x.shape[2:])) and min(block) > 1
    if in_blocks and x.dtype == "uint8" and float_for([stored_format(x)]) == FP16:
        means = tensor_in(FP16, (*x.shape[:2], *(extent // side for extent, side in zip(x.shape[2:], block))))
        x = lowering.emit("Pool2d", [x], means, type="AVG", padding=(0, 0, 0, 0), kernel=block, strides=block)
        result = FP16  # The driver has no pool from fp16 to uint8.
    window = {"padding": (0, 0, 0, 0), "kernel": x.shape[2:], "strides": (1, 1)}
    return lowering.finish(lowering.emit("Pool2d", [x], tensor_in(result, node.shape), type="AVG", **window), node)


@lowers(ops.ReduceMax, ops.ReduceMean, ops.ReduceMin, ops.ReduceProd, ops.ReduceSum)
def reduce(lowering: Lowering, node: Node) -> Tensor:
    """Over any axes. Sums and products of codes go through floating point."""
    (source,), (whole, axes) = (
        node.args,
        with_short_axes(node.args[0].shape, node.as_(ops.Reduction).axes, lowering.longest_row),
    )
    runs, shape = _neighbours(axes, whole, lowering.longest_row), list(whole)
    refused, wanted = lowering.chip.has_fault("reductions"), npu_format(node)
    kinds, count = {wanted.dtype, npu_format(source).dtype}, source.size // node.size
    if (
        node.is_a(ops.ReduceMean)
        and node.rank == 4
        and tuple(node.as_(ops.Reduction).axes) == (2, 3)
        # An odd count has no ties and a large one has few, so they need no pool.
        and (
            (kinds == {"uint8"} and (refused or (count % 2 == 0 and rules.pools_cheaply(count))))
            or (refused and "float32" not in kinds)
        )
    ):
        return _averaged_planes(lowering, node)
    dtypes: tuple[str, ...] = ("float16", "float32")
    long_sum = node.is_a(ops.ReduceSum) and count > _LONGEST_FP16_SUM and lowering.chip.has_fault("fp16-sum")
    # In 16 bits the driver makes a convolution of it, whose rows are everything after the axis.
    long_rows = math.prod(whole[axes[-1] + 1 :]) > lowering.longest_row
    if not node.is_a(ops.ReduceMax, ops.ReduceMin) and (
        refused or len(runs) > 1 or node.is_a(ops.ReduceProd) or long_sum or long_rows
    ):
        dtypes = ("float32",)
    elif not node.is_a(ops.ReduceSum) and not refused and len(runs) == 1:
        dtypes = ("uint8", *dtypes)
    x, result = lowering.tensor(source), float_for([wanted, npu_format(source)])
    widens = node.is_a(ops.ReduceMean) and x.dtype == dtypes[0] == "uint8" != wanted.dtype and result == FP16
    if not widens:
        (x,), result = lowering.uniform([x], wanted, dtypes)
    for run in runs:
        rows, axis = _rows(lowering, x, math.prod(shape[: run[0]]), math.prod(shape[run[0] : run[-1] + 1]))
        shape[run[0] : run[-1] + 1] = [1] * len(run)
        if refused:
            x = _in_halves(lowering, type(node.operator), rows, axis)
        else:
            reduced = tensor_in(result, (*rows.shape[:axis], 1, *rows.shape[axis + 1 :]))
            x = lowering.emit(type(node.operator).__name__, [rows], reduced, axes=[axis], keep_dims=True)
    return lowering.finish(x, node)


@lowers(ops.ArgMax, ops.ArgMin)
def arg_extreme(lowering: Lowering, node: Node) -> Tensor:
    """The NPU gives int32, which the host widens."""
    npu_format(node.args[0])
    x = lowering.tensor(node.args[0])
    outer, extent, inner = around(x.shape, node.as_(ops.Reduction).axes[0])
    shape = outer, extent, *within_limit(inner)
    rows = lowering.reshape(lowering.convert(x, FP32 if x.dtype == "int16" else stored_format(x)), shape)
    call = "ArgMax" if node.is_a(ops.ArgMax) else "ArgMin"
    return lowering.finish(lowering.emit(call, [rows], Tensor((outer, *shape[2:]), "int32"), axis=1), node)


@lowers(ops.Softmax)
def softmax(lowering: Lowering, node: Node) -> Tensor:
    """Along any axis. Over at most 8,191 values where the driver has the fault `long-softmax`."""
    if lowering.chip.has_fault("long-softmax") and node.shape[node.as_(ops.AlongAxis).axis] > _LONGEST_SOFTMAX:
        raise Refusal(f"this chip gets a softmax over more than {_LONGEST_SOFTMAX:,} values wrong")
    x = lowering.tensor(node.args[0])
    is_fine = x.dtype == "int16" and stored_format(x).limits[1] > _LARGEST_LOGIT_IN_FP16
    (x,), result = lowering.uniform([x], npu_format(node), ("float32",) if is_fine else ("uint8", "float16", "float32"))
    rows, axis = _rows(lowering, x, *around(x.shape, node.as_(ops.AlongAxis).axis)[:2])
    return lowering.finish(lowering.emit("Softmax", [rows], tensor_in(result, rows.shape), beta=1.0, axis=axis), node)
