"""Replace several strided slices of one tensor, or a strided concat, by one transpose.

    x[:, :, 0], x[:, :, 1]      becomes      t = transpose(x); t[0], t[1]

The NPU takes a slice or a concat along the outermost axis as a view, and copies for any other.
"""

from collections import defaultdict

from tvm_vx.ir import ops
from tvm_vx.ir.analysis.copies import copies, copy_cost
from tvm_vx.ir.analysis.views import shortened
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Graph, Node, redirect
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.canonical.simplify import simplify


def _cut_axes(node: Node) -> list[int]:
    return [axis for axis, (part, whole) in enumerate(zip(node.shape, node.args[0].shape)) if part < whole]


def _shared_transpose(slices: list[Node]) -> dict[Node, Node]:
    x, first = slices[0].args[0], _cut_axes(slices[0])
    order = first + [axis for axis in range(x.rank) if axis not in first]
    turned = shortened(Builder(slices[0].origin).transpose(x, order))
    replacements = {}
    for node in slices:
        build, ranges = (
            Builder(node.origin),
            node.as_(ops.Slice).ranges,
        )
        piece = build.index(turned, [ranges[axis] for axis in order])
        replacements[node] = shortened(build.transpose(piece, [order.index(axis) for axis in range(x.rank)]))
    return replacements


def _joined_outermost(node: Node) -> Node:
    build, axis = Builder(node.origin), node.as_(ops.AlongAxis).axis
    parts = [shortened(build.move_axis(part, axis, 0)) for part in node.args]
    return build.move_axis(build.like(node, *parts, operator=ops.Concat(0)), 0, axis)


def _transposes(nodes: list[Node]) -> int:
    return sum(
        node.is_a(ops.Transpose) or (node.is_a(ops.Reshape) and node.args[0].is_a(ops.Transpose)) for node in nodes
    )


def contiguous_copies(graph: Graph) -> Graph:
    families: dict[tuple[Node, tuple[int, ...]], list[Node]] = defaultdict(list)
    replacements: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.is_a(ops.Slice) and copies(node):
            families[node.args[0], tuple(_cut_axes(node))].append(node)
        elif node.is_a(ops.Concat) and copies(node):
            joined = _joined_outermost(node)
            if _transposes(list(joined.args[0].args)) + 1 < copies(node):
                replacements[node] = joined
    for slices in families.values():
        made = _shared_transpose(slices)
        pieces = list(made.values())
        if _transposes(pieces) + sum(copies(piece) for piece in pieces if piece.is_a(ops.Slice)) + 1 < len(slices):
            replacements |= made
    return min(graph, simplify(redirect(graph, replacements)), key=copy_cost)


def ContiguousCopies() -> GraphPass:
    return GraphPass("ContiguousCopies", contiguous_copies, opt_level=1)
