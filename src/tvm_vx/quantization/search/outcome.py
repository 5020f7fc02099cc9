"""What calibration found, and whether that is good enough."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm_vx.formats import FLOOR_DB
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph
from tvm_vx.quantization.evaluation.accuracy import AccuracyResult
from tvm_vx.quantization.plan import Plan
from tvm_vx.quantization.rounding.weights import keeps_its_numbers
from tvm_vx.tasks.detect.detections import DetectionCount
from tvm_vx.tasks.recognition import Wanted
from tvm_vx.tasks.task import Score


@dataclass(frozen=True)
class Goal:
    precision: str = "auto"
    min_sqnr: float = 30.0
    method: str = "auto"
    narrow_weights: bool = True
    requantize: bool = True
    is_thorough: bool = False
    """Budgets of time then lie closer together."""
    task: Wanted | None = None
    """If the model turns out to have such a task, its score takes the place of `min_sqnr` for what it reads."""
    stated_task: str | None = None
    """The one that the user named, by which the package is verified."""
    keeps_peaks: bool = False
    """No range is cut unasked. In sound a peak is rare, so cutting it costs few decibels, but it is heard."""
    only_in_8_bits: str | None = None
    """What allows no wider layer, if anything does."""


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    accuracy: AccuracyResult
    method: str
    shortfall: str | None = None
    detections: DetectionCount | None = None
    scores: Sequence[Score] = ()
    is_wrong: bool = False
    """Whether `verify` would fail it on these samples."""
    unvaried: Sequence[str] = ()
    """The inputs that never varied, and so keep a part of the model in fp32."""


def is_wrong(graph: Graph, plan: Plan, accuracy: AccuracyResult, goal: Goal) -> bool:
    is_low = accuracy.pooled.sqnr_db < min(FLOOR_DB, goal.min_sqnr) or not all(x.passed for x in accuracy.scores)
    # A deep quantized model amplifies one step of rounding, in its own runtime too. `verify` judges its layers.
    has_own_layers = any(node.is_a(ops.Weighted) and keeps_its_numbers(node) for node in graph.nodes)
    is_as_given = has_own_layers and not plan.layers and not plan.per_channel
    return is_low and not is_as_given


def missed(accuracy: AccuracyResult, goal: Goal, reaches_its_task: bool) -> str | None:
    """A sentence, if the goal is not reached."""
    for score in accuracy.scores:
        if not score.passed:
            found = f"{score.metric} {score.score:.3f}"
            return f"The results have {found} against the source's, and the floor is {score.floor}."
    if accuracy.sqnr_db >= goal.min_sqnr or reaches_its_task:
        return None
    return (
        f"The target of {goal.min_sqnr:g} dB is not reached: {accuracy.worst} has {accuracy.sqnr_db:.1f} dB"
        f"{' as a stream' * accuracy.streamed}."
    )


def shortfall(sentence: str, is_wrong: bool, noisiest: Sequence[str], goal: Goal) -> str:
    layers = ", ".join(f"'{name}'" for name in noisiest) or "that the model quantized"
    remedy = "Calibrate on more samples, use the slow --precision fp32, or lower --min-sqnr"
    if goal.only_in_8_bits:
        remedy = f"{goal.only_in_8_bits} computes only in 8 bits. Use --delegate vx, or --output-format c"
    return (
        f"{sentence}{' The result is likely to be wrong.' * is_wrong} The most noise comes from the layers {layers}. "
        f"{remedy if goal.precision == 'auto' else 'Try --precision auto'}."
    )
