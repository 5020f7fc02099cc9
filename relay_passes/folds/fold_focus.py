"""Fold a space-to-depth step, such as YOLO's Focus stem, into the convolution that reads it.

conv3x3(concat(x[0::2, 0::2], x[1::2, 0::2], ...))      becomes      conv6x6(x, stride 2)
"""

from functools import partial

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.channel_sets import is_float_layer
from tvm_vx.ir.analysis.places import moved_from
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.choices import Choices
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass

_LARGEST_BLOCK = 4


def _phases(places: Array, source: Node, block: int) -> tuple[Array, ...] | None:
    """For each channel, the channel, row and column that it takes from every block, if that is all it does."""
    firsts = places[0, :, :1, :1]
    down, across = np.indices(places.shape[2:]) * block
    channel, row, column = np.unravel_index(firsts.ravel(), source.shape[1:])
    is_regular = (places[0] == firsts + down * source.shape[3] + across).all()
    return (channel, row, column) if is_regular and max(row.max(), column.max()) < block else None


def _strided(layer: Node, source: Node, block: int, phases: tuple[Array, ...]) -> Node:
    conv, (_, weights, bias) = layer.as_(ops.Conv2d), layer.args
    spread = np.zeros((len(weights.value), source.shape[1], *np.multiply(weights.shape[2:], block)), np.float32)
    for at, (channel, row, column) in enumerate(zip(*phases)):
        spread[:, channel, row::block, column::block] += weights.value[:, at]
    wider = ops.Conv2d(np.multiply(conv.strides, block).tolist(), np.multiply(conv.padding, block).tolist())
    return Builder(layer.origin).op(wider, source, spread, bias)


def fold_focus(graph: Graph, choices: Choices) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        if not (node.is_a(ops.Conv2d) and is_float_layer(node) and node.args[0].is_a(ops.Concat, ops.Reshape)):
            return None
        x, conv = node.args[0], node.as_(ops.Conv2d)
        if conv.groups > 1 or max(conv.dilation) > 1 or x.shape[0] > 1:
            return None
        for block in range(2, _LARGEST_BLOCK + 1):
            size = block * x.shape[2], block * x.shape[3]
            found = moved_from(x, lambda each, size=size: each.shape[2:] == size and each.shape[0] == 1)  # type: ignore[misc]
            if found and (phases := _phases(found[1], found[0], block)):
                return choices.either(
                    "focus", node, "strided", partial(_strided, node, found[0], block, phases), found[:1]
                )
        return None

    return graph.rewrite(rule)


def FoldFocus(choices: Choices) -> GraphPass:
    return GraphPass("FoldFocus", lambda graph: fold_focus(graph, choices), opt_level=2)
