"""Divide each channel by a factor that calibration chose, and have the layers that read it multiply it back.

    third(relu(first(x) + second(y)))      becomes      (third * s)(relu((first / s)(x) + (second / s)(y)))

The result is the same, but a quiet channel no longer has only a few of the codes that the loudest one spans. In a
transformer this moves the outliers of activations into the weights, as SmoothQuant does: a LayerNorm's gain divides, or
else the multiplication that also converts the tokens to 8 bits.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.analysis.channel_sets import ChannelSet, channel_sets, is_float_layer, moves_pixels
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.weights import along_inputs, scale_outputs, with_weights
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.quantization.plan import names
from tvm_vx.relay_passes.canonical.recognise_composites import is_one_call

_LEAST_ROWS = 8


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


def _token_inputs(graph: Graph, taken: set[Node]) -> list[ChannelSet]:
    """The inputs of dense layers over many rows that no layer makes. `tensors` has only that input."""
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.is_a(ops.Dense) and is_float_layer(node) and node.shape[0] >= _LEAST_ROWS and node not in taken:
            readers[node.args[0]].append(node)
    return [ChannelSet([], [x], layers) for x, layers in readers.items() if not x.is_const and not x.format]


def scalable_sets(graph: Graph) -> dict[str, ChannelSet]:
    """By the name of the first layer that makes each, or else of the first that reads it."""
    named, closed = names(graph), channel_sets(graph, _scaled_operands)
    inputs = _token_inputs(graph, {layer for each in closed for layer in each.readers})
    return {named[x.makers[0]]: x for x in closed} | {f"{named[x.readers[0]]} | input": x for x in inputs}


def norm_before(graph: Graph, channels: ChannelSet) -> Node | None:
    """The LayerNorm whose gain can take a token input's factors, so that they cost nothing."""
    (x,) = channels.tensors
    is_private = len(graph.users[x]) == len(channels.readers) and not graph.is_output(x)
    while x.is_a(ops.Reshape) and x.shape[-1] == x.args[0].shape[-1] and graph.used_once(x.args[0]):
        x = x.args[0]
    return x if is_private and x.is_a(ops.LayerNorm) and is_one_call(x) and not x.format else None


def balance(graph: Graph, factors: Mapping[str, Sequence[float]]) -> Graph:
    planned = ((each, factors[name]) for name, each in scalable_sets(graph).items() if name in factors)
    sets = [(each, np.array(values, np.float32)) for each, values in planned]
    made = {node: values for each, values in sets for node in each.makers or (norm_before(graph, each),)}
    read = {layer: values for each, values in sets for layer in each.readers}
    unmade = [each for each, _ in sets if not each.makers and not norm_before(graph, each)]
    multiplied = {layer: each.readers[0] for each in unmade for layer in each.readers}
    inputs: dict[Node, Node] = {}

    def rule(node: Node, old: Node) -> Node | None:
        if first := multiplied.get(old):
            x = inputs.setdefault(first, Builder(first.origin).role("balanced").multiply(node.args[0], 1 / read[old]))
            node = node.with_args(x, *node.args[1:])
        if old in read:
            node = with_weights(node, node.args[1].value * along_inputs(read[old], node), node.args[2].value)
        if old in made and node.is_a(ops.LayerNorm):
            return node.with_args(node.args[0], *(const(term.value / made[old]) for term in node.args[1:]))
        return scale_outputs(node, 1 / made[old]) if old in made else node

    return graph.rewrite(rule)


def Balance(factors: Mapping[str, Sequence[float]]) -> GraphPass:
    return GraphPass("Balance", lambda graph: balance(graph, factors) if factors else graph)
