"""Deciding which nodes run on the NPU, and in which region."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from typing import Any

from tvm_vx.codegen.npu.graph_builder import Refusal
from tvm_vx.codegen.npu.lower_region import refusal
from tvm_vx.codegen.npu.workarounds.full_precision import inexact_before_a_step
from tvm_vx.codegen.npu.workarounds.unknown_faults import Avoided, Way, way_for
from tvm_vx.codegen.partition.chunks import Chunk
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.indices import IN_RANGE
from tvm_vx.ir.analysis.postprocessing import postprocessing
from tvm_vx.ir.choices import Choices
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.target import Chip
from tvm_vx.target.cost import rules

_CPU = "cpu"


def _converts_a_port(node: Node, graph: Graph) -> bool:
    if node.is_a(ops.Dequantize):
        return node.args[0].is_a(ops.Input)
    return node.is_a(ops.Quantize) and not graph.users[node]


def working_nodes(graph: Graph) -> list[Node]:
    return [
        node for node in graph.nodes if not node.is_a(ops.Input, ops.Constant) and not _converts_a_port(node, graph)
    ]


def _signature(node: Node) -> Hashable:
    operands = tuple(arg if arg.is_const else (arg.op, arg.shape, arg.dtype, arg.format) for arg in node.args)
    is_in_range = node.origin.role == IN_RANGE
    return node if node.is_a(ops.Opaque, ops.Item) else node.operator, node.format, operands, is_in_range


def _islands(nodes: list[Node]) -> list[list[Node]]:
    leaders = {node: node for node in nodes}

    def leader(node: Node) -> Node:
        while leaders[node] is not node:
            leaders[node] = leaders[leaders[node]]
            node = leaders[node]
        return node

    for node in nodes:
        for arg in node.args:
            if arg in leaders:
                leaders[leader(arg)] = leader(node)
    islands = defaultdict(list)
    for node in nodes:
        islands[leader(node)].append(node)
    return list(islands.values())


def _pays(island: list[Node], graph: Graph) -> bool:
    if any(node.products for node in island):
        return True
    members = set(island)
    entering = {arg for node in island for arg in node.args if arg not in members and not arg.is_const}
    leaving = [node for node in island if graph.is_output(node) or not members.issuperset(graph.users[node])]
    saved = sum(node.size for node in island if not node.is_a(ops.Reshape))
    return rules.offloading_pays(saved, sum(node.size for node in (*entering, *leaving)))


def _stages(graph: Graph, labels: Mapping[Node, Any]) -> list[tuple[Any, list[Node]]]:
    """Groups with one label each, in an order in which they can run. A node joins the earliest that it can."""
    stages: list[tuple[Any, list[Node]]] = []
    by_label: dict[Any, list[int]] = defaultdict(list)
    stage_of: dict[Node, int] = {}
    for node in graph.nodes:
        stage_of[node] = earliest = max((stage_of[arg] for arg in node.args), default=0)
        if node in labels:
            fitting = by_label[labels[node]]
            if not fitting or fitting[-1] < earliest:
                fitting.append(len(stages))
                stages.append((labels[node], []))
            stage_of[node] = next(at for at in fitting if at >= earliest)
            stages[stage_of[node]][1].append(node)
    # A stage that nothing waits for can run with the next one of its kind.
    for fitting in by_label.values():
        for at, later in itertools.pairwise(fitting):
            nodes = stages[at][1]
            if not any(at < stage_of[user] < later for node in nodes for user in graph.users[node]):
                stages[later][1][:0] = nodes
                nodes.clear()
    return [stage for stage in stages if stage[1]]


def _cuts_passed(nodes: list[Node], avoided: Avoided | None, most_weights: float) -> dict[Node, int]:
    """For each node, how many layers up to it have to start a region."""
    cut: set[str] = set()
    counts, weights = {}, 0
    for node in nodes:
        own = node.args[1].size if node.is_a(ops.Weighted) else 0
        is_full = weights and own and weights + own > most_weights
        if is_full or way_for(avoided, node.origin.source) is Way.CUT:
            cut.add(node.origin.source)
            weights = 0
        weights += own
        counts[node] = len(cut)
    return counts


def place(
    graph: Graph,
    chip: Chip,
    chunks: Mapping[Node, Chunk],
    ending: Collection[Node] = (),
    choices: Choices | None = None,
    avoided: Avoided | None = None,
    most_weights: float = math.inf,
) -> tuple[list[list[Node]], dict[Node, Refusal]]:
    """The regions, and why each other node stays on the CPU."""
    nodes, verdicts = working_nodes(graph), dict[Hashable, Refusal | None]()
    misses = Refusal("its result is cut to a whole number or tested for equality, and the NPU's is off in the last bit")
    refused = dict.fromkeys(inexact_before_a_step(graph, chip), misses)
    working, sorting = set(nodes), Refusal("it is part of choosing the detections", "That is as it should be.")
    sooner = Refusal("the CPU decodes this part of the head sooner, by the estimate", "That is as it should be.")
    refused |= {node: sooner for node in nodes if node in ending}
    refused |= dict.fromkeys(sorted(postprocessing(graph) & working, key=graph.position), sorting)
    for node in nodes:
        if node in refused:
            continue
        if avoided and way_for(avoided, node.origin.source) is Way.CPU:
            refused[node] = Refusal(f"{avoided[node.origin.source].failure} at it, in every form", "Please report it.")
            continue
        if (key := _signature(node)) not in verdicts:
            verdicts[key] = refusal(node, chip)
        inherited = (refused[arg] for arg in node.args if arg in refused and arg.dtype in ("tuple", "int64"))
        if found := next(inherited, None) or verdicts[key]:
            refused[node] = found

    cuts = _cuts_passed(nodes, avoided, most_weights)

    def regions() -> list[list[Node]]:
        labels = {node: _CPU if node in refused else (chunks.get(node), cuts[node]) for node in nodes}
        return [members for label, members in _stages(graph, labels) if label != _CPU]

    if refused:
        too_small = Refusal(
            "it is cut off by nodes on the CPU, and reaching the NPU would cost more than it saves",
            "Bring the neighbouring nodes to the NPU.",
        )
        for island in [island for region in regions() for island in _islands(region)]:
            usual = "npu" if _pays(island, graph) else _CPU
            if (choices or Choices()).pick(f"island {usual}", island[-1], ("npu", _CPU), usual) == _CPU:
                refused |= dict.fromkeys(island, too_small)
    return regions(), refused
