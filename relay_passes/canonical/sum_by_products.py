"""Sum a few long rows by a matrix product, which is one call. A driver with no reductions takes one for each halving.

mean(x * x)       becomes      x @ transpose(x) / n
softmax(x)        becomes      e / (e @ ones), where e = exp(x - max(x))
"""

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.canonical.simplify import simplify

_SHORTEST_ROW = 16


def _mean(node: Node) -> Node:
    build, (x,) = Builder(node.origin), node.args
    is_a_square = x.is_a(ops.Square) or (x.is_a(ops.Power) and x.args[1].is_const and (x.args[1].value == 2).all())
    rows = build.reshape(x.args[0] if is_a_square else x, (-1, 1, length := x.shape[-1]))
    other = build.reshape(rows, (-1, length, 1)) if is_a_square else const(np.ones((node.size, length, 1), np.float32))
    return build.linear(build.reshape(build.op(ops.Matmul(), rows, other), node.shape), 1 / length)


def _softmax(node: Node) -> Node:
    build, (x,) = Builder(node.origin), node.args
    rows = build.reshape(x, (1, -1, x.shape[-1]))
    powers = build.op(ops.Exp(), build.subtract(rows, build.reduce(ops.ReduceMax, rows, [2])))
    totals = build.op(ops.Matmul(), powers, const(np.ones((1, x.shape[-1], 1), np.float32)))
    return build.reshape(build.divide(powers, totals), node.shape)


def _by_a_product(node: Node, _: Node) -> Node | None:
    if node.format or not node.is_a(ops.ReduceMean, ops.Softmax) or node.args[0].shape[-1] < _SHORTEST_ROW:
        return None
    if node.is_a(ops.Softmax):
        return _softmax(node) if node.as_(ops.Softmax).axis == node.rank - 1 else None
    return _mean(node) if tuple(node.as_(ops.Reduction).axes) == (node.rank - 1,) else None


def SumByProducts() -> GraphPass:
    def sum_by_products(graph: Graph) -> Graph:
        return simplify(graph.rewrite(_by_a_product))

    return GraphPass("SumByProducts", sum_by_products, opt_level=1)
