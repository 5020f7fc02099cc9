"""Reductions and softmax."""

import functools
import itertools
import math

from tvm_vx.codegen.lowering import Lowering, lowers, npu_format, stored_format, tensor_in
from tvm_vx.codegen.npu_graph import Tensor
from tvm_vx.codegen.ops.movement import around, sliced
from tvm_vx.formats import FP32
from tvm_vx.relay_passes.graph import Node


def _neighbours(axes: tuple[int, ...]) -> list[list[int]]:
    return [[axis for _, axis in run] for _, run in itertools.groupby(enumerate(axes), lambda pair: pair[1] - pair[0])]


_PAIRWISE = {"max": "Maximum", "mean": "Add", "min": "Minimum", "prod": "Multiply", "sum": "Add"}


def _in_halves(lowering: Lowering, op: str, rows: Tensor) -> Tensor:
    """A reduction along axis 1, for chips with a stream processor, whose driver refuses its own."""

    def part(x: Tensor, begin: int, end: int) -> Tensor:
        return sliced(lowering, x, [range(begin, end) if axis == 1 else range(has) for axis, has in enumerate(x.shape)])

    def combined(a: Tensor, b: Tensor) -> Tensor:
        return lowering.emit(_PAIRWISE[op], [a, b], a.like(a.shape))

    leftovers, extent = [], rows.shape[1]
    while (count := rows.shape[1]) > 1:
        leftovers += [part(rows, count - 1, count)] if count % 2 else []
        rows = combined(part(rows, 0, count // 2), part(rows, count // 2, count // 2 * 2))
    total = functools.reduce(combined, leftovers, rows)
    return (
        lowering.emit("Linear", [total], total.like(total.shape), gain=1 / extent, offset=0.0)
        if op == "mean"
        else total
    )


def _averaged_planes(lowering: Lowering, node: Node) -> Tensor:
    """As a pool, whose ties round as they do in the source runtimes."""
    (x,), result = lowering.uniform([lowering.tensor(node.args[0])], npu_format(node), ("uint8", "float16"))
    window = {"padding": (0, 0, 0, 0), "kernel": x.shape[2:], "strides": (1, 1)}
    return lowering.finish(lowering.emit("Pool2d", [x], tensor_in(result, node.shape), type="AVG", **window), node)


@lowers("max", "mean", "min", "prod", "sum")
def reduce(lowering: Lowering, node: Node) -> Tensor:
    """Over any axes. Sums and products of codes go through floating point."""
    (source,), runs, shape = node.args, _neighbours(node["axes"]), list(node.args[0].shape)
    streaming, wanted = lowering.chip.stream_processor, npu_format(node)
    kinds = {wanted.dtype, npu_format(source).dtype}
    if (
        node.op == "mean"
        and node.rank == 4
        and runs == [[2, 3]]
        and (kinds == {"uint8"} or (streaming and "float32" not in kinds))
    ):
        return _averaged_planes(lowering, node)
    dtypes: tuple[str, ...] = ("float16", "float32")
    if node.op not in ("max", "min") and (streaming or len(runs) > 1 or node.op == "prod"):
        dtypes = ("float32",)
    elif node.op != "sum" and not streaming and len(runs) == 1:
        dtypes = ("uint8", *dtypes)
    (x,), result = lowering.uniform([lowering.tensor(source)], wanted, dtypes)
    for run in runs:
        outer, inner = math.prod(shape[: run[0]]), math.prod(shape[run[-1] + 1 :])
        shape[run[0] : run[-1] + 1] = [1] * len(run)
        rows = lowering.reshape(x, (outer, x.size // outer // inner, inner)[: 2 + (inner > 1)])
        if streaming:
            x = _in_halves(lowering, node.op, rows)
        else:
            reduced = tensor_in(result, (outer, 1, inner)[: len(rows.shape)])
            x = lowering.emit(f"Reduce{node.op.title()}", [rows], reduced, axes=[1], keep_dims=True)
    return lowering.finish(x, node)


@lowers("argmax", "argmin")
def arg_extreme(lowering: Lowering, node: Node) -> Tensor:
    """The NPU gives int32, which the host widens."""
    npu_format(node.args[0])
    x = lowering.tensor(node.args[0])
    outer, _, inner = shape = around(x.shape, node["axes"][0])
    rows = lowering.reshape(lowering.convert(x, FP32 if x.dtype == "int16" else stored_format(x)), shape)
    call = "ArgMax" if node.op == "argmax" else "ArgMin"
    return lowering.finish(lowering.emit(call, [rows], Tensor((outer, inner), "int32"), axis=1), node)


@lowers("softmax")
def softmax(lowering: Lowering, node: Node) -> Tensor:
    """Along any axis."""
    (x,), result = lowering.uniform([lowering.tensor(node.args[0])], npu_format(node), ("uint8", "float16", "float32"))
    shape = around(x.shape, node["axis"])
    rows = lowering.reshape(x, shape[: 2 + (shape[2] > 1)])
    return lowering.finish(lowering.emit("Softmax", [rows], tensor_in(result, rows.shape), beta=1.0, axis=1), node)
