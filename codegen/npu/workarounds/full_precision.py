"""The functions that the driver computes less finely than their fp32 result promises, and ways round them."""

import math

import numpy as np

from tvm_vx.codegen.npu.graph_builder import float_for, npu_format
from tvm_vx.formats import FP32
from tvm_vx.ir import ops
from tvm_vx.ir.builders.activations import elu
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.digits import DIGITS
from tvm_vx.ir.graph import Graph, Node, in_order
from tvm_vx.target import Chip

# Below this, the first terms of a series are closer than a formula that adds 1 to the value.
_SMALL = 2.0**-7
# From here on, fp32 holds only whole numbers.
_WHOLE = 2.0**23
_LONG_SUM = 1024


def _quotient(build: Builder, a: Node, b: Node) -> Node:
    """The driver divides by table only where the shapes are equal, so those get two copies of the divisor."""
    if a.shape != b.shape:
        return build.divide(a, b)
    twice = build.multiply(build.unsqueeze(b, 0), const(np.ones((2, *[1] * b.rank))))
    return build.reduce(ops.ReduceMax, build.divide(a, twice), [0], keep=False)


def _sigmoid(build: Builder, x: Node, gain: float = 1) -> Node:
    return build.op(ops.Power(), build.linear(build.op(ops.Exp(), build.linear(x, -gain)), 1, 1), -1.0)


def _without_tables(build: Builder, node: Node) -> Node | None:
    x = node.args[0]
    match node.operator:
        case ops.Sqrt():
            return build.op(ops.Power(), x, 0.5)
        case ops.Rsqrt():
            return build.op(ops.Power(), x, -0.5)
        case ops.Divide():
            return _quotient(build, *node.args)
        case ops.Sigmoid():
            return _sigmoid(build, x)
        case ops.Silu():
            return build.multiply(x, _sigmoid(build, x))
        case ops.Tanh():
            return build.linear(_sigmoid(build, x, 2), 2, -1)
        case ops.HardSwish():
            return build.multiply(x, build.op(ops.HardSigmoid(1 / 6, 0.5), x))
        case ops.Softmax(axis=axis):
            powers = build.op(ops.Exp(), build.subtract(x, build.reduce(ops.ReduceMax, x, [axis])))
            return _quotient(build, powers, build.reduce(ops.ReduceSum, powers, [axis]))
    return None


def _where_below(build: Builder, x: Node, limit: float, below: Node, otherwise: Node) -> Node:
    return build.op(ops.Where(), build.op(ops.Less(), build.op(ops.Square(), x), limit**2), below, otherwise)


def _softplus(build: Builder, x: Node) -> Node:
    tail = build.op(ops.Exp(), build.op(ops.Minimum(), x, build.linear(x, -1)))
    series, logarithm = build.multiply(tail, build.linear(tail, -0.5, 1)), build.op(ops.Log(), build.linear(tail, 1, 1))
    return build.add(build.clip(x, 0, math.inf), _where_below(build, tail, _SMALL, series, logarithm))


def _in_stages(build: Builder, node: Node) -> Node:
    """One axis at a time, and a long one as a square, so that no total grows far beyond its terms."""
    (x,), reduction = node.args, node.as_(ops.Reduction)
    for axis in reduction.axes:
        before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        side = next(n for n in range(math.isqrt(extent), 0, -1) if extent % n == 0) if extent > _LONG_SUM else 1
        rows = build.reduce(type(reduction), build.reshape(x, (*before, side, -1, *after)), [axis + 1], keep=False)
        x = build.reduce(type(reduction), rows, [axis])
    return x


def has_fp32_sums(node: Node) -> bool:
    """Of a gating node. The driver's call for it is good only to fp16's range."""
    return float_for([npu_format(arg) for arg in node.args[1:] if not arg.is_const]) == FP32


def _gated(build: Builder, node: Node, chip: Chip) -> Node:
    def function(operator: ops.Operator, x: Node) -> Node:
        return in_full_precision(build.op(operator, x), chip)

    state, sums = node.args[0], [build.add(*pair) for pair in zip(node.args[1::2], node.args[2::2])]
    gate = function(ops.Sigmoid(), sums[0])
    if node.is_a(ops.GatedOutput):
        return build.multiply(gate, function(ops.Tanh(), state))
    taken = function(ops.Sigmoid(), sums[2]) if sums[2:] else build.linear(gate, -1, 1)
    return build.add(build.multiply(gate, state), build.multiply(taken, function(ops.Tanh(), sums[1])))


def _spelled_out(build: Builder, node: Node, chip: Chip) -> Node:
    (result,), made = node.as_(ops.Composite).decompose(build, node.args), dict(zip(node.args, node.args))
    for part in in_order([result], stop=node.args.__contains__):
        if part not in made:
            made[part] = in_full_precision(part.with_args(*(made[arg] for arg in part.args)), chip)
    return made[result]


def in_full_precision(node: Node, chip: Chip) -> Node:
    """The same value from the same operands, as nodes that are each lowered to the driver's plain call."""
    if not node.is_real or node.format or not node.args or not node.args[0].is_real:
        return node
    build, x = Builder(node.origin), node.args[0]
    if isinstance(node.operator, ops.Composite):
        return _spelled_out(build, node, chip)
    if node.is_a(ops.Mish):
        softened = in_full_precision(build.op(ops.Softplus(), x), chip)
        return build.multiply(x, in_full_precision(build.op(ops.Tanh(), softened), chip))
    if isinstance(node.operator, ops.Elu):
        return elu(build, x, node.operator.alpha)
    if node.is_a(ops.Gating) and has_fp32_sums(node):
        return _gated(build, node, chip)
    is_inexact = chip.has_fault("fp32-tables") or (node.is_a(ops.HardSwish) and chip.has_fault("inexact-hard-swish"))
    result = (_without_tables(build, node) if is_inexact else None) or node
    if node.is_a(ops.Tanh) and chip.has_fault("small-tanh"):
        return _where_below(build, x, _SMALL, x, result)
    if node.is_a(ops.Softplus) and chip.has_fault("softplus-range"):
        return _softplus(build, x)
    if node.is_a(ops.Round) and chip.has_fault("large-round"):
        return _where_below(build, x, _WHOLE, node, x)
    if node.is_a(ops.ReduceMean, ops.ReduceSum) and x.size // node.size > _LONG_SUM and chip.has_fault("serial-sum"):
        return _in_stages(build, node)
    return result


def inexact_before_a_step(graph: Graph, chip: Chip) -> list[Node]:
    """Functions that miss a whole result by a last bit, ahead of an operator that turns this into a whole unit."""
    if not chip.has_fault("inexact-powers"):
        return []
    inexact = (ops.Log, ops.Power, *((ops.Rsqrt, ops.Sqrt) if chip.has_fault("fp32-tables") else ()))
    steps = [
        node
        for node in graph.nodes
        if node.is_a(ops.Ceil, ops.Floor, ops.Equal, ops.NotEqual) or (node.is_a(ops.Cast) and "int" in node.dtype)
        if node.origin.role != DIGITS  # The next digit makes up for it.
    ]

    def ends_the_chain(node: Node) -> bool:
        return not node.is_real or node.format is not None or node.is_a(ops.Weighted)

    chains = in_order((arg for step in steps for arg in step.args), stop=ends_the_chain)
    return [node for node in chains if node.is_a(*inexact) and not ends_the_chain(node)]
