"""Layers that read an image at places which are computed: aligned regions of interest, and deformable convolution."""

from typing import NamedTuple

import numpy as np

from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.frontend import sampling
from tvm_vx.ir import ops
from tvm_vx.ir.builders import windows
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.windows import Window
from tvm_vx.ir.graph import Node


def _is_near(build: Builder, places: Node, extent: int) -> Node:
    """1 within a pixel of the image, and else 0."""
    distance = build.op(ops.Abs(), build.linear(places, 1, (1 - extent) / 2))
    return build.astype(build.op(ops.LessEqual(), distance, (extent + 1) / 2), "float32")


class RoiAlign(NamedTuple):
    size: tuple[int, int]
    scale: float
    samples: int
    """Along each axis of a bin. With 0, there is about one for each pixel."""
    is_aligned: bool
    takes_the_largest: bool = False

    def _bins(self, build: Builder, boxes: Node, axis: int) -> tuple[Node, Node]:
        """Where each starts and how long all are, as [region, bin, 1] and [region, 1, 1]."""
        first, last = (build.reshape(build.slice(boxes, 1, at, at + 1), (-1, 1, 1)) for at in (1 - axis, 3 - axis))
        length = build.linear(build.subtract(last, first), self.scale)
        length = build.linear(length if self.is_aligned else build.op(ops.Maximum(), length, 1.0), 1 / self.size[axis])
        start = build.linear(first, self.scale, -0.5 * self.is_aligned)
        return build.add(start, build.multiply(length, np.arange(self.size[axis], dtype=np.float32)[:, None])), length

    def _taps(self, build: Builder, boxes: Node, axis: int, extent: int) -> sampling.Taps:
        starts, length = self._bins(build, boxes, axis)
        places = build.add(
            starts, build.multiply(length, (np.arange(self.samples, dtype=np.float32) + 0.5) / self.samples)
        )
        places = build.reshape(places, (boxes.shape[0], *((-1, 1) if axis == 0 else (1, -1))))
        taps = sampling.taps_around(build, build.clip(places, 0, extent - 1), "linear")
        return [(at, build.multiply(weight, _is_near(build, places, extent))) for at, weight in taps]

    def _shares(self, build: Builder, boxes: Node, axis: int, extent: int) -> Node:
        """[region, bin, pixel]. Samples lie over half a pixel apart, so only so many can be near the image."""
        starts, length = self._bins(build, boxes, axis)
        count = build.op(ops.Ceil(), length)
        step = build.divide(length, divisor := build.op(ops.Maximum(), count, 1.0))
        before = build.divide(build.linear(starts, -1, -1), build.op(ops.Maximum(), step, 0.5))
        first = build.op(ops.Floor(), build.op(ops.Maximum(), build.linear(before, 1, -1), 0.0))
        first = build.multiply(first, build.astype(build.op(ops.Greater(), count, 1.0), "float32"))
        numbers = build.add(first, np.arange(2 * extent + 6, dtype=np.float32))
        places = build.add(starts, build.multiply(build.linear(numbers, 1, 0.5), step))
        counts = build.multiply(
            build.astype(build.op(ops.Less(), numbers, count), "float32"), _is_near(build, places, extent)
        )
        apart = build.subtract(
            build.unsqueeze(build.clip(places, 0, extent - 1), 3), np.arange(extent, dtype=np.float32)
        )
        hats = build.op(ops.Relu(), build.linear(build.op(ops.Abs(), apart), -1, 1))
        return build.squeeze(build.matmul(build.unsqueeze(build.divide(counts, divisor), 2), hats), [2])

    def _adaptive(self, build: Builder, x: Node, boxes: Node, images: Node) -> Node:
        """Averaging is linear along each axis, so it is two matrix products."""
        (count, channels, height, width), regions, where = x.shape, boxes.shape[0], build.role("places")
        down, across = (self._shares(where, boxes, axis, extent) for axis, extent in enumerate((height, width)))
        if count > 1:
            own = where.op(
                ops.Equal(), where.reshape(images, (-1, 1, 1, 1)), np.arange(count, dtype=np.float32)[:, None]
            )
            down = where.multiply(where.unsqueeze(down, 2), where.astype(own, "float32"))
        rows = build.reshape(build.move_axis(x, 1, 2), (count * height, -1))
        bands = build.reshape(build.matmul(build.reshape(down, (-1, count * height)), rows), (regions, -1, width))
        bins = build.matmul(bands, build.move_axis(across, 1, 2))
        return build.move_axis(build.reshape(bins, (regions, self.size[0], channels, self.size[1])), 2, 1)

    def pooled(self, build: Builder, x: Node, boxes: Node, images: Node) -> Node:
        """`boxes` are rows of left, top, right and bottom, and `images` says which of the batch each is in."""
        if x.rank != 4 or boxes.shape != (images.size, 4):
            raise InputError(f"it needs images and rows of four corners, not {list(x.shape)} and {list(boxes.shape)}")
        where = build.role("places")
        images = where.reshape(where.astype(images, "float32"), (-1, 1, 1))
        if self.samples <= 0 and self.takes_the_largest:
            raise UnsupportedError("the mode max needs a sampling_ratio above 0")
        if self.samples <= 0:
            return self._adaptive(build, x, boxes, images)
        taps = [self._taps(where, boxes, axis, extent) for axis, extent in enumerate(x.shape[2:])]
        taps[:0] = [[(images, const(np.ones((1, 1, 1), np.float32)))]] * (x.shape[0] > 1)
        planes = build.move_axis(x, 0, 1) if x.shape[0] > 1 else build.squeeze(x, [0])
        read = sampling.sample(build, planes, 1, taps, ops.Maximum() if self.takes_the_largest else None)
        window = Window([self.samples] * 2, [self.samples] * 2, [1, 1], [0, 0], [0, 0])
        flat = build.reshape(read, (1, -1, *read.shape[2:]))
        bins = windows.pool(build, "max" if self.takes_the_largest else "avg", flat, window)
        return build.move_axis(build.reshape(bins, (*read.shape[:2], *self.size)), 1, 0)


def _columns(build: Builder, image: Node, offsets: Node, window: Window) -> Node:
    """[channel, tap, row, column], for one image's channels that share their offsets, which are [tap, axis, ...]."""
    where, taps = build.role("places"), []
    grid = np.indices((*window.kernel, *offsets.shape[2:]), np.float32).reshape(2, 2, -1, *offsets.shape[2:])
    for axis, extent in enumerate(image.shape[1:]):
        usual = grid[0, axis] * window.dilation[axis] + grid[1, axis] * window.strides[axis] - window.before[axis]
        places = where.add(where.squeeze(where.slice(offsets, 1, axis, axis + 1), [1]), usual)
        taps.append(sampling.zero_outside(where, sampling.taps_around(where, places, "linear"), extent))
    return sampling.sample(build, image, 1, taps)


def deformable_convolution(
    build: Builder,
    x: Node,
    weights: Node,
    offsets: Node,
    bias: Node | None,
    mask: Node | None,
    window: Window,
    groups: int,
) -> Node:
    if x.rank != 4:
        raise UnsupportedError("it needs two spatial axes")
    taps, plane = weights.shape[2] * weights.shape[3], offsets.shape[2:]
    if offsets.shape[1] % (2 * taps) or x.shape[1] % (sets := offsets.shape[1] // (2 * taps)):
        raise InputError(f"offsets of {list(offsets.shape)} do not fit {taps} taps and {x.shape[1]} channels")
    images = build.split(build.reshape(x, (-1, *x.shape[2:])), 0, x.shape[0] * sets)
    moves = build.split(build.reshape(offsets, (-1, 2, *plane)), 0, len(images))
    columns = build.stack([_columns(build, *pair, window) for pair in zip(images, moves)])
    if mask is not None:
        columns = build.multiply(columns, build.reshape(mask, (len(images), 1, taps, *plane)))
    filters, single = (
        build.reshape(weights, (weights.shape[0], -1, 1, 1)),
        Window([1, 1], [1, 1], [1, 1], [0, 0], [0, 0]),
    )
    return windows.convolution(build, build.reshape(columns, (x.shape[0], -1, *plane)), filters, bias, single, groups)
