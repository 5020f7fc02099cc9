"""Where a detector's head decodes its boxes: on the NPU, or from some step on, on the CPU."""

import math

from tvm_vx.codegen.cost import cpu_work, estimate_of
from tvm_vx.codegen.partition.placement import working_nodes
from tvm_vx.codegen.partition.regions import partition
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node, in_order
from tvm_vx.target import Chip
from tvm_vx.target.cost.prices import board_of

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


def fastest_ending(graph: Graph, options: dict[str, set[Node]], chip: Chip) -> str:
    def cycles(nodes: set[Node]) -> float:
        return estimate_of(partition(graph, chip, ending=lambda _: nodes), chip).cautious_cycles

    whole, board = cycles(set()), board_of(chip.name)
    affordable = [name for name, nodes in options.items() if nodes and board.cautious_cycles(cpu_work(nodes)) < whole]
    # A few that are evenly spread, from the longest back.
    spacing = max(math.ceil(len(affordable) / _MOST_TRIED), 1)
    found = {name: cycles(options[name]) for name in affordable[::-spacing]}
    found[ON_THE_NPU] = whole * (1 - _WORTH_MOVING)
    return min(found, key=found.__getitem__)
