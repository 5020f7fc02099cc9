"""Where a detector's head decodes its boxes: on the NPU, or from some step on, on the CPU."""

from collections.abc import Callable

from tvm_vx.codegen.cost import cpu_elements
from tvm_vx.codegen.partition.placement import working_nodes
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node, in_order
from tvm_vx.target.cost.prices import Board

ON_THE_NPU = "npu"
# Another place has to save this share of the time, since it makes the package need a CPU part.
_WORTH_MOVING = 0.02
_MOST_TRIED = 6


def endings(graph: Graph) -> dict[str, set[Node]]:
    """What each option leaves to the CPU: the last step after the layers, the last two, and so on."""
    before = set(in_order(node for node in graph.nodes if node.products))
    steps: dict[Node, int] = {}
    for node in reversed([node for node in working_nodes(graph) if node not in before]):
        after = max((steps.get(user, 0) for user in graph.users[node]), default=0)
        steps[node] = after + (not node.is_a(ops.Reshape) or not after)
    counts = range(1, max(steps.values(), default=0) + 1)
    return {ON_THE_NPU: set(), **{f"cpu {n}": {node for node, step in steps.items() if step <= n} for n in counts}}


def fastest_ending(options: dict[str, set[Node]], cycles: Callable[[set[Node]], float], board: Board) -> str:
    whole = cycles(set())
    affordable = [
        name
        for name, nodes in options.items()
        if nodes and board.cautious_cycles({"cpu_element": cpu_elements(nodes)}) < whole
    ]
    tried = affordable[:: -max(-(-len(affordable) // _MOST_TRIED), 1)]
    found = {name: cycles(options[name]) for name in tried} | {ON_THE_NPU: whole * (1 - _WORTH_MOVING)}
    return min(found, key=found.__getitem__)
