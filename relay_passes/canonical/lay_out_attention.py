"""Spell attention out with the tokens innermost, which is how convolutions make and take them.

    attention(dense(x), dense(x), dense(x))      becomes      q, k, v = the parts of one dense(x)
                                                              v @ softmax(transpose(k) @ q), along the keys

Only the keys are then transposed, and the scale goes into the weights.
"""

import math

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.analysis.views import View
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.canonical.fold_affine import fold_affine
from tvm_vx.relay_passes.canonical.simplify import simplify


def _is_a_private_layer(view: View, graph: Graph) -> bool:
    layer = view.source
    is_float = layer.is_a(ops.Dense) and not (layer.format or layer.args[1].format)
    return is_float and all(map(graph.used_once, (layer, *view.chain))) and bool(layer.args[1].value.any())


def _from_one_layer(node: Node, old: Node, graph: Graph) -> tuple[list[Node], float] | None:
    """Queries, keys and values of like size, and the gain that the values have got."""
    views, scale = [View.of(arg) for arg in node.args[:3]], node.as_(ops.Attention).scale
    layers = [view.source for view in views]
    if not all(_is_a_private_layer(View.of(arg), graph) for arg in old.args[:3]) or scale <= 0:
        return None
    if len({layer.args[0] for layer in layers}) > 1 or len(set(layers)) < len(layers):
        return None
    sizes = np.array([layer.args[1].value.std() for layer in layers], np.float64)
    gains, build = math.sqrt(sizes[0] * sizes[1] * scale) / sizes, Builder(layers[0].origin).role("qkv")
    if not np.isfinite(gains).all():
        return None
    terms = (
        const(np.concatenate([layer.args[at].value * gain for layer, gain in zip(layers, gains)])) for at in (1, 2)
    )
    parts = build.split(build.op(ops.Dense(), layers[0].args[0], *terms), 1, [layer.shape[1] for layer in layers])
    return [view.replay(part) for view, part in zip(views, parts)], float(gains[2])


def _spelled_out(node: Node, old: Node, graph: Graph) -> Node:
    build = Builder(node.origin)
    scaled = [build.role("queries").linear(node.args[0], node.as_(ops.Attention).scale), *node.args[1:3]]
    operands, gain = _from_one_layer(node, old, graph) or (scaled, 1.0)
    queries, keys, values, *mask = (build.role("turned").move_axis(each, 1, 2) for each in (*operands, *node.args[3:]))
    scores = build.role("scores").op(ops.Matmul(), keys, queries)
    weights = build.op(ops.Softmax(1), build.add(scores, *mask) if mask else scores)
    result = build.linear(build.move_axis(build.op(ops.Matmul(), values, weights), 1, 2), 1 / gain)
    return build.rounded(result, node.format)


def lay_out_attention(graph: Graph) -> Graph:
    spelled = graph.rewrite(lambda node, old: _spelled_out(node, old, graph) if node.is_a(ops.Attention) else None)
    return graph if spelled is graph else fold_affine(simplify(spelled))


def LayOutAttention() -> GraphPass:
    return GraphPass("LayOutAttention", lay_out_attention)
