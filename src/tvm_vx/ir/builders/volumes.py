"""Convolutions of three spatial axes as those of two: depth joins the batch, and a kernel's depth the channels."""

import numpy as np

from tvm_vx.ir.builders import windows
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.builders.weights import rearranged
from tvm_vx.ir.builders.windows import Window
from tvm_vx.ir.graph import Node


def _planes(build: Builder, x: Node, depth: Window, groups: int) -> Node:
    """[batch and depth, channels of each group at each tap, height, width]"""
    (span,), (stride,), (step,) = depth.spans, depth.strides, depth.dilation
    padded = build.pad(build.move_axis(x, 2, 1), [0, *depth.before, 0, 0, 0], [0, *depth.after, 0, 0, 0])
    taps = [build.slice(padded, 1, at, at + padded.shape[1] - span + 1, stride) for at in range(0, span, step)]
    grouped = [build.reshape(tap, (-1, x.shape[1] // groups, *x.shape[3:])) for tap in taps]
    return build.reshape(build.concat(grouped, 1), (-1, len(taps) * x.shape[1], *x.shape[3:]))


def convolution(build: Builder, x: Node, weights: Node, window: Window, groups: int) -> Node:
    filters = rearranged(weights, weights.value.swapaxes(1, 2).reshape(weights.shape[0], -1, *weights.shape[3:]))
    planes = _planes(build.role("planes"), x, window.along(0), groups)
    made = windows.convolution(build, planes, filters, None, window.along(1, 2), groups)
    return build.move_axis(build.reshape(made, (x.shape[0], -1, *made.shape[1:])), 1, 2)


def transposed_convolution(build: Builder, x: Node, weights: Node, window: Window, groups: int) -> Node:
    """`weights` has its output channels first. Each makes a channel for each phase of the depth's stride."""
    (count, inputs, _, *plane), span, stride = weights.shape, window.spans[0], window.strides[0]
    taps = -(-span // stride)
    spread = np.zeros((count, inputs, taps * stride, *plane), np.float32)
    spread[:, :, : span : window.dilation[0]] = weights.value
    by_phase = spread.reshape(count, inputs, taps, stride, *plane)[:, :, ::-1].transpose(0, 3, 2, 1, 4, 5)
    filters = rearranged(weights, by_phase.reshape(count * stride, -1, *plane), np.arange(count).repeat(stride))
    planes = _planes(build.role("planes"), x, Window([taps], [1], [1], [taps - 1], [taps - 1]), groups)
    made = windows.transposed_convolution(build, planes, filters, None, window.along(1, 2), groups)
    phases = build.move_axis(build.reshape(made, (x.shape[0], -1, count, stride, *made.shape[2:])), 2, 1)
    whole = build.reshape(phases, (x.shape[0], count, -1, *made.shape[2:]))
    end = (x.shape[2] - 1) * stride + span - window.after[0]
    return build.pad(whole, [0, 0, -window.before[0], 0, 0], [0, 0, end - whole.shape[2], 0, 0])
