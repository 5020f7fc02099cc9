"""Give the NPU the convolutions and pools that it has no call for.

conv3d(x, w)                    becomes      conv2d(planes of x, w)
max_pool3d(x)                   becomes      max_pool2d(max_pool2d(x))
conv2d(x, computed weights)     becomes      weights @ windows of x
"""

import math
import re

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.builders import volumes, windows
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.builders.rounding import tidy_rounding
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.ir.relax.reader import window_of

_CALL = re.compile(r"relax\.nn\.(conv|max_pool|avg_pool)([123])d(_transpose)?")
_MOST_WINDOW_ELEMENTS = 1 << 25


def _convolution(build: Builder, node: Node, is_transposed: bool) -> Node | None:
    (x, weights), attrs = node.args, node.as_(ops.Opaque).call.attrs
    window, groups = window_of(attrs, weights.shape[2:]), int(attrs.groups)
    if not weights.is_const:
        elements = x.shape[0] * x.shape[1] * math.prod((*window.kernel, *node.shape[2:]))
        fits = not is_transposed and elements <= _MOST_WINDOW_ELEMENTS
        return windows.correlation(build, x, weights, window, groups) if fits else None
    if x.rank < 5:
        return None
    if not is_transposed:
        return volumes.convolution(build, x, weights, window, groups)
    after = np.subtract(window.after, [*map(int, attrs.output_padding)]).tolist()
    window = windows.Window(window.kernel, window.strides, window.dilation, window.before, after)
    return volumes.transposed_convolution(
        build, x, windows.swap_filter_channels(build, weights, groups), window, groups
    )


def _lowered(node: Node, _: Node) -> Node | None:
    if not (node.is_a(ops.Opaque) and node.is_real and (call := _CALL.fullmatch(node.name))):
        return None
    build, attrs = Builder(node.origin), node.as_(ops.Opaque).call.attrs
    layouts = (attrs.data_layout, attrs.kernel_layout) if call[1] == "conv" else (attrs.layout, "OI")
    if not (
        layouts[0].startswith("NC") and layouts[1][:2] == ("IO" if call[3] else "OI") and attrs.out_layout == layouts[0]
    ):
        return None
    if call[1] == "conv":
        made = _convolution(build, node, bool(call[3]))
    else:
        options = window_of(attrs, attrs.pool_size), bool(attrs.ceil_mode), bool(attrs.count_include_pad)
        made = windows.pool_in_planes(build, call[1][:3], node.args[0], *options)
    return made and build.rounded(made, node.format)


def lower_windows(graph: Graph) -> Graph:
    lowered = graph.rewrite(_lowered)
    return graph if lowered is graph else tidy_rounding(lowered)


def LowerWindows() -> GraphPass:
    return GraphPass("LowerWindows", lower_windows)
