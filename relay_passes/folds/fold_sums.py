"""Let a layer read both terms of a sum, so that the sum is never written.

conv(a + b, w)      becomes      conv(concat(a, b), concat(w, w))
"""

from functools import partial

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.analysis.channel_sets import is_float_layer
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.choices import Choices
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass


def _of_both(layer: Node) -> Node:
    total, weights, bias = layer.args
    both = Builder(total.origin).concat(total.args, 1)
    return Builder(layer.origin).op(layer.operator, both, np.concatenate([weights.value] * 2, 1), bias)


def fold_sums(graph: Graph, choices: Choices) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        if not (node.is_a(ops.Convolution) and is_float_layer(node) and node.as_(ops.Windowed).groups == 1):
            return None
        total = node.args[0]
        if not total.is_a(ops.Add) or total.format or total.shape[0] > 1 or not graph.used_once(old.args[0]):
            return None
        are_computed = all(x.shape == total.shape and x.args and not x.format for x in total.args)
        # The terms will share a format, and one that has another reader is copied.
        if not are_computed or len(set(total.args)) < 2 or not all(map(graph.used_once, old.args[0].args)):
            return None
        return choices.either("sum", node, "folded", partial(_of_both, node), total.args)

    return graph.rewrite(rule)


def FoldSums(choices: Choices) -> GraphPass:
    return GraphPass("FoldSums", lambda graph: fold_sums(graph, choices), opt_level=2)
