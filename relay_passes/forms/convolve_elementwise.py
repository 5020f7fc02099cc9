"""Give elementwise work on 8-bit images to the NN engine, where it does not end a chain of layers in SRAM.

    conv(minimum(x, c), w)      becomes      conv(relu(c - x), -w) + the response of w to c
    gain * x + offset           becomes      a depthwise 1x1 convolution

`c` has a value for each channel, as a ReLU6 has once its layers are equalized. No code changes.
"""

from dataclasses import replace

import numpy as np

from tvm_vx.formats import Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.weights import response
from tvm_vx.ir.choices import Choices
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass

_ON_THE_NN = "convolution"
_LARGEST_BIAS = 2**30


def _codes_of(node: Node) -> Format | None:
    stored = node.format
    return stored if stored and stored.dtype == "uint8" and stored.axis is None else None


def _depthwise(node: Node, x: Node, gain: float, offsets: Array, result: Format) -> Node:
    """The gain is the largest code of its format, so that the bias has fine steps."""
    stored = Format.of("uint8", abs(gain) / 255, 255 * (gain < 0))
    weights = const(stored.round(np.full((x.shape[1], 1, 1, 1), gain, np.float32)), stored)
    return Builder(node.origin).op(ops.Conv2d(groups=x.shape[1]), x, weights, const(offsets)).with_format(result)


def _linear(node: Node, choices: Choices) -> Node | None:
    (x,), line = node.args, node.as_(ops.Linear)
    if not ((read := _codes_of(x)) and (written := _codes_of(node))) or not line.gain:
        return None
    step = read.scale * abs(line.gain) / 255
    if abs(line.offset) > _LARGEST_BIAS * step:
        return None
    offsets = np.full(x.shape[1], round(line.offset / step) * step)
    return choices.either("affine", node, _ON_THE_NN, lambda: _depthwise(node, x, line.gain, offsets, written), [x])


def _limits(clamp: Node) -> tuple[Node, Array] | None:
    """The image that a minimum clamps, and each channel's limit on its grid."""
    x, limits = sorted(clamp.args, key=lambda arg: arg.is_const)
    stored = _codes_of(x)
    if not (stored and stored == clamp.format and limits.is_const and limits.shape == (1, x.shape[1], 1, 1)):
        return None
    return x, stored.round(limits.value.ravel())


def _after_shortfall(layer: Node, x: Node, limits: Array) -> Node:
    """The layer reads by how much each value falls short of its limit."""
    (clamp, weights, bias), stored = layer.args, layer.args[1].format
    assert stored is not None and x.format is not None
    clamp = replace(clamp, origin=replace(clamp.origin, role="shortfall"))
    shortfall = _depthwise(clamp, x, -1, limits, replace(x.format, zero_points=(0,)))
    negated = const(-weights.value, replace(stored, zero_points=(255 - stored.zero_point,)))
    return layer.with_args(shortfall, negated, const(bias.value + response(weights.value, limits, layer)))


def _clamp(graph: Graph, layer: Node, old: Node, choices: Choices) -> Node | None:
    is_plain = _codes_of(layer.args[1]) and not any(layer.as_(ops.Conv2d).padding) and graph.used_once(old.args[0])
    if not is_plain or not layer.args[0].is_a(ops.Minimum) or not (found := _limits(layer.args[0])):
        return None
    return choices.either("clamp", layer, _ON_THE_NN, lambda: _after_shortfall(layer, *found), found[:1])


def convolve_elementwise(graph: Graph, choices: Choices) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        if node.rank != 4 or node.shape[0] > 1 or node.origin.step is not None:
            return None
        if node.is_a(ops.Linear):
            return _linear(node, choices)
        return _clamp(graph, node, old, choices) if node.is_a(ops.Conv2d) else None

    return graph.rewrite(rule)


def ConvolveElementwise(choices: Choices) -> GraphPass:
    return GraphPass("ConvolveElementwise", lambda graph: convolve_elementwise(graph, choices), opt_level=2)
