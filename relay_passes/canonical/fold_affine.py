"""Fold what surrounds a layer into its weights, bias and padding.

conv(x) * gain + offset    ->  conv(x)        batch norm is this, after import
conv(x * gain + offset)    ->  conv(x)        the offset only where there is no padding
conv(pad(x))               ->  conv(x)
dense(transpose(x))        ->  dense(x)       and transpose(dense(x)), within each row
"""

from dataclasses import replace

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.views import View
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.weights import along_inputs, rearranged, response, scale_outputs, with_weights
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.canonical.simplify import simplify


def _affine(node: Node) -> tuple[int, Array | float, Array | float] | None:
    """For `gain * x + offset` with constant terms: the position of x, the gain and the offset."""
    if isinstance(node.operator, ops.Linear):
        return 0, node.operator.gain, node.operator.offset
    if not node.is_a(ops.Add, ops.Subtract, ops.Multiply, ops.Divide) or not node.is_real:
        return None
    at = int(node.args[0].is_const)
    if not (other := node.args[1 - at]).is_const or node.args[at].shape != node.shape:
        return None
    if not np.isfinite(value := other.value).all() or (node.is_a(ops.Divide) and (at or not value.all())):
        return None
    match node.operator:
        case ops.Add():
            return at, 1.0, value
        case ops.Subtract():
            return (at, -1.0, value) if at else (at, 1.0, -value)
    return at, 1 / value if node.is_a(ops.Divide) else value, 0.0


def _by_channel(values: Array) -> Array | None:
    """The value of each channel, if it is the same all over the channel."""
    first = values[(slice(1), slice(None), *[slice(1)] * (values.ndim - 2))]
    return first.ravel() if (values == first).all() else None


def _is_private(graph: Graph, view: View) -> bool:
    return all(graph.used_once(node) for node in (view.source, *view.chain))


def _after_layer(node: Node, old: Node, graph: Graph) -> Node | None:
    if not (terms := _affine(node)):
        return None
    view = View.of(node.args[terms[0]])
    layer = view.source
    if not layer.is_a(ops.Weighted) or layer.format or not _is_private(graph, View.of(old.args[terms[0]])):
        return None
    gain, offset = (_by_channel(view.undo(np.broadcast_to(term, node.shape))) for term in terms[1:])
    if gain is None or offset is None:
        return None
    if (gain == 1).all():
        folded = layer.with_args(*layer.args[:2], const(layer.args[2].value + offset, dtype="float32"))
    elif layer.args[0].format:
        return None
    else:
        folded = scale_outputs(layer, gain, offset)
    return view.replay(folded.with_format(node.format))


def _before_layer(layer: Node) -> Node | None:
    x, weights, bias = layer.args
    view = View.of(x)
    if x.format or weights.format or not (terms := _affine(view.source)):
        return None
    spread = (view.replay(const(np.broadcast_to(term, view.source.shape), dtype="float32")) for term in terms[1:])
    gain, offset = (_by_channel(each.value) for each in spread)
    borders_differ = layer.is_a(ops.Conv2dTranspose) or any(layer.as_(ops.Windowed).padding)
    if gain is None or offset is None or (offset.any() and borders_differ):
        return None
    # One weight scale serves all channels, so very unequal gains are better left on the activations.
    if np.abs(gain).max() > 4 * np.abs(gain).min():
        return None
    shifted = bias.value + response(weights.value, offset, layer)
    folded = with_weights(layer, weights.value * along_inputs(gain, layer), shifted)
    return folded.with_args(view.replay(view.source.args[terms[0]]), *folded.args[1:])


def _padded(layer: Node) -> Node | None:
    view = View.of(layer.args[0])
    pad = view.source
    if (
        not layer.is_a(ops.Conv2d)
        or not pad.is_a(ops.Pad)
        or pad.as_(ops.Pad).fill
        or view.moves_data
        or pad.format != pad.args[0].format
    ):
        return None
    before, after = list(pad.as_(ops.Pad).before), list(pad.as_(ops.Pad).after)
    if pad.rank == 3 and layer.args[0].shape == (*pad.shape[:2], 1, pad.shape[2]):
        before[2:2], after[2:2] = [0], [0]
    elif view.chain:
        return None
    if any(before[:2] + after[:2]):
        return None
    build = Builder(layer.origin)
    x = build.reshape(pad.args[0], np.subtract(layer.args[0].shape, np.add(before, after)).tolist())
    conv = layer.as_(ops.Conv2d)
    padded = replace(conv, padding=np.add(conv.padding, before[2:] + after[2:]).tolist())
    return build.like(layer, x, *layer.args[1:], operator=padded)


def _row_order(view: View, rows: int) -> Array | None:
    """Where each element of a row comes from, if the view shuffles all rows alike and mixes none."""
    if not view.moves_data or view.source.size > 1 << 22:
        return None
    places = view.replay(const(np.arange(view.source.size).reshape(view.source.shape))).value.reshape(rows, -1)
    within = places - np.arange(rows)[:, None] * places.shape[1]
    return within[0] if (within == within[0]).all() and within.max() < places.shape[1] else None


def _shuffled_inputs(layer: Node) -> Node | None:
    x, weights, bias = layer.args
    if not layer.is_a(ops.Dense) or (order := _row_order(view := View.of(x), x.shape[0])) is None:
        return None
    columns = rearranged(weights, weights.value[:, np.argsort(order)])
    return layer.with_args(Builder(layer.origin).reshape(view.source, x.shape), columns, bias)


def _shuffled_outputs(node: Node, old: Node, graph: Graph) -> Node | None:
    layer = (view := View.of(node)).source
    if not layer.is_a(ops.Dense) or not _is_private(graph, replace(View.of(old), chain=View.of(old).chain[:-1])):
        return None
    if (order := _row_order(view, layer.shape[0])) is None:
        return None
    x, weights, bias = layer.args
    shuffled = layer.with_args(x, rearranged(weights, weights.value[order], order), const(bias.value[order]))
    return Builder(node.origin).reshape(shuffled, node.shape)


def _fold_once(graph: Graph, into_inputs: bool) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        if node.is_a(ops.Weighted):
            return _padded(node) or _shuffled_inputs(node) or (_before_layer(node) if into_inputs else None)
        return _shuffled_outputs(node, old, graph) if node.is_a(ops.Rearrangement) else _after_layer(node, old, graph)

    return graph.rewrite(rule)


def fold_affine(graph: Graph) -> Graph:
    """Between two layers, a scale goes to the first, where it is sure to fit."""
    graph = graph.until_stable(lambda each: _fold_once(each, into_inputs=False))
    return simplify(graph.until_stable(lambda each: _fold_once(each, into_inputs=True)))


def FoldAffine() -> GraphPass:
    return GraphPass("FoldAffine", fold_affine)
