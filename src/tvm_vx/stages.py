"""The way of a model: Imported, Prepared, Planned, Quantized, Lowered.

Each stage is a frozen value, which a plain function makes from the one before. The command, the plugin and the tuner
all go through these functions.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from tvm_vx import frontend
from tvm_vx.codegen.cost import estimate_of
from tvm_vx.codegen.npu.graph import NpuGraph
from tvm_vx.codegen.npu.lower_region import lower_region
from tvm_vx.codegen.npu.workarounds.unknown_faults import Avoided
from tvm_vx.codegen.partition import frame_fit, heads
from tvm_vx.codegen.partition.ports import peel_ports
from tvm_vx.codegen.partition.regions import Partitioned, partition
from tvm_vx.errors import InputError
from tvm_vx.files import PathLike
from tvm_vx.frontend.camera import with_camera
from tvm_vx.frontend.implied import with_files_read, with_metadata
from tvm_vx.frontend.model import Model
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.postprocessing import postprocessing
from tvm_vx.ir.choices import FOLDS, Choices, Decision, OpenChoice
from tvm_vx.ir.garbage import give_back_memory
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.options import Options
from tvm_vx.package.decoders.task import StoredTask
from tvm_vx.package.ports import Port
from tvm_vx.package.preprocessing import Preprocessing
from tvm_vx.parallel import one_blas_thread
from tvm_vx.pipeline import Pipeline
from tvm_vx.quantization.plan import Plan, Structure
from tvm_vx.quantization.rounding.weights import is_integer
from tvm_vx.quantization.search.calibration import calibrate
from tvm_vx.quantization.search.data import CalibrationData
from tvm_vx.quantization.search.decoders import is_a_large_decoder, plan_decoder
from tvm_vx.quantization.search.outcome import Goal, Outcome
from tvm_vx.quantization.search.planner import Planner
from tvm_vx.quantization.search.without_data import plan_without_data
from tvm_vx.quantization.stored.divisors import with_safe_divisors
from tvm_vx.quantization.stored.provenance import check_model, provenance_of, with_recorded
from tvm_vx.quantization.stored.reading import SavedPlan, read_plan
from tvm_vx.target import Chip, Target, parse_target
from tvm_vx.target.cost import rules
from tvm_vx.target.cost.estimate import Estimate, converted_elements
from tvm_vx.target.cost.schedule import Block
from tvm_vx.target.delegates import Delegate
from tvm_vx.tasks.detect.heads import check_kind

Fixed = Mapping[Decision, str]
"""Choices that are not left to the passes' own rules."""
# In one region. The driver cannot compile a decoder's graph of about 48 million.
_MOST_DECODER_WEIGHTS = 36_000_000


@dataclass(frozen=True)
class Imported:
    source: Model
    model: Model
    """The source, with a camera's preprocessing in front of it if that was asked for."""
    target: Target
    options: Options
    pipeline: Pipeline
    data: CalibrationData
    saved: SavedPlan | None
    weight_tolerance: float | None = None
    """The error that new weights may add to each per-channel layer, in steps of its result. It is for a delegate."""

    def through(self, delegate: Delegate, weight_tolerance: float | None = None) -> "Imported":
        assert self.target.chip is not None
        chip = self.target.chip.through(delegate)
        target, pipeline = replace(self.target, chip=chip), replace(self.pipeline, chip=chip)
        return replace(self, target=target, pipeline=pipeline, weight_tolerance=weight_tolerance)

    @property
    def delegate(self) -> Delegate | None:
        return self.target.chip.delegate if self.target.chip else None

    @property
    def is_quantized(self) -> bool:
        return any(is_integer(node.format) for node in self.source.graph.nodes if not node.is_const)

    @property
    def calibrates(self) -> bool:
        return self.options.calibration is not None and not self._stays_in_float

    @property
    def is_planned(self) -> bool:
        return self.calibrates or self.saved is not None

    @property
    def _stays_in_float(self) -> bool:
        precision = self.options.precision
        return precision.startswith("fp") or (self.target.chip is None and precision == "auto")

    @property
    def fallback_precision(self) -> str:
        """Of the tensors that the plan leaves out."""
        return "fp32" if self._stays_in_float and self.options.precision != "fp16" else "fp16"

    @property
    def goal(self) -> Goal:
        options, level = self.options, self.options.opt_level
        return Goal(
            precision=options.precision,
            min_sqnr=options.min_sqnr,
            method=options.calibration_method,
            narrow_weights=level > 1,
            requantize=level > 0 and not options.keep_numbers and not self.delegate,
            is_thorough=level > 2,
            task=self.data.task,
            stated_task=None if options.task == "auto" else options.task,
            keeps_peaks=self.data.task_name == "sound",
            only_in_8_bits=self.delegate.title if self.delegate and self.delegate.limits else None,
        )


@dataclass(frozen=True)
class Prepared:
    imported: Imported
    graph: Graph
    """Of real numbers, in the usual form."""
    structure: Structure
    choices: Mapping[Decision, OpenChoice]


@dataclass(frozen=True)
class Planned:
    imported: Imported
    graph: Graph
    """The one that the plan names."""
    plan: Plan
    outcome: Outcome | None = None
    """What calibration measured."""
    planner: Planner | None = None
    """It holds several copies of the weights."""
    notes: tuple[str, ...] = ()
    choices: Mapping[Decision, OpenChoice] = field(default_factory=dict)
    """Those that shaped the graph, where no stored plan will say."""

    @property
    def stored_plan(self) -> Plan:
        """With what it is for."""
        imported = self.imported
        return replace(
            self.plan, made_for=provenance_of(imported.source, imported.data.preprocessing, imported.options)
        )


@dataclass(frozen=True)
class Quantized:
    planned: Planned
    graph: Graph


@dataclass(frozen=True)
class Placement:
    """What an output format or the driver asks of the split between the NPU and the CPU."""

    may_use_the_cpu: bool = True
    """Whether what the NPU can run may go to the CPU to save time."""
    widens_ports: bool = False
    avoided: Avoided = field(default_factory=dict)
    fits_on_the_npu: bool | None = None
    """Of a camera's frames. By default the estimate decides."""


@dataclass(frozen=True)
class Lowered:
    planned: Planned
    graph: Graph
    """After the last pass, with the source model's inputs and outputs."""
    partitioned: Partitioned
    npu_graphs: dict[str, NpuGraph]
    inputs: list[Port]
    outputs: list[Port]
    choices: Mapping[Decision, OpenChoice]
    preprocessing: Preprocessing | None

    def estimate(self, schedules: Mapping[str, list[Block]] | None = None, task: StoredTask | None = None) -> Estimate:
        """`schedules` are the driver's, where it was asked."""
        imported = self.planned.imported
        assert imported.target.chip is not None
        converted = converted_elements(self.inputs, self.outputs, imported.model.state, self.preprocessing, task)
        return estimate_of(self.partitioned, imported.target.chip, self.npu_graphs, converted, schedules)


def _loaded(model: PathLike | Model, options: Options, saved: SavedPlan | None) -> Model:
    if not isinstance(model, Model):
        names = ("input_shapes", "freeze", "state", "model_format", "cut_before", "cut_after", "signature")
        structure, given = saved.plan.structure if saved else Structure(), {x: getattr(options, x) for x in names}
        return frontend.load(model, **given, onnx_forms=structure.onnx_forms, import_version=structure.import_version)
    if options.input_shapes or options.freeze or options.cut_before or options.cut_after or options.signature:
        raise InputError(
            "This model is already imported. Give input_shapes, freeze, the cuts and signature to tvm_vx.load."
        )
    return model.with_state(options.state or {})


def import_model(
    model: PathLike | Model, target: str | Target, options: Options, saved: SavedPlan | None = None
) -> Imported:
    """`saved` is a plan that is in no file of its own."""
    options, *further = options.each_shape
    if further:
        raise InputError("Only `compile` takes --input-shapes more than once. Give one shape here.")
    target = parse_target(target)
    pipeline = Pipeline(target.chip, options.opt_level, options.disabled_pass)
    saved = saved if options.quantization is None else read_plan(options.quantization)
    source = _loaded(model, options, saved)
    options = with_files_read(options, source)
    if saved and saved.path and (made_for := saved.plan.made_for):
        with saved.named_in_errors():
            check_model(made_for, source)
            options = with_recorded(options, made_for)
    options = with_metadata(options, source)
    data = CalibrationData(source, options)
    check_kind(options.detections)
    takes_frames = data.preprocessing and data.preprocessing.camera
    compiled = with_camera(source, data.preprocessing) if data.preprocessing and takes_frames else source
    imported = Imported(source, compiled, target, options, pipeline, data, saved)
    if options.precision in ("uint8", "int16") and not imported.calibrates and not imported.is_quantized:
        raise InputError(f"--precision {options.precision} needs sample inputs. Give them with --calibration cal.npz.")
    return imported


def _fuses_cells(graph: Graph, chip: Chip, choices: Choices) -> bool:
    layers = [node for node in graph.nodes if node.is_a(ops.Recurrent)]
    has_lstm = not layers or any(cell.is_lstm for each in layers for cell in each.as_(ops.Recurrent).cells)
    usual = "fused" if rules.fusing_cells_pays(chip, has_lstm) else "unrolled"
    return (choices.pick("cells", layers[0], ("unrolled", "fused"), usual) if layers else usual) == "fused"


def _usual_structure(imported: Imported, choices: Choices) -> Structure:
    if (chip := imported.target.chip) is None or imported.options.opt_level < 2:
        return Structure()
    is_free = imported.calibrates and imported.options.precision == "auto" and chip.writes_fp16
    if is_free and is_a_large_decoder(imported.model.graph):
        return Structure(compresses_embeddings=True, is_a_decoder=True)
    fuses_cells = imported.calibrates and _fuses_cells(imported.model.graph, chip, choices)
    return Structure(
        keeps_composites=True, compresses_embeddings=True, fuses_cells=fuses_cells, parts_directions_once=True
    )


def prepare(imported: Imported, fixed: Fixed | None = None, by_cost: bool = True) -> Prepared:
    """A saved plan keeps the structure that it was made for, whatever is `fixed`.

    Without `by_cost`, only the folds that are fixed are made.
    """
    is_free = imported.saved is None
    choices = Choices(
        fixed or {} if is_free else {}, price=imported.pipeline.fold_prices if is_free and by_cost else None
    )
    structure = imported.saved.plan.structure if imported.saved else _usual_structure(imported, choices)
    choices.of_layers |= {"directions": structure.directions, **structure.folds}
    graph = imported.pipeline.prepare(imported.model.graph, structure, imported.is_planned, choices)
    taken = replace(structure, directions=choices.taken("directions"), folds=choices.folds)
    return Prepared(imported, graph, taken, choices.offers)


def with_plan(planned: Planned, plan: Plan) -> Planned:
    """For a plan that someone wrote."""
    safe, widened = with_safe_divisors(plan, planned.graph, planned.imported.fallback_precision)
    notes = [
        f"The plan could round the divisor '{name}' to zero, so {len(widened)} such are in fp32." for name in widened
    ]
    return replace(planned, plan=safe, notes=(*planned.notes, *notes[:1]))


def _by_saved_plan(prepared: Prepared, saved: SavedPlan) -> Planned:
    imported = prepared.imported
    graph = imported.pipeline.arrange(prepared.graph, saved.arrangement_for(prepared.graph))
    plan = replace(saved.for_graph(graph), structure=prepared.structure)
    if imported.options.keep_numbers and "requantize" in plan.per_channel.values():
        raise InputError(f"'{saved.path}' requantizes layers, which --keep-numbers forbids.")
    planned = Planned(imported, graph, plan)
    return with_plan(planned, plan) if saved.path else planned


@one_blas_thread()
def _by_calibration(prepared: Prepared) -> Planned:
    imported = prepared.imported
    if prepared.structure.is_a_decoder:
        model, samples = imported.model, imported.data.samples(imported.model)
        found = plan_decoder(prepared.graph, prepared.structure, model, samples, imported.pipeline, imported.goal)
        return Planned(imported, prepared.graph, found.plan, found)
    calibrated = calibrate(
        prepared.graph, prepared.structure, imported.model, imported.data, imported.pipeline, imported.weight_tolerance
    )
    give_back_memory(calibrated.graph)
    planner = Planner(calibrated, imported.pipeline)
    outcome = planner.plan(imported.goal)
    return Planned(imported, calibrated.graph, outcome.plan, outcome, planner)


def plan(prepared: Prepared) -> Planned:
    """From a saved plan, from samples, or else from the graph alone."""
    imported, graph = prepared.imported, prepared.graph
    if imported.saved:
        return _by_saved_plan(prepared, imported.saved)
    if imported.calibrates:
        return _by_calibration(prepared)
    if imported.target.chip and imported.options.precision == "auto":
        made = plan_without_data(graph, graph.carried(imported.model.feeds))
    else:
        made = with_safe_divisors(Plan(), graph, imported.fallback_precision)[0]
    folds = {decision: offer for decision, offer in prepared.choices.items() if decision[0] in FOLDS}
    return Planned(imported, graph, made, choices=folds)


def quantize(planned: Planned) -> Quantized:
    imported = planned.imported
    return Quantized(planned, imported.pipeline.quantize(planned.graph, planned.plan, imported.fallback_precision))


def _head_on_the_cpu(imported: Imported, placement: Placement, choices: Choices, graph: Graph) -> set[Node]:
    """The part of a detector's decoding that the CPU does sooner."""
    is_a_detector = postprocessing(graph) or imported.data.has_a_grid
    if (chip := imported.target.chip) is None or not is_a_detector or not any(node.products for node in graph.nodes):
        return set()
    endings, best = heads.endings(graph), heads.ON_THE_NPU
    is_fixed = any(knob == "head" for knob, _ in choices.fixed)
    if placement.may_use_the_cpu and imported.options.opt_level > 1 and not is_fixed:
        best = heads.fastest_ending(graph, endings, chip)
    return endings[choices.pick("head", graph.outputs[0], list(endings), best)]


def _preprocessing(imported: Imported, placement: Placement) -> Preprocessing | None:
    """It then says where frames are fitted."""
    if not ((photos := imported.data.preprocessing) and photos.camera_size and (chip := imported.target.chip)):
        return photos
    stated = placement.fits_on_the_npu
    return replace(photos, fits_on_the_npu=frame_fit.is_sooner_on_the_npu(photos, chip) if stated is None else stated)


def lower(
    quantized: Quantized, fixed: Fixed | None = None, placement: Placement | None = None, by_cost: bool = True
) -> Lowered:
    planned, placement = quantized.planned, placement or Placement()
    imported, model = planned.imported, planned.imported.model
    photos = _preprocessing(imported, placement)
    graph = frame_fit.with_fit(quantized.graph, photos) if photos and photos.fits_on_the_npu else quantized.graph
    graph, choices = imported.pipeline.lower(graph, fixed or {}, by_cost)
    ports = [replace(port, shape=node.shape) for port, node in zip(model.inputs, graph.inputs)]
    if (chip := imported.target.chip) is None or chip.delegate:
        whole = Partitioned(graph, {}, {}, graph)
        return Lowered(planned, graph, whole, {}, ports, list(model.outputs), choices.offers, photos)
    peeled, inputs, outputs = peel_ports(graph, ports, model.outputs, placement.widens_ports)
    ending = partial(_head_on_the_cpu, imported, placement, choices)
    most_weights = _MOST_DECODER_WEIGHTS if planned.plan.structure.is_a_decoder else math.inf
    parts = partition(
        peeled, chip, ending=ending, choices=choices, avoided=placement.avoided, most_weights=most_weights
    )
    npu_graphs = {name: lower_region(region, chip, placement.avoided) for name, region in parts.regions.items()}
    return Lowered(planned, graph, parts, npu_graphs, inputs, outputs, choices.offers, photos)


def by_default(imported: Imported) -> Lowered:
    """Every stage, with no choice fixed."""
    return lower(quantize(plan(prepare(imported))))
