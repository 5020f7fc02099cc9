"""Choose the form of each strided convolution.

    conv(x, w, stride 2)      becomes      max_pool(conv(x, w))      or      conv(transpose(x), the phases of w)

native            the driver reshuffles the input on the TP engine first, unless the chip strides by itself
pool              stride 1, then a 1x1 max pool of stride 2, which stays on the NN engine in uint8
space_to_depth    one transpose moves the phases into channels; it merges with an NHWC input's transpose
"""

import math
from dataclasses import replace

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.analysis.views import View
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.builders.phases import Phases, phase_kernels, unit_stride_conv
from tvm_vx.ir.builders.weights import rearranged
from tvm_vx.ir.choices import Choices, Form
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.canonical.simplify import simplify
from tvm_vx.target import Chip


def _phases(node: Node, axis: int) -> Phases:
    conv = node.as_(ops.Conv2d)
    stride = conv.strides[axis]
    reach = np.arange(node.args[1].shape[2 + axis]) * conv.dilation[axis] - conv.padding[axis]
    return Phases(stride, reach % stride, reach // stride)


def space_to_depth(node: Node) -> Node:
    build, (x, weights, bias) = Builder(node.origin), node.args
    rows, columns, batch = _phases(node, 0), _phases(node, 1), x.shape[0]
    x = build.pad(x, [0] * 4, [0, 0, -x.shape[2] % rows.count, -x.shape[3] % columns.count])
    height, width = x.shape[2] // rows.count, x.shape[3] // columns.count
    tiles = build.transpose(build.reshape(x, (batch, -1, rows.count, width, columns.count)), (0, 2, 4, 1, 3))
    spread = phase_kernels(weights.value, rows, columns).transpose(2, 0, 1, 3, 4, 5)
    filters = rearranged(weights, spread.reshape(len(spread), -1, rows.taps, columns.taps))
    deep = build.reshape(tiles, (batch, -1, height, width))
    return unit_stride_conv(build, deep, filters, bias, (rows.first, columns.first), node.shape[2:], 1).with_format(
        node.format
    )


def _pool(node: Node) -> Node:
    build, conv = Builder(node.origin), replace(node.as_(ops.Conv2d), strides=(1, 1))
    # The driver merges the pool only into a result of even size.
    odd = np.mod(conv.result_shape([arg.shape for arg in node.args])[2:], 2)
    every = build.like(node, *node.args, operator=replace(conv, padding=np.add(conv.padding, [0, 0, *odd]).tolist()))
    return build.op(ops.MaxPool2d(kernel=(1, 1), strides=(2, 2), padding=(0, 0, 0, 0)), every)


def lower_strides(graph: Graph, chip: Chip, choices: Choices | None = None) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        if not node.is_a(ops.Conv2d) or max(node.as_(ops.Windowed).strides) == 1:
            return None
        conv = node.as_(ops.Conv2d)
        x, weights, _ = node.args
        if max(weights.shape[2:]) > chip.kernel_limit and conv.groups == 1:
            return space_to_depth(node)
        if not x.format or x.format.is_float:
            return None
        fuses = all(each.format and each.format.dtype == "uint8" for each in (x, node))
        forms: dict[str, Form] = {"native": lambda: [node]}
        if conv.strides == (2, 2) and fuses:
            forms["pool"] = lambda: [_pool(node)]
        if conv.groups == 1 and math.prod(conv.strides) <= 4 * math.prod(weights.shape[2:]):
            forms["space_to_depth"] = lambda: [space_to_depth(node)]
        if len(forms) == 1:
            return None
        if chip.native_strides:  # Its engine strides at no cost, which the estimate does not show.
            return forms[(choices or Choices()).pick("stride", node, list(forms), "native")]()[0]
        shares_its_form = all(user.operator == conv for user in graph.users[old.args[0]])
        operand = View.of(x).source if shares_its_form else x
        return (choices or Choices()).cheapest("stride", node, forms, [operand])[0]

    return simplify(graph.rewrite(rule))


def LowerStrides(chip: Chip, choices: Choices | None = None) -> GraphPass:
    return GraphPass("LowerStrides", lambda graph: lower_strides(graph, chip, choices))
