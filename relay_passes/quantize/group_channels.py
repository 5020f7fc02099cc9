"""Run channels of unlike range as separate layers, so that each group gets number formats of its own.

    next(silu(depthwise(silu(conv(x)))))      becomes      next'(concat(the same for each group of channels))

This is for activations such as Swish and ReLU6, across which `Balance` cannot move a scale. Each group's channels
come to lie side by side, and the layers around take up the new order in their weights. Where reading the input
again for each group is dear, the first layer stays whole.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.channel_sets import ChannelSet, channel_sets, is_depthwise, is_float_layer, moves_pixels
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.weights import with_weights
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.quantization.plan import names


@dataclass(frozen=True)
class Chain:
    """A convolution, and the activations and depthwise layers that alone read it in turn."""

    nodes: list[Node]
    around: ChannelSet


def _is_float_depthwise(node: Node) -> bool:
    return is_depthwise(node) and is_float_layer(node)


def _channelwise_operands(node: Node) -> Sequence[Node]:
    if node.is_a(ops.Elementwise):
        return [arg for arg in node.args if not arg.is_const]
    return node.args[:1] if moves_pixels(node) or _is_float_depthwise(node) else ()


def _chain_from(graph: Graph, layer: Node) -> list[Node]:
    nodes = [layer]
    while graph.used_once(nodes[-1]) and ((user := graph.users[nodes[-1]][0]).is_a(ops.Unary) or is_depthwise(user)):
        nodes.append(user)
    return nodes


def chains(graph: Graph) -> dict[str, Chain]:
    """By the name of the convolution, one for each set of channels that can change its order."""
    named, found = names(graph), {}
    for each in channel_sets(graph, _channelwise_operands):
        layers, first = (*each.makers, *each.readers), each.makers[0]
        if first.is_a(ops.Conv2d) and first.shape[0] == 1 and {one.as_(ops.Windowed).groups for one in layers} == {1}:
            found[named[first]] = Chain(_chain_from(graph, first), each)
    return found


def _picked(node: Node, x: Node, channels: Array) -> Node:
    """Some of a layer's output channels."""
    _, weights, bias = node.args
    operator = replace(node.as_(ops.Conv2d), groups=len(channels)) if is_depthwise(node) else node.operator
    return Builder(node.origin).op(operator, x, const(weights.value[channels]), const(bias.value[channels]))


def _reordered(graph: Graph, orders: Sequence[tuple[ChannelSet, Array]]) -> Graph:
    made = {node: order for each, order in orders for node in each.tensors}
    read = {node: order for each, order in orders for node in each.readers}

    def rule(node: Node, old: Node) -> Node | None:
        if old in read:
            node = with_weights(node, node.args[1].value[:, read[old]], node.args[2].value)
        if old in made and node.is_a(ops.Weighted):
            return _picked(node, node.args[0], made[old])
        if old in made and node.is_a(ops.Elementwise):
            follows = [arg.is_const and arg.shape[1] > 1 for arg in node.args]
            return node.with_args(*(const(x.value[:, made[old]]) if f else x for x, f in zip(node.args, follows)))
        return node

    return graph.rewrite(rule)


def group_channels(graph: Graph, groups: Mapping[str, Sequence[int]], whole_layers: Collection[str] = ()) -> Graph:
    """`groups` gives the group of each channel, for chains by their names. The first layers of some stay whole."""
    orders = [(each.around, np.argsort(groups[n], kind="stable")) for n, each in chains(graph).items() if n in groups]
    graph = _reordered(graph, orders)
    ends = {
        each.nodes[-1]: (len(each.nodes) - (name in whole_layers), groups[name])
        for name, each in chains(graph).items()
        if name in groups
    }

    def rule(node: Node, old: Node) -> Node | None:
        if old not in ends:
            return None
        (length, labels), links, parts = ends[old], [node], []
        while len(links) < length:
            links.insert(0, links[0].args[0])
        for label in np.unique(labels):
            x, channels = links[0].args[0], np.flatnonzero(np.sort(labels) == label)
            if not links[0].is_a(ops.Weighted) or is_depthwise(links[0]):
                x = Builder(x.origin).role(f"group {label}").slice(x, 1, channels[0], channels[-1] + 1)
            for link in links:
                link = replace(link, origin=replace(link.origin, role=f"{link.origin.role} group {label}".strip()))
                x = _picked(link, x, channels) if link.is_a(ops.Weighted) else Builder(link.origin).like(link, x)
            parts.append(x)
        return Builder(node.origin).concat(parts, 1)

    return graph.rewrite(rule)


def GroupChannels(groups: Mapping[str, Sequence[int]], whole_layers: Collection[str] = ()) -> GraphPass:
    return GraphPass(
        "GroupChannels", lambda graph: group_channels(graph, groups, whole_layers) if groups else graph, opt_level=1
    )
