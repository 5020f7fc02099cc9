"""Recognising a language model: it looks tokens up in a table, and gives a logit for each row of that table."""

from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, in_order

_SMALLEST_VOCABULARY = 1000


def token_input(graph: Graph) -> str | None:
    """The input that takes what the first output chooses."""
    logits = graph.outputs[0]
    if not (logits.is_real and logits.rank and logits.shape[-1] >= _SMALLEST_VOCABULARY):
        return None
    for node in graph.nodes:
        if node.operator == ops.Take(0) and node.args[0].is_const and len(node.args[0].value) == logits.shape[-1]:
            given = [each for each in in_order([node.args[1]]) if each.is_a(ops.Input)]
            return given[0].name if len(given) == 1 else None
    return None
