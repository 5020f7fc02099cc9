"""Where accuracy is lost: each source layer's own error, and the error accumulated up to it."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from tvm_vx.calibrate.interpreter import Interpreter, Kernels, execute
from tvm_vx.calibrate.ties import wanted_ranges
from tvm_vx.formats import decibels
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node, Rule
from tvm_vx.ir.plan import Plan, names
from tvm_vx.relay_passes.lower_per_channel import requantized
from tvm_vx.relay_passes.quantize import Quantizer
from tvm_vx.report.verification import LayerAccuracy
from tvm_vx.runtime.samples import Sample


def _traced(graph: Graph, rule: Rule) -> tuple[Graph, dict[Node, Node]]:
    made: dict[Node, Node] = {}
    return graph.rewrite(lambda node, old: made.setdefault(old, rule(node, old) or node)), made


def layer_errors(
    graph: Graph, plan: Plan, fallback: str, samples: Iterable[Sample], kernels: Kernels
) -> list[LayerAccuracy]:
    """Worst first. The reference keeps a quantized model's weights but does not round its activations."""
    quantizer, named = Quantizer(graph, plan, fallback), names(graph)

    def quantized(node: Node, old: Node) -> Node | None:
        node = quantizer.rule(node, old) or node
        return requantized(node) if plan.per_channel.get(named.get(old, "")) == "requantize" else node

    exact_graph, exact = _traced(
        graph, lambda node, _: node if node.is_const or node.is_a(ops.Dequantize) else node.with_format(None)
    )
    rough_graph, rough = _traced(graph, quantized)
    reference, twin = Interpreter(exact_graph, kernels, read_only=True), Interpreter(rough_graph, kernels)
    # A value past the point where its users saturate is as good as the point itself.
    wanted = wanted_ranges(graph, saturating=True)
    ends = {
        rough[node]: node
        for node in graph.nodes
        if node.is_real
        and not node.is_const
        and not rough[node].is_a(ops.Input)
        and (graph.is_output(node) or any(user.origin.source != node.origin.source for user in graph.users[node]))
    }
    sums: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(3))

    def tally(end: Node, column: int) -> None:
        node = ends[end]
        ideal, got = (
            np.nan_to_num(np.clip(each, *wanted[node]), posinf=0, neginf=0).astype(np.float64)
            for each in (reference[exact[node]], twin[end])
        )
        sums[node.origin.source, node.origin.op_type][[0, column]] += np.sum(ideal**2) / 2, np.sum((ideal - got) ** 2)

    for sample in samples:
        reference.run(sample)
        twin.run(sample)
        for end in ends:
            tally(end, 2)
        for node, steps in twin.steps.items():
            execute(steps)
            if node in ends:
                tally(node, 1)
                twin[node][...] = reference[exact[ends[node]]]
    rows = [
        LayerAccuracy(*key, decibels(signal, own), decibels(signal, so_far))
        for key, (signal, own, so_far) in sums.items()
    ]
    return sorted(rows, key=lambda row: row.own_db)
