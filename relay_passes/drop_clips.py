"""Drop a ReLU or clip whose number format already saturates at its limits.

relu(conv(x)) in uint8 with zero point 0      becomes      conv(x) in that format
"""

import math

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.activations import clip_limits
from tvm_vx.ir.builder import Builder
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.simplify import simplify


def drop_clips(graph: Graph) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        limits, stored = clip_limits(node), node.format
        if limits is None or stored is None or stored.is_float or stored.axis is not None:
            return None
        ends, codes = stored.encode(np.array(limits)), np.iinfo(stored.dtype)
        low = -math.inf if ends[0] == codes.min else limits[0]
        high = math.inf if ends[1] == codes.max else limits[1]
        build = Builder(node.origin)
        if (low, high) == (-math.inf, math.inf):
            return build.rounded(node.args[0], stored)
        return (
            build.op(ops.Relu(), node.args[0]).with_format(stored) if (low, high) == (0, math.inf) != limits else None
        )

    return simplify(graph.rewrite(rule))


def DropClips() -> GraphPass:
    return GraphPass("DropClips", drop_clips)
