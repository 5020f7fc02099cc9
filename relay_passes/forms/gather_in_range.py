"""Gather at computed places on the NPU, where the graph itself shows that they are in range. The NPU checks none.

take(x, int(clip(y)) * width + int(clip(x)))      becomes      the same, with the sum in fp32 and one cast
"""

from typing import NamedTuple

from tvm_vx.ir import ops
from tvm_vx.ir.analysis.indices import IN_RANGE
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass

_LARGEST_EXACT = 1 << 21


class _Index(NamedTuple):
    value: Node
    """Whole numbers in fp32, none of them negative."""
    most: float


def _of_a_clip(build: Builder, x: Node) -> _Index | None:
    source = x
    while source.is_a(ops.Rearrangement):
        source = source.args[0]
    if source.format or not isinstance(clip := source.operator, ops.Clip) or clip.low < 0:
        return None
    return _Index(build.op(ops.Floor(), x), clip.high)


def _in_fp32(build: Builder, node: Node) -> _Index | None:
    if node.is_const:
        return _Index(const(node.value, dtype="float32"), node.value.max()) if node.value.min() >= 0 else None
    if node.is_a(ops.Cast) and node.dtype in ("int32", "int64"):
        return (_of_a_clip if node.args[0].is_real else _in_fp32)(build, node.args[0])
    if not node.is_a(ops.Add, ops.Multiply, ops.Rearrangement, ops.Concat, ops.Tile):
        return None
    if len(given := [each for arg in node.args if (each := _in_fp32(build, arg))]) < len(node.args):
        return None
    mosts = [float(each.most) for each in given]
    most = sum(mosts) if node.is_a(ops.Add) else mosts[0] * mosts[1] if node.is_a(ops.Multiply) else max(mosts)
    return _Index(build.op(node.operator, *(each.value for each in given)), most)


def _on_the_npu(node: Node, _: Node) -> Node | None:
    if not node.is_a(ops.Take) or node.args[1].is_const or not node.is_real:
        return None
    build, (x, indices) = Builder(node.origin).role(IN_RANGE), node.args
    if (index := _in_fp32(build, indices)) is None or index.most >= min(
        x.shape[node.as_(ops.Take).axis], _LARGEST_EXACT
    ):
        return None
    # With a quarter more, it is the same whether a cast cuts or rounds.
    return build.like(node, x, build.astype(build.linear(index.value, 1, 0.25), "int32"))


def GatherInRange() -> GraphPass:
    def gather_in_range(graph: Graph) -> Graph:
        return graph.rewrite(_on_the_npu)

    return GraphPass("GatherInRange", gather_in_range, opt_level=1)
