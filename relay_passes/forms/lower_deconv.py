"""Turn a transposed convolution into an ordinary one.

    conv2d_transpose(x, w)      becomes      transpose(conv2d(x, the phases of w))

subpixel    one convolution makes every phase of the output as extra channels; a transpose weaves them in
native      TIM-VX's DeConv2d, which spreads the input out on the TP engine; it has no dilation or groups
"""

import math

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.phases import Phases, phase_kernels, unit_stride_conv
from tvm_vx.ir.builders.weights import rearranged
from tvm_vx.ir.choices import Choices
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.canonical.convert_layout import convert_layout


def _phases(node: Node, axis: int) -> Phases:
    conv = node.as_(ops.Conv2dTranspose)
    stride = conv.strides[axis]
    reach = np.arange(node.args[1].shape[2 + axis]) * conv.dilation[axis] - conv.padding[axis]
    return Phases(stride, reach % stride, -(reach // stride))


def subpixel(node: Node) -> Node:
    build, (x, weights, bias) = Builder(node.origin), node.args
    rows, columns, groups = _phases(node, 0), _phases(node, 1), node.as_(ops.Windowed).groups
    (batch, outputs, height, width), count = node.shape, rows.count * columns.count
    # Phases go outermost within a group, which leaves the transpose as few axes as can be.
    order = np.arange(count * outputs).reshape(count, groups, -1).transpose(1, 0, 2).ravel()
    spread = phase_kernels(weights.value, rows, columns)
    filters = rearranged(weights, spread.reshape(-1, *spread.shape[3:])[order], order % outputs)
    sizes = math.ceil(height / rows.count), math.ceil(width / columns.count)
    stacked = unit_stride_conv(
        build, x, filters, const(bias.value[order % outputs]), (rows.first, columns.first), sizes, groups
    )
    split = build.reshape(stacked.with_format(node.format), (batch * groups, rows.count, columns.count, -1, sizes[1]))
    woven = build.reshape(build.transpose(split, (0, 3, 1, 4, 2)), (batch, outputs, -1, sizes[1] * columns.count))
    return build.index(woven, [range(extent) for extent in node.shape])


def has_native_form(node: Node) -> bool:
    conv = node.as_(ops.Conv2dTranspose)
    x, weights, _ = node.args
    uint8 = all(
        each.format and each.format.dtype == "uint8" and each.format.axis is None for each in (x, weights, node)
    )
    kernel, padding = weights.shape[2:], conv.padding
    simple = conv.groups == 1 and max(conv.dilation) == 1 and x.shape[0] == 1 and min(padding) >= 0
    return uint8 and simple and max(kernel) <= 7 and all(map(np.less, padding, kernel * 2)) and min(conv.strides) > 1


def lower_deconv(graph: Graph, choices: Choices | None = None, default: str | None = "subpixel") -> Graph:
    """With no `default`, the native form is not open."""

    def rule(node: Node, _: Node) -> Node | None:
        if not node.is_a(ops.Conv2dTranspose):
            return None
        native = (
            default
            and has_native_form(node)
            and (choices or Choices()).pick("deconv", node, ("subpixel", "native"), default)
        )
        return None if native == "native" else subpixel(node)

    lowered = graph.rewrite(rule)
    return graph if lowered is graph else convert_layout(lowered)


def LowerDeconv(choices: Choices | None = None, default: str | None = "subpixel") -> GraphPass:
    return GraphPass("LowerDeconv", lambda graph: lower_deconv(graph, choices, default))
