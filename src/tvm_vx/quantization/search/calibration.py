"""Running the samples through a prepared graph: arranging its channels, and then observing every tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tvm_vx.frontend.model import Model
from tvm_vx.ir.choices import Price
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.pipeline import Pipeline
from tvm_vx.quantization.evaluation.observed_outputs import ObservedOutputs
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.interpreter.kernels import Kernels
from tvm_vx.quantization.plan import Arrangement, Plan, Structure
from tvm_vx.quantization.search.data import CalibrationData
from tvm_vx.quantization.search.learned_rounding import LearnedRounding
from tvm_vx.quantization.statistics.channels import Watch, plan_channels
from tvm_vx.quantization.statistics.observation import Observed, observe
from tvm_vx.quantization.statistics.scale_runs import plan_runs
from tvm_vx.quantization.statistics.state import unbounded_tensors
from tvm_vx.quantization.statistics.stream import first_few, watch
from tvm_vx.quantization.statistics.unvaried import following
from tvm_vx.quantization.statistics.variations import Variations
from tvm_vx.verification.measure.readings import readings


@dataclass(frozen=True)
class Calibrated:
    graph: Graph
    """Arranged. Plans name its tensors."""
    blank: Plan
    """All of a plan that is no precision."""
    outputs: ObservedOutputs
    reference: Interpreter
    observed: Observed
    rounding: LearnedRounding
    feeds: Mapping[str, int]
    """Of the state that users see, and so may stream."""
    carried: Mapping[Node, Node]
    in_fp32: set[Node]
    unvaried: Sequence[str]
    """The inputs that never varied, and so keep a part of the model in fp32."""


def _arrangement(
    prepared: Graph, watching: Watch, kernels: Kernels, price: Price | None, weight_tolerance: float | None
) -> Arrangement:
    def interpreter() -> Interpreter:
        return Interpreter(prepared, kernels, read_only=True, reuse_buffers=True)

    if weight_tolerance:
        return plan_runs(prepared, interpreter(), watching, weight_tolerance)
    return plan_channels(prepared, interpreter, watching, price)


def calibrate(
    prepared: Graph,
    structure: Structure,
    model: Model,
    data: CalibrationData,
    pipeline: Pipeline,
    weight_tolerance: float | None = None,
) -> Calibrated:
    """With a `weight_tolerance`, per-channel layers are parted by their scales, as `plan_runs` says."""
    samples, kernels = data.samples(model), Kernels()
    first, photos = first_few(samples, prepared), data.preprocessing if data.count else None
    variations = Variations(model, prepared, [each.sample for each in first], photos, data.count)
    watching = partial(watch, first, model, variations)
    arrangement = _arrangement(prepared, watching, kernels, pipeline.fold_prices, weight_tolerance)
    graph = pipeline.arrange(prepared, arrangement)

    outputs = ObservedOutputs(graph, model.outputs, readings(model.graph, model.feeds.values()))
    reference = Interpreter(outputs.graph, kernels, read_only=True, reuse_buffers=True)
    observed, carried = observe(reference, samples, model, variations), graph.carried(model.feeds)
    unranged = {name: following(graph, name) for name in observed.unvaried}
    in_fp32 = outputs.exact | observed.mask_tensors | unbounded_tensors(reference, carried, observed.fitted)
    visible = {port.name for port in model.inputs if not port.internal}
    return Calibrated(
        graph=graph,
        blank=Plan(structure=structure, arrangement=arrangement, input_levels=observed.input_levels),
        outputs=outputs,
        reference=reference,
        observed=observed,
        rounding=LearnedRounding(reference, [sample for _, sample in observed.fitted]),
        feeds={name: at for name, at in model.feeds.items() if name in visible},
        carried=carried,
        in_fp32=in_fp32.union(*unranged.values()),
        unvaried=[name for name, nodes in unranged.items() if any(not node.format for node in nodes)],
    )
