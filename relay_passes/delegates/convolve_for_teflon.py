"""Write what Teflon lacks as convolutions, which it has, where that keeps a run of layers on the NPU.

    average_pool(x)                   becomes      a depthwise convolution
    max_pool(x)                       becomes      x + relu(shifted(x) - x), across and then down
    x[some channels]                  becomes      a 1x1 convolution that picks them
    x[every second row and column]    becomes      a depthwise convolution of stride 2; so does a resize by a half

Each partition costs a run of the NPU and a transpose at either end, which is more than these layers do. Nothing that
enlarges an image is rewritten: no convolution makes more pixels than it reads. No code changes, except by an average's
rounding.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tvm_vx.formats import Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.delegates.fit_builtins import as_convolution
from tvm_vx.target.delegates import Limits

_ON_THE_NPU = (ops.Add, ops.Concat, ops.Conv2d, ops.Pad, ops.Relu, ops.Sigmoid)
_LARGEST_MAX_POOL = 3
_WHOLE_NUMBERS = Format.of("uint8", 1 / 127, 128)


def _by_channel(node: Node, x: Node, taps: Array, window: ops.Conv2d, result: Format | None) -> Node:
    """Every channel with the same taps, which are -1, 0 or 1."""
    channels = x.shape[1]
    weights = const(np.broadcast_to(taps, (channels, 1, *taps.shape)), _WHOLE_NUMBERS, "float32")
    layer = Builder(node.origin).op(replace(window, groups=channels), x, weights, const(np.zeros(channels)))
    return layer.with_format(result)


def _copy(node: Node, x: Node, strides: tuple[int, ...] = (1, 1)) -> Node:
    return _by_channel(node, x, np.ones((1, 1)), ops.Conv2d(strides), node.format)


def _with_the_next(node: Node, x: Node, axis: int) -> Node:
    """The larger of each pixel and the next along an axis. The last one meets a zero."""
    assert x.format is not None
    taps = np.zeros((3, 3))
    taps[1, 1], taps[2 - axis, 1 + axis] = -1, 1
    excess = _by_channel(node, x, taps, ops.Conv2d(padding=(1, 1, 1, 1)), replace(x.format, zero_points=(0,)))
    return Builder(node.origin).add(x, excess).with_format(x.format)


def _max_pool(node: Node, limits: Limits) -> Node | None:
    (x,), pool, build = node.args, node.as_(ops.Pool), Builder(node.origin)
    assert x.format is not None
    pads_with_the_least = x.format.zero_point == 0 or not any(pool.padding)
    if max(pool.kernel) > _LARGEST_MAX_POOL or not pads_with_the_least or not _has_strides(pool, limits):
        return None
    # Each result then lies at the first pixel of its window.
    x = build.pad(x, (0, 0, *pool.padding[:2]), (0, 0, 0, 0))
    for axis in (0, 1):
        for _ in range(pool.kernel[axis] - 1):
            x = _with_the_next(node, x, axis)
    corner = np.zeros(np.subtract(x.shape[2:], np.subtract(node.shape[2:], 1) * pool.strides))
    corner[0, 0] = 1
    return _by_channel(node, x, corner, ops.Conv2d(pool.strides), node.format)


def _has_strides(window: ops.Windowed, limits: Limits) -> bool:
    return window.strides[0] == window.strides[1] and window.strides[0] in limits.strides


def _average(node: Node, limits: Limits) -> Node | None:
    (x,) = node.args
    if node.is_a(ops.ReduceMean):
        if sorted(node.as_(ops.Reduction).axes) != [2, 3]:
            return None
        node = replace(node, operator=ops.AvgPool2d(x.shape[2:]))
    pool = node.as_(ops.AvgPool2d)
    counts_all = pool.count_pad or not any(pool.padding)
    fits = counts_all and max(pool.kernel) <= limits.largest_kernel and _has_strides(pool, limits)
    return as_convolution(node) if fits else None


def _halved(node: Node, limits: Limits) -> Node | None:
    (x,), coordinates = node.args, node.as_(ops.Resize2d).coordinates
    if tuple(2 * extent for extent in node.shape[2:]) != x.shape[2:] or coordinates == "align_corners":
        return None
    pool = ops.AvgPool2d((2, 2) if coordinates == "half_pixel" else (1, 1), (2, 2))
    return _average(replace(node, operator=pool), limits)


def _picks(node: Node, _limits: Limits) -> Node | None:
    """Of a slice, or of a gather with constant indices."""
    x, settings = node.args[0], [arg.data for arg in node.args[1:]]
    if any(each is None for each in settings) or x.rank != node.rank:
        return None
    places = node.operator.evaluate([np.arange(x.size).reshape(x.shape), *(arg.value for arg in node.args[1:])])
    _, channels, rows, columns = (each.ravel() for each in np.unravel_index(places[:1, :, :1, :1], x.shape))
    stride = 1 if node.shape[2:] == x.shape[2:] else 2
    taps = np.zeros(
        (len(channels), x.shape[1], *np.subtract(x.shape[2:], np.subtract(node.shape[2:], 1) * stride).clip(1, 2))
    )
    if max(rows[0] - taps.shape[2], columns[0] - taps.shape[3]) >= 0:
        return None
    taps[np.arange(len(channels)), channels, rows[0], columns[0]] = 1
    picked = np.arange(x.size).reshape(x.shape)[:, channels, rows[0] :: stride, columns[0] :: stride]
    conv = ops.Conv2d((stride, stride))
    if not np.array_equal(picked, places) or conv.result_shape([x.shape, taps.shape, taps.shape[:1]]) != node.shape:
        return None
    if np.array_equal(channels, np.arange(x.shape[1])):
        return _by_channel(node, x, taps[0, 0], conv, node.format)
    operands = x, const(taps, _WHOLE_NUMBERS, "float32"), const(np.zeros(len(channels)))
    return Builder(node.origin).like(node, *operands, operator=conv)


_REWRITES: dict[type[ops.Operator], Callable[[Node, Limits], Node | None]] = {
    ops.AvgPool2d: _average,
    ops.Convert: lambda node, _: _copy(node, node.args[0]),
    ops.MaxPool2d: _max_pool,
    ops.ReduceMean: _average,
    ops.Resize2d: _halved,
    ops.Slice: _picks,
    ops.Take: _picks,
}


def _is_an_image(node: Node) -> bool:
    return node.rank == 4 and node.shape[0] == 1 and node.format is not None and node.format.dtype == "uint8"


def convolve_for_teflon(graph: Graph, limits: Limits) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        rewrite = _REWRITES.get(type(node.operator))
        if rewrite is None or not (_is_an_image(node) and _is_an_image(x := node.args[0]) and x.is_a(*_ON_THE_NPU)):
            return None
        stays = any(user.is_a(*_ON_THE_NPU, *_REWRITES, ops.Reshape) for user in graph.users[old])
        return rewrite(node, limits) if stays else None

    return graph.rewrite(rule)


def ConvolveForTeflon(limits: Limits) -> GraphPass:
    return GraphPass("ConvolveForTeflon", lambda graph: convolve_for_teflon(graph, limits), opt_level=1)
