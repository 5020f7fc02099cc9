"""Keep a detector's boxes and scores apart, and lay them out so that cutting and joining them copies nothing.

    slice(concat(levels))                         becomes      concat(slice(level) for each level)
    transpose(reshape(conv, [anchors, 85, ...]))  becomes      the same, of a conv whose channels are [85, anchors]

The first is YOLOv8's head, which joins boxes and classes only to part them again. The second is YOLOv5's.
"""

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.weights import rearranged
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.canonical.simplify import simplify


def _is_joined(node: Node) -> bool:
    return (node.args[0] if node.is_a(ops.Reshape) else node).is_a(ops.Concat)


def _of_each_level(node: Node) -> Node | None:
    (whole,), ranges = node.args, node.as_(ops.Slice).ranges
    if not isinstance(joining := whole.operator, ops.Concat) or whole.format or not all(map(_is_joined, whole.args)):
        return None
    if len(ranges[joining.axis]) < whole.shape[joining.axis]:
        return None
    build, axis = Builder(node.origin), joining.axis
    pieces = [
        build.role(f"level {at}").index(part, [*ranges[:axis], range(part.shape[axis]), *ranges[axis + 1 :]])
        for at, part in enumerate(whole.args)
    ]
    return build.rounded(build.concat(pieces, axis), node.format)


def _columns_outermost(node: Node, old: Node, graph: Graph) -> Node | None:
    (split,), axes = node.args, node.as_(ops.Transpose).axes
    if not split.is_a(ops.Reshape) or not (layer := split.args[0]).is_a(ops.Conv2d) or split.rank < 4:
        return None
    is_private = graph.used_once(old.args[0]) and all(map(graph.used_once, old.args[0].args))
    batch, anchors, columns, *pixels = split.shape
    if not is_private or layer.as_(ops.Conv2d).groups > 1 or layer.shape[:2] != (batch, anchors * columns):
        return None
    if tuple(axes) != (0, 1, *range(3, split.rank), 2) or anchors == 1:
        return None
    build, (x, weights, bias) = Builder(node.origin), layer.args
    order = np.arange(anchors * columns).reshape(anchors, columns).T.ravel()
    turned = layer.with_args(x, rearranged(weights, weights.value[order], order), const(bias.value[order]))
    moved = build.move_axis(Builder(split.origin).reshape(turned, (batch, columns, anchors, *pixels)), 1, -1)
    return build.rounded(moved, node.format)


def separate_heads(graph: Graph) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        if node.is_a(ops.Transpose):
            return _columns_outermost(node, old, graph)
        return _of_each_level(node) if node.is_a(ops.Slice) and node.origin.step is None else None

    return simplify(graph.rewrite(rule))


def SeparateHeads() -> GraphPass:
    return GraphPass("SeparateHeads", separate_heads, opt_level=2)
