"""The two halves of a recurrent cell's arithmetic, which the NPU does in one call.

Each gate's sum comes as two operands, the input's share and the recurrent one, because the call adds them itself.
"""

from collections.abc import Sequence

from tvm import relax

from tvm_vx.ir.ops.arithmetic import Math, Value
from tvm_vx.ir.ops.base import Expr
from tvm_vx.ir.ops.elementwise import Broadcasting


class Gating(Broadcasting):
    """The first operand is a state, and pairs of sums follow."""


def _gates_in_relax(args: Sequence[Expr]) -> list[Expr]:
    return [relax.op.add(*pair) for pair in zip(args[1::2], args[2::2])]


class GatedSum(Gating, op="gated_sum", relax="vx.gated_sum"):
    """`sigmoid(f) * state + sigmoid(i) * tanh(g)`. Without the sums of `i`, its gate is one less that of `f`."""

    def formula(self, m: Math, state: Value, *sums: Value) -> Value:
        forget, candidate, *taking = (a + b for a, b in zip(sums[::2], sums[1::2]))
        kept = m.sigmoid(forget)
        return kept * state + (m.sigmoid(taking[0]) if taking else 1.0 - kept) * m.tanh(candidate)

    def in_stock_relax(self, args: Sequence[Expr]) -> Expr:
        forget, candidate, *taking = _gates_in_relax(args)
        taken = relax.op.sigmoid(taking[0] if taking else relax.op.negative(forget))
        kept = relax.op.multiply(relax.op.sigmoid(forget), args[0])
        return relax.op.add(kept, relax.op.multiply(taken, relax.op.tanh(candidate)))


class GatedOutput(Gating, op="gated_output", relax="vx.gated_output"):
    """`sigmoid(o) * tanh(state)`."""

    def formula(self, m: Math, state: Value, given: Value, recurrent: Value) -> Value:
        return m.sigmoid(given + recurrent) * m.tanh(state)

    def in_stock_relax(self, args: Sequence[Expr]) -> Expr:
        return relax.op.multiply(relax.op.sigmoid(*_gates_in_relax(args)), relax.op.tanh(args[0]))
