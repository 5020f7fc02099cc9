"""What calibration judges: the model's outputs, and the logits that its scores and choices are made from."""

from collections.abc import Sequence

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.postprocessing import candidates, postprocessing
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.package.ports import Port
from tvm_vx.quantization.statistics.format_groups import SATURATION
from tvm_vx.quantization.statistics.observation import SampleGroup
from tvm_vx.verification.measure.parts import WELL_ABOVE_THE_FLOOR_DB, Measure
from tvm_vx.verification.measure.readings import PLAIN, Ranking, Reading, readings

# A sigmoid with more results than this is a mask, whose many values show noise by themselves.
_CLASSES = 32


def logits_of(output: Node) -> Node | None:
    """A confident classifier hides any noise behind its softmax or sigmoid."""
    while output.is_a(ops.Convert, ops.Quantize, ops.Rearrangement):
        output = output.args[0]
    if output.is_a(ops.Sigmoid) and output.size <= _CLASSES:
        return Builder(output.origin).role("logits").clip(output.args[0], *SATURATION[ops.Sigmoid])
    return output.args[0] if output.is_a(ops.Softmax) else None


class ObservedOutputs:
    def __init__(self, graph: Graph, ports: Sequence[Port], read: Sequence[Reading]) -> None:
        self.exact = postprocessing(graph)
        chosen_from = Graph(graph.inputs, tuple(candidates(graph, self.exact)))
        self.counted = Graph(graph.inputs, (*graph.outputs, *chosen_from.outputs)) if chosen_from.outputs else graph
        """Its outputs make the figure. In place of those that come after suppression, it has what goes into that."""
        self.chosen_from = range(len(graph.outputs), len(self.counted.outputs))
        self._skipped = [at for at, node in enumerate(graph.outputs) if node in self.exact]
        self._rankings = {at: found for at, node in enumerate(graph.outputs) if (found := Ranking.of(node))}
        more = [*(each.values for each in self._rankings.values()), *filter(None, map(logits_of, graph.outputs))]
        self.graph = Graph(graph.inputs, (*self.counted.outputs, *more)) if more else self.counted
        self.outputs = len(self.counted.outputs)
        self.ports = [*ports, *(Port(node.origin.source, node.shape, "float32") for node in chosen_from.outputs)]
        self.ports += [Port("logits", node.shape, "float32") for node in more]
        self._readings = [*read, *readings(chosen_from), *[PLAIN] * len(more)]

    def measure(
        self, expected: Sequence[Sequence[Array]], apart: SampleGroup | None = None, skipped: Sequence[int] = ()
    ) -> Measure:
        rankings = {
            output: [ranking.rows(sample[at]) for sample in expected]
            for at, (output, ranking) in enumerate(self._rankings.items(), self.outputs)
        }
        label = apart.label if apart else None
        made = Measure(self.ports, self._readings, expected, rankings, [*self._skipped, *skipped], label)
        if apart and apart.is_made_up:
            made.ceilings[:] = WELL_ABOVE_THE_FLOOR_DB
        return made
