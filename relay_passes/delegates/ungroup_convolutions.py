"""Write a grouped convolution without groups, which TensorFlow Lite has only from 2.9 on, and Teflon gets wrong.

    conv(x, w, groups=2)      becomes      conv(x, w with zeros between its groups)
                              or           concat(conv(x[first half], w[first half]), conv(the second halves))

The NN engine skips zeros, and a CPU does not. So many groups are parted where the delegate has slices.
"""

from dataclasses import replace

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.builders.weights import rearranged
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.target.delegates import Delegate

_MOST_BLOCKS = 4


def _ungrouped(node: Node, has_slices: bool) -> Node | None:
    build, conv, (x, weights, bias) = Builder(node.origin), node.as_(ops.Conv2d), node.args
    groups, plain = conv.groups, replace(conv, groups=1)
    if groups == 1 or (groups == x.shape[1] and (has_slices or groups == node.shape[1])):
        return None
    if has_slices and groups > _MOST_BLOCKS:
        parts = zip(build.split(x, 1, groups), build.split(weights, 0, groups), build.split(bias, 0, groups))
        return build.concat([build.like(node, *each, operator=plain) for each in parts], 1)
    own_group = np.eye(groups, dtype=np.float32)[:, None, :, None, None, None]
    blocks = weights.value.reshape(groups, -1, 1, *weights.shape[1:]) * own_group
    filters = rearranged(weights, blocks.reshape(node.shape[1], x.shape[1], *weights.shape[2:]))
    return build.like(node, x, filters, bias, operator=plain)


def ungroup_convolutions(graph: Graph, delegate: Delegate) -> Graph:
    has_slices = "STRIDED_SLICE" in delegate.operators
    return graph.rewrite(lambda node, _: _ungrouped(node, has_slices) if node.is_a(ops.Conv2d) else None)


def UngroupConvolutions(delegate: Delegate) -> GraphPass:
    return GraphPass("UngroupConvolutions", lambda graph: ungroup_convolutions(graph, delegate))
