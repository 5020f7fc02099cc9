"""The forms in which the CPU runs a graph's nodes."""

from tvm_vx.codegen.cpu.fusion import is_view, rounding_of
from tvm_vx.codegen.cpu.store import exact_codes
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.builders.decomposition import decomposed
from tvm_vx.ir.graph import Graph, Node, substitute
from tvm_vx.relay_passes.forms.lower_deconv import subpixel

_WIDEST_CONCAT = 32


def _before_the_weaving(activation: Node) -> Node:
    """There it joins the convolution that a transposed one has become."""
    layer = activation
    while not layer.is_a(ops.Conv2d):
        layer = layer.args[0]
    return substitute(activation.args, {layer: Builder(activation.origin).op(activation.operator, layer)})[0]


def _narrowed(build: Builder, parts: list[Node], axis: int) -> Node:
    while len(parts) > _WIDEST_CONCAT:
        parts = [build.concat(parts[at : at + _WIDEST_CONCAT], axis) for at in range(0, len(parts), _WIDEST_CONCAT)]
    return build.concat(parts, axis)


def for_cpu(graph: Graph) -> Graph:
    tables: dict[Node, Node | None] = {}
    graph = decomposed(graph, keep=[ops.Gelu.op])

    def taken_as_codes(node: Node) -> Node | None:
        """An embedding table stays as small as its format makes it."""
        table, picks = node.args
        if table.format is None or table.format.axis is not None:
            return None
        if table not in tables:
            codes = exact_codes(table)
            tables[table] = (
                None if codes is None else Node(ops.Constant(), (), codes.shape, codes.dtype.name, data=codes)
            )
        if (narrow := tables[table]) is None:
            return None
        taken = Node(node.operator, (narrow, picks), node.shape, narrow.dtype, node.origin)
        real = Node(ops.Dequantize(table.format), (taken,), node.shape, node.dtype, node.origin, table.format)
        return Builder(node.origin).rounded(real, node.format)

    def rule(node: Node, old: Node) -> Node | None:
        if node.is_a(ops.Relu, ops.Clip) and graph.used_once(x := old.args[0]) and x.format == node.format:
            if x.is_a(ops.Conv2dTranspose) and x.format is None:
                return _before_the_weaving(node)
            if x.is_a(ops.Conv2d, ops.Dense, ops.Add) and x.format and x.format.axis is None:
                return node.with_args(node.args[0].with_format(None))  # Rounding once gives the same.
        if node.is_a(ops.Take) and node.args[0].is_const:
            return taken_as_codes(node)
        if node.is_a(ops.Concat) and len(node.args) > _WIDEST_CONCAT:
            return _narrowed(Builder(node.origin), list(node.args), node.as_(ops.AlongAxis).axis).with_format(
                node.format
            )
        if is_view(node) and rounding_of(node):  # A view has no kernel to round in.
            return Builder(node.origin).rounded(node.with_format(None), node.format)
        return subpixel(node) if node.is_a(ops.Conv2dTranspose) else None

    return graph.rewrite(rule)
