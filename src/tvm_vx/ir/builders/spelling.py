"""Elementwise functions in terms of the few that every back end has."""

import math

from tvm_vx.ir import ops
from tvm_vx.ir.builders.activations import elu
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Node

# Abramowitz and Stegun, 7.1.26. Its error is under 2e-7.
_ERF_STRETCH, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
# Below this, erf is a straight line to a part in a million, and the formula has lost its digits.
_ERF_LINEAR = 2e-3
_LOG1P_LINEAR = 1e-3


def _where_below(build: Builder, x: Node, limit: float, below: Node, above: Node) -> Node:
    return build.op(ops.Where(), build.op(ops.Less(), x, limit), below, above)


def _erf(build: Builder, x: Node) -> Node:
    size = build.op(ops.Abs(), x)
    t = build.divide(1.0, build.linear(size, _ERF_STRETCH, 1))
    series = build.linear(t, _ERF_TERMS[0])
    for term in _ERF_TERMS[1:]:
        series = build.multiply(build.linear(series, 1, term), t)
    tail = build.multiply(series, build.op(ops.Exp(), build.linear(build.multiply(size, size), -1)))
    far = _where_below(build, x, 0, build.linear(tail, 1, -1), build.linear(tail, -1, 1))
    return _where_below(build, size, _ERF_LINEAR, build.linear(x, 2 / math.sqrt(math.pi)), far)


def _softplus(build: Builder, x: Node) -> Node:
    power = build.op(ops.Exp(), build.linear(build.op(ops.Abs(), x), -1))
    rest = _where_below(build, power, _LOG1P_LINEAR, power, build.op(ops.Log(), build.linear(power, 1, 1)))
    return build.add(build.op(ops.Relu(), x), rest)


def _gating(build: Builder, node: Node) -> Node:
    state, *sums = node.args
    first, *others = (build.add(*pair) for pair in zip(sums[::2], sums[1::2]))
    gate = build.op(ops.Sigmoid(), first)
    if node.is_a(ops.GatedOutput):
        return build.multiply(gate, build.op(ops.Tanh(), state))
    taken = build.op(ops.Sigmoid(), others[1]) if others[1:] else build.linear(gate, -1, 1)
    return build.add(build.multiply(gate, state), build.multiply(taken, build.op(ops.Tanh(), others[0])))


def in_simpler_operators(node: Node) -> Node | None:
    """Unrounded. None for a node that needs no spelling out."""
    build, x = Builder(node.origin), node.args[0]
    match node.operator:
        case ops.Ceil():
            return build.linear(build.op(ops.Floor(), build.linear(x, -1)), -1)
        case ops.Cos():
            return build.op(ops.Sin(), build.linear(x, 1, math.pi / 2))
        case ops.Elu(alpha=alpha):
            return elu(build, x, alpha)
        case ops.Erf():
            return _erf(build, x)
        case ops.Gating():
            return _gating(build, node)
        case ops.Mish():
            return build.multiply(x, build.op(ops.Tanh(), _softplus(build, x)))
        case ops.Sign():
            above, below = (build.astype(build.op(test, x, 0.0), "float32") for test in (ops.Greater(), ops.Less()))
            return build.subtract(above, below)
        case ops.Softplus():
            return _softplus(build, x)
    return None
