"""Drop a ReLU or clip whose number format already saturates at its limits, or can be made to.

relu(conv(x)) in uint8 with zero point 0      becomes      conv(x) in that format
clip(conv(x), 0, 6) in uint8 up to 20         becomes      relu(conv(x)) on the same grid, with 6 as the top code
"""

import math
from dataclasses import replace

import numpy as np

from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.activations import clip_limits
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.canonical.simplify import simplify


def _topped(layer: Node, stored: Format, high: float) -> Node:
    spare = 255 - int(stored.encode(np.array(high)))
    shifted = replace(stored, zero_points=(stored.zero_point + spare,))
    return Builder(layer.origin).op(ops.Relu(), layer.with_format(shifted)).with_format(shifted)


def _simpler(node: Node, can_shift: bool) -> Node | None:
    limits, stored, x = clip_limits(node), node.format, node.args[0]
    if limits is None or stored is None or stored.is_float or stored.axis is not None:
        return None
    ends, codes = stored.encode(np.array(limits)), np.iinfo(stored.dtype)
    low = -math.inf if ends[0] == codes.min else limits[0]
    high = math.inf if ends[1] == codes.max else limits[1]
    build = Builder(node.origin)
    if (low, high) == (-math.inf, math.inf):
        return build.rounded(x, stored)
    if (low, high) == (0, math.inf) != limits:
        return build.op(ops.Relu(), x).with_format(stored)
    if can_shift and stored == x.format and stored.dtype == "uint8" and limits[0] == 0 and high < math.inf:
        return replace(_topped(x, stored, high), origin=node.origin)
    return None


def drop_clips(graph: Graph) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        if not node.is_a(ops.Relu, ops.Clip):
            return None
        users = graph.users[old]
        # A copy would have to take the new format too.
        is_private = node.args[0].is_a(ops.Weighted) and graph.used_once(old.args[0])
        return _simpler(node, is_private and bool(users) and all(user.is_a(ops.Weighted, ops.Add) for user in users))

    return simplify(graph.rewrite(rule))


def DropClips() -> GraphPass:
    return GraphPass("DropClips", drop_clips)
