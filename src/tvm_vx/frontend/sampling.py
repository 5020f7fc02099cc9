"""Reading an image between its pixels. At constant places it is gathers and sums, which the NPU can do."""

import functools
import itertools
import math
from collections.abc import Sequence

from tvm_vx.frontend.formulas import polynomial
from tvm_vx.ir import ops
from tvm_vx.ir.builder import Builder
from tvm_vx.ir.graph import Node

Taps = list[tuple[Node, Node]]
"""Whole positions along one axis, as real numbers, each with its weight."""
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


def sample(build: Builder, image: Node, first_axis: int, taps: Sequence[Taps]) -> Node:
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
    return functools.reduce(build.add, terms)
