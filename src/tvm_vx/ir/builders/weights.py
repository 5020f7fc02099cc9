"""Changing the weights of a dense layer or a convolution."""

from dataclasses import replace

import numpy as np

from tvm_vx.formats import Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import const
from tvm_vx.ir.graph import Node


def along_outputs(values: Array, weights: Node) -> Array:
    return np.reshape(values, (-1, *[1] * (weights.rank - 1)))


def along_inputs(values: Array, layer: Node) -> Array:
    """One value for each input channel, shaped to broadcast over the layer's weights."""
    weights, groups = layer.args[1], layer.as_(ops.Windowed).groups
    by_output = np.repeat(np.reshape(values, (groups, -1)), weights.shape[0] // groups, axis=0)
    return by_output.reshape(*weights.shape[:2], *[1] * (weights.rank - 2))


def _live_taps(layer: Node) -> Array:
    """Whether each tap of a convolution ever meets a pixel. On a small image, some meet only padding."""
    conv, along = layer.as_(ops.Conv2d), []
    for axis, taps in enumerate(layer.args[1].shape[2:]):
        starts = np.arange(layer.shape[2 + axis]) * conv.strides[axis] - conv.padding[axis]
        places = starts + np.arange(taps)[:, None] * conv.dilation[axis]
        along.append(((places >= 0) & (places < layer.args[0].shape[2 + axis])).any(1))
    return np.outer(along[0], along[1])


def response(weights: Array, inputs: Array, layer: Node) -> Array:
    """What weights in the layer's shape add to each output channel, on average, for constant input channels.

    A tap that meets padding only at the borders counts whole.
    """
    live = weights * _live_taps(layer) if layer.is_a(ops.Conv2d) else weights
    total = (live * along_inputs(inputs, layer)).reshape(len(weights), -1).sum(1, dtype=np.float64)
    return np.asarray(total / np.prod(layer.as_(ops.Windowed).strides) if layer.is_a(ops.Conv2dTranspose) else total)


def largest_sum(layer: Node, given: Format) -> float:
    """The most that a layer can give for an input in this format."""
    _, weights, bias = layer.args
    sums = np.abs(weights.value).reshape(bias.size, -1).sum(1, dtype=np.float64) * max(map(abs, given.limits))
    return float((sums + np.abs(bias.value)).max())


def amplified(weights: Node, gain: float) -> Node:
    """The same codes, under scales that are `gain` times as large."""
    stored = weights.format and replace(weights.format, scales=tuple(scale * gain for scale in weights.format.scales))
    return const(weights.value * gain, stored)


def with_weights(layer: Node, weights: Array, bias: Array) -> Node:
    return layer.with_args(layer.args[0], const(weights, dtype="float32"), const(bias, dtype="float32"))


def scale_outputs(layer: Node, gain: Array, offset: Array | float = 0.0) -> Node:
    _, weights, bias = layer.args
    return with_weights(layer, weights.value * along_outputs(gain, weights), bias.value * gain + offset)


def rearranged(weights: Node, values: Array, rows: Array | None = None) -> Node:
    """Weights that hold only the old values and zeros. `rows` names the old output channel of each new one."""
    number_format = weights.format
    if number_format and number_format.axis is not None:
        picked = slice(None) if rows is None else rows
        scales, zero_points = np.array(number_format.scales)[picked], np.array(number_format.zero_points)[picked]
        number_format = Format.of(number_format.dtype, scales, zero_points, 0) if number_format.axis == 0 else None
    return const(values, number_format, "float32")
