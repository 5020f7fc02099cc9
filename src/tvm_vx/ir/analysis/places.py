"""Following each element through operators that only move data."""

from collections.abc import Callable

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node, in_order


def only_moves(node: Node) -> bool:
    return node.is_a(ops.Concat, ops.Slice, ops.Rearrangement) and node.format is None


def moved_from(node: Node, is_source: Callable[[Node], bool]) -> tuple[Node, Array] | None:
    """The one tensor that `node` is moved from, and where in it each element lies."""
    reached = in_order([node], stop=lambda each: is_source(each) or not only_moves(each))
    source, *moves = reached
    if not is_source(source) or source.is_const or any(is_source(each) or not only_moves(each) for each in moves):
        return None
    places = {source: np.arange(source.size).reshape(source.shape)}
    for each in moves:
        places[each] = each.operator.evaluate([places[arg] for arg in each.args])
    return source, places[node]
