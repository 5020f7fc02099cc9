"""From a prepared graph and its samples to a planner."""

from collections.abc import Mapping
from functools import partial

from tvm_vx.codegen.cost import estimate_of
from tvm_vx.codegen.partition.ports import peel_ports
from tvm_vx.codegen.partition.regions import partition
from tvm_vx.frontend.model import Model
from tvm_vx.ir.choices import Choices, Decision
from tvm_vx.ir.graph import Graph
from tvm_vx.pipeline import Pipeline
from tvm_vx.quantization.interpreter import Interpreter, Kernels
from tvm_vx.quantization.plan import Plan, Structure
from tvm_vx.quantization.search.data import CalibrationData
from tvm_vx.quantization.search.planner import Planner
from tvm_vx.quantization.statistics.channels import plan_channels
from tvm_vx.quantization.statistics.stream import Previewed
from tvm_vx.quantization.statistics.variations import Variations
from tvm_vx.target import find_chip


class _Backend:
    def __init__(self, graph: Graph, model: Model, pipeline: Pipeline, kernels: Kernels) -> None:
        self._graph, self._model, self._pipeline, self.kernels = graph, model, pipeline, kernels
        self.chip = pipeline.chip or find_chip("imx8mp")

    def finished(self, graph: Graph, plan: Plan, fixed: Mapping[Decision, str] | None = None) -> Graph:
        return self._pipeline.lower(self._pipeline.quantize(graph, plan, "fp16"), Choices(fixed or {}))

    def cycles(self, plan: Plan) -> float:
        peeled = peel_ports(self.finished(self._graph, plan), self._model.inputs, self._model.outputs)[0]
        return estimate_of(partition(peeled, self.chip), self.chip).cautious_cycles


def calibrated(
    prepared: Graph, structure: Structure, model: Model, data: CalibrationData, pipeline: Pipeline
) -> Planner:
    samples, kernels = Previewed(data.samples(model), data.count), Kernels()
    photos = data.preprocessing if data.count else None
    variations = Variations(model, prepared, samples.first(prepared), photos, data.count)
    reference = Interpreter(prepared, kernels, read_only=True, reuse_buffers=True)
    arrangement = plan_channels(reference, partial(samples.watch, reference, model, variations))
    graph = pipeline.arrange(prepared, arrangement)
    backend = _Backend(graph, model, pipeline, kernels)
    return Planner(
        graph, model, Plan(structure=structure, arrangement=arrangement), samples, variations, backend.chip, backend
    )
