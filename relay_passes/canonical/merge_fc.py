"""Merge dense layers that share their weights or their input.

    dense(a, W), dense(b, W)      becomes      the rows of dense(concat(a, b), W)
    dense(x, V), dense(x, W)      becomes      the columns of dense(x, concat(V, W))

The NPU reads the weights again for every call, and each call has a fixed cost.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.builders.activations import clip_limits
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.graph import Graph, Node, redirect
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.canonical.simplify import simplify
from tvm_vx.target.cost import rules


def _families(graph: Graph, key: Callable[[Node], Hashable]) -> list[list[Node]]:
    """Layers with as many layers before them cannot depend on each other."""
    depth: dict[Node, int] = {}
    families = defaultdict(list)
    for node in graph.nodes:
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.is_a(ops.Dense))
        if node.is_a(ops.Dense) and (kind := key(node)) is not None:
            families[depth[node], node.format, node.args[0].format, kind].append(node)
    return [family for family in families.values() if len(family) > 1]


def _merge_rows(graph: Graph) -> Graph:
    contents: dict[Node, bytes] = {}

    def key(layer: Node) -> Hashable:
        weights = layer.args[1]
        if weights not in contents:
            contents[weights] = weights.value.tobytes()
        return weights.shape, weights.format, contents[weights], layer.args[2].value.tobytes()

    replacements: dict[Node, Node] = {}
    for family in _families(graph, key):
        first = family[0]
        if rules.merging_rows_pays(len(family), first.args[1].size):
            build = Builder(first.origin)
            merged = build.like(first, build.concat([layer.args[0] for layer in family], 0), *first.args[1:])
            replacements |= dict(zip(family, build.split(merged, 0, [layer.shape[0] for layer in family])))
    return redirect(graph, replacements)


def _merge_columns(graph: Graph, by_row: bool) -> Graph:
    def key(layer: Node) -> Hashable:
        # One scale will serve all the weights, and a ReLU is free only when it is next to its layer.
        rectified = any(clip_limits(user) for user in graph.users[layer])
        if layer.shape[0] > 1 or rectified or layer.args[1].format:
            return None
        return layer.args[0]

    replacements: dict[Node, Node] = {}
    for family in _families(graph, key):
        peaks = [np.abs(layer.args[1].value).max() for layer in family]
        if by_row or max(peaks) <= 2 * min(peaks):
            build = Builder(family[0].origin)
            weights, bias = (const(np.concatenate([layer.args[at].value for layer in family])) for at in (1, 2))
            merged = build.like(family[0], family[0].args[0], weights, bias)
            replacements |= dict(zip(family, build.split(merged, 1, [layer.shape[1] for layer in family])))
    return redirect(graph, replacements)


def merge_fc(graph: Graph, by_row: bool = False) -> Graph:
    """With `by_row`, each row of weights will have its own scale."""
    return simplify(_merge_columns(graph if by_row else _merge_rows(graph), by_row))


def MergeFC(by_row: bool = False) -> GraphPass:
    return GraphPass("MergeFC", lambda graph: merge_fc(graph, by_row), opt_level=1)
