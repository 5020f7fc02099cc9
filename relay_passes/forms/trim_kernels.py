"""Drop the taps of a kernel that only ever meet padding, and a stride that is never taken.

conv(x[1 column], w[3 taps], padding 1)      becomes      conv(x, w[the middle tap])
"""

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.builders.weights import rearranged
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass


def _trimmed(node: Node, axis: int) -> Node:
    """Along an axis with one result, whose taps then meet the whole input and nothing else."""
    conv, (x, weights, bias) = node.as_(ops.Conv2d), node.args
    places = np.arange(weights.shape[2 + axis]) * conv.dilation[axis] - conv.padding[axis]
    alive = np.flatnonzero((places >= 0) & (places < x.shape[2 + axis]))
    is_plain = len(alive) == len(places) and conv.strides[axis] == 1
    if node.shape[2 + axis] > 1 or len(alive) < x.shape[2 + axis] or is_plain:
        return node
    strides, padding, dilation = list(conv.strides), list(conv.padding), list(conv.dilation)
    strides[axis], padding[axis::2], dilation[axis] = 1, [0, 0], 1
    filters = rearranged(weights, weights.value.take(alive, 2 + axis))
    return Builder(node.origin).like(
        node, x, filters, bias, operator=ops.Conv2d(strides, padding, dilation, conv.groups)
    )


def trim_kernels(graph: Graph) -> Graph:
    return graph.rewrite(lambda node, _: _trimmed(_trimmed(node, 0), 1) if node.is_a(ops.Conv2d) else None)


def TrimKernels() -> GraphPass:
    return GraphPass("TrimKernels", trim_kernels, opt_level=1)
