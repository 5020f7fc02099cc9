"""Keep a small TopK between layers on the NPU, which cannot sort but can compare every pair.

topk(x)                             becomes      for each place, the element that so many others beat
gather_elements(x, tiled places)    becomes      take(x, places)
"""

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.analysis.postprocessing import inner_choices
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass

# The pairs of so many take the shader about as long as the way to the CPU and back.
_MOST_CANDIDATES = 512


def _places(chooser: Node) -> Node | None:
    (x,), attrs, build = chooser.args, chooser.as_(ops.Opaque).call.attrs, Builder(chooser.origin)
    if not x.is_real or not x.shape[int(attrs.axis)] == x.size <= _MOST_CANDIDATES or attrs.ret_type != "both":
        return None
    pairs = (build.reshape(x, (-1, 1)), build.reshape(x, (1, -1)))[:: 1 if attrs.largest else -1]
    beats, ties = (build.op(kind, *pairs) for kind in (ops.Greater(), ops.GreaterEqual()))
    is_earlier = ~np.tri(x.size, dtype=bool)
    wins = build.op(ops.LogicalOr(), beats, build.op(ops.LogicalAnd(), ties, is_earlier))
    ranks = build.reduce(ops.ReduceSum, build.astype(wins, "float32"), [0])
    apart = build.op(ops.Abs(), build.subtract(ranks, np.arange(int(attrs.k), dtype=np.float32)[:, None]))
    found = build.op(
        ops.Where(), build.op(ops.Less(), apart, 0.5), const(np.arange(x.size, dtype=np.float32)[None]), const(0.0)
    )
    places = build.clip(build.linear(build.reduce(ops.ReduceMax, found, [1]), 1, 0.25), 0, x.size - 1)
    return build.astype(build.reshape(places, chooser.results[1][0]), chooser.results[1][1])


def _along_one_axis(gather: Node) -> Node | None:
    (x, places), build = gather.args, Builder(gather.origin)
    axis = int(gather.as_(ops.Opaque).call.attrs.axis) % x.rank
    places = places.args[0] if places.name == "relax.floor_mod" else places  # A take wraps them too.
    while places.is_a(ops.Tile) and places.as_(ops.Tile).repeats[axis] == 1:
        places = places.args[0]
    keeps_the_rest = gather.size // gather.shape[axis] == x.size // x.shape[axis]
    if places.size != gather.shape[axis] or places.shape[axis] != places.size or not keeps_the_rest:
        return None
    return build.rounded(build.take(x, build.reshape(places, (-1,)), axis), gather.format)


def rank_on_the_npu(graph: Graph) -> Graph:
    choosers, found = inner_choices(graph), dict[Node, Node | None]()
    after = graph.onwards(choosers, lambda node: not node.is_real or node.name == "relax.gather_elements")

    def rule(node: Node, old: Node) -> Node | None:
        if old in choosers:
            found[old] = _places(node)
        if old.is_a(ops.Item) and (places := found.get(old.args[0])):
            build, x = Builder(node.origin), node.args[0].args[0]
            if node.as_(ops.Item).index:
                return places
            values = build.take(build.reshape(x, (-1,)), build.reshape(places, (-1,)), 0)
            return build.rounded(build.reshape(values, node.shape), node.format)
        return _along_one_axis(node) if old in after and node.name == "relax.gather_elements" else None

    return graph.rewrite(rule) if choosers else graph


def RankOnTheNpu() -> GraphPass:
    return GraphPass("RankOnTheNpu", rank_on_the_npu, opt_level=2)
