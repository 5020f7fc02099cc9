"""One model on its way to one target, stage by stage."""

import copy
import itertools
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from tvm_vx import frontend
from tvm_vx.codegen.cost import cycles_of
from tvm_vx.codegen.npu.graph import NpuGraph
from tvm_vx.codegen.npu.lower_region import lower_region
from tvm_vx.codegen.npu.workarounds.unknown_faults import Avoided
from tvm_vx.codegen.partition import heads
from tvm_vx.codegen.partition.ports import peel_ports
from tvm_vx.codegen.partition.regions import Partitioned, partition
from tvm_vx.errors import AccuracyError, InputError
from tvm_vx.files import PathLike
from tvm_vx.frontend.camera import with_camera
from tvm_vx.frontend.model import Model
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.postprocessing import postprocessing
from tvm_vx.ir.choices import Choices, ChoicesOfAPlan, Decision
from tvm_vx.ir.garbage import give_back_memory
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.options import Options
from tvm_vx.package.ports import Port
from tvm_vx.pipeline import Pipeline
from tvm_vx.quantization.interpreter import Interpreter, Kernels
from tvm_vx.quantization.plan import Arrangement, Plan
from tvm_vx.quantization.rounding.weights import is_integer
from tvm_vx.quantization.search.data import Calibration
from tvm_vx.quantization.search.planner import Goal, Outcome, Planner
from tvm_vx.quantization.search.without_data import fp16_risks, plan_without_data
from tvm_vx.quantization.statistics.channels import plan_channels
from tvm_vx.quantization.statistics.stream import Previewed, streamed
from tvm_vx.quantization.statistics.variations import Variations
from tvm_vx.quantization.stored.divisors import with_safe_divisors
from tvm_vx.quantization.stored.plan_file import check_channels, check_plan, naming, read_plan
from tvm_vx.quantization.stored.provenance import check_model, provenance_of, with_preprocessing
from tvm_vx.quantization.stored.upgrade import upgraded
from tvm_vx.runtime.inputs import samples
from tvm_vx.target import Chip, Target, cost, find_chip, parse_target
from tvm_vx.target.cost.prices import board_of
from tvm_vx.tasks.detect.heads import check_kind

log = logging.getLogger(__name__)

# Past this the passes take seconds, which is worth keeping their latest result and its copy of the weights.
_SLOW_NODES = 3_000


@dataclass(frozen=True)
class Lowered:
    partitioned: Partitioned
    npu_graphs: dict[str, NpuGraph]
    inputs: list[Port]
    outputs: list[Port]
    choices: Choices
    graph: Graph
    """After the last pass, with the source model's inputs and outputs."""


def _loaded(model: PathLike | Model, options: Options, plan: Plan | None) -> Model:
    if not isinstance(model, Model):
        given = {name: getattr(options, name) for name in ("input_shapes", "freeze", "state", "model_format")}
        planned = plan.tensors if plan else ()
        return frontend.load(model, **given, cut_after=options.cut_after, signature=options.signature, planned=planned)
    if options.input_shapes or options.freeze or options.cut_after or options.signature:
        raise InputError(
            "This model is already imported. Give input_shapes, freeze, cut_after and signature to tvm_vx.load."
        )
    return model.with_state(options.state or {})


class Compilation:
    def __init__(
        self, model: PathLike | Model, target: str | Target, options: Options, plan: Plan | None = None
    ) -> None:
        self._given_plan = plan
        self.target, self.options = parse_target(target), options
        self.pipeline = Pipeline(self.target.chip, options.opt_level, options.disabled_pass)
        self.source = source = _loaded(model, options, self._saved_plan)
        if options.quantization is not None and self._saved_plan and (made_for := self._saved_plan.made_for):
            with naming(options.quantization):
                check_model(made_for, source)
                self.options = options = with_preprocessing(options, made_for.preprocessing)
        self._data = Calibration(source, options)
        self.preprocessing = preprocessing = self._data.preprocessing
        self.model = with_camera(source, preprocessing) if preprocessing and preprocessing.camera else source
        check_kind(options.detections)
        self.notes: list[str] = []
        """What the user should know about the result. Each is logged as a warning and kept in the package."""
        self.outcome: Outcome | None = None
        self.kernels = Kernels()
        self._latest: tuple[object, tuple[Graph, Choices]] | None = None
        self.may_use_the_cpu = True
        """Whether what the NPU can run may go to the CPU to save time."""
        self.widens_ports = False
        self.is_quantized = any(is_integer(node.format) for node in source.graph.nodes if not node.is_const)
        in_float = options.precision.startswith("fp") or (self.target.chip is None and options.precision == "auto")
        self._calibrates = options.calibration is not None and not in_float
        if options.precision in ("uint8", "int16") and not self._calibrates and not self.is_quantized:
            raise InputError(
                f"--precision {options.precision} needs sample inputs. Give them with --calibration cal.npz."
            )

    def restructured(self, fixed: Mapping[Decision, str]) -> "Compilation":
        """The same model from the start, with other choices of those that come before calibration."""
        other = copy.copy(self)
        for name in [name for name in vars(other) if isinstance(getattr(Compilation, name, None), cached_property)]:
            delattr(other, name)
        other.pipeline = replace(self.pipeline, structure=Choices(fixed))
        other.notes, other.outcome = list(self.notes), None
        return other

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            log.warning("%s", text)

    @property
    def is_planned(self) -> bool:
        return self._calibrates or self.options.quantization is not None or self._given_plan is not None

    @cached_property
    def _saved_plan(self) -> Plan | None:
        return self._given_plan if self.options.quantization is None else read_plan(self.options.quantization)

    @property
    def _fuses_cells(self) -> bool:
        """A saved plan names the tensors of one form of cell, and keeps that form."""
        if plan := self._saved_plan:
            return any(name.endswith(ops.GatedSum.op) for name in plan.tensors)
        chip = self.target.chip
        if not self._calibrates or self.options.opt_level < 2 or chip is None:
            return False
        layers = [node for node in self.model.graph.nodes if node.is_a(ops.Recurrent)]
        has_lstm = not layers or any(cell.is_lstm for each in layers for cell in each.as_(ops.Recurrent).cells)
        usual = "fused" if cost.fusing_cells_pays(chip, has_lstm) else "unrolled"
        picked = self.pipeline.structure.pick("cells", layers[0], ("unrolled", "fused"), usual) if layers else usual
        return picked == "fused"

    @cached_property
    def _prepared(self) -> Graph:
        if self._saved_plan:
            self.pipeline.structure = ChoicesOfAPlan(tensors=self._saved_plan.tensors)
        return self.pipeline.prepare(self.model.graph, self.is_planned, self._fuses_cells, self._graph_version > 1)

    @property
    def _graph_version(self) -> int:
        if self._saved_plan:
            return self._saved_plan.arrangement.graph_version
        return 2 if self.target.chip is not None and self.options.opt_level > 1 else 1

    @cached_property
    def _samples(self) -> Previewed:
        return Previewed(self._data.samples(self.model), self._data.count)

    @cached_property
    def _variations(self) -> Variations:
        photos = self.preprocessing if self._data.count else None
        return Variations(self.model, self._prepared, self._samples.first(self._prepared), photos, self._data.count)

    @cached_property
    def _arrangement(self) -> Arrangement:
        if not self._calibrates:
            return self._saved_plan.arrangement if self._saved_plan else Arrangement()
        reference = Interpreter(self._prepared, self.kernels, read_only=True, reuse_buffers=True)
        found = plan_channels(reference, partial(self._samples.watch, reference, self.model, self._variations))
        return replace(found, graph_version=self._graph_version)

    @cached_property
    def real_graph(self) -> Graph:
        if self.options.quantization is not None:
            check_channels(self.options.quantization, self._arrangement, self._prepared)
        return self.pipeline.arrange(self._prepared, self._arrangement)

    @cached_property
    def planner(self) -> Planner | None:
        if not self._calibrates:
            return None
        chip = self.target.chip or find_chip("imx8mp")
        return Planner(self.real_graph, self.model, self._arrangement, self._samples, self._variations, chip, self)

    def end_planning(self) -> list[samples.Sample]:
        """Frees the planner, which holds several copies of the weights, and returns the samples that it judged by."""
        planner, self.planner = self.planner, None
        return planner.samples if planner else []

    def finished(self, graph: Graph, plan: Plan, fixed: Mapping[Decision, str] | None = None) -> Graph:
        """A real-valued graph after every remaining pass."""
        return self._with_choices(graph, plan, fixed or {})[0]

    def _with_choices(self, graph: Graph, plan: Plan, fixed: Mapping[Decision, str]) -> tuple[Graph, Choices]:
        if self._latest and self._latest[0] == (graph.outputs, plan, fixed):
            return self._latest[1]
        quantized, choices = self.pipeline.quantize(graph, plan, self.fallback_precision), Choices(fixed)
        result = self.pipeline.lower(quantized, choices), choices
        self._latest = ((graph.outputs, plan, fixed), result) if len(graph.nodes) > _SLOW_NODES else None
        return result

    def cycles(self, plan: Plan, fixed: Mapping[Decision, str] | None = None) -> float:
        """The estimated cost of one inference."""
        chip, graph = self.target.chip or find_chip("imx8mp"), self.finished(self.real_graph, plan, fixed)
        return cycles_of(partition(peel_ports(graph, self.model.inputs, self.model.outputs)[0], chip), chip)

    def measure_again(self, plan: Plan, fixed: Mapping[Decision, str]) -> None:
        """For a plan or choices that tuning found, since the figure has to be that of what is shipped."""
        if self.planner and self.outcome:
            figure = self.planner.figure(plan, partial(self.finished, fixed=fixed))
            if self.outcome.detections and plan == self.outcome.plan:
                self.outcome = replace(self.outcome, figure=figure)
            else:
                self.outcome = self.planner.outcome(plan, figure, self.goal, self.outcome.method)

    def complete_samples(self, given: Iterable[samples.Sample], count: int, kernels: Kernels) -> list[samples.Sample]:
        """The first samples, with the state that they lack found by running them in order."""
        reference = Interpreter(self.real_graph, kernels, reuse_buffers=True)
        first = itertools.islice(given, count)
        runs = streamed(lambda run: reference.run(run.sample), first, self.model.inputs, self.model.feeds)
        return [run.sample for run in runs]

    @property
    def goal(self) -> Goal:
        options, level = self.options, self.options.opt_level
        return Goal(
            options.precision,
            options.min_sqnr,
            options.calibration_method,
            level > 1,
            level > 0 and not options.keep_numbers,
            12 if level > 2 else 7,
            detecting=self._data.detecting,
        )

    def made_safe(self, written: Plan) -> Plan:
        plan, widened = with_safe_divisors(written, self.real_graph)
        if widened:
            self.note(f"The plan could round the divisor '{widened[0]}' to zero, so {len(widened)} such are in fp32.")
        return plan

    @cached_property
    def plan(self) -> Plan:
        if self.options.quantization is not None and (plan := self._saved_plan):
            check_plan(self.options.quantization, plan, self.real_graph)
            if self.options.keep_numbers and "requantize" in plan.per_channel.values():
                raise InputError(f"'{self.options.quantization}' requantizes layers, which --keep-numbers forbids.")
            with naming(self.options.quantization):
                return self.made_safe(upgraded(plan, self.real_graph))
        if self.planner is None:
            if self.target.chip and self.options.precision == "auto" and not self.is_planned:
                return plan_without_data(self.real_graph, self._carried)
            return upgraded(self._given_plan, self.real_graph) if self._given_plan else Plan()
        give_back_memory(self.real_graph)
        self.outcome = self.planner.plan(self.goal)
        return self.outcome.plan

    def stamped(self, plan: Plan) -> Plan:
        """A plan as it is stored, with what it is for."""
        return replace(plan, made_for=provenance_of(self.source, self.preprocessing))

    @property
    def _carried(self) -> dict[Node, Node]:
        return self.real_graph.carried(self.model.feeds)

    @property
    def fallback_precision(self) -> str:
        on_cpu = self.target.chip is None and self.options.precision == "auto"
        return "fp32" if on_cpu or self.options.precision == "fp32" else "fp16"

    def quantized(self, plan: Plan) -> Graph:
        return self.pipeline.quantize(self.real_graph, plan, self.fallback_precision)

    def explain(self, plan: Plan) -> None:
        """Note where the plan costs accuracy or speed in a way that the user may not expect. Refuse a wrong result."""
        options = self.options
        if self.outcome and self.outcome.is_wrong and options.precision == "auto":
            raise AccuracyError(f"{self.outcome.shortfall} Nothing was written.")
        for name in self.planner.unvaried if self.planner else ():
            self.note(
                f"The input '{name}' never varies in the calibration data, so what depends on it is kept in the slow "
                "fp32. Give real values for it in arrays, or --freeze it, or if it is state, give --state."
            )
        if self.outcome and self.outcome.shortfall:
            self.note(self.outcome.shortfall)
        elif self.outcome and not self.outcome.detections and (doubt := self.outcome.figure.doubt):
            self.note(f"{doubt}. Calibrate on more, and check with `vxc verify` on samples of your own.")
        if changed := sorted({name.split(" | ")[0] for name, form in plan.per_channel.items() if form == "requantize"}):
            self.note(
                f"Numbers changed: {len(changed)} per-channel layers were requantized per tensor, such as "
                f"'{changed[0]}'. --keep-numbers forbids this."
            )
        without_data = self.target.chip and options.precision == "auto" and not self.is_planned
        if without_data and (plan.layers or not self.is_quantized):
            self.note(
                "With no calibration data, real numbers may have any size and are kept in fp32, which puts their "
                "convolutions on the NPU's slow shader. Give --calibration cal.npz to use the NN engine."
            )
        if (
            options.precision == "fp16"
            and not self.is_planned
            and (risks := fp16_risks(self.real_graph, self._carried))
        ):
            self.note(
                f"--precision fp16 can give wrong results with no error: {'; '.join(risks)}. Check real inputs with "
                "`vxc verify`, or leave --precision out."
            )
        if self.is_quantized and options.precision != "auto":
            self.note(
                "The model is already quantized and keeps its formats; --precision "
                f"{options.precision} applies only to the rest."
            )

    def _ending(self, chip: Chip, choices: Choices, graph: Graph) -> set[Node]:
        """The part of a detector's decoding that the CPU does sooner."""
        if not (postprocessing(graph) or self._data.has_a_grid) or not any(node.products for node in graph.nodes):
            return set()
        options = heads.endings(graph)

        def cycles(nodes: set[Node]) -> float:
            return cycles_of(partition(graph, chip, ending=lambda _: nodes), chip)

        is_open = self.may_use_the_cpu and self.options.opt_level > 1 and "head" not in dict(choices.fixed.keys())
        best = heads.fastest_ending(options, cycles, board_of(chip.name)) if is_open else heads.ON_THE_NPU
        return options[choices.pick("head", graph.outputs[0], list(options), best)]

    def lowered(self, quantized: Graph, fixed: Mapping[Decision, str] | None = None) -> Lowered:
        choices = Choices(fixed or {})
        return self._placed(self.pipeline.lower(quantized, choices), choices)

    def lowered_by(self, plan: Plan, fixed: Mapping[Decision, str], avoided: Avoided | None = None) -> Lowered:
        return self._placed(*self._with_choices(self.real_graph, plan, fixed), avoided)

    def _placed(self, graph: Graph, choices: Choices, avoided: Avoided | None = None) -> Lowered:
        chip, model = self.target.chip, self.model
        if chip is None:
            return Lowered(
                Partitioned(graph, {}, {}, graph), {}, list(model.inputs), list(model.outputs), choices, graph
            )
        peeled, inputs, outputs = peel_ports(graph, model.inputs, model.outputs, self.widens_ports)
        ending = partial(self._ending, chip, choices)
        partitioned = partition(peeled, chip, ending=ending, choices=choices, avoided=avoided)
        npu_graphs = {name: lower_region(region, chip, avoided) for name, region in partitioned.regions.items()}
        return Lowered(partitioned, npu_graphs, inputs, outputs, choices, graph)
