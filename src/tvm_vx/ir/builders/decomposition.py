"""Spelling out composite operators, for the pass that chooses to and for back ends that have to."""

from collections.abc import Callable, Collection

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Graph, Node


def decomposed(graph: Graph, keep: Collection[str] = (), stays: Callable[[Node], bool] | None = None) -> Graph:
    """`keep` names the operators that stay whole, and `stays` picks single nodes that do."""
    results: dict[Node, list[Node]] = {}

    def rule(node: Node, _: Node) -> Node | None:
        whole, at = (node.args[0], node.operator.index) if isinstance(node.operator, ops.Item) else (node, 0)
        if node.dtype == "tuple" or not isinstance(whole.operator, ops.Composite) or whole.op in keep:
            return None
        if stays and stays(whole):
            return None
        if whole not in results:
            results[whole] = whole.operator.decompose(Builder(whole.origin), whole.args)
        return Builder(node.origin).rounded(results[whole][at], node.format, fresh=True)

    return graph.rewrite(rule)
