"""Reading an image between its pixels. It is gathers and sums, which the NPU can do."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tvm_vx.errors import InputError
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.builders.formulas import polynomial
from tvm_vx.ir.graph import Node

Taps = list[tuple[Node, Node]]
"""Whole positions along one axis, as real numbers, each with its weight."""
OUTSIDES = ("zeros", "border", "reflection")
_CUBIC_SHARPNESS = -0.75


def taps_around(build: Builder, places: Node, mode: str) -> Taps:
    if mode == "nearest":
        return [(build.op(ops.Round(), places), build.linear(places, 0, 1))]
    below, a = build.op(ops.Floor(), places), _CUBIC_SHARPNESS
    past = build.subtract(places, below)
    short = build.linear(past, -1, 1)
    if mode == "linear":
        return [(below, short), (build.linear(below, 1, 1), past)]
    near, far = (a + 2, -a - 3, 0, 1), (a, -2 * a, a, 0)
    curves = ((past, far), (past, near), (short, near), (short, far))
    return [(build.linear(below, 1, at), polynomial(build, x, *curve)) for at, (x, curve) in enumerate(curves, -1)]


def zero_outside(build: Builder, taps: Taps, extent: int) -> Taps:
    def inside(at: Node) -> Node:
        return build.op(ops.Less(), build.op(ops.Abs(), build.linear(at, 1, (1 - extent) / 2)), extent / 2)

    return [(at, build.op(ops.Where(), inside(at), weight, 0.0)) for at, weight in taps]


def sample(
    build: Builder, image: Node, first_axis: int, taps: Sequence[Taps], combine: ops.Operator | None = None
) -> Node:
    """The axes from `first_axis` on, one for each of `taps`, become the axes of the places. Edges repeat outwards."""
    extents, after = image.shape[first_axis:][: len(taps)], image.shape[first_axis + len(taps) :]
    flat, terms = build.reshape(image, (*image.shape[:first_axis], -1, *after)), []
    for corner in itertools.product(*taps):
        offsets = [
            build.multiply(build.astype(build.clip(at, 0, extent - 1), "int32"), math.prod(extents[axis + 1 :]))
            for axis, ((at, _), extent) in enumerate(zip(corner, extents))
        ]
        weight = functools.reduce(build.multiply, [weight for _, weight in corner])
        picked = build.take(flat, functools.reduce(build.add, offsets), first_axis)
        terms.append(build.multiply(picked, build.reshape(weight, (*weight.shape, *[1] * len(after)))))
    return functools.reduce(functools.partial(build.op, combine or ops.Add()), terms)


def _reflected(build: Builder, places: Node, low: float, high: float) -> Node:
    if not (span := high - low):
        return build.linear(places, 0, low)
    laps = build.op(ops.Round(), build.linear(places, 0.5 / span, -0.5 * low / span))
    return build.linear(build.op(ops.Abs(), build.subtract(places, build.linear(laps, 2 * span, low))), 1, low)


class Grid(NamedTuple):
    """How an image is read at places from -1 to 1."""

    mode: str
    outside: str
    aligns_corners: bool

    def _taps(self, build: Builder, unit: Node, extent: int) -> Taps:
        margin = 0 if self.aligns_corners else 0.5
        places = build.linear(unit, (extent - 1) / 2 + margin, (extent - 1) / 2)
        if self.outside == "reflection" and self.mode == "nearest":
            places = _reflected(build, places, -margin, extent - 1 + margin)
        taps = taps_around(build, places, self.mode)
        if self.outside == "reflection":
            return [(build.op(ops.Round(), _reflected(build, at, -margin, extent - 1 + margin)), w) for at, w in taps]
        return zero_outside(build, taps, extent) if self.outside == "zeros" else taps

    def sampled(self, build: Builder, x: Node, grid: Node) -> Node:
        if grid.rank != x.rank or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.rank - 2):
            raise InputError(f"a grid of {list(grid.shape)} does not fit an input of {list(x.shape)}")
        results = []
        for image, places in zip(build.split(x, 0, x.shape[0]), build.split(grid, 0, x.shape[0])):
            units = [build.squeeze(each, [0, -1]) for each in build.split(places, -1, x.rank - 2)[::-1]]
            taps = [self._taps(build.role("places"), unit, extent) for unit, extent in zip(units, x.shape[2:])]
            results.append(sample(build, image, 2, taps))
        return build.concat(results, 0)
