"""Divide each channel by a factor that calibration chose, and have the layers that read it multiply it back.

    third(relu(first(x) + second(y)))      becomes      (third * s)(relu((first / s)(x) + (second / s)(y)))

The result is the same, but a quiet channel no longer has only a few of the codes that the loudest one spans.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.channel_sets import ChannelSet, channel_sets, moves_pixels
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.plan import names
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.ir.weights import along_inputs, scale_outputs, with_weights


def _is_a_gate(node: Node) -> bool:
    while node.is_a(ops.Reshape):
        node = node.args[0]
    return node.is_a(ops.Sigmoid, ops.HardSigmoid)


def _scaled_operands(node: Node) -> Sequence[Node]:
    """Those that scale the result as they are scaled themselves."""
    if node.is_a(ops.Add, ops.Subtract, ops.Maximum):
        return node.args
    if node.is_a(ops.Multiply):
        gated = [arg for arg in node.args if not (arg.is_const or _is_a_gate(arg))]
        return gated if len(gated) == 1 else ()
    commutes = node.is_a(ops.Relu, ops.LeakyRelu) or (node.is_a(ops.PRelu) and node.args[1].is_const)
    return node.args[:1] if commutes or moves_pixels(node) else ()


def scalable_sets(graph: Graph) -> dict[str, ChannelSet]:
    """By the name of the first layer that makes each."""
    named = names(graph)
    return {named[each.makers[0]]: each for each in channel_sets(graph, _scaled_operands)}


def balance(graph: Graph, factors: Mapping[str, Sequence[float]]) -> Graph:
    sets = [(each, np.array(factors[name])) for name, each in scalable_sets(graph).items() if name in factors]
    made = {layer: values for each, values in sets for layer in each.makers}
    read = {layer: values for each, values in sets for layer in each.readers}

    def rule(node: Node, old: Node) -> Node | None:
        if old in read:
            node = with_weights(node, node.args[1].value * along_inputs(read[old], node), node.args[2].value)
        return scale_outputs(node, 1 / made[old]) if old in made else node

    return graph.rewrite(rule)


def Balance(factors: Mapping[str, Sequence[float]]) -> GraphPass:
    return GraphPass("Balance", lambda graph: balance(graph, factors) if factors else graph)
