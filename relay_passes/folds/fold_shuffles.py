"""Fold channel shuffles into the weights of the layers around them, as in ShuffleNet.

    conv(half(shuffle(concat(a, b))))      becomes      conv'(concat(a part of a', a part of b'))

Each channel is followed from the layer that makes it to those that read it. A maker's channels are sorted by their
readers, so that each reader takes a few runs of them, and has its weights in that order.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.analysis.channel_sets import is_depthwise, is_float_layer
from tvm_vx.ir.analysis.places import only_moves
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.choices import GIVEN, Choices, Form
from tvm_vx.ir.graph import Graph, Node, redirect
from tvm_vx.ir.relax.passes import GraphPass

Channel = tuple[Node, int]
"""A tensor, and a channel of it."""


def _shuffled(node: Node) -> tuple[Node, list[int]] | None:
    """The image whose channels a reshape, a transpose and a reshape reorder, and their new order."""
    if not (node.is_a(ops.Reshape) and node.rank == 4 and node.args[0].is_a(ops.Transpose)):
        return None
    turn = node.args[0]
    if not turn.args[0].is_a(ops.Reshape) or (x := turn.args[0].args[0]).shape != node.shape or x.shape[0] > 1:
        return None
    places = turn.operator.evaluate([np.arange(x.size).reshape(turn.args[0].shape)]).reshape(x.shape[1], -1)
    order = places[:, 0] // places.shape[1]
    moves_planes = (places == np.arange(x.size).reshape(places.shape)[order]).all()
    return (x, order.tolist()) if moves_planes and not (node.format or x.format) else None


def _routes(graph: Graph) -> tuple[dict[Node, list[Channel]], set[Node]]:
    """Where each channel of a moved image comes from, and the images that have been through a shuffle."""
    routes, mixed = dict[Node, list[Channel]](), set[Node]()

    def of(x: Node) -> list[Channel]:
        return routes.get(x) or [(x, channel) for channel in range(x.shape[1])]

    for node in graph.nodes:
        if node.rank != 4 or not node.is_real or not only_moves(node):
            continue
        if found := _shuffled(node):
            given = of(found[0])
            routes[node] = [given[at] for at in found[1]]
        elif node.operator == ops.Concat(1):
            routes[node] = [channel for part in node.args for channel in of(part)]
        elif node.is_a(ops.Slice) and node.shape[2:] == node.args[0].shape[2:] and node.args[0].shape[0] == 1:
            given = of(node.args[0])
            routes[node] = [given[at] for at in node.as_(ops.Slice).ranges[1]]
        if found or (node in routes and not mixed.isdisjoint(node.args)):
            mixed.add(node)
    return routes, mixed


def _is_a_full_layer(node: Node) -> bool:
    return node.is_a(ops.Conv2d) and is_float_layer(node) and node.as_(ops.Conv2d).groups == 1


def _chain_to_a_layer(graph: Graph, reader: Node) -> list[Node] | None:
    """Through operators that keep channels apart, up to the full convolution that takes them in any order."""
    chain = [reader]
    while not _is_a_full_layer(last := chain[-1]):
        keeps_apart = (last.is_a(ops.Unary) and not last.format) or (is_depthwise(last) and is_float_layer(last))
        if not (keeps_apart and graph.used_once(last) and graph.users[last]):
            return None
        chain.append(graph.users[last][0])
    return chain


def _in_order(chain: Sequence[Node], x: Node, order: Sequence[int]) -> Node:
    """The chain on `x`, which has its channels in this order."""
    for node in chain:
        if is_depthwise(node):
            x = node.with_args(x, *(const(each.value[order]) for each in node.args[1:]))
        elif node.is_a(ops.Conv2d):
            x = node.with_args(x, const(node.args[1].value[:, order]), node.args[2])
        else:
            x = node.with_args(x)
    return x


def _runs(places: Sequence[tuple[int, int]]) -> Iterator[tuple[int, range]]:
    """Of neighbouring channels of one source."""
    for (source, _), run in itertools.groupby(enumerate(places), lambda each: (each[1][0], each[1][1] - each[0])):
        channels = [channel for _, (_, channel) in run]
        yield source, range(channels[0], channels[-1] + 1)


def _maker(source: Node) -> Node:
    return source.args[0] if source.is_a(ops.Unary) else source


def _sorted(source: Node, layer: Node, order: Sequence[int]) -> Node:
    made = layer.with_args(layer.args[0], *(const(each.value[order]) for each in layer.args[1:]))
    return source.with_args(made) if source.is_a(ops.Unary) else made


def _without_shuffles(graph: Graph, routes: dict[Node, list[Channel]], chains: list[list[Node]]) -> Graph:
    readers: dict[Node, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for at, chain in enumerate(chains):
        for source, channel in routes[chain[0].args[0]]:
            readers[source][channel].append(at)
    orders = {
        source: sorted(range(source.shape[1]), key=by_channel.__getitem__)
        for source, by_channel in readers.items()
        if _is_a_full_layer(_maker(source)) and all(user in routes for user in graph.users[source])
    }
    homes = {(source, channel): at for source, order in orders.items() for at, channel in enumerate(order)}
    by_end, ends, makers = {chain[-1]: chain for chain in chains}, dict[Node, Node](), dict[int, Node]()
    for node in graph.nodes:
        if chain := by_end.get(node, []):
            given = routes[chain[0].args[0]]
            places = [(graph.position(source), homes.get((source, channel), channel)) for source, channel in given]
            build = Builder(chain[0].args[0].origin)
            parts = [build.slice(makers[source], 1, run.start, run.stop) for source, run in _runs(sorted(places))]
            ends[node] = _in_order(chain, build.concat(parts, 1), sorted(range(len(places)), key=places.__getitem__))
        if node in readers:
            layer = ends.get(_maker(node), _maker(node))
            makers[graph.position(node)] = _sorted(node, layer, orders[node]) if node in orders else node
    return redirect(graph, ends)


def fold_shuffles(graph: Graph, choices: Choices) -> Graph:
    routes, mixed = _routes(graph)
    images = [node for node in graph.nodes if node in mixed]
    inner = {link for node in images if _shuffled(node) for link in (node.args[0], node.args[0].args[0])}
    readers = [user for node in images for user in graph.users[node] if user not in routes and user not in inner]
    chains = [chain for reader in dict.fromkeys(readers) if (chain := _chain_to_a_layer(graph, reader))]
    if not chains:
        return graph
    forms: dict[str, Form] = {
        GIVEN: lambda: graph.outputs,
        "folded": lambda: _without_shuffles(graph, routes, chains).outputs,
    }
    return Graph(graph.inputs, tuple(choices.cheapest("shuffle", images[0], forms, graph.inputs)))


def FoldShuffles(choices: Choices) -> GraphPass:
    return GraphPass("FoldShuffles", lambda graph: fold_shuffles(graph, choices), opt_level=2)
