"""Limits on each tensor's values that hold for every input, from the weights and the operators alone."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvm_vx.formats import Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node


class Bounds(NamedTuple):
    """They hold up to fp32's own rounding, and say nothing of a NaN."""

    low: float
    high: float

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


UNBOUNDED = Bounds(-math.inf, math.inf)
# Monotonic in each operand on either side of zero, so the extremes lie at the operands' ends or at zero.
_MONOTONIC = (
    *(ops.Abs, ops.Clip, ops.Convert, ops.Elu, ops.Erf, ops.Exp, ops.HardSigmoid, ops.LeakyRelu),
    *(ops.Linear, ops.Negative, ops.Relu, ops.Sigmoid, ops.Sign, ops.Softplus, ops.Square, ops.Tanh),
    *(ops.Add, ops.Maximum, ops.Minimum, ops.Multiply, ops.PRelu, ops.Subtract),
)
_SLACK = 2.0**-16
_DIP = 0.375
"""How far below zero HardSwish goes, and Swish, Mish and GELU do not."""


def _hull(values: Array | Sequence[float]) -> Bounds:
    """A NaN stands for a limit that could not be found, such as infinity less infinity."""
    ends = Bounds(float(np.min(values)), float(np.max(values)))
    return UNBOUNDED if math.isnan(ends.low) else ends


def _loosened(x: Bounds) -> Bounds:
    """For an operator that jumps, where fp32's rounding of the operand can decide a whole step."""
    return _hull([x.low - abs(x.low) * _SLACK, x.high + abs(x.high) * _SLACK])


def _at_corners(operator: ops.Operator, operands: Sequence[Bounds]) -> Bounds:
    corners = itertools.product(*((low, min(max(low, 0), high), high) for low, high in operands))
    return _hull(operator.evaluate(list(np.array(list(corners), np.float64).T)))


def channel_bounds(layer: Node, x: Bounds) -> tuple[Array, Array]:
    """The least and the most that each output channel of a layer can be, for an input within finite bounds."""
    _, weights, bias = layer.args
    rows = weights.value.reshape(bias.size, -1)
    rising, falling = (side(rows, 0).sum(1, dtype=np.float64) for side in (np.maximum, np.minimum))
    low, high = min(x.low, 0), max(x.high, 0)  # Padding is zero.
    return rising * low + falling * high + bias.value, rising * high + falling * low + bias.value


def _of_type(dtype: str) -> Bounds:
    if dtype == "bool":
        return Bounds(0, 1)
    return Bounds(float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)) if "int" in dtype else UNBOUNDED


def _computed(node: Node, operands: Sequence[Bounds]) -> Bounds:
    x, operator = operands[0], node.operator
    match operator:
        case ops.Cast() | ops.ReduceMax() | ops.ReduceMean() | ops.ReduceMin() | ops.Resize2d() | ops.MaxPool2d():
            return x
        case ops.Pad():
            return _hull([*x, operator.fill])
        case ops.Movement():
            return _hull(np.array(operands[: len(node.data_args)]))
        case ops.Where():
            return _hull(np.array(operands[1:]))
        case ops.AvgPool2d():
            return _hull([*x, 0])
        case ops.ReduceSum():
            return _hull(np.multiply(x, node.args[0].size // node.size))
        case ops.Matmul():
            return _hull(np.multiply(_at_corners(ops.Multiply(), operands), node.args[0].shape[-1]))
        case ops.Weighted() if math.isfinite(x.peak):
            return _hull(np.array(channel_bounds(node, x)))
        case ops.Ceil() | ops.Floor() | ops.Round():
            return _at_corners(operator, [_loosened(x)])
        case ops.Softmax():
            return Bounds(0, 1)
        case ops.Sin() | ops.Cos():
            return Bounds(-1, 1)
        case ops.Gelu() | ops.HardSwish() | ops.Mish() | ops.Silu():
            return Bounds(-_DIP if x.low < 0 else 0, max(x.high, 0))
        case ops.Log() | ops.Rsqrt() | ops.Sqrt():
            return _at_corners(operator, [_hull(np.maximum(x, 0))])
        case ops.Divide() if operands[1].low > 0 or operands[1].high < 0:
            return _at_corners(operator, operands)
    return _at_corners(operator, operands) if node.is_a(*_MONOTONIC) else UNBOUNDED


def _rounded(exact: Bounds, stored: Format) -> Bounds:
    """Each channel's format rounds both ends."""
    if stored.is_float:
        return _hull(stored.round(np.array(exact)))
    ends = [Format.of(stored.dtype, *pair).round(np.array(exact)) for pair in zip(stored.scales, stored.zero_points)]
    return _hull(np.array(ends))


def bounds_of(graph: Graph) -> dict[Node, Bounds]:
    """A real input is unbounded, and so is the result of an operator that has no rule here."""
    found: dict[Node, Bounds] = {}
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if node.is_const:
                found[node] = _hull(node.value) if node.size else UNBOUNDED
            elif node.is_real and node.args:
                exact = _computed(node, [found[arg] for arg in node.args])
                found[node] = _rounded(_loosened(exact), node.format) if node.format else exact
            else:
                found[node] = _of_type(node.dtype)
    return found
