"""Convolution and pooling of any rank, in terms of the two-dimensional operators."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import relax

from tvm_vx import limits
from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.formats import Shape
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.graph import Node
from tvm_vx.ir.relax.opaque import relax_op


@dataclass(frozen=True)
class Window:
    """Each field has one entry for each spatial axis."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilation: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]

    def __post_init__(self) -> None:
        if len({len(each) for each in (self.kernel, self.strides, self.dilation, self.before, self.after)}) > 1:
            raise InputError(f"its strides, dilations and pads do not all fit a kernel of {list(self.kernel)}")
        if min(*self.kernel, *self.strides, *self.dilation, 1) < 1:
            raise InputError("its kernel, strides and dilations must be positive")
        for each in (self.spans, self.strides, [*map(abs, self.before)], [*map(abs, self.after)]):
            limits.check_shape(each, "its window")

    @property
    def spans(self) -> list[int]:
        return [step * (size - 1) + 1 for size, step in zip(self.kernel, self.dilation)]

    def padded(self, totals: Sequence[int], extra_first: bool = False) -> "Window":
        """With each axis's total padding shared between its ends."""
        halves = [total // 2 for total in totals], [total - total // 2 for total in totals]
        return Window(self.kernel, self.strides, self.dilation, *(halves[::-1] if extra_first else halves))

    def same(self, sizes: Shape, extra_first: bool = False) -> "Window":
        """With the padding that gives ceil(size / stride) outputs."""
        reach = [(math.ceil(size / stride) - 1) * stride for size, stride in zip(sizes, self.strides)]
        return self.padded([max(r + span - size, 0) for r, span, size in zip(reach, self.spans, sizes)], extra_first)

    def along(self, *axes: int) -> "Window":
        fields = self.kernel, self.strides, self.dilation, self.before, self.after
        return Window(*([each[axis] for axis in axes] for each in fields))

    def in_two_axes(self) -> "Window":
        """A 1-D window runs along the width."""
        if len(self.kernel) > 1:
            return self
        return Window([1, *self.kernel], [1, *self.strides], [1, *self.dilation], [0, *self.before], [0, *self.after])

    @property
    def padding(self) -> list[int]:
        return [*self.before, *self.after]


def _check_rank(x: Node, window: Window) -> int:
    if x.rank != len(window.kernel) + 2 or not 3 <= x.rank <= 5:
        raise InputError(f"a kernel of {list(window.kernel)} does not fit an input of {list(x.shape)}")
    return x.rank - 2


def per_channel(build: Builder, values: Node, rank: int) -> Node:
    return build.reshape(values, (1, values.size, *[1] * (rank - 2)))


def _weighted(
    build: Builder, kind: type[ops.Convolution], x: Node, weights: Node, bias: Node | None, window: Window, groups: int
) -> Node:
    flat = x.rank == 3
    fixed = bias if bias is not None and bias.is_const else const(np.zeros(weights.shape[0], np.float32))
    x, weights = (build.unsqueeze(each, 2) if flat else each for each in (x, weights))
    planar = window.in_two_axes()
    result = build.op(kind(planar.strides, planar.padding, planar.dilation, groups), x, weights, fixed)
    return _biased(build, build.squeeze(result, [2]) if flat else result, None if bias is fixed else bias)


def _biased(build: Builder, x: Node, bias: Node | None) -> Node:
    return x if bias is None else build.add(x, per_channel(build, bias, x.rank))


def convolution(build: Builder, x: Node, weights: Node, bias: Node | None, window: Window, groups: int) -> Node:
    rank = _check_rank(x, window)
    if groups < 1 or min(*window.before, *window.after) < 0:
        raise InputError("its group count must be positive and its pads not negative")
    if rank < 3 and weights.is_const and x.is_real:
        return _weighted(build, ops.Conv2d, x, weights, bias, window, groups)
    options = {"strides": window.strides, "padding": window.padding, "dilation": window.dilation}
    make = getattr(relax.op.nn, f"conv{rank}d")
    return _biased(build, relax_op(build.origin, make, x, weights, groups=groups, **options), bias)


def swap_filter_channels(build: Builder, weights: Node, groups: int) -> Node:
    """Between [C, K / groups, ...] and [K, C / groups, ...]."""
    if groups < 1 or weights.shape[0] % groups:
        raise InputError(f"{weights.shape[0]} channels do not divide into {groups} groups")
    if groups == 1:
        return build.move_axis(weights, 0, 1)
    grouped = build.move_axis(build.reshape(weights, (groups, -1, *weights.shape[1:])), 1, 2)
    return build.reshape(grouped, (-1, *grouped.shape[2:]))


def transposed_convolution(
    build: Builder, x: Node, weights: Node, bias: Node | None, window: Window, groups: int
) -> Node:
    """`weights` has its output channels first. Negative padding adds outputs that hold only the bias."""
    rank = _check_rank(x, window)
    native = rank < 3 and weights.is_const
    # Relax's output padding stays below the stride.
    before = [max(amount, 0) for amount in window.before]
    after = [max(amount, 1 - stride if native else 0) for amount, stride in zip(window.after, window.strides)]
    inner = Window(window.kernel, window.strides, window.dilation, before, after)
    extra = [[0, 0, *np.subtract(*pair)] for pair in ((before, window.before), (after, window.after))]
    if native and not np.any(extra):
        return _weighted(build, ops.Conv2dTranspose, x, weights, bias, inner, groups)
    if native:
        result = _weighted(build, ops.Conv2dTranspose, x, weights, None, inner, groups)
    elif not weights.is_const and (max(window.dilation) > 1 or groups > 1):
        raise UnsupportedError("dilation and groups need constant weights")
    else:
        make = getattr(relax.op.nn, f"conv{rank}d_transpose")
        filters = swap_filter_channels(build, weights, groups)
        options = {"strides": window.strides, "padding": [*before, *after], "dilation": window.dilation}
        result = relax_op(build.origin, make, x, filters, groups=groups, **options)
    return _biased(build, build.pad(result, extra[0], extra[1]), bias)


def ceil_padding(sizes: Shape, window: Window) -> list[int]:
    """What ceil mode adds at each end. A window that would start in the padding is dropped."""
    extra = []
    for size, span, stride, before, after in zip(sizes, window.spans, window.strides, window.before, window.after):
        last = math.ceil((size + before + after - span) / stride)
        last -= last * stride >= size + before
        extra.append(max(last * stride + span - size - before - after, 0))
    return extra


def _sliding(build: Builder, combine: ops.Operator, x: Node, window: Window, fill: float) -> Node:
    """Combine each window's elements one axis at a time."""
    x = build.pad(x, [0, 0, *window.before], [0, 0, *window.after], fill=fill)
    for axis, (span, stride, step) in enumerate(zip(window.spans, window.strides, window.dilation), 2):
        if (starts := x.shape[axis] - span + 1) < 1:
            raise InputError(f"a window of {span} does not fit an input of {x.shape[axis]}")
        taps = [build.slice(x, axis, offset, offset + starts, stride) for offset in range(0, span, step)]
        x = functools.reduce(functools.partial(build.op, combine), taps)
    return x


def tiling(sizes: Shape, counts: Shape) -> Window | None:
    """The window of which so many cover each axis, if they come out even."""
    kernel, rank = [size // count for size, count in zip(sizes, counts)], len(sizes)
    is_even = not any(size % count for size, count in zip(sizes, counts))
    return Window(kernel, kernel, [1] * rank, [0] * rank, [0] * rank) if is_even else None


def pool_in_planes(
    build: Builder, kind: str, x: Node, window: Window, ceil: bool = False, count_pad: bool = False
) -> Node:
    """As `pool`, but a volume is pooled across its planes and then along its depth, which a pooling unit can do."""
    if _check_rank(x, window) < 3 or list(window.kernel) == list(x.shape[2:]):
        return pool(build, kind, x, window, ceil, count_pad)
    planes = pool(build, kind, build.reshape(x, (x.shape[0], -1, *x.shape[3:])), window.along(1, 2), ceil, count_pad)
    deep, depth = build.role("depth"), window.along(0)
    upright = Window(
        [*depth.kernel, 1], [*depth.strides, 1], [*depth.dilation, 1], [*depth.before, 0], [*depth.after, 0]
    )
    pooled = pool(deep, kind, deep.reshape(planes, (*x.shape[:3], -1)), upright, ceil, count_pad)
    return deep.reshape(pooled, (*pooled.shape[:3], *planes.shape[2:]))


def correlation(build: Builder, x: Node, weights: Node, window: Window, groups: int) -> Node:
    """A convolution whose weights are computed, as a product with every window's elements."""
    padded = build.role("windows").pad(x, [0, 0, *window.before], [0, 0, *window.after])
    plane = np.arange(math.prod(padded.shape[2:])).reshape(padded.shape[2:])
    views = np.lib.stride_tricks.sliding_window_view(plane, tuple(window.spans))
    places = views[tuple(slice(None, None, step) for step in (*window.strides, *window.dilation))]
    sizes, rows = places.shape[: x.rank - 2], build.role("windows").reshape(padded, (x.shape[0] * x.shape[1], -1))
    columns = build.role("windows").take(rows, places.reshape(math.prod(sizes), -1).T.ravel(), 1)
    filters = build.reshape(weights, (groups, weights.shape[0] // groups, -1))
    product = build.matmul(filters, build.reshape(columns, (x.shape[0], groups, -1, math.prod(sizes))))
    return build.reshape(product, (x.shape[0], weights.shape[0], *sizes))


def pool(build: Builder, kind: str, x: Node, window: Window, ceil: bool = False, count_pad: bool = False) -> Node:
    """`kind` is "max" or "avg"."""
    rank = _check_rank(x, window)
    if min(*window.before, *window.after) < 0:
        raise InputError("its pads must not be negative")
    extra = ceil_padding(x.shape[2:], window) if ceil else [0] * rank
    before, after = window.before, np.add(window.after, extra).tolist()
    if count_pad and (any(extra) or rank == 3 or max(window.dilation) > 1):
        x = build.pad(x, [0, 0, *window.before], [0, 0, *window.after])
        before, after, count_pad = [0] * rank, extra, False
    window = Window(window.kernel, window.strides, window.dilation, before, after)
    if list(window.kernel) == list(x.shape[2:]) and not any((*before, *after)) and max(window.dilation) == 1:
        return build.reduce(ops.ReduceMax if kind == "max" else ops.ReduceMean, x, range(2, x.rank))
    if max(window.kernel) == 1 and not any((*before, *after)):
        return build.index(x, [range(0, extent, step) for extent, step in zip(x.shape, (1, 1, *window.strides))])
    if rank < 3 and max(window.dilation) == 1:
        planes = build.unsqueeze(x, 2) if rank == 1 else x
        planar = window.in_two_axes()
        geometry, counted = (planar.kernel, planar.strides, planar.padding), count_pad or not any(planar.padding)
        pooled = build.op(ops.MaxPool2d(*geometry) if kind == "max" else ops.AvgPool2d(*geometry, counted), planes)
        return build.squeeze(pooled, [2]) if rank == 1 else pooled
    if kind == "max":
        return _sliding(build, ops.Maximum(), x, window, -math.inf if x.is_real else np.iinfo(x.dtype).min)
    counts = _sliding(build, ops.Add(), const(np.ones((1, 1, *x.shape[2:]), np.float32)), window, 0)
    return build.divide(_sliding(build, ops.Add(), x, window, 0), counts)
