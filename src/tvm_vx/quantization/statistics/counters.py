"""What follows from a counter. A long stream takes it far past any range that calibration can see.

Each tensor gets the power of the count that it is proportional to: 1 for the count and for a running sum, -1 for
1/count, and 0 for their product, a mean, which needs no special care.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node, in_order

_FORGETS = (ops.Sin, ops.Cos, ops.Softmax, ops.LayerNorm, ops.Sign, ops.Comparison, ops.ArgExtreme, ops.Gating)
_POWERS: dict[type[ops.Operator], float] = {ops.Square: 2, ops.Sqrt: 0.5, ops.Rsqrt: -0.5}
# Stands for any growth that is no power of the count, and that no quotient cancels.
_OTHERWISE = math.pi


def counters(graph: Graph, carried: Mapping[Node, Node]) -> list[Node]:
    """State that is made from itself and constants alone, and inputs that are one whole number."""

    def counts(given: Node) -> bool:
        if given.dtype in ("int32", "int64") and given.size == 1:
            return True
        sources = in_order([carried[given]]) if given in carried else []
        return [node for node in sources if node.is_a(ops.Input)] == [given] and given is not carried[given]

    return list(filter(counts, graph.inputs))


def _power(node: Node, operands: Sequence[float]) -> float:
    if node.is_a(*_FORGETS) or not any(operands):
        return 0
    if node.is_a(ops.Multiply, ops.Matmul):
        return sum(operands)
    if node.is_a(ops.Divide, ops.FloorDivide):
        return operands[0] - operands[1]
    if node.is_a(ops.Take):
        return operands[0]
    if node.is_a(ops.Power) and node.args[1].is_const:
        return operands[0] * float(node.args[1].value.flat[0])
    if node.is_a(ops.Log, ops.Exp, ops.Power):
        return _OTHERWISE
    if node.is_a(ops.Weighted):
        return operands[0]
    if node.is_a(ops.Where):
        operands = operands[1:]
    # In a sum the term that grows fastest wins. Where each value comes from one operand, any that changes counts.
    is_a_sum = node.is_a(ops.Add, ops.Subtract) and not any(arg.is_const for arg in node.args)
    strongest = max(operands) if is_a_sum else max(operands, key=abs)
    return strongest * _POWERS.get(type(node.operator), 1)


def counting_tensors(graph: Graph, counts: Collection[Node], sums: Collection[Node]) -> set[Node]:
    """`sums` are the state inputs that grow as the `counts` do."""
    powers: dict[Node, float] = {}
    for node in graph.nodes if counts else ():
        is_a_start = node in counts or node in sums
        powers[node] = 1 if is_a_start else _power(node, [powers[arg] for arg in node.args])
    return {node for node, power in powers.items() if power and node.is_real}
