"""Run a layer that has a scale for each channel as a few layers with one scale each, which stay on the NN engine.

    next(conv(x, w[a scale for each channel]))      becomes      next'(concat(conv(x, w[like channels]), ...))

Channels of like scale first come to lie side by side, and the layers around take up the new order in their weights.
Every activation keeps its format. A part's weights lose theirs, unless they shared a scale, and a plan rounds them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.channel_sets import ChannelSet, channel_sets, is_depthwise, moves_pixels
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.weights import rearranged
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.quantization.plan import names
from tvm_vx.relay_passes.canonical.simplify import simplify
from tvm_vx.relay_passes.quantize.lower_per_channel import is_per_channel


def can_be_parted(layer: Node) -> bool:
    return is_per_channel(layer) and (layer.as_(ops.Windowed).groups == 1 or is_depthwise(layer))


def _mixes_all_channels(node: Node) -> bool:
    return node.is_a(ops.Weighted) and node.as_(ops.Windowed).groups == 1 and node.origin.step is None


def _channelwise_operands(node: Node) -> Sequence[Node]:
    if node.format and node.format.axis is not None:
        return ()
    if node.is_a(ops.Elementwise) and not node.is_a(ops.Cast):
        return [arg for arg in node.args if not arg.is_const]
    return node.args[:1] if moves_pixels(node) or is_depthwise(node) else ()


def movable_sets(graph: Graph) -> dict[str, ChannelSet]:
    """The channels that can change their order, by the name of the first layer that makes them."""
    named = names(graph)
    return {named[x.makers[0]]: x for x in channel_sets(graph, _channelwise_operands, _mixes_all_channels)}


def orders_by_source(graph: Graph, orders: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    sets = ((each, orders[name]) for name, each in movable_sets(graph).items() if name in orders)
    return {node.origin.source: order for each, order in sets for node in each.tensors}


def _picked(layer: Node, x: Node, channels: Array) -> Node:
    """Some of a layer's output channels."""
    _, weights, bias = layer.args
    operator = replace(layer.as_(ops.Conv2d), groups=len(channels)) if is_depthwise(layer) else layer.operator
    filters = rearranged(weights, weights.value[channels], channels)
    return Builder(layer.origin).like(layer, x, filters, const(bias.value[channels]), operator=operator)


def _reordered(graph: Graph, orders: Mapping[str, Sequence[int]]) -> Graph:
    sets = [(each, np.array(orders[name])) for name, each in movable_sets(graph).items() if name in orders]
    made = {node: order for each, order in sets for node in each.tensors}
    read = {node: order for each, order in sets for node in each.readers}

    def rule(node: Node, old: Node) -> Node | None:
        if old in read:
            x, weights, bias = node.args
            node = node.with_args(x, rearranged(weights, weights.value[:, read[old]]), bias)
        if old in made and node.is_a(ops.Weighted):
            return _picked(node, node.args[0], made[old])
        if old in made and node.is_a(ops.Elementwise):
            build = Builder(node.origin)
            return node.with_args(
                *(build.take(x, made[old], 1) if x.is_const and x.shape[1] > 1 else x for x in node.args)
            )
        return node

    return graph.rewrite(rule)


def _parted(layer: Node, lengths: Sequence[int]) -> Node:
    parts = []
    for number, channels in enumerate(np.split(np.arange(layer.shape[1]), np.cumsum(lengths)[:-1])):
        origin = (
            replace(layer.origin, role=f"{layer.origin.role} part {number}".strip()) if lengths[1:] else layer.origin
        )
        x = Builder(origin).slice(layer.args[0], 1, channels[0], channels[-1] + 1) if is_depthwise(layer) else None
        part = _picked(replace(layer, origin=origin), x or layer.args[0], channels)
        x, weights, bias = part.args
        parts.append(part.with_args(x, const(weights.value), bias) if is_per_channel(part) else part)
    return Builder(layer.origin).concat(parts, 1)


def part_by_scale(graph: Graph, orders: Mapping[str, Sequence[int]], runs: Mapping[str, Sequence[int]]) -> Graph:
    """`runs` gives, for layers by their names, how many channels each part has."""
    graph = _reordered(graph, orders)
    named = names(graph)
    return simplify(
        graph.rewrite(lambda node, old: _parted(node, runs[named[old]]) if named.get(old) in runs else None)
    )


def PartByScale(orders: Mapping[str, Sequence[int]], runs: Mapping[str, Sequence[int]]) -> GraphPass:
    return GraphPass("PartByScale", lambda graph: part_by_scale(graph, orders, runs) if runs else graph)
