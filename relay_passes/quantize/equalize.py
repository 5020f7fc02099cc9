"""Cross-layer equalization: trade scale between neighbouring layers, channel by channel.

    second(relu(first(x)))      becomes      (second * s)(relu((first / s)(x)))

The result is the same, but the channels' weights end up with similar ranges, which one scale for the whole
tensor needs. (Nagel et al., "Data-Free Quantization Through Weight Equalization and Bias Correction".)
"""

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.builders.weights import along_inputs, along_outputs, with_weights
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass

_ROUNDS = 8
# A channel whose weights are nearly zero lives on its bias, which must not swamp the other channels.
_LARGEST_FACTOR = 16.0


def _commutes_with_scale(node: Node) -> bool:
    if node.is_a(ops.ReduceMean):
        return min(node.as_(ops.Reduction).axes) > 1
    if node.is_a(ops.Reshape):
        return node.shape[:2] == node.args[0].shape[:2]
    return node.is_a(ops.Relu, ops.LeakyRelu, ops.Pool)


def _feeder(graph: Graph, layer: Node) -> Node | None:
    node = layer.args[0]
    while graph.used_once(node) and not node.format and _commutes_with_scale(node):
        node = node.args[0]
    private = (
        node.is_a(ops.Weighted) and graph.used_once(node) and node.origin.step is None and layer.origin.step is None
    )
    return node if private and not (node.format or node.args[1].format or layer.args[1].format) else None


def _input_peaks(weights: Array, layer: Node) -> Array:
    groups = layer.as_(ops.Windowed).groups
    return np.asarray(np.abs(weights).reshape(groups, len(weights) // groups, weights.shape[1], -1).max((1, 3)).ravel())


def equalize(graph: Graph) -> Graph:
    pairs = [(first, node) for node in graph.nodes if node.is_a(ops.Weighted) and (first := _feeder(graph, node))]
    weights = {layer: layer.args[1].value for pair in pairs for layer in pair}
    divisors = {layer: np.ones(layer.shape[1]) for layer in weights}
    for _ in range(_ROUNDS):
        for first, second in pairs:
            made, read = (
                np.abs(weights[first]).reshape(first.shape[1], -1).max(1),
                _input_peaks(weights[second], second),
            )
            alive = (made > 0) & (read > 0)
            if not alive.any():
                continue
            balance = np.sqrt(np.where(alive, made, 1) / np.where(alive, read, 1))
            wanted = divisors[first] * np.where(alive, balance / np.median(balance[alive]), 1)
            step = np.clip(wanted, 1 / _LARGEST_FACTOR, _LARGEST_FACTOR) / divisors[first]
            divisors[first] = divisors[first] * step
            weights[first] = weights[first] / along_outputs(step, first.args[1])
            weights[second] = weights[second] * along_inputs(step, second)

    def rule(node: Node, old: Node) -> Node | None:
        return with_weights(node, weights[old], old.args[2].value / divisors[old]) if old in weights else None

    return graph.rewrite(rule)


def Equalize() -> GraphPass:
    return GraphPass("Equalize", equalize)
