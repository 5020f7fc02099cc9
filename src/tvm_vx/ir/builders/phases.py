"""Splitting a kernel by the remainder of its taps' positions, which turns a stride into channels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Node


@dataclass(frozen=True)
class Phases:
    """Along one axis: for each old tap, its phase and its offset in the image at the lower resolution."""

    count: int
    phases: Array
    offsets: Array

    @property
    def first(self) -> int:
        return int(self.offsets.min())

    @property
    def taps(self) -> int:
        return int(self.offsets.max()) - self.first + 1


def phase_kernels(weights: Array, rows: Phases, columns: Phases) -> Array:
    """[K, C, H, W] as [row phase, column phase, K, C, new H, new W]."""
    spread = np.zeros((rows.count, columns.count, *weights.shape[:2], rows.taps, columns.taps), np.float32)
    y, x = (rows.offsets - rows.first)[:, None], columns.offsets - columns.first
    spread[rows.phases[:, None], columns.phases, :, :, y, x] = weights.transpose(2, 3, 0, 1)
    return spread


def unit_stride_conv(
    build: Builder, x: Node, weights: Node, bias: Node, firsts: Sequence[int], sizes: Sequence[int], groups: int
) -> Node:
    """`sizes` outputs, of which the first reads from `firsts` on; zeros stand outside the image."""
    before = [-first for first in firsts]
    after = [
        size + taps - 1 + first - has for size, taps, first, has in zip(sizes, weights.shape[2:], firsts, x.shape[2:])
    ]
    if any(has + min(a, 0) + min(b, 0) < 1 for has, a, b in zip(x.shape[2:], before, after)):
        x = build.pad(x, [0, 0, *np.maximum(before, 0)], [0, 0, *np.maximum(after, 0)])
        before, after = np.minimum(before, 0).tolist(), np.minimum(after, 0).tolist()
    cropped = build.pad(x, [0, 0, *np.minimum(before, 0)], [0, 0, *np.minimum(after, 0)])
    return build.op(
        ops.Conv2d(padding=np.maximum([*before, *after], 0).tolist(), groups=groups), cropped, weights, bias
    )
