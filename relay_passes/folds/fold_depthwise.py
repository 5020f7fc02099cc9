"""Fold a depthwise layer with no activation into the 1x1 convolution after it, and a shortcut into a convolution.

    conv1x1(depthwise(x))      becomes      conv(x)
    x + conv(x)                becomes      conv(x), with ones added to the middle of its kernel

There are more products and one image fewer, which pays while the channels are few.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.analysis.channel_sets import is_depthwise, is_float_layer, is_pointwise
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.choices import Choices
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass


def _as_one(pointwise: Node) -> Node:
    depthwise, mixing, bias = pointwise.args
    (x, taps, offsets), matrix = depthwise.args, mixing.value[:, :, 0, 0]
    conv = replace(depthwise.as_(ops.Conv2d), groups=1)
    weights = mixing.value * taps.value.swapaxes(0, 1)
    return Builder(pointwise.origin).op(conv, x, weights, bias.value + matrix @ offsets.value)


def _own_tap(layer: Node) -> tuple[int, ...] | None:
    """The tap that reads the pixel which it writes."""
    conv = layer.as_(ops.Conv2d)
    taps, misses = np.divmod(conv.padding[:2], conv.dilation)
    is_inside = (taps >= 0).all() and (taps < layer.args[1].shape[2:]).all() and not misses.any()
    keeps_pixels = max(conv.strides) == 1 and layer.shape == layer.args[0].shape
    return tuple(taps) if is_inside and keeps_pixels and (conv.groups == 1 or is_depthwise(layer)) else None


def _with_shortcut(total: Node, layer: Node, tap: tuple[int, ...]) -> Node:
    x, weights, bias = layer.args
    more, channels = weights.value.copy(), np.arange(x.shape[1])
    more[channels, channels % more.shape[1], *tap] += 1
    return Builder(total.origin).op(layer.operator, x, more, bias)


def _pairs(graph: Graph, choices: Choices) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        if not (is_pointwise(node) and is_float_layer(node) and graph.used_once(old.args[0])):
            return None
        before = node.args[0]
        if not (is_depthwise(before) and is_float_layer(before)):
            return None
        return choices.either("depthwise", node, "folded", partial(_as_one, node), before.args[:1])

    return graph.rewrite(rule)


def _shortcuts(graph: Graph, choices: Choices) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        for at in (0, 1) if node.is_a(ops.Add) and not node.format else ():
            x, layer = node.args[at], node.args[1 - at]
            is_plain = layer.is_a(ops.Conv2d) and is_float_layer(layer) and graph.used_once(old.args[1 - at])
            if is_plain and layer.args[0] is x and (tap := _own_tap(layer)):
                return choices.either("depthwise", node, "folded", partial(_with_shortcut, node, layer, tap), [x])
        return None

    return graph.rewrite(rule)


def fold_depthwise(graph: Graph, choices: Choices) -> Graph:
    return _shortcuts(_pairs(graph, choices), choices)


def FoldDepthwise(choices: Choices) -> GraphPass:
    return GraphPass("FoldDepthwise", lambda graph: fold_depthwise(graph, choices), opt_level=2)
