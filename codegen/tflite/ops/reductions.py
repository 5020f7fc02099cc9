"""Reductions and softmax."""

import itertools
import math

import numpy as np

from tvm_vx.codegen.npu.ops.movement import around
from tvm_vx.codegen.tflite.builtins import CHANNELS_FIRST, REAL, ints
from tvm_vx.codegen.tflite.writer import Laid, Writer, has_8_bits, writes
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node
from tvm_vx.relay_passes.delegates.fit_builtins import FIXED_RESULTS

_NAMES: dict[type[ops.Operator], str] = {
    ops.ReduceMax: "REDUCE_MAX",
    ops.ReduceMean: "MEAN",
    ops.ReduceMin: "REDUCE_MIN",
    ops.ReduceProd: "REDUCE_PROD",
    ops.ReduceSum: "SUM",
}
_INT32 = 2


@writes(*_NAMES)
def reduce(writer: Writer, node: Node) -> Laid | Node:
    (source,), emit, name = node.args, writer.emit, _NAMES[type(node.operator)]
    axes = sorted(node.as_(ops.Reduction).axes)
    keeps_codes = has_8_bits(source) and node.is_a(ops.ReduceMax, ops.ReduceMin)
    stored = REAL if source.is_real and not keeps_codes else "int64" if source.dtype == "bool" else None
    if node.is_a(ops.ReduceMean) and axes == [2, 3] and node.rank == 4 and has_8_bits(source) and has_8_bits(node):
        x = writer.operand(source, CHANNELS_FIRST)
        pixel = (x.shape[0], 1, 1, x.shape[3])
        return Laid(emit.op(name, x, ints([1, 2]), shape=pixel, to=writer.stored(node), keepDims=True), CHANNELS_FIRST)
    x, shape = writer.operand(source, stored=stored), list(source.shape)
    # Each run of neighbouring axes is reduced as one.
    for _, run in itertools.groupby(enumerate(axes), lambda pair: pair[1] - pair[0]):
        first, *_, last = [axis for _, axis in run] * 2
        outer, inner = math.prod(shape[:first]), math.prod(shape[last + 1 :])
        rows = emit.reshape(x, (outer, x.size // outer // inner, *[inner] * (inner > 1)))
        x = emit.op(name, rows, ints([1]), shape=(outer, 1, *rows.shape[2:]), keepDims=True)
        shape[first : last + 1] = [1] * (last + 1 - first)
    return x


@writes(ops.ArgMax, ops.ArgMin)
def position(writer: Writer, node: Node) -> Node:
    (source,), (axis,) = node.args, node.as_(ops.Reduction).axes
    x = writer.operand(source, stored=None if source.is_real else "int32")
    rows = writer.emit.reshape(x, shape := around(source.shape, axis))
    name = "ARG_MAX" if node.is_a(ops.ArgMax) else "ARG_MIN"
    return writer.emit.op(name, rows, ints([1]), shape=shape[::2], to="int32", outputType=_INT32)


@writes(ops.Softmax)
def softmax(writer: Writer, node: Node) -> Laid:
    """TFLite's works along the last axis."""
    (source,), axis, emit = node.args, node.as_(ops.Softmax).axis, writer.emit
    is_coded = has_8_bits(source) and node.format == FIXED_RESULTS[ops.Softmax]
    order = [each for each in np.argsort(writer.layout(source)).tolist() if each != axis] + [axis]
    x = writer.operand(source, axes := tuple(np.argsort(order).tolist()), None if is_coded else REAL)
    rows = emit.reshape(x, (x.size // x.shape[-1], x.shape[-1]))
    return Laid(
        emit.reshape(emit.op("SOFTMAX", rows, to=writer.stored(node) if is_coded else REAL, beta=1.0), x.shape), axes
    )
