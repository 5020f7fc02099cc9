"""Interval arithmetic on the operators, in float64: where a result can lie, given where its operands can."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node

# Stands in for infinity, which would turn into NaN when multiplied by zero.
_UNBOUNDED = 1e100
_RISING = (
    *(ops.Movement, ops.Pool, ops.Resize2d, ops.ReduceMax, ops.ReduceMin, ops.ReduceMean, ops.ReduceSum),
    *(ops.Add, ops.Maximum, ops.Minimum),
)
# Between these points, each function only rises or only falls.
_TURNS: dict[type[ops.Operator], Sequence[float]] = {
    **dict.fromkeys((ops.Clip, ops.Convert, ops.Erf, ops.Exp, ops.HardSigmoid, ops.Linear, ops.Negative), ()),
    **dict.fromkeys((ops.Relu, ops.Sigmoid, ops.Softplus, ops.Tanh), ()),
    **dict.fromkeys((ops.Abs, ops.LeakyRelu, ops.Square), (0.0,)),
    ops.Gelu: (-0.7517915, -0.7524614),  # Exact, and by tanh.
    ops.HardSwish: (-1.5,),
    ops.Elu: (0.0,),
    ops.Mish: (-1.1924312,),
    ops.Silu: (-1.2784645427610738,),
}


class Interval(NamedTuple):
    low: Array
    high: Array

    @property
    def middle(self) -> Array:
        return (self.low + self.high) / 2

    @property
    def radius(self) -> Array:
        return (self.high - self.low) / 2

    @property
    def magnitude(self) -> Array:
        return np.asarray(np.maximum(-self.low, self.high))

    def widened(self, absolute: Array | float, relative: float = 0) -> "Interval":
        low, high = self
        return Interval(low - absolute - relative * np.abs(low), high + absolute + relative * np.abs(high))

    def or_clipped(self, lowest: float, highest: float) -> "Interval":
        return Interval(np.minimum(self.low, highest), np.maximum(self.high, lowest))

    def or_flushed(self, least: float) -> "Interval":
        """Values nearer to zero than `least` may also be zero."""
        low, high = self
        return Interval(
            np.where(low < least, np.minimum(low, 0), low), np.where(high > -least, np.maximum(high, 0), high)
        )


def _wide(values: Array) -> Array:
    return values.astype(np.float64) if values.dtype.kind == "f" else values


@np.errstate(all="ignore")
def exact_values(graph: Graph, sample: Mapping[str, Array]) -> dict[Node, Array]:
    values: dict[Node, Array] = {}
    for node in graph.nodes:
        if node.is_const or node.is_a(ops.Input):
            values[node] = _wide(node.value if node.is_const else sample[node.name])
        else:
            values[node] = _wide(node.operator.evaluate([values[arg] for arg in node.args]))
    return values


def _hull(candidates: Sequence[Array]) -> Interval:
    return Interval(np.min(candidates, 0), np.max(candidates, 0))


def _share(own: Array, others: Array, axis: int) -> Array:
    """Each element's softmax, were it `own` while the rest are `others`."""
    nothing = np.full_like(others.take([0], axis), -np.inf)

    def before(x: Array) -> Array:
        return np.delete(np.logaddexp.accumulate(np.concatenate([nothing, x], axis), axis), -1, axis)

    rest = np.logaddexp(before(others), np.flip(before(np.flip(others, axis)), axis))
    return np.asarray(1 / (1 + np.exp(rest - own)))


def _normalised(x: Interval, epsilon: float) -> Interval:
    centred = x.middle - x.middle.mean(-1, keepdims=True)
    moved = x.radius + x.radius.mean(-1, keepdims=True)
    spread, blur = (np.sqrt(np.mean(each**2, -1, keepdims=True)) for each in (centred, x.radius))
    divisors = [np.sqrt(each**2 + epsilon) for each in (np.maximum(spread - blur, 0), spread + blur)]
    return _hull([end / divisor for end in (centred - moved, centred + moved) for divisor in divisors])


def _result(node: Node, operands: Sequence[Interval]) -> Interval:
    def at(*values: Array) -> Array:
        return node.operator.evaluate(values)

    x = operands[0]
    if node.is_a(*_RISING):
        return Interval(*(at(*ends) for ends in zip(*operands)))
    if node.is_a(ops.Weighted):
        _, weights, bias = operands
        middle = at(x.middle, weights.middle, bias.middle)
        spread = at(x.radius, weights.magnitude, bias.radius) + at(np.abs(x.middle), weights.radius, 0 * bias.radius)
        return Interval(middle - spread, middle + spread)
    if node.is_a(ops.LayerNorm):
        _, gain, *offset = (each.middle for each in operands)
        return _hull([end * gain + sum(offset) for end in _normalised(x, node.as_(ops.LayerNorm).epsilon)])
    if node.is_a(ops.Softmax):
        axis = node.as_(ops.Softmax).axis
        return Interval(_share(x.low, x.high, axis), _share(x.high, x.low, axis))
    if node.is_a(ops.Gating):  # It is monotonic in its state, and in each gate's pair of sums.
        gates = [list(zip(*pair)) for pair in zip(operands[1::2], operands[2::2])]
        return _hull([at(state, *itertools.chain(*sums)) for state, *sums in itertools.product(x, *gates)])
    if node.is_a(ops.Sqrt):
        return Interval(*(at(np.maximum(end, 0)) for end in x))
    if node.is_a(ops.Sin):
        return Interval(np.maximum(at(x.middle) - x.radius, -1), np.minimum(at(x.middle) + x.radius, 1))
    if node.is_a(ops.Multiply, ops.Subtract, ops.PRelu, ops.Divide):
        points = [*x, *([np.clip(0, *x)] if node.is_a(ops.PRelu) else [])]
        low, high = _hull([at(*corner) for corner in itertools.product(points, operands[1])])
        pole = node.is_a(ops.Divide) & (operands[1].low <= 0) & (operands[1].high >= 0)
        return Interval(np.where(pole, -np.inf, low), np.where(pole, np.inf, high))
    return _hull([at(point) for point in (*x, *(np.clip(turn, *x) for turn in _TURNS[type(node.operator)]))])


@np.errstate(all="ignore")
def result_interval(node: Node, operands: Sequence[Interval]) -> Interval:
    return Interval(*(np.clip(end, -_UNBOUNDED, _UNBOUNDED) for end in _result(node, operands)))
