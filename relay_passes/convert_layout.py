"""Move transposes towards the outputs, where they meet and cancel.

    conv(T(relu(U(conv(x)))))      becomes      conv(relu(conv(x)))         where U undoes T

Importers put a transpose on each side of every NHWC layer; this is what leaves a model in NCHW. A format
travels with its node, so quantize and dequantize are no obstacle.
"""

import math
from collections.abc import Sequence
from typing import Any

import tvm

from tvm_vx.ir import operators
from tvm_vx.ir.builder import Builder
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import graph_pass
from tvm_vx.ir.views import View, shortened
from tvm_vx.relay_passes.simplify import simplify
from tvm_vx.target import costs

_NEUTRAL = {*operators.ELEMENTWISE, *operators.REDUCTIONS, *operators.MOVEMENT, "softmax"} - {*operators.VIEWS}
_PER_AXIS = ("after", "before", "begin", "end", "repeats", "strides")


def copies(node: Node) -> int:
    """How many separate copies the NPU makes for a transpose, slice or concat."""
    if node.op == "slice":
        return int(max(node["strides"]) > 1 or not operators.is_contiguous(node.args[0].shape, node.shape))
    if node.op == "concat":
        return len(node.args) if math.prod(node.shape[: node["axis"]]) > 1 else 0
    return int(node.op == "transpose")


def copy_cost(graph: Graph) -> int:
    return sum(costs.copied_elements(count, node.size) for node in graph.nodes if (count := copies(node)))


def _before_transpose(node: Node, axes: Sequence[int]) -> Node:
    """`node` computed in the layout that a transpose by `axes` starts from."""
    build, inverse = Builder(node.origin), [axes.index(axis) for axis in range(len(axes))]
    moved = operators.data_args(node)
    args = [shortened(Builder(arg.origin).transpose(arg, inverse)) for arg in moved]
    attrs: dict[str, Any] = {name: [node[name][axis] for axis in inverse] for name in _PER_AXIS if name in node.attrs}
    if "axis" in node.attrs:
        attrs["axis"] = axes[node["axis"]]
    if "axes" in node.attrs:
        attrs["axes"] = sorted(axes[axis] for axis in node["axes"])
    return build.like(node, *args, *node.args[len(moved) :], **attrs)


def _past_reshape(node: Node) -> Node | None:
    """Keeps an activation next to its layer, where the NPU fuses the two."""
    (x,) = node.args
    if x.op != "reshape" or x.args[0].op == "input":
        return None
    build = Builder(node.origin)
    return build.reshape(build.like(node, x.args[0]), node.shape)


def _sink(node: Node, eager: bool) -> Node | None:
    if node.op in operators.VIEWS:
        return shortened(node)
    if node.op not in _NEUTRAL or any(arg.rank != node.rank for arg in operators.data_args(node)):
        return None
    if node.format and node.format.axis is not None:
        return None
    views = [View.of(arg) for arg in sorted(operators.data_args(node), key=lambda arg: -arg.size)]
    axes = next((found for view in views if view.moves_data and (found := view.permutation())), None)
    if axes is None:
        return _past_reshape(node) if node.op in operators.UNARY else None
    sunk = _before_transpose(node, axes)
    if not eager and (copies(sunk) > copies(node) or any(View.of(arg).moves_data for arg in sunk.args)):
        return None
    sunk = (_past_reshape(sunk) if sunk.op in operators.UNARY else None) or sunk
    return shortened(Builder(node.origin).transpose(sunk, axes))


def convert_layout(graph: Graph) -> Graph:
    """Moving a transpose past a branch can add copies, so the cheapest of three attempts stands."""
    graph = simplify(graph)
    cautious = simplify(graph.rewrite(lambda node, _: _sink(node, eager=False)))
    if not any(node.op == "transpose" for node in cautious.nodes):
        return cautious
    eager = simplify(graph.rewrite(lambda node, _: _sink(node, eager=True)))
    return min((cautious, eager, graph), key=copy_cost)


def ConvertLayout() -> tvm.transform.Pass:
    return graph_pass("ConvertLayout", convert_layout)
