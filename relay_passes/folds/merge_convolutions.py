"""Merge convolutions that read one input, so that it comes from DDR once.

    conv(x, v), conv(x, w)      become      the channels of conv(x, concat(v, w))

Their sums share a format, so only layers with weights of like size merge. Each keeps its own activation, and so its own
scale after that.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.analysis.channel_sets import is_float_layer
from tvm_vx.ir.builders.activations import clip_limits
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.choices import GIVEN, Choices, Form
from tvm_vx.ir.graph import Graph, Node, redirect
from tvm_vx.ir.relax.passes import GraphPass

_MOST_UNLIKE = 2.0


def _size(layer: Node) -> float:
    """Of its largest filter, which its results follow."""
    weights = layer.args[1].value
    return float(np.linalg.norm(weights.reshape(len(weights), -1), axis=1).max())


def _activation(graph: Graph, layer: Node) -> Node | None:
    users = graph.users[layer]
    return users[0] if graph.used_once(layer) and users and users[0].is_a(ops.Unary) and not users[0].format else None


def _families(graph: Graph) -> Iterator[list[Node]]:
    families: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.is_a(ops.Conv2d) and is_float_layer(node) and node.as_(ops.Conv2d).groups == 1 == node.shape[0]:
            after = _activation(graph, node)
            # Without an activation, a result is an output's part or goes into a sum, and needs a scale of its own.
            if after and not node.args[0].is_const:
                families[node.args[0], node.operator, node.args[1].shape[1:], after.operator].append(node)
    for family in families.values():
        largest = max(map(_size, family))
        if len(alike := [layer for layer in family if _size(layer) * _MOST_UNLIKE >= largest]) > 1:
            yield alike


def _merged(activations: Sequence[Node]) -> list[Node]:
    layers = [node.args[0] for node in activations]
    build, counts = Builder(layers[0].origin), [layer.shape[1] for layer in layers]
    weights, bias = (np.concatenate([layer.args[at].value for layer in layers]) for at in (1, 2))
    whole = build.op(layers[0].operator, layers[0].args[0], weights, bias)
    if clip_limits(activations[0]):  # It is free only next to its layer.
        return build.split(Builder(activations[0].origin).op(activations[0].operator, whole), 1, counts)
    return [
        Builder(node.origin).op(node.operator, part) for node, part in zip(activations, build.split(whole, 1, counts))
    ]


def merge_convolutions(graph: Graph, choices: Choices) -> Graph:
    replacements: dict[Node, Node] = {}
    for family in _families(graph):
        activations = [graph.users[layer][0] for layer in family]
        forms: dict[str, Form] = {GIVEN: partial(list, activations), "merged": partial(_merged, activations)}
        made = choices.cheapest("siblings", family[0], forms, family[0].args[:1])
        replacements |= {old: new for old, new in zip(activations, made) if new is not old}
    return redirect(graph, replacements)


def MergeConvolutions(choices: Choices) -> GraphPass:
    return GraphPass("MergeConvolutions", lambda graph: merge_convolutions(graph, choices), opt_level=2)
