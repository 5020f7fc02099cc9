"""Convolutions, dense layers and matrix products."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvm_vx.codegen.npu.graph import Tensor
from tvm_vx.codegen.npu.graph_builder import (
    MAX_EXTENT,
    Lowering,
    Refusal,
    constant,
    float_for,
    lowers,
    npu_format,
    stored_format,
    tensor_in,
    wider,
)
from tvm_vx.codegen.npu.ops.movement import joined, sliced, transposed
from tvm_vx.formats import FP16, FP32, Array, Format, Shape
from tvm_vx.ir import ops
from tvm_vx.ir.builders.weights import largest_sum
from tvm_vx.ir.graph import Node
from tvm_vx.quantization.rounding.weights import is_integer, weight_format
from tvm_vx.relay_passes.forms.lower_deconv import has_native_form
from tvm_vx.target import Chip
from tvm_vx.target.cost import rules
from tvm_vx.target.cost.prices import board_of

_LONGEST_NN_AXIS, _DEEPEST_FLOAT_DEPTHWISE = 8191, 32_768
# A real result that leaves the engine in int16 has the range of the largest possible sum, which long sums never near.
_LONGEST_SUM_IN_INT16 = 4096
# Where the largest possible sum lies in here, fp16 has room for it and for sums a million times smaller.
_ROOMY_IN_FP16 = (2.0**6, 2.0**15)


@dataclass(frozen=True)
class _Form:
    """A layer's input, and the formats of its weights and result, as one call takes them."""

    x: Tensor
    weights: Format
    result: Format
    gain: float = 1
    """A power of two by which the call's result is too large. It changes no code of the weights."""


def _sum_limit(layer: Node, x: Tensor) -> float:
    return largest_sum(layer, stored_format(x)) * 1.001


def _on_the_shader(lowering: Lowering, layer: Node) -> _Form:
    """In fp16 only where the operands are, and the result fits."""
    source, weights, _ = layer.args
    common = float_for([npu_format(layer)]) if source.format == weights.format == FP16 else FP32
    return _Form(lowering.convert(lowering.tensor(source), common), common, common)


def _written(layer: Node, x: Tensor, writable: Sequence[str]) -> Format:
    """The layer's own format, or one that the engine can write and that holds the same results."""
    wanted = npu_format(layer)
    if wanted.dtype in writable or wanted.dtype == "int16":
        return wanted
    if wanted.dtype == "uint8":
        return wider(tensor_in(wanted, layer.shape))
    return FP16 if "float16" in writable else Format.int16(0, _sum_limit(layer, x))


def _on_the_engine(lowering: Lowering, layer: Node) -> _Form:
    source, weights, bias = layer.args
    x, stored, engine = lowering.tensor(source), (weights.format or FP32).as_uint8(), lowering.chip.convolutions
    result = _written(layer, x, engine[x.dtype])
    exact = stored.axis is None and stored.dtype == x.dtype and (x.dtype == "uint8" or stored.fraction_bits is not None)
    bias_fits = exact and np.abs(bias.value).max() / (stored_format(x).scale * stored.scale) < 2**31
    if bias_fits and result.dtype in engine[x.dtype]:
        return _Form(x, stored, result)
    if "int16" not in engine:
        raise Refusal(f"{lowering.chip.name} has no convolution for its number formats", "Quantize it per tensor.")
    x = x if x.dtype == "int16" else lowering.convert(x, wider(x))
    return _Form(x, weight_format(weights.value, bias.value, stored_format(x), 0), _written(layer, x, engine["int16"]))


def _leaves_the_engine(layer: Node, chip: Chip) -> bool:
    """Whether the driver gives the layer to the shader, which takes only one type, or else to its software."""
    (source, weights, _), (down, across) = layer.args, layer.as_(ops.Weighted).strides
    longest = layer.shape[0] if layer.is_a(ops.Dense) else max(*source.shape[2:], *layer.shape[2:])
    is_deep_and_grouped = layer.as_(ops.Weighted).groups > 1 and layer.shape[1] > _LONGEST_NN_AXIS
    strides_one_plane = source.shape[1] == 1 and weights.size == weights.shape[0] and down != across
    return (
        (longest > _LONGEST_NN_AXIS and chip.has_fault("long-mixed-convolution"))
        or (is_deep_and_grouped and chip.has_fault("deep-mixed-depthwise"))
        or ((strides_one_plane or source.size == source.shape[0]) and chip.has_fault("strided-mixed-convolution"))
    )


def _form(lowering: Lowering, layer: Node) -> _Form:
    (source, weights, _), chip = layer.args, lowering.chip
    if lowering.in_fp32 or npu_format(source).dtype not in chip.convolutions or not is_integer(weights.format):
        return _on_the_shader(lowering, layer)
    form = _on_the_engine(lowering, layer)
    if form.x.dtype != form.result.dtype and _leaves_the_engine(layer, chip):
        return _on_the_shader(lowering, layer)
    if npu_format(layer).is_float and not form.result.is_float and weights.value[0].size > _LONGEST_SUM_IN_INT16:
        return _on_the_shader(lowering, layer)
    if form.result == FP16 != npu_format(layer):
        largest = _sum_limit(layer, form.x)
        if largest and not _ROOMY_IN_FP16[0] <= largest <= _ROOMY_IN_FP16[1]:
            return replace(form, gain=2.0 ** math.floor(math.log2(_ROOMY_IN_FP16[1] / largest)))
    return form


def _finished(lowering: Lowering, layer: Node, result: Tensor, gain: float) -> Tensor:
    if gain != 1:
        flat = lowering.in_planes(lowering.convert(result, FP32))
        result = lowering.emit("Linear", [flat], flat.like(flat.shape), gain=1 / gain, offset=0.0)
    return lowering.finish(result, layer)


def _operands(lowering: Lowering, layer: Node, form: _Form, arranged: Array) -> list[Tensor]:
    (_, weights, bias), x, stored = layer.args, form.x, form.weights
    if form.gain != 1:
        stored = Format.of(stored.dtype, stored.scale * form.gain, stored.zero_point)
    if (key := (weights, stored, form.gain, arranged.shape)) not in lowering.shared:
        lowering.shared[key] = constant(arranged * form.gain, stored)
    if stored.is_float:
        return [x, lowering.shared[key], constant(bias.value, FP32)]
    step = float(np.float32(stored_format(x).scale) * np.float32(stored.scale))
    dtype = "int32" if x.dtype == "uint8" else "int64"
    codes = np.rint(bias.value.astype(np.float64) * form.gain / step).astype(dtype)
    return [x, lowering.shared[key], Tensor(bias.shape, dtype, Format.of(dtype, step), codes)]


def _loses_its_top_padding(layer: Node, form: _Form, chip: Chip) -> bool:
    conv = layer.as_(ops.Weighted)
    is_causal = conv.padding[0] > 0 and not any(conv.padding[1:]) and conv.groups == form.x.shape[1] > 1
    on_the_shader = form.weights.is_float or _leaves_the_engine(layer, chip)
    return is_causal and on_the_shader and form.weights != FP32 and chip.has_fault("top-padding")


def _depthwise_in_halves(lowering: Lowering, operands: Sequence[Tensor], result: Tensor, **window: Any) -> Tensor:
    def part(whole: Tensor, axis: int, first: int, last: int) -> Tensor:
        each = whole.shape[axis] // channels
        ranges = [range(first * each, last * each) if at == axis else range(n) for at, n in enumerate(whole.shape)]
        if whole.data is None:
            return sliced(lowering, whole, ranges)
        return replace(whole, shape=tuple(map(len, ranges)), data=whole.data.take(ranges[axis], axis))

    channels, halves = operands[0].shape[1], []
    for first, last in ((0, channels // 2), (channels // 2, channels)):
        half = result.like((result.shape[0], (last - first) * window["multiplier"], *result.shape[2:]))
        parts = [part(each, axis, first, last) for each, axis in zip(operands, (1, 1, 0))]
        halves.append(lowering.emit("Conv2d", parts, half, **window))
    return joined(lowering, halves, 1)


def _convolved(lowering: Lowering, layer: Node, form: _Form, shape: Shape) -> Tensor:
    conv, weights, x = layer.as_(ops.Weighted), layer.args[1].value, form.x
    window, groups = {"padding": conv.padding, "strides": conv.strides, "dilation": conv.dilation}, conv.groups
    filters = weights.reshape(*weights.shape, 1, 1) if layer.is_a(ops.Dense) else weights
    result = tensor_in(form.result, shape)
    if filters.shape[2:] == (1, 2) and not form.weights.is_float and lowering.chip.has_fault("two-tap-row"):
        filters = np.pad(filters, [(0, 0)] * 3 + [(0, 1)])
        window["padding"] = (*conv.padding[:3], conv.padding[3] + conv.dilation[1])
    if _loses_its_top_padding(layer, form, lowering.chip):
        filters = np.pad(filters, [(0, 0), (0, 0), (0, 1), (0, 0)])
        window["padding"] = (conv.padding[0], 0, conv.dilation[0], window["padding"][3])
    if form.weights.is_float and filters[0].size > MAX_EXTENT and lowering.chip.has_fault("long-float-product"):
        raise Refusal(f"the shader is wrong on sums of over {MAX_EXTENT:,} products", "Use uint8 or int16 for it.")
    if groups == 1 or groups == x.shape[1]:
        multiplier = 0 if groups == 1 else shape[1] // groups
        operands = _operands(lowering, layer, form, filters.swapaxes(0, 1) if multiplier else filters)
        is_too_deep = multiplier and form.weights.is_float and shape[1] > _DEEPEST_FLOAT_DEPTHWISE
        if is_too_deep and lowering.chip.has_fault("deep-float-depthwise"):
            return _depthwise_in_halves(lowering, operands, result, **window, multiplier=multiplier)
        return lowering.emit("Conv2d", operands, result, **window, multiplier=multiplier)
    if shape[0] == 1 or not lowering.chip.has_fault("grouped-batch"):
        return lowering.emit(
            "GroupedConv2d", _operands(lowering, layer, form, filters), result, **window, groups=groups
        )
    # The zeros of a block-diagonal filter compress to almost nothing.
    blocks = (
        filters.reshape(groups, -1, 1, *filters.shape[1:])
        * np.eye(groups, dtype=np.float32)[:, None, :, None, None, None]
    )
    full = blocks.reshape(shape[1], x.shape[1], *filters.shape[2:])
    return lowering.emit("Conv2d", _operands(lowering, layer, form, full), result, **window, multiplier=0)


def _on_its_side(layer: Node) -> Node:
    """A convolution of one column as that of one row, which holds the same bytes."""

    def turned(node: Node) -> Node:
        shape = (*node.shape[:2], 1, node.shape[2])
        return replace(node, shape=shape, data=node.value.reshape(shape) if node.is_const else None)

    conv, (x, weights, bias) = layer.as_(ops.Conv2d), layer.args
    top, left, bottom, right = conv.padding
    operator = ops.Conv2d(conv.strides[::-1], (left, top, right, bottom), conv.dilation[::-1], conv.groups)
    return replace(turned(layer), operator=operator, args=(turned(x), turned(weights), bias))


@lowers(ops.Conv2d)
def convolution(lowering: Lowering, node: Node) -> Tensor:
    """Plain, depthwise, grouped and dilated, with constant weights. On the NN engine in uint8 and int16, and on
    the shader in floating point."""
    form, (source, weights, _) = _form(lowering, node), node.args
    is_column = source.shape[3] == weights.shape[3] == node.shape[3] == 1 < node.shape[2]
    layer = _on_its_side(node) if is_column and lowering.chip.has_fault("column-convolution") else node
    form = replace(form, x=lowering.reshape(form.x, layer.args[0].shape))
    if rules.may_be_tiled(lowering.chip, node.size * np.dtype(form.result.dtype).itemsize) and node.shape[0] == 1:
        form = replace(form, x=lowering.in_its_own_right(form.x))
    return _finished(lowering, node, _convolved(lowering, layer, form, layer.shape), form.gain)


@lowers(ops.Dense)
def dense(lowering: Lowering, node: Node) -> Tensor:
    """Always as a convolution: the TP engine's own FC reads uninitialised memory."""
    form = _form(lowering, node)
    (batch, inputs), outputs = form.x.shape, node.shape[1]
    image = lowering.reshape(transposed(lowering, form.x, (1, 0)), (1, inputs, 1, batch))
    result = _convolved(lowering, node, replace(form, x=image), (1, outputs, 1, batch))
    return _finished(
        lowering, node, transposed(lowering, lowering.reshape(result, (outputs, batch)), (1, 0)), form.gain
    )


@lowers(ops.Conv2dTranspose)
def transposed_convolution(lowering: Lowering, node: Node) -> Tensor:
    """In uint8 with no groups or dilation. `LowerDeconv` turns every other into a convolution."""
    if not has_native_form(node):
        raise Refusal("TIM-VX has no such transposed convolution", "Do not disable the pass LowerDeconv.")
    form, weights = _form(lowering, node), node.args[1]
    window = {
        "kernel": weights.shape[2:],
        "strides": node.as_(ops.Windowed).strides,
        "padding": node.as_(ops.Windowed).padding,
        "output_padding": (0, 0),
    }
    operands, result = _operands(lowering, node, form, weights.value), tensor_in(form.result, node.shape)
    return lowering.finish(
        lowering.emit("DeConv2d", operands, result, channels=node.shape[1], pad_type="AUTO", **window), node
    )


def _product_on_the_engine(lowering: Lowering, node: Node) -> tuple[list[Tensor], Format] | None:
    operands, wanted = [lowering.tensor(arg) for arg in node.args], npu_format(node)
    kinds = {each.dtype for each in operands}
    if not kinds <= set(board_of(lowering.chip.name).nn_matmuls):
        return None
    if kinds == {wanted.dtype}:
        return operands, wanted
    largest = node.args[0].shape[-1] * math.prod(max(map(abs, stored_format(each).limits)) for each in operands)
    if not (wanted == FP16 or 1 <= largest <= _ROOMY_IN_FP16[1]):
        return None
    return [lowering.convert(x, wider(x)) if len(kinds) > 1 and x.dtype == "uint8" else x for x in operands], FP16


@lowers(ops.Matmul)
def product(lowering: Lowering, node: Node) -> Tensor:
    """Of two tensors that are both computed: on the NN engine of `t527` and `a733` if they are codes, and otherwise
    on the shader. With a constant matrix it is a dense layer."""
    operands, result = _product_on_the_engine(lowering, node) or lowering.uniform(
        [lowering.tensor(arg) for arg in node.args], npu_format(node), ("uint8", "float16", "float32")
    )
    return lowering.finish(lowering.emit("Matmul", operands, tensor_in(result, node.shape)), node)
