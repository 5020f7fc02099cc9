"""Functions that the NPU has no call for, in terms of those that it has."""

import functools
import math

import numpy as np

from tvm_vx import limits
from tvm_vx.errors import InputError
from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const, normal_axis
from tvm_vx.ir.graph import Node

# Below this, adding 1 would round most of a value away, and three terms of a series are exact in float32.
_NEAR_ZERO = 1 / 64


def progression(start: Array, limit: Array, delta: Array) -> Node:
    if not delta.item() or not np.isfinite([start.item(), limit.item(), delta.item()]).all():
        raise InputError(f"it counts from {start.item()} to {limit.item()} in steps of {delta.item()}")
    limits.check_shape([count := max(math.ceil((limit.item() - start.item()) / delta.item()), 0)], "its result")
    return const(start.item() + delta.item() * np.arange(count), dtype=start.dtype.name)


def polynomial(build: Builder, x: Node, *coefficients: float) -> Node:
    """The highest power comes first."""
    total = build.linear(x, *coefficients[:2])
    for coefficient in coefficients[2:]:
        total = build.linear(build.multiply(total, x), 1, coefficient)
    return total


def _with_series(build: Builder, x: Node, elsewhere: Node, *coefficients: float) -> Node:
    series = polynomial(build, build.clip(x, -_NEAR_ZERO, _NEAR_ZERO), *coefficients)
    return build.op(ops.Where(), build.op(ops.Less(), build.op(ops.Abs(), x), _NEAR_ZERO), series, elsewhere)


def log1p(build: Builder, x: Node) -> Node:
    return _with_series(build, x, build.op(ops.Log(), build.linear(x, 1, 1)), 1 / 3, -1 / 2, 1, 0)


def expm1(build: Builder, x: Node) -> Node:
    return _with_series(build, x, build.linear(build.op(ops.Exp(), x), 1, -1), 1 / 6, 1 / 2, 1, 0)


def cumulative(build: Builder, combine: ops.Operator, x: Node, axis: int, exclusive: bool, reverse: bool) -> Node:
    """Running sums or products. Doubling the reach at each step takes log2(n) of them."""
    axis, neutral = normal_axis(axis, x.rank), int(isinstance(combine, ops.Multiply))

    def shifted(values: Node, distance: int) -> Node:
        amounts = np.eye(x.rank, dtype=int)[axis] * (-distance if reverse else distance)
        return build.pad(values, amounts.tolist(), (-amounts).tolist(), fill=float(neutral))

    if exclusive:
        x = shifted(x, 1) if x.shape[axis] > 1 else const(np.full(x.shape, neutral, x.dtype))
    for level in range((x.shape[axis] - 1).bit_length()):
        x = build.op(combine, x, shifted(x, 1 << level))
    return x


def local_response_norm(build: Builder, x: Node, axis: int, size: int, gain: float, bias: float, power: float) -> Node:
    """`x / (bias + gain * s) ** power`, where s sums the squares of `size` neighbours."""
    along = np.eye(x.rank, dtype=int)[axis]
    padded = build.pad(build.op(ops.Square(), x), (along * ((size - 1) // 2)).tolist(), (along * (size // 2)).tolist())
    total = functools.reduce(build.add, [build.slice(padded, axis, at, at + x.shape[axis]) for at in range(size)])
    base = build.linear(total, gain, bias)
    return build.multiply(x, build.op(ops.Exp(), build.linear(build.op(ops.Log(), base), -power)))
