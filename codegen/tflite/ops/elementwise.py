"""Activations, arithmetic, comparisons and conversions. What has no 8-bit kernel is computed in floating point."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tvm_vx.codegen.npu.graph_builder import merged_axes, merged_shape
from tvm_vx.codegen.tflite import builtins
from tvm_vx.codegen.tflite.builtins import CHANNELS_FIRST, REAL, Emitter, Stored, constant, kind, stored_as
from tvm_vx.codegen.tflite.writer import MOST_AXES, Laid, Writer, as_int8, has_8_bits, writes
from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.activations import clip_limits
from tvm_vx.ir.graph import Node
from tvm_vx.relay_passes.delegates.fit_builtins import FIXED_RESULTS

_Names = dict[type[ops.Operator], str]
_OF_REALS: _Names = {
    **{each: each.__name__.upper() for each in (ops.Abs, ops.Exp, ops.Floor, ops.Log, ops.Round, ops.Rsqrt)},
    **{ops.Sin: "SIN", ops.Sqrt: "SQRT", ops.LogicalNot: "LOGICAL_NOT"},
}
_OF_CODES: _Names = {
    ops.HardSwish: "HARD_SWISH",
    ops.LeakyRelu: "LEAKY_RELU",
    ops.Sigmoid: "LOGISTIC",
    ops.Tanh: "TANH",
}
_RESCALING: _Names = {ops.Add: "ADD", ops.Multiply: "MUL", ops.PRelu: "PRELU", ops.Subtract: "SUB"}
_CHOOSING: _Names = {ops.Maximum: "MAXIMUM", ops.Minimum: "MINIMUM"}
_UNCODED: _Names = {
    ops.Divide: "DIV",
    ops.FloorDivide: "FLOOR_DIV",
    ops.Power: "POW",
    ops.Equal: "EQUAL",
    ops.Greater: "GREATER",
    ops.GreaterEqual: "GREATER_EQUAL",
    ops.Less: "LESS",
    ops.LessEqual: "LESS_EQUAL",
    ops.NotEqual: "NOT_EQUAL",
    ops.LogicalAnd: "LOGICAL_AND",
    ops.LogicalOr: "LOGICAL_OR",
    ops.Where: "SELECT_V2",
}
# TFLite's 8-bit kernels abort where an operand's step is much more than this many of the result's.
_MOST_UNLIKE_STEPS = 100
_LARGEST_BIAS = 2**30
_AXES_THAT_NO_DELEGATE_TAKES = 7


def _are_like_codes(node: Node) -> bool:
    if not all(map(has_8_bits, (node, *node.args))):
        return False
    made, *given = (each.format.scale for each in (node, *node.args) if each.format)
    return node.is_a(ops.Multiply, ops.PRelu) or max(given) < _MOST_UNLIKE_STEPS * made


@writes(*_OF_REALS)
def of_reals(writer: Writer, node: Node) -> Laid:
    x = writer.operand(node.args[0], axes := writer.layout(*node.args), "bool" if node.dtype == "bool" else REAL)
    return Laid(writer.emit.op(_OF_REALS[type(node.operator)], x), axes)


@writes(*_OF_CODES)
def table(writer: Writer, node: Node) -> Laid:
    fixed = FIXED_RESULTS.get(type(node.operator))
    is_coded = (has_8_bits(node.args[0]) and node.format == fixed) if fixed else _are_like_codes(node)
    x = writer.operand(node.args[0], axes := writer.layout(*node.args), None if is_coded else REAL)
    result = writer.stored(node) if is_coded else REAL
    return Laid(writer.emit.op(_OF_CODES[type(node.operator)], x, to=result, **node.operator.attributes), axes)


def _clamped(emit: Emitter, x: Node, low: float, high: float) -> Node:
    lowest, highest = x.format.limits if x.format else (-math.inf, math.inf)
    margin = x.format.scale / 2 if x.format else 0
    if low - margin > lowest:
        x = emit.op("RELU", x) if low == 0 else emit.binary("MAXIMUM", x, low)
    return emit.binary("MINIMUM", x, high) if high + margin < highest else x


@writes(ops.Relu, ops.Clip)
def clip(writer: Writer, node: Node) -> Laid:
    """Rounding and clipping commute, so it works on the result's codes."""
    (source,), (low, high) = node.args, clip_limits(node) or (0, math.inf)
    axes = writer.layout(source)
    x = writer.operand(source, axes, writer.stored(node) if has_8_bits(source) else None)
    if low == 0 and kind(x) in builtins.CONVOLUTIONS and writer.graph.used_once(source):
        x, low = builtins.with_options(x, fusedActivationFunction=builtins.FUSED_RELU), -math.inf
    return Laid(_clamped(writer.emit, x, low, high), axes)


def _exactly(value: float, like: Node) -> Node:
    """A constant that is the top or the bottom code of its format."""
    stored = Format.uint8(value, value)
    return constant(np.full((1,) * like.rank, value), as_int8(stored) if like.dtype == "int8" else stored)


def _affine_codes(emit: Emitter, x: Node, gain: float, offset: float, result: Format, is_an_image: bool) -> Node:
    """With one rounding."""
    if not offset or gain == 1:
        return emit.binary("ADD" if offset else "MUL", x, _exactly(offset or gain, x), to=result)
    image = x if is_an_image else emit.reshape(x, (1, x.size // x.shape[-1], x.shape[-1], 1))
    stored = Format.of("int8", abs(gain) / 127) if x.dtype == "int8" else Format.uint8(gain, gain)
    channels = image.shape[3]
    weights = constant(np.full((1, 1, 1, channels), gain), stored)
    return emit.reshape(emit.convolution(image, weights, np.full(channels, offset), result, is_an_image), x.shape)


@writes(ops.Linear, ops.HardSigmoid, ops.Negative)
def affine(writer: Writer, node: Node) -> Laid:
    (source,), emit, axes = node.args, writer.emit, writer.layout(*node.args)
    gain, offset = (-1.0, 0.0) if node.is_a(ops.Negative) else node.operator.attributes.values()
    result = writer.stored(node)
    fits = source.format and gain and abs(offset) < _LARGEST_BIAS * source.format.scale * abs(gain) / 255
    if fits and isinstance(result, Format) and has_8_bits(source) and (gain != 1 or _are_like_codes(node)):
        x = _affine_codes(emit, writer.operand(source, axes), gain, offset, result, axes == CHANNELS_FIRST)
    else:
        x = writer.operand(source, axes, REAL if node.is_real else None)
        x = x if gain == 1 else emit.binary("MUL", x, gain)
        x = emit.binary("ADD", x, offset) if offset else x
    return Laid(_clamped(emit, x, 0, 1) if node.is_a(ops.HardSigmoid) else x, axes)


def _broadcasting(writer: Writer, node: Node, name: str, types: Sequence[Stored | None], result: Stored) -> Laid:
    emit, axes = writer.emit, writer.layout(*node.args)
    operands = [writer.operand(arg, axes, stored) for arg, stored in zip(node.args, types)]
    shape = final = np.broadcast_shapes(*(each.shape for each in operands))
    if len(shape) > MOST_AXES:
        runs = merged_axes([tuple(x.shape[axis] == 1 for x in operands) for axis in range(len(shape))], bool, shape)
        operands, shape = [emit.reshape(x, merged_shape(x.shape, runs)) for x in operands], merged_shape(shape, runs)
    if name in ("ADD", "MUL", "MAXIMUM", "MINIMUM"):
        # The VX delegate gives the result its first operand's layout.
        operands.sort(key=lambda x: (x.is_const, -x.size, kind(x) in ("", "RESHAPE", "TRANSPOSE")))
    return Laid(emit.reshape(emit.op(name, *operands, shape=shape, to=result), final), axes)


def _wrapped(writer: Writer, node: Node, laid: Laid) -> Laid:
    """Integers of under 32 bits overflow in real models, and are meant to."""
    if node.is_real or np.dtype(node.dtype).itemsize > 2 or node.dtype == "bool":
        return laid
    return laid._replace(stored=writer.emit.op("CAST", laid.stored, to=node.dtype))


@writes(*_RESCALING)
def arithmetic(writer: Writer, node: Node) -> Laid:
    uncoded = REAL if node.is_real else "int64"
    types, result = ([None, None], writer.stored(node)) if _are_like_codes(node) else ([uncoded] * 2, uncoded)
    return _wrapped(writer, node, _broadcasting(writer, node, _RESCALING[type(node.operator)], types, result))


@writes(*_CHOOSING)
def choice(writer: Writer, node: Node) -> Laid:
    """TFLite compares the bare codes."""
    is_coded = all(has_8_bits(each) or each.is_const for each in (node, *node.args))
    stored = writer.stored(node) if is_coded or not node.is_real else REAL
    return _broadcasting(writer, node, _CHOOSING[type(node.operator)], [stored] * 2, stored)


def _of_integers(writer: Writer, node: Node, name: str) -> Node:
    """TFLite has these only for int32, which the NPU would compute on as floats."""
    emit, shape = writer.emit, (1,) * (_AXES_THAT_NO_DELEGATE_TAKES - 1) + (node.size,)
    operands = []
    for x in map(writer.operand, node.args):
        whole = x if x.size == node.size else emit.binary("ADD", x, constant(np.zeros(node.shape), "int64"))
        operands.append(emit.convert(emit.reshape(whole, shape), "int32"))
    return emit.convert(emit.op(name, *operands), "int64")


def _floor_of_quotient(writer: Writer, node: Node) -> Node:
    """From the remainder, which is exact. The NPU would floor a quotient that is already rounded."""
    emit, (a, b) = writer.emit, (writer.operand(arg, stored=REAL) for arg in node.args)
    return emit.op("ROUND", emit.binary("DIV", emit.binary("SUB", a, emit.binary("FLOOR_MOD", a, b)), b))


@writes(*_UNCODED)
def uncoded(writer: Writer, node: Node) -> Laid | Node:
    name = _UNCODED[type(node.operator)]
    if node.is_a(ops.Divide, ops.FloorDivide, ops.Power) and not node.is_real:
        return _of_integers(writer, node, name)
    if node.is_a(ops.FloorDivide):
        return _floor_of_quotient(writer, node)
    types = [REAL if arg.is_real else None for arg in node.args]
    return _broadcasting(writer, node, name, types, REAL if node.is_real else writer.stored(node))


@writes("relax.floor_mod")
def remainder(writer: Writer, node: Node) -> Node:
    a, b = (writer.operand(arg, stored=REAL if node.is_real else None) for arg in node.args)
    return writer.emit.binary("FLOOR_MOD", a, b)


@writes(ops.Square)
def square(writer: Writer, node: Node) -> Laid | Node:
    """As a product: the driver's own comes from a coarse table."""
    return arithmetic(writer, replace(node, operator=ops.Multiply(), args=node.args * 2))


@writes(ops.Convert, ops.Cast)
def convert(writer: Writer, node: Node) -> Laid:
    (source,), emit = node.args, writer.emit
    x, axes = writer.values[source] if not source.is_const else (writer.operand(source), writer.layout(source))
    if node.is_a(ops.Convert):
        return Laid(x, axes)
    if not source.is_real and x.format:
        # The model computes on codes as on plain integers. A cast through int64 ignores their format everywhere.
        x = emit.op("CAST", x, to="int64")
    x = emit.convert(x, REAL) if source.is_real else x
    if node.dtype == "bool":
        return Laid(
            emit.binary("NOT_EQUAL", emit.convert(x, writer.stored(source) if x.dtype != REAL else REAL), 0, "bool"),
            axes,
        )
    if x.dtype == "bool" and node.is_real:
        ends = (constant(np.full((1,) * x.rank, value), REAL) for value in (1, 0))
        return Laid(emit.op("SELECT_V2", x, *ends, to=REAL), axes)
    return _wrapped(writer, node, Laid(emit.convert(x, writer.stored(node) if not node.is_real else REAL), axes))


@writes(ops.Quantize)
def encode(writer: Writer, node: Node) -> Laid:
    coding, (x, axes) = node.as_(ops.Coding).format, writer.values[node.args[0]]
    return Laid(x if coding.is_float else writer.emit.convert(x, coding), axes)


@writes(ops.Dequantize)
def decode(writer: Writer, node: Node) -> Laid:
    coding, (x, axes), emit = node.as_(ops.Coding).format, writer.values[node.args[0]], writer.emit
    if not coding.is_float and stored_as(x) != coding:
        codes = emit.convert(emit.op("CAST", x, to="int64"), REAL)
        x = emit.binary("MUL", emit.binary("SUB", codes, coding.zero_point), coding.scale)
    return Laid(x, axes)
