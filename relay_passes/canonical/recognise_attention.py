"""Find attention where it was exported as two products around a softmax.

matmul(softmax(matmul(q, k) * scale + mask), v)      becomes      attention(q, k, v, mask)
"""

from tvm_vx.ir import ops
from tvm_vx.ir.builders.attention import attention
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass

# No score shows beside a number this low, so adding it and writing it over the score come to the same.
_SWAMPING = -1e30


def _unshaped(node: Node) -> Node:
    while node.is_a(ops.Reshape) and node.shape[-2:] == node.args[0].shape[-2:]:
        node = node.args[0]
    return node


def _mask_of(build: Builder, node: Node) -> tuple[Node, Node] | None:
    """The scores that a node masks, and what would have to be added to them."""
    if node.is_a(ops.Add):
        first, second = node.args
        is_first = _unshaped(first).is_a(ops.Matmul, ops.Linear) and first.shape == node.shape
        return (first, second) if is_first else (second, first)
    for at in (1, 2) if node.is_a(ops.Where) else ():
        if (fill := node.args[at]).is_const and fill.value.max() <= _SWAMPING:
            branches = [const(fill.value.clip(_SWAMPING)), const(0.0)][:: 3 - 2 * at]
            return node.args[3 - at], build.role("mask").op(ops.Where(), node.args[0], *branches)
    return None


def _recognised(node: Node, old: Node, graph: Graph) -> Node | None:
    softmax = _unshaped(node.args[0])
    if softmax.operator != ops.Softmax(softmax.rank - 1) or not graph.used_once(_unshaped(old.args[0])):
        return None
    build, scale = Builder(softmax.origin), 1.0
    masked = _unshaped(softmax.args[0])
    scores, mask = _mask_of(build, masked) or (masked, None)
    product = _unshaped(scores)
    if isinstance(line := product.operator, ops.Linear) and not line.offset:
        scale, product = line.gain, _unshaped(product.args[0])
    if not product.is_a(ops.Matmul) or scores.shape != masked.shape or product.shape != node.args[0].shape:
        return None
    if any(each.format for each in (node, softmax, masked, scores, product)):
        return None
    operands = (build.reshape(each, (*masked.shape[:-2], *each.shape[1:])) for each in (*product.args, node.args[1]))
    queries, keys, values = operands
    return build.reshape(attention(build, queries, keys, values, mask, scale), node.shape)


def recognise_attention(graph: Graph) -> Graph:
    return graph.rewrite(lambda node, old: _recognised(node, old, graph) if node.is_a(ops.Matmul) else None)


def RecogniseAttention() -> GraphPass:
    return GraphPass("RecogniseAttention", recognise_attention, opt_level=2)
