"""What `compile` tells the user about a plan: where it costs accuracy or speed in a way that they may not expect."""

import logging
from collections.abc import Iterable, Iterator

from tvm_vx.codegen.npu.graph_builder import CONVOLUTIONS
from tvm_vx.errors import AccuracyError
from tvm_vx.ir import ops
from tvm_vx.quantization.search.without_data import fp16_risks
from tvm_vx.stages import Lowered, Planned

log = logging.getLogger(__name__)


class Notes:
    """Each is logged once, as a warning, and kept for the package."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.all: list[str] = []
        for text in texts:
            self.add(text)

    def add(self, text: str) -> None:
        if text not in self.all:
            self.all.append(text)
            log.warning("%s", text)


def _on_calibration(planned: Planned) -> Iterator[str]:
    if (outcome := planned.outcome) is None:
        return
    for name in outcome.unvaried:
        yield (
            f"The input '{name}' never varies in the calibration data, so what depends on it is kept in the slow "
            "fp32. Give real values for it in arrays, or --freeze it, or if it is state, give --state."
        )
    if outcome.shortfall:
        yield outcome.shortfall
    elif outcome.accuracy.doubt and not outcome.scores:
        yield f"{outcome.accuracy.doubt}. Calibrate on more, and check with `vxc verify` on samples of your own."


def _without_calibration(planned: Planned) -> Iterator[str]:
    imported, graph = planned.imported, planned.graph
    precision, has_real_layers = imported.options.precision, planned.plan.layers or not imported.is_quantized
    if imported.target.chip and precision == "auto" and has_real_layers:
        yield (
            "With no calibration data, real numbers may have any size and are kept in fp32, which puts their "
            "convolutions on the NPU's slow shader. Give --calibration cal.npz to use the NN engine."
        )
    if precision == "fp16" and (risks := fp16_risks(graph, graph.carried(imported.model.feeds))):
        yield (
            f"--precision fp16 can give wrong results with no error: {'; '.join(risks)}. Check real inputs with "
            "`vxc verify`, or leave --precision out."
        )


def _on_the_plan(planned: Planned) -> Iterator[str]:
    imported, forms = planned.imported, planned.plan.per_channel
    yield from planned.notes
    yield from _on_calibration(planned)
    if changed := sorted({name.split(" | ")[0] for name, form in forms.items() if form == "requantize"}):
        yield (
            f"Numbers changed: {len(changed)} per-channel layers were requantized per tensor, such as "
            f"'{changed[0]}'. --keep-numbers forbids this."
        )
    if not imported.is_planned:
        yield from _without_calibration(planned)
    if imported.is_quantized and imported.options.precision != "auto":
        yield (
            "The model is already quantized and keeps its formats; --precision "
            f"{imported.options.precision} applies only to the rest."
        )


def on_the_shader(lowered: Lowered) -> Iterator[str]:
    """A plan may have chosen floating point, and a layer's shape may leave the driver no other."""
    planned, calls = lowered.planned, [call for graph in lowered.npu_graphs.values() for call in graph.operations]
    layers = {node.origin.source for node in planned.graph.nodes if node.is_a(ops.Weighted)}
    in_codes = {call.source: False for call in calls if call.call in CONVOLUTIONS and call.source in layers}
    in_codes |= {call.source: True for call in calls if call.call in CONVOLUTIONS and call.inputs[1].format}
    imported = planned.imported
    is_expected = imported.options.precision.startswith("fp") or not (imported.is_planned or imported.is_quantized)
    if (slow := [name for name, is_fast in in_codes.items() if not is_fast]) and not is_expected:
        yield (
            f"{len(slow)} layer(s) with constant weights are in floating point, and so on the slow shader and not the "
            f"NN engine, such as '{slow[0]}'. `vxc inspect --sort time` shows what they cost."
        )


def explained(planned: Planned) -> Notes:
    """A wrong result is refused, unless the user asked for its precision."""
    if planned.outcome and planned.outcome.is_wrong and planned.imported.options.precision == "auto":
        raise AccuracyError(f"{planned.outcome.shortfall} Nothing was written.")
    return Notes(_on_the_plan(planned))
