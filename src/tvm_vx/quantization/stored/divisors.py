"""Keeping formats that someone chose from rounding a divisor to zero, which would give NaN with no error."""

from collections.abc import Iterator
from dataclasses import replace

from tvm_vx.formats import FP16_SMALLEST
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.quantization.plan import Plan, TensorPlan, names
from tvm_vx.quantization.statistics.bounds import bounds_of


def _poles(graph: Graph) -> Iterator[Node]:
    """Operands whose zero makes an infinity, and the tensors that they are copied or rooted from."""
    for node in graph.nodes:
        pending = [node.args[-1]] if node.is_a(ops.Divide, ops.Log, ops.Rsqrt) else []
        while pending:
            yield (operand := pending.pop())
            pending += operand.data_args if operand.copies_values or operand.is_a(ops.Sqrt) else ()


def with_safe_divisors(plan: Plan, graph: Graph, fallback: str) -> tuple[Plan, list[str]]:
    """The plan with fp32 for each such operand that is never zero but could be rounded to it, and their names."""
    if not (poles := [node for node in _poles(graph) if not node.is_const]):
        return plan, []
    named, bounds, widened = names(graph), bounds_of(graph), {}
    for node in poles:
        least = max(bounds[node].low, -bounds[node].high)
        stored = plan.tensors.get(named[node], TensorPlan(fallback)).format if node.format is None else None
        if stored and 0 < least < (FP16_SMALLEST if stored.is_float else stored.scale):
            widened[named[node]] = TensorPlan("fp32")
    return replace(plan, tensors=plan.tensors | widened), list(widened)
