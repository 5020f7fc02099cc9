"""Which slices and concats the NPU takes as views, and what the rest cost."""

import math

from tvm_vx.formats import Shape
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.target.cost import rules


def is_contiguous(whole: Shape, part: Shape) -> bool:
    """Whether a block of shape `part` lies in one piece inside a tensor of shape `whole`."""
    first = next((axis for axis, extent in enumerate(part) if extent > 1), len(part))
    return whole[first + 1 :] == part[first + 1 :]


def flat_range(node: Node) -> range | None:
    """Where a slice lies among its operand's elements, if it lies in one piece."""
    if not node.is_a(ops.Slice) or copies(node):
        return None
    first = 0
    for at, extent in zip(node.as_(ops.Slice).begin, node.args[0].shape):
        first = first * extent + at
    return range(first, first + node.size)


def copies(node: Node) -> int:
    """How many separate copies the NPU makes for a transpose, slice or concat."""
    match node.operator:
        case ops.Slice(strides=strides):
            return int(max(strides) > 1 or not is_contiguous(node.args[0].shape, node.shape))
        case ops.Concat(axis=axis):
            return len(node.args) if math.prod(node.shape[:axis]) > 1 else 0
    return int(node.is_a(ops.Transpose))


def copy_cost(graph: Graph) -> int:
    return sum(rules.copied_elements(count, node.size) for node in graph.nodes if (count := copies(node)))
