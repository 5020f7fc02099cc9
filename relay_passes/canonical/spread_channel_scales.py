"""Round activations that have a scale for each channel in one format, which is all that the NPU has.

x[a scale for each channel]      becomes      (x / scales)[steps of 1] * scales

`FoldAffine` then takes the scales into the layers on both sides, whose weights calibration rounds anew.
"""

from dataclasses import replace

import numpy as np

from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass


def _has_channel_scales(node: Node) -> bool:
    return bool(node.is_real and not node.is_const and node.format and node.format.axis is not None)


def _in_one_format(node: Node, stored: Format) -> Node:
    assert stored.axis is not None
    build, along = Builder(node.origin).role("channel scales"), (-1, *[1] * (node.rank - 1 - stored.axis))
    scales, zero = np.array(stored.scales, np.float32).reshape(along), stored.zero_points[0]
    offsets = np.array(stored.zero_points, np.float32).reshape(along) - zero
    plain = node.args[0] if node.is_a(ops.Convert) else replace(node, format=None)
    if plain.is_a(ops.Relu):  # So that the scales reach the layer before it.
        steps = plain.with_args(build.divide(plain.args[0], scales))
    else:
        steps = build.divide(plain, scales)
    if not offsets.any():
        return build.multiply(build.rounded(steps, Format.of(stored.dtype, 1, zero)), scales)
    codes = build.rounded(build.add(steps, offsets), Format.of(stored.dtype, 1, zero))
    return build.multiply(build.subtract(codes, offsets), scales)


def spread_channel_scales(graph: Graph) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        is_beside_one = any(map(_has_channel_scales, (old, *old.args[:1], *graph.users[old])))
        if node.is_a(ops.Weighted) and is_beside_one:
            node = node.with_args(node.args[0], const(node.args[1].value), node.args[2])
        is_a_port = old.is_a(ops.Dequantize) or any(user.is_a(ops.Quantize) for user in graph.users[old])
        return _in_one_format(node, node.format) if node.format and _has_channel_scales(old) and not is_a_port else node

    return graph.rewrite(rule) if any(map(_has_channel_scales, graph.nodes)) else graph


def SpreadChannelScales() -> GraphPass:
    return GraphPass("SpreadChannelScales", spread_channel_scales)
