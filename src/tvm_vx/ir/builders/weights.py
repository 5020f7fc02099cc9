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


def _tap_shares(layer: Node) -> Array:
    """For each tap of the kernel, the share of the layer's results to which it adds a pixel, and not padding."""
    if layer.is_a(ops.Dense):
        return np.ones(())
    window, along = layer.as_(ops.Windowed), []
    # A transposed convolution's taps go from its input to its result.
    walked, met = (layer.args[0], layer) if layer.is_a(ops.Conv2dTranspose) else (layer, layer.args[0])
    for axis, taps in enumerate(layer.args[1].shape[2:]):
        starts = np.arange(walked.shape[2 + axis]) * window.strides[axis] - window.padding[axis]
        places = starts + np.arange(taps)[:, None] * window.dilation[axis]
        along.append(((places >= 0) & (places < met.shape[2 + axis])).sum(1) / layer.shape[2 + axis])
    return np.outer(*along)


def response(weights: Array, inputs: Array, layer: Node) -> Array:
    """What weights in the layer's shape add to each output channel, on average, for constant input channels."""
    added = weights * along_inputs(inputs, layer) * _tap_shares(layer)
    return np.asarray(added.reshape(len(weights), -1).sum(1))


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
