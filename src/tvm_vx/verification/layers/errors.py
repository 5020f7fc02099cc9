"""Where accuracy is lost: each source layer's own error, and the error accumulated up to it."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node, Rule
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.interpreter.kernels import Kernels
from tvm_vx.quantization.interpreter.storage import execute
from tvm_vx.quantization.plan import Plan, names
from tvm_vx.quantization.statistics.format_groups import wanted_ranges
from tvm_vx.relay_passes.quantize.lower_per_channel import requantized
from tvm_vx.relay_passes.quantize.quantize import Quantizer
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.verification.measure.values import MOMENTS, moments, varying_db
from tvm_vx.verification.result import LayerAccuracy

_COMPARED_VALUES = 1 << 16


def _traced(graph: Graph, rule: Rule) -> tuple[Graph, dict[Node, Node]]:
    made: dict[Node, Node] = {}
    return graph.rewrite(lambda node, old: made.setdefault(old, rule(node, old) or node)), made


class _Pair:
    """A graph with and without a plan. The one without keeps a quantized model's weights, and rounds no activation."""

    def __init__(self, graph: Graph, plan: Plan, fallback: str) -> None:
        quantizer, named = Quantizer(graph, plan, fallback), names(graph)

        def quantized(node: Node, old: Node) -> Node | None:
            node = quantizer.rule(node, old) or node
            return requantized(node) if plan.per_channel.get(named.get(old, "")) == "requantize" else node

        self.exact_graph, self.exact = _traced(
            graph, lambda node, _: node if node.is_const or node.is_a(ops.Dequantize) else node.with_format(None)
        )
        self.rough_graph, rough = _traced(graph, quantized)
        self._wanted = wanted_ranges(graph, saturating=True)
        self.ends = {
            rough[node]: node
            for node in graph.nodes
            if node.is_real
            and not node.is_const
            and not rough[node].is_a(ops.Input)
            and (graph.is_output(node) or any(user.origin.source != node.origin.source for user in graph.users[node]))
        }
        """What leaves each source layer, with the node of `graph` that it stands for."""

    def powers(self, node: Node, ideal: Array, got: Array) -> Array:
        """For `varying_db`. A value past the point where its users saturate is as good as the point itself."""
        ideal, got = (
            np.nan_to_num(np.clip(each, *self._wanted[node]), posinf=0, neginf=0).astype(np.float64)
            for each in (ideal, got)
        )
        return moments(ideal, got)


def _some(values: Array) -> Array:
    """A stride that shares no factor with the size visits every position along each axis."""
    stride = next(n for n in itertools.count(values.size // _COMPARED_VALUES + 1) if math.gcd(n, values.size or 1) == 1)
    return values.reshape(-1)[::stride]


def accumulated_errors(graph: Graph, plan: Plan, fallback: str, samples: Iterable[Sample]) -> dict[str, float]:
    """The decibels after each source layer, from some of its values, which takes little memory."""
    pair, ideals, kernels = _Pair(graph, plan, fallback), dict[Node, Array](), Kernels()
    reference, twin = (
        Interpreter(each, kernels, True, reuse_buffers=True) for each in (pair.exact_graph, pair.rough_graph)
    )
    sums: dict[str, Array] = defaultdict(lambda: np.zeros(MOMENTS))

    def keep(node: Node) -> None:
        ideals[node] = _some(reference[node]).copy()

    def tally(end: Node, node: Node) -> None:
        sums[node.origin.source] += pair.powers(node, ideals[pair.exact[node]], _some(twin[end]))

    keeping = reference.watched({pair.exact[node]: partial(keep, pair.exact[node]) for node in pair.ends.values()})
    tallying = twin.watched({end: partial(tally, end, node) for end, node in pair.ends.items()})
    for sample in samples:
        reference.run(sample, keeping)
        twin.run(sample, tallying)
    return {name: varying_db(powers) for name, powers in sums.items()}


def layer_errors(graph: Graph, plan: Plan, fallback: str, samples: Iterable[Sample]) -> list[LayerAccuracy]:
    """Worst first."""
    pair, kernels = _Pair(graph, plan, fallback), Kernels()
    reference, twin = Interpreter(pair.exact_graph, kernels, read_only=True), Interpreter(pair.rough_graph, kernels)
    sums: dict[tuple[str, str], Array] = defaultdict(lambda: np.zeros((2, MOMENTS)))

    def tally(end: Node, row: int) -> None:
        node = pair.ends[end]
        sums[node.origin.source, node.origin.op_type][row] += pair.powers(node, reference[pair.exact[node]], twin[end])

    for sample in samples:
        reference.run(sample)
        twin.run(sample)
        for end in pair.ends:
            tally(end, 1)
        for node, steps in twin.steps.items():
            execute(steps)
            if node in pair.ends:
                tally(node, 0)
                twin[node][...] = reference[pair.exact[pair.ends[node]]]
    rows = [LayerAccuracy(*key, varying_db(own), varying_db(so_far)) for key, (own, so_far) in sums.items()]
    return sorted(rows, key=lambda row: row.own_db)
