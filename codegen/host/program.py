"""From the graph between a model's regions to its host program, and the CPU functions which that calls."""

from collections import defaultdict
from dataclasses import dataclass

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import parameter
from tvm_vx.ir.graph import Graph, Node, in_order, substitute
from tvm_vx.package.program import Call, Program


@dataclass(frozen=True)
class HostCode:
    program: Program
    functions: dict[str, Graph]


def _is_a_region_result(node: Node) -> bool:
    return node.is_a(ops.Item) and node.args[0].is_a(ops.RegionCall)


def _rounds(main: Graph) -> tuple[dict[int, list[Node]], dict[int, list[Node]]]:
    """The region calls and the CPU's nodes, by how many regions in a row they wait for. Each runs early."""
    calls, work = defaultdict[int, list[Node]](list), defaultdict[int, list[Node]](list)
    depth: dict[Node, int] = {}
    for node in main.nodes:
        depth[node] = max((depth[arg] for arg in node.args), default=0)
        if node.is_a(ops.RegionCall):
            depth[node] += 1
            calls[depth[node]].append(node)
        elif not (node.is_a(ops.Input) or node.is_const or _is_a_region_result(node)):
            work[depth[node]].append(node)
    # A function makes the constants that the program itself hands on.
    handed_on = (*main.outputs, *(arg for each in calls.values() for call in each for arg in call.args))
    work[0] += dict.fromkeys(node for node in handed_on if node.is_const)
    return calls, work


def _function(main: Graph, nodes: list[Node]) -> tuple[list[Node], list[Node], Graph]:
    """What these nodes read, what others read of them, and the graph between the two."""
    members = set(nodes)
    leaving = [node for node in nodes if main.is_output(node) or not members.issuperset(main.users[node])]
    reached = in_order(leaving, stop=lambda node: node not in members)
    entering = [node for node in reached if node not in members and not node.is_const]
    inputs = tuple(parameter(f"input{at}", node.shape, node.dtype) for at, node in enumerate(entering))
    return entering, leaving, Graph(inputs, substitute(leaving, dict(zip(entering, inputs))))


def host_code(main: Graph) -> HostCode:
    region_calls, work = _rounds(main)
    numbers = {node: at for at, node in enumerate(main.inputs)}
    calls, functions, count = list[Call](), dict[str, Graph](), len(numbers)
    for depth in range(max(region_calls, default=0) + 1):
        for node in region_calls[depth]:
            calls.append(Call([numbers[arg] for arg in node.args], region=node.name))
            numbers |= {item: count + item.as_(ops.Item).index for item in main.users[node]}
            count += len(node.results)
        if work[depth]:
            name = f"cpu_function_{len(functions)}"
            entering, leaving, functions[name] = _function(main, work[depth])
            calls.append(Call([numbers[node] for node in entering], function=name))
            numbers |= {node: count + at for at, node in enumerate(leaving)}
            count += len(leaving)
    return HostCode(Program(calls, [numbers[node] for node in main.outputs]), functions)
