"""Fold the colour conversion and normalisation of `--camera` into the model's first convolutions.

    conv(matrix * pixels + offset)      becomes      conv'(pixels)

It is exact unless a convolution pads an image that has an offset, or has codes that a new order cannot keep. Then
the conversion stays a layer of its own.
"""

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.builders.weights import rearranged, response, with_weights
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass

CAMERA = "Camera"


def _carries_pixels(node: Node) -> bool:
    """As the slices and the concat of a Focus layer do."""
    if node.is_a(ops.Slice):
        return node.shape[:2] == node.args[0].shape[:2]
    return node.operator == ops.Concat(1)


def _takes_in(layer: Node, colours: Node, matrix: Array) -> bool:
    if not layer.is_a(ops.Conv2d) or layer.as_(ops.Conv2d).groups > 1:
        return False
    has_offset = bool(colours.args[2].value.any())
    if layer.args[1].format or colours.format:
        is_order = np.isin(matrix, (0, 1)).all() and (matrix.sum(0) == 1).all() and not has_offset
        return bool(is_order and colours.format and colours.format.as_uint8() == colours.args[0].format)
    return not (has_offset and any(layer.as_(ops.Conv2d).padding))


def _folded(layer: Node, x: Node, colours: Node, matrix: Array) -> Node:
    _, weights, bias = layer.args
    blocks = weights.value.reshape(len(weights.value), -1, len(matrix), *weights.shape[2:])
    mixed = np.einsum("knchw,cd->kndhw", blocks, matrix).reshape(len(blocks), -1, *weights.shape[2:])
    if weights.format:
        return layer.with_args(x, rearranged(weights, mixed), bias)
    offsets = response(weights.value, np.tile(colours.args[2].value, blocks.shape[1]), layer)
    return with_weights(layer.with_args(x, weights, bias), mixed, bias.value + offsets)


def _fold(graph: Graph, colours: Node) -> Graph:
    matrix, carriers = colours.args[1].value[:, :, 0, 0], graph.onwards([colours], _carries_pixels)
    readers = {user for node in carriers for user in graph.users[node]} - carriers
    is_closed = all(arg in carriers for node in carriers - {colours} for arg in node.args)
    keeps_shapes = len(carriers) == 1 or len(matrix) == matrix.shape[1]
    if not (is_closed and keeps_shapes) or any(map(graph.is_output, carriers)):
        return graph
    if not all(_takes_in(layer, colours, matrix) for layer in readers):
        return graph

    def rule(node: Node, old: Node) -> Node | None:
        if old in readers:
            return _folded(node, node.args[0].args[0] if old.args[0] is colours else node.args[0], colours, matrix)
        if old in carriers and old is not colours:
            operands = (new.args[0] if was is colours else new for new, was in zip(node.args, old.args))
            return node.with_args(*operands).with_format(colours.args[0].format)
        return None

    return graph.rewrite(rule)


def fold_colours(graph: Graph) -> Graph:
    last = [node for node in graph.nodes if node.is_a(ops.Conv2d) and node.origin.op_type == CAMERA][-1:]
    return _fold(graph, last[0]) if last and last[0].origin.role == "colours" else graph


def FoldColours() -> GraphPass:
    return GraphPass("FoldColours", fold_colours, opt_level=1)
