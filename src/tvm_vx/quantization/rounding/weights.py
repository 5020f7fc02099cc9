"""The formats of a layer's operands. `Format` itself is in `tvm_vx.formats`, since a board needs it too."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tvm_vx.formats import FP16, FP16_SMALLEST, Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import const
from tvm_vx.ir.builders.weights import response
from tvm_vx.ir.graph import Node, weights_key
from tvm_vx.quantization.plan import WIDE_LEVELS, LayerPlan
from tvm_vx.quantization.rounding.bias_corrections import correction_for, packed_correction
from tvm_vx.quantization.rounding.offsets import with_offsets
from tvm_vx.quantization.rounding.shaped import shaped_rounding

# Half of what an int32 bias holds, which leaves room for its correction.
_LARGEST_BIAS = 2**30


def is_integer(number_format: Format | None) -> bool:
    return number_format is not None and not number_format.is_float


def weight_format(weights: Array, bias: Array, x: Format, levels: int) -> Format:
    """Coarse enough that the bias fits, whose step is the product of the input's and the weights'."""
    least_step = float(np.abs(bias).max()) / x.scale / _LARGEST_BIAS
    low, high = float(weights.min()), float(weights.max())
    if x.dtype == "int16":
        return Format.int16(low, max(high, least_step * 2**15))
    stretch = max(least_step * levels / max(max(high, 0) - min(low, 0), 1e-30), 1)
    return Format.uint8(low * stretch, max(high * stretch, low * stretch + least_step * levels), levels)


def in_fp16(values: Array) -> Node:
    return const(np.where(np.abs(values) < FP16_SMALLEST, 0, values), dtype="float32").with_format(FP16)


def _on_fewer_steps(values: Array, stored: Format, levels: int) -> Array:
    """Every so many codes of int16, by a power of two."""
    step = np.float32(stored.scale * 2 ** (16 - levels.bit_length()))
    return np.asarray(np.minimum(np.rint(values / step), stored.limits[1] // step) * step)


def rounded_weights(layer: Node, x: Format | None, plan: LayerPlan) -> tuple[Node, Node]:
    """The layer's weights and bias, for an input in the format `x`."""
    _, weights, bias = layer.args
    if x is None:
        return const(weights.value), const(bias.value)
    if x.is_float:
        return in_fp16(weights.value), const(x.round(bias.value))
    stored = weight_format(weights.value, bias.value, x, plan.levels)
    rounded, offsets = const(weights.value).with_format(stored), bias.value.astype(np.float64)
    if x.dtype == "int16" and plan.levels in WIDE_LEVELS:
        rounded = const(_on_fewer_steps(weights.value, stored, plan.levels), stored)
    elif (
        plan.rounding_offsets
        and (learned := with_offsets(stored.encode(weights.value), plan.rounding_offsets)) is not None
    ):
        rounded = const(stored.round(stored.decode(learned)), stored)
    elif layer.is_a(ops.Conv2d) and any(plan.correlation):
        rounded = const(shaped_rounding(weights.value, stored, plan.correlation), stored)
    offsets -= correction_for(rounded.value, plan.corrections)
    step = x.scale * stored.scale
    return rounded, const(np.rint(offsets / step) * step)


def corrected(plan: LayerPlan, steps: Sequence[Node], means: Sequence[float]) -> LayerPlan:
    """`plan` with the corrections of a layer's bias, for these means of its input channels."""
    corrections = []
    for layer in {weights_key(step)[0]: step for step in steps}.values():
        rounded = rounded_weights(layer, plan.input.format, plan)[0].value
        corrections.append(packed_correction(rounded, response(rounded - layer.args[1].value, np.array(means), layer)))
    return replace(plan, corrections=tuple(corrections))


def keeps_its_numbers(layer: Node) -> bool:
    """Whether the source model quantized this layer itself."""
    return is_integer(layer.args[0].format) and is_integer(layer.args[1].format)
