"""Move transposes towards the outputs, where they meet and cancel.

    conv(T(relu(U(conv(x)))))      becomes      conv(relu(conv(x)))         where U undoes T

Importers put a transpose on each side of every NHWC layer; this is what leaves a model in NCHW. A format
travels with its node, so quantize and dequantize are no obstacle.
"""

from collections.abc import Sequence

from tvm_vx.ir import ops
from tvm_vx.ir.analysis.copies import copies, copy_cost
from tvm_vx.ir.analysis.views import View, shortened
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.canonical.simplify import simplify

_NEUTRAL = (ops.Elementwise, ops.Movement, ops.Reduction, ops.Softmax)


def _before_transpose(node: Node, axes: Sequence[int]) -> Node | None:
    """`node` computed in the layout that a transpose by `axes` starts from."""
    if (operator := node.operator.before_transpose(axes)) is None:
        return None
    moved, inverse = node.data_args, ops.Transpose(axes).inverse
    args = [shortened(Builder(arg.origin).transpose(arg, inverse)) for arg in moved]
    return Builder(node.origin).like(node, *args, *node.args[len(moved) :], operator=operator)


def _past_reshape(node: Node) -> Node | None:
    """Keeps an activation next to its layer, where the NPU fuses the two."""
    (x,) = node.args
    if not x.is_a(ops.Reshape) or x.args[0].is_a(ops.Input):
        return None
    build = Builder(node.origin)
    return build.reshape(build.like(node, x.args[0]), node.shape)


def _sink(node: Node, eager: bool) -> Node | None:
    if node.is_a(ops.Rearrangement):
        return shortened(node)
    if not node.is_a(*_NEUTRAL) or any(arg.rank != node.rank for arg in node.data_args):
        return None
    if (node.format and node.format.axis is not None) or not any(arg.is_a(ops.Rearrangement) for arg in node.args):
        return None
    views = [View.of(arg) for arg in sorted(node.data_args, key=lambda arg: -arg.size)]
    axes = next((found for view in views if view.moves_data and (found := view.permutation())), None)
    if axes is None:
        return _past_reshape(node) if node.is_a(ops.Unary) else None
    if (sunk := _before_transpose(node, axes)) is None:
        return None
    if not eager and (copies(sunk) > copies(node) or any(View.of(arg).moves_data for arg in sunk.args)):
        return None
    sunk = (_past_reshape(sunk) if sunk.is_a(ops.Unary) else None) or sunk
    return shortened(Builder(node.origin).transpose(sunk, axes))


def convert_layout(graph: Graph) -> Graph:
    """Moving a transpose past a branch can add copies, so the cheapest of three attempts stands."""
    graph = simplify(graph)
    cautious = simplify(graph.rewrite(lambda node, _: _sink(node, eager=False)))
    if not any(node.is_a(ops.Transpose) for node in cautious.nodes):
        return cautious
    eager = simplify(graph.rewrite(lambda node, _: _sink(node, eager=True)))
    attempts = list(dict.fromkeys((cautious, eager, graph)))
    return min(attempts, key=copy_cost) if len(attempts) > 1 else graph


def ConvertLayout() -> GraphPass:
    return GraphPass("ConvertLayout", convert_layout)
