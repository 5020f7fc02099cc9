"""Convolutions, fully connected layers and pooling."""

import struct
from collections.abc import Sequence

import numpy as np
import tflite
from flatbuffers import flexbuffers

from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.frontend.tflite.movement import in_channel_order
from tvm_vx.frontend.tflite.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders import windows
from tvm_vx.ir.builders.filter_layout import relayout
from tvm_vx.ir.builders.windows import Window
from tvm_vx.ir.graph import Node

_MEDIAPIPE_SAME = 1


def _window(site: Site, x: Node, kernel: Sequence[int], dilation: Sequence[int] = (1, 1)) -> Window:
    window = Window(kernel, (site.option("StrideH"), site.option("StrideW")), dilation, (0, 0), (0, 0))
    return window.same(x.shape[2:]) if site.option("Padding") == tflite.Padding.SAME else window


@converts("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolution(site: Site) -> Node:
    weights = relayout(site.build, site[1], "KHWC" if site.op_type == "CONV_2D" else "CHWK", "KCHW")
    dilation = (site.option("DilationHFactor", 1), site.option("DilationWFactor", 1))

    def apply(x: Node) -> Node:
        window, groups = _window(site, x, weights.shape[2:], dilation), x.shape[1] // weights.shape[1]
        return site.activated(windows.convolution(site.build, x, weights, site.optional(2), window, groups))

    return in_channel_order(site, site[0], apply)


def _transposed(
    site: Site, x: Node, bias: Node | None, strides: Sequence[int], same: bool, sizes: Sequence[int]
) -> Node:
    weights = relayout(site.build, site[1], "KHWC", "KCHW")
    window = Window(weights.shape[2:], strides, (1, 1), (0, 0), (0, 0))
    before = window.same(tuple(sizes)).before if same else (0, 0)
    full = (np.array(x.shape[1:3]) - 1) * strides + window.kernel
    window = Window(window.kernel, strides, (1, 1), before, (full - before - sizes).tolist())
    return in_channel_order(site, x, lambda x: windows.transposed_convolution(site.build, x, weights, bias, window, 1))


@converts("TRANSPOSE_CONV")
def _transposed_convolution(site: Site) -> Node:
    strides, same = (site.option("StrideH"), site.option("StrideW")), site.option("Padding") == tflite.Padding.SAME
    return site.activated(_transposed(site, site[2], site.optional(3), strides, same, site.ints(0, "shape")[1:3]))


@converts("Convolution2DTransposeBias")
def _mediapipe_transposed_convolution(site: Site) -> Node:
    if len(site.custom_options) < 12:
        raise InputError("its options are missing")
    padding, stride_w, stride_h = struct.unpack_from("<3i", site.custom_options)
    strides, same = np.array([stride_h, stride_w]), padding == _MEDIAPIPE_SAME
    before, kernel = np.array(site[0].shape[1:3]), np.array(site[1].shape[1:3])
    cropped = np.maximum(kernel - (before - 1) % strides - 1, 0) if same and strides.min() > 0 else 0
    sizes = strides * (before - 1) + kernel - cropped
    return _transposed(site, site[0], site[2], strides.tolist(), same, sizes.tolist())


def _volume_window(site: Site, kernel: Sequence[int]) -> tuple[Window, bool]:
    """And whether its padding is SAME."""
    strides, dilation = (
        [site.option(name.format(axis)) for axis in "DHW"] for name in ("Stride{}", "Dilation{}Factor")
    )
    return Window(kernel, strides, dilation, [0] * 3, [0] * 3), site.option("Padding") == tflite.Padding.SAME


@converts("CONV_3D")
def _volume_convolution(site: Site) -> Node:
    build, x = site.build, site.build.move_axis(site[0], -1, 1)
    weights = relayout(build, site[1], "DHWCK", "KCDHW")
    window, is_same = _volume_window(site, weights.shape[2:])
    made = windows.convolution(build, x, weights, site.optional(2), window.same(x.shape[2:]) if is_same else window, 1)
    return build.move_axis(site.activated(made), 1, -1)


@converts("CONV_3D_TRANSPOSE")
def _transposed_volume_convolution(site: Site) -> Node:
    build, x, sizes = site.build, site.build.move_axis(site[2], -1, 1), site.ints(0, "shape")[1:4]
    weights = relayout(build, site[1], "DHWKC", "KCDHW")
    window, is_same = _volume_window(site, weights.shape[2:])
    before = window.same(tuple(sizes)).before if is_same else window.before
    full = (np.array(x.shape[2:]) - 1) * window.strides + window.spans
    window = Window(window.kernel, window.strides, window.dilation, before, (full - before - sizes).tolist())
    made = windows.transposed_convolution(build, x, weights, site.optional(3), window, 1)
    return build.move_axis(site.activated(made), 1, -1)


@converts("AveragePool3D", "MaxPool3D")
def _volume_pool(site: Site) -> Node:
    """LiteRT has these as custom operators."""
    given, x = flexbuffers.Loads(site.custom_options), site.build.move_axis(site[0], -1, 1)
    if given.get("data_format", "NDHWC") != "NDHWC":
        raise UnsupportedError("it needs the layout NDHWC")
    window = Window(given["ksize"][1:4], given["strides"][1:4], [1] * 3, [0] * 3, [0] * 3)
    window = window.same(x.shape[2:]) if given["padding"] == "SAME" else window
    made = windows.pool_in_planes(site.build, "max" if site.op_type == "MaxPool3D" else "avg", x, window)
    return site.build.move_axis(made, 1, -1)


@converts("FULLY_CONNECTED")
def _fully_connected(site: Site) -> Node:
    if site.option("WeightsFormat"):
        raise UnsupportedError("shuffled weights are not supported")
    x, weights = site[0], site[1]
    rows = x if site.option("KeepNumDims") else site.build.reshape(x, (-1, weights.shape[1]))
    return site.activated(site.build.dense(rows, weights, site.optional(2)))


@converts("BATCH_MATMUL")
def _batch_product(site: Site) -> Node:
    flags = (site.option("AdjX"), site.option("AdjY"))
    return site.build.matmul(*(site.build.move_axis(x, -1, -2) if flag else x for x, flag in zip(site.operands, flags)))


@converts("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(site: Site) -> Node:
    kind, kernel = "max" if "MAX" in site.op_type else "avg", (site.option("FilterHeight"), site.option("FilterWidth"))
    return in_channel_order(
        site, site[0], lambda x: site.activated(windows.pool(site.build, kind, x, _window(site, x, kernel)))
    )


@converts("L2_POOL_2D")
def _root_mean_square_pool(site: Site) -> Node:
    build, kernel = site.build, (site.option("FilterHeight"), site.option("FilterWidth"))
    squares = build.op(ops.Square(), site[0])
    means = in_channel_order(site, squares, lambda x: windows.pool(build, "avg", x, _window(site, x, kernel)))
    return site.activated(build.op(ops.Sqrt(), means))
