"""Give each convolution a form that Teflon gets right. It takes any, and only asserts its limits, or not even that.

    a batch                      becomes      one convolution for each image
    a stride past 2              becomes      phases as channels, or a smaller stride and a slice
    a dilation, or 1x3 taps      becomes      a square kernel with zeros in it
    other padding than `SAME`    becomes      a pad of its own

No code changes.
"""

from dataclasses import replace

import numpy as np

from tvm_vx.errors import UnsupportedError
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.builders.weights import rearranged
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.forms.lower_strides import space_to_depth
from tvm_vx.target.delegates import Limits

# Teflon pads a strided layer by special cases, which hold for even sides past this.
_SMALL_SIDE = 5


def _pads_itself(x: Node, side: int, stride: int, padding: list[int], limits: Limits) -> bool:
    before = (side - stride) // 2
    is_usual = stride == 1 or all(extent % 2 == 0 and extent > _SMALL_SIDE for extent in x.shape[2:])
    return side in limits.padded_kernels and is_usual and padding == [before] * 2 + [side - stride - before] * 2


def _squared(layer: Node, limits: Limits) -> Node:
    """Of one image, with equal strides that Teflon has."""
    build, conv, (x, weights, bias) = Builder(layer.origin), layer.as_(ops.Conv2d), layer.args
    spans, stride = np.subtract(weights.shape[2:], 1) * conv.dilation + 1, conv.strides[0]
    # A depthwise layer of one tap has three, like those that Teflon is tested on.
    side = max(int(spans.max()) | 1, limits.padded_kernels[0] if conv.groups > 1 else 1)
    if side > limits.largest_kernel:
        return _too_large(layer, limits)
    spare = side - spans
    ahead = np.clip((side - stride) // 2 - np.array(conv.padding[:2]), 0, spare)
    filters = np.zeros((*weights.shape[:2], side, side), np.float32)
    rows, columns = (slice(first, first + span, step) for first, span, step in zip(ahead, spans, conv.dilation))
    filters[:, :, rows, columns] = weights.value
    before = ahead + conv.padding[:2]
    after = (np.subtract(layer.shape[2:], 1) * stride + side - x.shape[2:] - before).clip(0)
    padding = [*before.tolist(), *after.tolist()]
    if not _pads_itself(x, side, stride, padding, limits):
        while any(padding):
            step = np.minimum(padding, limits.most_padding)
            x, padding = build.pad(x, (0, 0, *step[:2]), (0, 0, *step[2:])), (padding - step).tolist()
    square = ops.Conv2d(conv.strides, padding, groups=conv.groups)
    return build.like(layer, x, rearranged(weights, filters), bias, operator=square)


def _too_large(layer: Node, limits: Limits) -> Node:
    """Teflon leaves a dilated layer to the CPU. One that covers its image is a dense layer."""
    build, conv, (x, weights, bias) = Builder(layer.origin), layer.as_(ops.Conv2d), layer.args
    if max(conv.dilation) > 1:
        return layer
    if 1 in weights.shape[2:]:
        return replace(layer, operator=replace(conv, dilation=[2 if taps == 1 else 1 for taps in weights.shape[2:]]))
    if weights.shape[2:] == x.shape[2:] and conv.groups == 1 and not any(conv.padding):
        flat = (build.reshape(each, (each.shape[0], -1)) for each in (x, weights))
        return build.reshape(build.like(layer, *flat, bias, operator=ops.Dense()), layer.shape)
    raise UnsupportedError(
        f"The layer '{layer.origin.source}' has a kernel of {list(weights.shape[2:])}, and Teflon is known to be right "
        f"only up to {limits.largest_kernel}x{limits.largest_kernel}. Use --delegate vx, or --output-format c."
    )


def _limited(layer: Node, limits: Limits) -> Node:
    build, conv, (x, *filters) = Builder(layer.origin), layer.as_(ops.Conv2d), layer.args
    if x.shape[0] > 1:
        return build.concat(
            [_limited(build.like(layer, each, *filters), limits) for each in build.split(x, 0, x.shape[0])], 0
        )
    if conv.strides[0] == conv.strides[1] and conv.strides[0] in limits.strides:
        return _squared(layer, limits)
    if conv.groups == 1 and min(filters[0].shape[2:]) >= min(conv.strides) and max(conv.strides) > max(limits.strides):
        return _limited(space_to_depth(layer), limits)
    stride = 2 if all(each % 2 == 0 for each in conv.strides) else 1
    every = _squared(build.like(layer, *layer.args, operator=replace(conv, strides=(stride, stride))), limits)
    steps = (1, 1, *(each // stride for each in conv.strides))
    return build.index(every, [range(0, extent * step, step) for extent, step in zip(layer.shape, steps)])


def limit_convolutions(graph: Graph, limits: Limits) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        return _limited(node, limits) if node.is_a(ops.Conv2d) and node.args[1].format else None

    return graph.rewrite(rule)


def LimitConvolutions(limits: Limits) -> GraphPass:
    return GraphPass("LimitConvolutions", lambda graph: limit_convolutions(graph, limits))
