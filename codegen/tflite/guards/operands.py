"""Putting something between a tensor and one of its readers."""

import functools
from collections.abc import Callable, Mapping

from tvm_vx.ir.graph import Graph, Node

Reading = tuple[Node | None, int]
"""An operator and the position of an operand, or None and the position of an output."""
Cure = Callable[[Node], Node]
"""Gives the same values."""


def with_cures(graph: Graph, cures: Mapping[Reading, Cure], are_shared: bool = False) -> Graph:
    """With `are_shared`, readers of one tensor that need the same cure get it once."""

    def cured(cure: Cure, x: Node) -> Node:
        return cure(x)

    def operands(reader: Node | None, given: tuple[Node, ...]) -> tuple[Node, ...]:
        return tuple(apply(cures[reader, at], x) if (reader, at) in cures else x for at, x in enumerate(given))

    apply = functools.cache(cured) if are_shared else cured
    rewritten = graph.rewrite(lambda node, old: node.with_args(*operands(old, node.args)))
    return Graph(rewritten.inputs, operands(None, rewritten.outputs))
