"""From compared outputs to a pass or a failure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm_vx.options import Unstated
from tvm_vx.package.ports import Port
from tvm_vx.tasks.detect import average_precision
from tvm_vx.tasks.task import Score
from tvm_vx.verification.outputs import ComparedPart, OutputComparison
from tvm_vx.verification.result import DetectionVerdict, LayerCheck, OutputAccuracy, PartVerdict, ScoreVerdict

# Two results that each round in their own way differ by chance, and by this much more on a few samples.
ABOUT_AS_CLOSE_DB = 6.0


@dataclass(frozen=True)
class Verdict:
    outputs: list[OutputAccuracy]
    detections: DetectionVerdict | None
    scores: list[ScoreVerdict]
    layer_check: LayerCheck | None


def _is_about_as_close(part: ComparedPart, parts: Sequence[ComparedPart], leeway_db: float) -> bool:
    """Whether the source runtime's own kernel sets agree little better."""
    spreads = [part.spread]
    if part.accuracy.decisions:
        # They are few, so one kernel set may flip none where another flips some. They may be as far off as values.
        spreads.append(next(each.spread for each in parts if each.output == part.output))
    known = [each for each in spreads if each is not None]
    return bool(known) and part.accuracy.sqnr_db >= min(known) - leeway_db


def _scores_about_as_much(score: float, source_score: float | None, floor: float, leeway_db: float) -> bool:
    if source_score is None:
        return False
    ours, theirs = (Score("", each, floor).decibels for each in (score, source_score))
    return ours >= theirs - leeway_db


def _part_verdict(part: ComparedPart, passed: bool) -> PartVerdict:
    found = part.accuracy
    return PartVerdict(found.part, found.sqnr_db, passed, found.decisions, found.flipped, part.spread)


def verdict_on(
    compared: OutputComparison,
    ports: Sequence[Port],
    floor: float,
    check_layers: Callable[[], LayerCheck],
    leeway_db: float,
) -> Verdict:
    """A quantized model that falls short only as its own runtime does is judged by its layers."""
    detections, scores = compared.detections(), compared.scores()
    parts = compared.parts(by_task=bool(detections or scores) and isinstance(floor, Unstated))
    low = [each for each in parts if each.accuracy.sqnr_db < floor and not each.is_spared]
    excuses = [_is_about_as_close(each, parts, leeway_db) for each in low]
    if detections and not detections.passed:
        excuses.append(
            _scores_about_as_much(detections.score, detections.source_score, average_precision.FLOOR, leeway_db)
        )
    excuses += [
        _scores_about_as_much(each.score, each.source_score, each.floor, leeway_db)
        for each in scores
        if not each.passed
    ]
    layer_check = check_layers() if excuses and all(excuses) else None
    if layer_check and layer_check.complaint is None:
        low, detections = [], replace(detections, passed=True) if detections else None
        scores = [replace(each, passed=True) for each in scores]

    outputs = []
    for at, (port, whole) in enumerate(zip(ports, compared.wholes)):
        verdicts = [_part_verdict(each, each not in low) for each in parts if each.output == at]
        worst = min((part.sqnr_db for part in verdicts), default=whole.overall.total)
        outputs.append(OutputAccuracy(port.name, worst, whole.largest_error, whole.overall.total, verdicts))
    return Verdict(outputs, detections, scores, layer_check)


def check_unrounded(compared: OutputComparison, ports: Sequence[Port], floor: float) -> LayerCheck:
    """`compared` has a dynamically quantized model as its source, without the rounding. Every floor holds there."""
    found = verdict_on(compared, ports, floor, lambda: LayerCheck(0, "nothing excuses it"), 0)
    passed = [part.passed for output in found.outputs for part in output.parts] + [x.passed for x in found.scores]
    is_right = all(passed) and (found.detections is None or found.detections.passed)
    complaint = "it also falls short of the model without its rounding of activations"
    return LayerCheck(0, None if is_right else complaint, unrounded=True)
