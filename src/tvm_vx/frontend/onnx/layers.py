"""Convolutions, matrix products and pooling."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax

from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders import windows
from tvm_vx.ir.builders.builder import const
from tvm_vx.ir.builders.einsum import einsum
from tvm_vx.ir.builders.rearranging import positions
from tvm_vx.ir.builders.windows import Window
from tvm_vx.ir.graph import Node
from tvm_vx.ir.relax.opaque import relax_op


def _window(site: Site, kernel: Sequence[int]) -> tuple[Window, str]:
    """The window with its explicit pads, and the `auto_pad` mode that may replace them."""
    if list(site.attr("kernel_shape", kernel)) != list(kernel):
        raise InputError(f"kernel_shape is {site.attr('kernel_shape')} but the weights are {list(kernel)}")
    rank, mode = len(kernel), site.one_of("auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    pads = site.attr("pads", None) or [0] * 2 * rank
    strides, dilation = (site.attr(name, None) or [1] * rank for name in ("strides", "dilations"))
    pads = [0] * len(pads) if mode == "VALID" else pads
    return Window(kernel, strides, dilation, pads[:rank], pads[rank:]), mode


def _sliding_window(site: Site, x: Node, kernel: Sequence[int]) -> Window:
    window, mode = _window(site, kernel)
    return window.same(x.shape[2:], mode == "SAME_LOWER") if mode.startswith("SAME") else window


def convolve(site: Site, x: Node, weights: Node, bias: Node | None) -> Node:
    window = _sliding_window(site, x, weights.shape[2:])
    return windows.convolution(site.build, x, weights, bias, window, site.attr("group", 1))


converts("Conv")(lambda site: convolve(site, site[0], site[1], site.optional(2)))
converts("MatMul")(lambda site: site.build.matmul(site[0], site[1]))


@converts("ConvTranspose")
def _transposed_convolution(site: Site) -> Node:
    x, weights, groups = site[0], site[1], site.attr("group", 1)
    window, mode = _window(site, weights.shape[2:])
    extra = np.array(site.attr("output_padding", None) or [0] * len(window.kernel))
    wanted = site.attr("output_shape", None)
    if wanted or mode.startswith("SAME"):
        full = (np.array(x.shape[2:]) - 1) * window.strides + window.spans + extra
        # An output larger than the full one grows at its end; SAME never asks for that.
        sizes = wanted[-len(full) :] if wanted else np.minimum(np.multiply(x.shape[2:], window.strides), full)
        window = window.padded(np.maximum(full - sizes, 0).tolist(), mode != "SAME_UPPER")
        extra = extra + np.maximum(sizes - full, 0)
    window = Window(window.kernel, window.strides, window.dilation, window.before, (window.after - extra).tolist())
    filters = windows.swap_filter_channels(site.build, weights, groups)
    return windows.transposed_convolution(site.build, x, filters, site.optional(2), window, groups)


def general_product(site: Site, a: Node, b: Node, c: Node | None, beta: float) -> Node:
    build = site.build
    if a.rank < 1 or b.rank != 2:
        raise InputError(f"it needs rows and a matrix, not {list(a.shape)} and {list(b.shape)}")
    a, b = (
        build.move_axis(x, -1, -2) if site.attr(flag, 0) and x.rank > 1 else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    gain = site.attr("alpha", 1.0)
    product = build.matmul(a, b)
    product = product if gain == 1 else build.multiply(product, gain)
    return product if c is None or not beta else build.add(product, c if beta == 1 else build.multiply(c, beta))


converts("Gemm")(lambda site: general_product(site, site[0], site[1], site.optional(2), site.attr("beta", 1.0)))


converts("Einsum")(lambda site: einsum(site.build, site.attr("equation"), site.operands))


def einsum_in_relax(site: Site) -> Node:
    equation = site.attr("equation").replace(" ", "")
    return relax_op(site.build.origin, lambda *operands: relax.op.einsum(operands, equation), *site.operands)


def _pool(site: Site) -> Callable[..., Node]:
    return windows.pool_in_planes if site.import_version > 1 else windows.pool


def average_pool(site: Site, x: Node) -> Node:
    window = _sliding_window(site, x, site.attr("kernel_shape"))
    options = bool(site.attr("ceil_mode", 0)), bool(site.attr("count_include_pad", 0))
    if all(options) and max(window.dilation) > 1 and any(windows.ceil_padding(x.shape[2:], window)):
        raise UnsupportedError("runtimes disagree on what a dilated window counts where ceil_mode makes it overhang")
    return _pool(site)(site.build, "avg", x, window, *options)


converts("AveragePool")(lambda site: average_pool(site, site[0]))


@converts("com.microsoft.NhwcMaxPool")
def _max_pool_of_channels_last(site: Site) -> Node:
    x = site.build.move_axis(site[0], -1, 1)
    window, ceil = _sliding_window(site, x, site.attr("kernel_shape")), bool(site.attr("ceil_mode", 0))
    return site.build.move_axis(_pool(site)(site.build, "max", x, window, ceil), 1, -1)


@converts("MaxPool")
def _max_pool(site: Site) -> list[Node]:
    build, x = site.build, site[0]
    window, ceil = _sliding_window(site, x, site.attr("kernel_shape")), bool(site.attr("ceil_mode", 0))
    column_major = site.attr("storage_order", 0)
    peaks = _pool(site)(build, "max", x, window, ceil)
    if not site.wants(1):
        return [peaks]
    places = positions(x)
    if column_major:
        places = places.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(0, 1, *range(x.rank - 1, 1, -1))
    return [peaks, _peak_places(site, x, peaks, window, places)]


def _peak_places(site: Site, x: Node, peaks: Node, window: Window, places: np.ndarray) -> Node:
    """The first place in each window that holds its peak."""
    build, flat = site.build, site.build.reshape(x, (-1,))
    found = const(np.zeros(peaks.shape, np.int64))
    grid = np.indices(peaks.shape, sparse=True)
    for tap in reversed(list(np.ndindex(*window.kernel))):
        steps = zip(grid[2:], window.strides, tap, window.dilation, window.before)
        at = [index * stride + offset * step - before for index, stride, offset, step, before in steps]
        clipped = [np.clip(each, 0, extent - 1) for each, extent in zip(at, x.shape[2:])]
        inside = np.all(np.broadcast_arrays(*map(np.equal, at, clipped)), 0)
        equal = build.op(ops.Equal(), build.take(flat, positions(x)[(*grid[:2], *clipped)], 0), peaks)
        found = build.op(ops.Where(), build.op(ops.LogicalAnd(), equal, inside), places[(*grid[:2], *clipped)], found)
    return found


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(site: Site) -> Node:
    return site.build.reduce(
        ops.ReduceMean if "Average" in site.op_type else ops.ReduceMax, site[0], range(2, site[0].rank)
    )


@converts("LpPool", "GlobalLpPool")
def _lp_pool(site: Site) -> Node:
    build, x, power = site.build, site[0], site.attr("p", 2)
    window = _sliding_window(site, x, site.attr("kernel_shape", x.shape[2:]))
    if site.attr("ceil_mode", 0):
        raise UnsupportedError("ceil_mode=1 is not supported")
    raised = build.op(ops.Square(), x) if power == 2 else build.op(ops.Power(), build.op(ops.Abs(), x), power)
    total = build.linear(windows.pool(build, "avg", raised, window, count_pad=True), math.prod(window.kernel))
    return build.op(ops.Sqrt(), total) if power == 2 else build.op(ops.Power(), total, 1 / power)
