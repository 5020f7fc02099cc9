"""Split a kernel that is too large for the NN engine, which the driver would run on the shader.

conv(x, w)      becomes      conv(x, w[:15]) + conv(x[15:], w[15:]) + ...        summed in fp16

Where the sums could overflow fp16, or be flushed to zero, they are made with a gain that is undone at the end.
"""

from dataclasses import replace

import numpy as np

from tvm_vx.formats import FP16, FP16_PEAKS, Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.weights import amplified, largest_sum, rearranged
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.quantization.rounding.weights import is_integer
from tvm_vx.target import Chip

# How far real sums usually stay below the largest that are possible.
_SLACK = 32


def _fold_height(node: Node) -> Node | None:
    """A kernel as tall as its input can read the rows as channels, which costs nothing."""
    build, (x, weights, bias) = Builder(node.origin), node.args
    top, _, bottom, _ = node.as_(ops.Windowed).padding
    if node.as_(ops.Windowed).groups > 1 or top or bottom or x.shape[2] == 1 or x.shape[2] != weights.shape[2]:
        return None
    flat = [build.reshape(each, (each.shape[0], -1, 1, each.shape[3])) for each in (x, weights)]
    return build.like(node, *flat, bias)


def _as_written(term: Node, chip: Chip) -> Node:
    """An engine that writes no fp16 writes int16, and the twin has to round as it does."""
    given = term.args[0].format
    if given is None or chip.writes_fp16:
        return term.with_format(FP16)
    return term.with_format(Format.int16(0, largest_sum(term, given) * 1.001))


def _split(node: Node, chip: Chip) -> Node:
    build, (x, weights, bias), limit = Builder(node.origin), node.args, chip.kernel_limit
    axis = next((axis for axis in (0, 1) if weights.shape[2 + axis] > limit), None)
    if axis is None:
        return node
    if folded := _fold_height(node):
        return _split(folded, chip)
    conv = node.as_(ops.Conv2d)
    padding, step = list(conv.padding), conv.dilation[axis]
    edges = [[amount if each == 2 + axis else 0 for each in range(4)] for amount in padding[axis::2]]
    padded, padding[axis::2] = build.pad(x, edges[0], edges[1]), [0, 0]
    covered, total = (node.shape[2 + axis] - 1) * conv.strides[axis] + 1, None
    pieces = np.array_split(np.arange(weights.shape[2 + axis]), -(-weights.shape[2 + axis] // limit))
    for taps in pieces:
        part = build.slice(padded, 2 + axis, int(taps[0]) * step, int(taps[-1]) * step + covered)
        offsets = bias if total is None else const(np.zeros_like(bias.value))
        filters = rearranged(weights, weights.value.take(taps, 2 + axis))
        term = build.op(replace(conv, padding=padding), part, filters, offsets)
        term = _split(_as_written(term, chip), chip)
        total = term if total is None else build.add(total, term).with_format(FP16)
    assert total is not None
    return total.with_format(node.format)


def _gain(layer: Node, given: Format) -> float:
    """A power of two, which changes no code of the weights."""
    largest = largest_sum(layer, given)
    typical = max(map(abs, layer.format.limits)) if layer.format and not layer.format.is_float else largest / _SLACK
    if not largest or (largest < FP16_PEAKS[1] and typical > FP16_PEAKS[0] * _SLACK):
        return 1.0
    return float(2.0 ** np.floor(np.log2(FP16_PEAKS[1] / largest)))


def _scaled(layer: Node, gain: float) -> Node:
    x, weights, bias = layer.args
    return replace(layer, args=(x, amplified(weights, gain), const(bias.value * gain)), format=FP16)


def split_kernels(graph: Graph, chip: Chip) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        given = node.args[0].format if node.is_a(ops.Conv2d) else None
        if given is None or given.is_float or not is_integer(node.args[1].format):
            return None  # It runs on the shader anyway.
        plain = _split(node, chip)
        if plain.is_a(ops.Conv2d) or (gain := _gain(node, given)) == 1:
            return plain
        sums = _split(_scaled(node, gain), chip)
        return Builder(node.origin).linear(sums, 1 / gain).with_format(node.format)

    return graph.rewrite(rule)


def SplitKernels(chip: Chip) -> GraphPass:
    return GraphPass("SplitKernels", lambda graph: split_kernels(graph, chip))
