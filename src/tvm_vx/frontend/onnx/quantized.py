"""QDQ and QOperator nodes. Each integer operator becomes dequantize, the real operator, quantize."""

from collections.abc import Callable

import numpy as np

from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.formats import Array, Format
from tvm_vx.frontend.onnx.layers import average_pool, convolve, general_product
from tvm_vx.frontend.onnx.reading import Narrow, code_type, declared_dtype, working_dtype
from tvm_vx.frontend.onnx.reductions import softmax
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import const, normal_axis
from tvm_vx.ir.graph import Node

_CODE_TYPES = ("uint8", "int8", "uint16", "int16")


def _format(dtype: str, x: Node, scale: Node, zero: Node | None, axis: int, block: int) -> Format | None:
    """None where the parameters are not constants of a tensor or of its channels."""
    if block or dtype not in _CODE_TYPES or not scale.is_const or not (zero is None or zero.is_const):
        return None
    if scale.size > 1 and scale.size != x.shape[normal_axis(axis, x.rank)]:
        raise InputError(f"it has {scale.size} scales for an axis of {x.shape[axis]}")
    if not (np.isfinite(scale.value) & (scale.value > 0)).all():
        return None
    return Format.of(dtype, scale.value, zero.value if zero else 0, axis % x.rank if scale.size > 1 else None)


def spread(site: Site, values: Node | None, x: Node, axis: int, block: int = 0) -> Node:
    """A scale or zero point as real numbers that broadcast over `x`."""
    build = site.build
    real = const(0.0) if values is None else build.astype(values, "float32")
    if real.size == 1:
        return build.reshape(real, ())
    if block:
        return build.take(real, np.arange(x.shape[axis]) // block, axis)
    return build.reshape(real, (-1, *[1] * (x.rank - 1 - normal_axis(axis, x.rank))))


def dequantize(site: Site, first: int, axis: int = 0, block: int = 0) -> Node:
    """The real values of the codes, scale and zero point that start at input `first`."""
    build, x, scale, zero = site.build, site[first], site[first + 1], site.optional(first + 2)
    if number_format := _format(x.dtype, x, scale, zero, axis, block):
        return build.op(ops.Dequantize(number_format), x)
    centred = build.subtract(build.astype(x, "float32"), spread(site, zero, x, axis, block))
    return build.multiply(centred, spread(site, scale, x, axis, block))


def _quantize(site: Site, x: Node, scale: Node, zero: Node | None, dtype: str, axis: int = 0, block: int = 0) -> Node:
    build, dtype = site.build, zero.dtype if zero else dtype
    if number_format := _format(dtype, x, scale, zero, axis, block):
        return build.op(ops.Quantize(number_format), x)
    steps = build.op(ops.Round(), build.divide(x, spread(site, scale, x, axis, block)))
    codes = build.add(steps, spread(site, zero, x, axis, block))
    return build.astype(build.clip(codes, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


def _requantize(site: Site, x: Node, first: int, dtype: str) -> Node:
    return _quantize(site, x, site[first], site.optional(first + 1), dtype)


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize_linear(site: Site) -> Node:
    site.attr("saturate", 1)  # It concerns only the 8-bit float types.
    site.one_of("precision", 0, 1)
    (dtype, own), zero, x = code_type(site.attr("output_dtype", 0) or 2), site.optional(2), site.real(0)
    build, layout = site.build, (site.attr("axis", 1), site.attr("block_size", 0))
    if zero is not None:
        dtype, own = zero.dtype, zero.operator.source_dtype if isinstance(zero.operator, Narrow) else zero.dtype
    if own == dtype:
        return _quantize(site, x, site[1], zero, dtype, *layout)
    # Narrow codes are 8-bit ones that stay within their own range.
    count = 1 << int(own[-1])
    low, high = (0, count - 1) if own.startswith("u") else (-count // 2, count // 2 - 1)
    if not x.is_const and (grid := _format(dtype, x, site[1], zero, *layout)) and grid.axis is None:
        return build.op(ops.Quantize(grid), build.clip(x, *grid.decode(np.array([low, high])).tolist()))
    return build.clip(_quantize(site, x, site[1], zero, dtype, *layout), low, high)


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize_linear(site: Site) -> Node:
    if working_dtype(declared_dtype(site.attr("output_dtype", 0) or 1)) != "float32":
        raise InputError("its output type is not a real one")
    return dequantize(site, 0, site.attr("axis", 1), site.attr("block_size", 0))


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(site: Site) -> list[Node]:
    build, x = site.build, site[0]
    low = build.op(ops.Minimum(), build.reduce(ops.ReduceMin, x, range(x.rank), keep=False), 0.0)
    high = build.op(ops.Maximum(), build.reduce(ops.ReduceMax, x, range(x.rank), keep=False), 0.0)
    width = build.subtract(high, low)
    scale = build.op(ops.Where(), build.op(ops.Greater(), width, 0.0), build.divide(width, 255.0), 1.0)
    zero = build.astype(
        build.op(ops.Round(), build.clip(build.divide(build.op(ops.Negative(), low), scale), 0, 255)), "uint8"
    )
    return [_quantize(site, x, scale, zero, "uint8"), scale, zero]


def _real_bias(site: Site, index: int) -> Node | None:
    if site.optional(index) is None:
        return None
    build = site.build
    return build.multiply(site.real(index), build.reshape(build.multiply(site[1], site[4]), (-1,)))


@converts("QLinearConv", "com.microsoft.QLinearConv")
def _convolution(site: Site) -> Node:
    weights, bias = dequantize(site, 3), _real_bias(site, 8)
    result = _channels_first(site, dequantize(site, 0), lambda x: convolve(site, x, weights, bias))
    return _requantize(site, result, 6, site[0].dtype)


@converts("QLinearMatMul")
def _product(site: Site) -> Node:
    product = site.build.matmul(dequantize(site, 0, -2), dequantize(site, 3, -1))
    return _requantize(site, product, 6, site[0].dtype)


@converts("com.microsoft.QGemm")
def _general_product(site: Site) -> Node:
    b = dequantize(site, 3, 0 if site.attr("transB", 0) else 1)
    result = general_product(site, dequantize(site, 0), b, _real_bias(site, 6), site.attr("alpha", 1.0))
    return result if site.optional(7) is None else _requantize(site, result, 7, site[0].dtype)


def unpacked(packed: Array, bits: int) -> Array:
    """Each row's codes. A byte's lowest bits come first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return (packed[..., None] >> shifts & (1 << bits) - 1).reshape(len(packed), -1)


@converts("com.microsoft.MatMulNBits")
def _narrow_product(site: Site) -> Node:
    """Weights with a scale for each block become real numbers, which calibration quantizes for the NN engine."""
    site.attr("accuracy_level", 0)  # It allows a runtime to be less exact.
    site.one_of("weight_prepacked", 0)
    inputs, outputs, block, bits = site.attr("K"), site.attr("N"), site.attr("block_size"), site.one_of("bits", 4, 2, 8)
    if site.optional(4) is not None:
        raise UnsupportedError("g_idx is not supported")
    blocks = np.arange(inputs) // block
    zeros = np.full((1, blocks[-1] + 1), 1 << bits - 1)
    if site.optional(3) is not None:
        zeros = site.value(3, "zero point").reshape(outputs, -1)
        zeros = zeros if site[3].is_real else unpacked(zeros, bits)
    codes = unpacked(site.value(1, "weight matrix").reshape(outputs, -1), bits)[:, :inputs].astype(np.float32)
    weights = (codes - zeros[:, blocks]) * site.value(2, "scale").reshape(outputs, -1)[:, blocks]
    return site.build.dense(site[0], weights, site.optional(5))


def _centred(site: Site, index: int, axis: int) -> Node:
    """Beside an operand that was left unrounded, it is real."""
    build, x, dtype = site.build, site[index], "float32" if site[0].is_real else "int32"
    if x.is_real:
        return x
    return build.subtract(build.astype(x, dtype), build.astype(spread(site, site.optional(index + 2), x, axis), dtype))


converts("ConvInteger")(lambda site: convolve(site, _centred(site, 0, 0), _centred(site, 1, 0), None))
converts("MatMulInteger", "com.microsoft.MatMulInteger16")(
    lambda site: site.build.matmul(_centred(site, 0, -2), _centred(site, 1, -1))
)


@converts("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def _binary(site: Site) -> Node:
    op = ops.Add() if site.op_type == "QLinearAdd" else ops.Multiply()
    return _requantize(site, site.build.op(op, dequantize(site, 0), dequantize(site, 3)), 6, site[0].dtype)


def _channels_first(site: Site, x: Node, apply: Callable[[Node], Node]) -> Node:
    if not site.attr("channels_last", 0):
        return apply(x)
    return site.build.move_axis(apply(site.build.move_axis(x, -1, 1)), 1, -1)


_UNARY: dict[str, Callable[[Site, Node], Node]] = {
    "QLinearAveragePool": lambda site, x: _channels_first(site, x, lambda x: average_pool(site, x)),
    "QLinearGlobalAveragePool": lambda site, x: _channels_first(
        site, x, lambda x: site.build.reduce(ops.ReduceMean, x, range(2, x.rank))
    ),
    "QLinearLeakyRelu": lambda site, x: site.build.op(ops.LeakyRelu(site.attr("alpha", 0.01)), x),
    "QLinearSigmoid": lambda site, x: site.build.op(ops.Sigmoid(), x),
    "QLinearSoftmax": lambda site, x: softmax(site, x, site.attr("opset")),
}


@converts(*(f"com.microsoft.{name}" for name in _UNARY))
def _unary(site: Site) -> Node:
    return _requantize(site, _UNARY[site.op_type](site, dequantize(site, 0)), 3, site[0].dtype)


@converts("com.microsoft.QLinearConcat")
def _concat(site: Site) -> Node:
    parts = [dequantize(site, first) for first in range(2, len(site.inputs), 3)]
    return _requantize(site, site.build.concat(parts, site.attr("axis")), 0, site[2].dtype)


@converts("com.microsoft.QLinearWhere")
def _where(site: Site) -> Node:
    return _requantize(
        site, site.build.op(ops.Where(), site[0], dequantize(site, 1), dequantize(site, 4)), 7, site[1].dtype
    )
