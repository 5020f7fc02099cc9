"""Multiply by a cache as it lies. A decoder's few queries are far cheaper to move than all of its keys.

q @ repeat(k, heads)      becomes      reshape(q, fewer heads of more rows) @ k
q @ transpose(k)          becomes      transpose(k @ transpose(q))
"""

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.builders.rearranging import positions
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.canonical.simplify import simplify


def _in_place(product: Node) -> Node | None:
    build, (a, cache), moves, gain = Builder(product.origin), product.args, [], 1.0
    while cache.is_a(ops.Reshape, ops.Tile, ops.Transpose) or (
        cache.is_a(ops.Linear) and not cache.as_(ops.Linear).offset
    ):
        gain *= cache.as_(ops.Linear).gain if cache.is_a(ops.Linear) else 1
        moves += [] if cache.is_a(ops.Linear) else [cache]
        cache = cache.args[0]
    if a.size + product.size >= cache.size or all(move.is_a(ops.Reshape) for move in moves):
        return None
    places = positions(cache)
    for move in reversed(moves):
        places = move.operator.evaluate([places])
    own = places[:: places.size // cache.size]
    if own.size != cache.size or not np.array_equal(places, own.repeat(len(places) // len(own), 0)):
        return None
    rows, in_order = build.reshape(build.linear(a, gain), (len(own), -1, a.shape[2])), np.arange(cache.size)
    if np.array_equal(own.ravel(), in_order):
        return build.reshape(build.matmul(rows, build.reshape(cache, own.shape)), product.shape)
    if np.array_equal((turned := own.transpose(0, 2, 1)).ravel(), in_order):
        columns = build.matmul(build.reshape(cache, turned.shape), build.transpose(rows, (0, 2, 1)))
        return build.reshape(build.transpose(columns, (0, 2, 1)), product.shape)
    return None


def leave_caches_in_place(graph: Graph) -> Graph:
    return simplify(
        graph.rewrite(lambda node, _: _in_place(node) if node.is_a(ops.Matmul) and not node.format else None)
    )


def LeaveCachesInPlace() -> GraphPass:
    return GraphPass("LeaveCachesInPlace", leave_caches_in_place, opt_level=1)
