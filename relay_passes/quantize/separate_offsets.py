"""Add a huge bias after an fp32 layer instead of inside it.

    conv(x, w, bias)      becomes      conv(x, w) + bias

The shader and the CPU start each sum from its bias, so every product would be rounded to the bias's coarse steps.
"""

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.windows import per_channel
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass

# A bias this many times its channel's summed weights takes ten bits from products of inputs near one.
_HUGE = 1024


def separate_offsets(graph: Graph) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        if not node.is_a(ops.Weighted) or node.format or node.args[1].format:
            return None
        build, (x, weights, bias) = Builder(node.origin), node.args
        sums = np.abs(weights.value).reshape(bias.size, -1).sum(1)
        if not (np.abs(bias.value) / _HUGE > sums)[sums > 0].any():
            return None
        return build.add(
            node.with_args(x, weights, const(np.zeros_like(bias.value))), per_channel(build, bias, node.rank)
        )

    return graph.rewrite(rule)


def SeparateOffsets() -> GraphPass:
    return GraphPass("SeparateOffsets", separate_offsets)
