"""QDQ and QOperator nodes. Each integer operator becomes dequantize, the real operator, quantize."""

from collections.abc import Callable

import numpy as np

from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.formats import Format
from tvm_vx.frontend.onnx.layers import average_pool, convolve, general_product
from tvm_vx.frontend.onnx.reading import declared_dtype, working_dtype
from tvm_vx.frontend.onnx.reductions import softmax
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builder import const, normal_axis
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


def _spread(site: Site, values: Node | None, x: Node, axis: int, block: int = 0) -> Node:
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
    centred = build.subtract(build.astype(x, "float32"), _spread(site, zero, x, axis, block))
    return build.multiply(centred, _spread(site, scale, x, axis, block))


def _quantize(site: Site, x: Node, scale: Node, zero: Node | None, dtype: str, axis: int = 0, block: int = 0) -> Node:
    build, dtype = site.build, zero.dtype if zero else dtype
    if number_format := _format(dtype, x, scale, zero, axis, block):
        return build.op(ops.Quantize(number_format), x)
    steps = build.op(ops.Round(), build.divide(x, _spread(site, scale, x, axis, block)))
    codes = build.add(steps, _spread(site, zero, x, axis, block))
    return build.astype(build.clip(codes, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


def _requantize(site: Site, x: Node, first: int, dtype: str) -> Node:
    return _quantize(site, x, site[first], site.optional(first + 1), dtype)


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize_linear(site: Site) -> Node:
    site.attr("saturate", 1)  # It concerns only the 8-bit float types.
    site.one_of("precision", 0, 1)
    dtype, zero = declared_dtype(site.attr("output_dtype", 0) or 2), site.optional(2)
    if zero is not None and zero.operator == ops.Constant(narrow=True):
        raise UnsupportedError("codes of fewer than 8 bits are supported only for constants")
    return _quantize(site, site.real(0), site[1], zero, dtype, site.attr("axis", 1), site.attr("block_size", 0))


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


@converts("QLinearConv")
def _convolution(site: Site) -> Node:
    result = convolve(site, dequantize(site, 0), dequantize(site, 3), _real_bias(site, 8))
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


def _centred(site: Site, index: int, axis: int) -> Node:
    build, x = site.build, site[index]
    return build.subtract(
        build.astype(x, "int32"), build.astype(_spread(site, site.optional(index + 2), x, axis), "int32")
    )


converts("ConvInteger")(lambda site: convolve(site, _centred(site, 0, 0), _centred(site, 1, 0), None))
converts("MatMulInteger")(lambda site: site.build.matmul(_centred(site, 0, -2), _centred(site, 1, -1)))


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
