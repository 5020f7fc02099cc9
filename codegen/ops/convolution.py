"""Convolutions, dense layers and matrix products."""

import numpy as np

from tvm_vx.codegen.lowering import (
    MAX_EXTENT,
    Lowering,
    Refusal,
    constant,
    lowers,
    npu_format,
    stored_format,
    tensor_in,
    wider,
)
from tvm_vx.codegen.npu_graph import Tensor
from tvm_vx.codegen.ops.movement import transposed
from tvm_vx.formats import FP16, FP32, Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.formats import weight_format
from tvm_vx.ir.graph import Node
from tvm_vx.relay_passes.lower_deconv import has_native_form


def _covering(layer: Node, x: Tensor) -> Format:
    """An int16 format for the layer's largest possible result."""
    _, weights, bias = layer.args
    sums = np.abs(weights.value).reshape(bias.size, -1).sum(1) * max(map(abs, stored_format(x).limits))
    return Format.int16(0, float((sums + np.abs(bias.value)).max()) * 1.001)


def _formats(lowering: Lowering, layer: Node) -> tuple[Tensor, Format, Format]:
    """The input, and the formats of the weights and the result, as this chip's NN engine takes them."""
    source, weights, bias = layer.args
    x, wanted, engine = lowering.tensor(source), npu_format(layer), lowering.chip.convolutions
    npu_format(source)
    if x.format is None or weights.format is None or weights.format.is_float or x.dtype not in engine:
        (x,), common = lowering.uniform([x], FP32 if weights.format is None else FP16, ("float16", "float32"))
        return x, common, common
    stored = weights.format.as_uint8()
    if wanted.dtype not in engine[x.dtype] and "float16" in engine[x.dtype]:
        wanted = FP16
    elif wanted.dtype not in engine[x.dtype]:
        wanted = wanted if wanted.dtype == "int16" else _covering(layer, x)
    exact = stored.axis is None and stored.dtype == x.dtype and (x.dtype == "uint8" or stored.fraction_bits is not None)
    if exact and wanted.dtype in engine[x.dtype] and np.abs(bias.value).max() / (x.format.scale * stored.scale) < 2**31:
        return x, stored, wanted
    if "int16" not in engine:
        raise Refusal(f"{lowering.chip.name} has no convolution for its number formats", "Quantize it per tensor.")
    x = x if x.dtype == "int16" else lowering.convert(x, wider(x))
    return x, weight_format(weights.value, bias.value, stored_format(x), 0), wanted


def _operands(lowering: Lowering, layer: Node, x: Tensor, stored: Format, arranged: Array) -> list[Tensor]:
    _, weights, bias = layer.args
    if (key := (weights, stored, arranged.shape)) not in lowering.shared:
        lowering.shared[key] = constant(arranged, stored)
    if stored.is_float:
        return [x, lowering.shared[key], constant(bias.value, FP32)]
    step = float(np.float32(stored_format(x).scale) * np.float32(stored.scale))
    dtype = "int32" if x.dtype == "uint8" else "int64"
    codes = np.rint(bias.value.astype(np.float64) / step).astype(dtype)
    return [x, lowering.shared[key], Tensor(bias.shape, dtype, Format.of(dtype, step), codes)]


def _convolved(
    lowering: Lowering, layer: Node, x: Tensor, formats: tuple[Format, Format], shape: tuple[int, ...]
) -> Tensor:
    conv, weights = layer.as_(ops.Weighted), layer.args[1].value
    window, groups = {"padding": conv.padding, "strides": conv.strides, "dilation": conv.dilation}, conv.groups
    filters = weights.reshape(*weights.shape, 1, 1) if layer.is_a(ops.Dense) else weights
    result = tensor_in(formats[1], shape)
    if formats[0].is_float and filters[0].size > MAX_EXTENT and lowering.chip.has_fault("long-float-product"):
        raise Refusal(f"the shader is wrong on sums of over {MAX_EXTENT:,} products", "Use uint8 or int16 for it.")
    if groups == 1 or groups == x.shape[1]:
        multiplier = 0 if groups == 1 else shape[1] // groups
        operands = _operands(lowering, layer, x, formats[0], filters.swapaxes(0, 1) if multiplier else filters)
        return lowering.emit("Conv2d", operands, result, **window, multiplier=multiplier)
    if shape[0] == 1 or not lowering.chip.has_fault("grouped-batch"):
        return lowering.emit(
            "GroupedConv2d", _operands(lowering, layer, x, formats[0], filters), result, **window, groups=groups
        )
    # The zeros of a block-diagonal filter compress to almost nothing.
    blocks = (
        filters.reshape(groups, -1, 1, *filters.shape[1:])
        * np.eye(groups, dtype=np.float32)[:, None, :, None, None, None]
    )
    full = blocks.reshape(shape[1], x.shape[1], *filters.shape[2:])
    return lowering.emit("Conv2d", _operands(lowering, layer, x, formats[0], full), result, **window, multiplier=0)


@lowers(ops.Conv2d)
def convolution(lowering: Lowering, node: Node) -> Tensor:
    """Plain, depthwise, grouped and dilated, with constant weights. On the NN engine in uint8 and int16, and on
    the shader in floating point."""
    x, *formats = _formats(lowering, node)
    return lowering.finish(_convolved(lowering, node, x, (formats[0], formats[1]), node.shape), node)


@lowers(ops.Dense)
def dense(lowering: Lowering, node: Node) -> Tensor:
    """Always as a convolution: the TP engine's own FC reads uninitialised memory."""
    x, *formats = _formats(lowering, node)
    (batch, inputs), outputs = x.shape, node.shape[1]
    image = lowering.reshape(transposed(lowering, x, (1, 0)), (1, inputs, 1, batch))
    result = _convolved(lowering, node, image, (formats[0], formats[1]), (1, outputs, 1, batch))
    return lowering.finish(transposed(lowering, lowering.reshape(result, (outputs, batch)), (1, 0)), node)


@lowers(ops.Conv2dTranspose)
def transposed_convolution(lowering: Lowering, node: Node) -> Tensor:
    """In uint8 with no groups or dilation. `LowerDeconv` turns every other into a convolution."""
    if not has_native_form(node):
        raise Refusal("TIM-VX has no such transposed convolution", "Do not disable the pass LowerDeconv.")
    x, stored, wanted = _formats(lowering, node)
    weights = node.args[1]
    window = {
        "kernel": weights.shape[2:],
        "strides": node.as_(ops.Windowed).strides,
        "padding": node.as_(ops.Windowed).padding,
        "output_padding": (0, 0),
    }
    operands, result = _operands(lowering, node, x, stored, weights.value), tensor_in(wanted, node.shape)
    return lowering.finish(
        lowering.emit("DeConv2d", operands, result, channels=node.shape[1], pad_type="AUTO", **window), node
    )


@lowers(ops.Matmul)
def product(lowering: Lowering, node: Node) -> Tensor:
    """Of two tensors that are both computed, on the shader. With a constant matrix it is a dense layer."""
    wanted = npu_format(node)
    operands, result = lowering.uniform(
        [lowering.tensor(arg) for arg in node.args], wanted, ("uint8", "float16", "float32")
    )
    return lowering.finish(lowering.emit("Matmul", operands, tensor_in(result, node.shape)), node)
