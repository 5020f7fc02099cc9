"""Judging a detector's plans by what it finds on the calibration photos.

Nearly all of a head's values belong to cells with nothing in them. To hold those to 30 dB takes 16 bits throughout,
and finds no more.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm_vx.formats import Array
from tvm_vx.ir.graph import Node
from tvm_vx.quantization.evaluation.evaluator import KeptOutputs, PlanEvaluator
from tvm_vx.quantization.evaluation.observed_outputs import ObservedOutputs
from tvm_vx.quantization.statistics.observation import Numbered, Observed, SampleGroup
from tvm_vx.tasks.detect.detections import CONFIDENT, FAINT, DetectionCount
from tvm_vx.tasks.detect.heads import Candidates, Found, Head, boxes_and_scores, recognise
from tvm_vx.tasks.detect.measure import DetectorMeasure

_LEAST_DETECTIONS = 10
_MOST_PHOTOS = 32


@dataclass(frozen=True)
class Detecting:
    kind: str
    size: tuple[int, int]
    """The input's width and height."""


def _real_outputs(made: KeptOutputs, outputs: ObservedOutputs, photos: Sequence[Numbered]) -> list[list[Array]]:
    rows = made.of([photo for _, photo in photos])
    return [[port.real(each) for port, each in zip(outputs.ports[: outputs.outputs], row)] for row in rows]


@dataclass(frozen=True)
class DetectorEvaluation:
    head: Candidates
    evaluator: PlanEvaluator
    outputs: ObservedOutputs
    photos: Sequence[Numbered]
    expected: Sequence[Found]

    @property
    def joined(self) -> list[Node]:
        """The output that holds both boxes and scores, which never share an 8-bit scale."""
        return [self.outputs.graph.outputs[self.head.output]] if isinstance(self.head, Head) else []

    def count(self, final: KeptOutputs) -> DetectionCount:
        ours = [self.head.detections(each, FAINT) for each in _real_outputs(final, self.outputs, self.photos)]
        return DetectionCount.of(self.head.kind, list(zip(self.expected, ours)))


def detector_evaluation(
    detecting: Detecting, reference: KeptOutputs, outputs: ObservedOutputs, observed: Observed
) -> DetectorEvaluation | None:
    """None if this is no detector, or if it finds too little in the photos to tell plans apart."""
    aside = observed.set_aside[: _MOST_PHOTOS // 4]
    photos = [*aside, *observed.fitted[: _MOST_PHOTOS - len(aside)]]
    real = _real_outputs(reference, outputs, photos)
    head = (
        boxes_and_scores(real, outputs.chosen_from)
        if outputs.exact
        else recognise(detecting.kind, real, detecting.size)
    )
    if not isinstance(head, Candidates):
        return None
    found = [head.detections(each, FAINT) for each in real]
    counts = [int((each.scores >= CONFIDENT).sum()) for each in found]
    if sum(counts) < _LEAST_DETECTIONS:
        return None

    def measure(expected: Sequence[Sequence[Array]], _: SampleGroup | None) -> DetectorMeasure:
        return DetectorMeasure(head, outputs.ports, expected, outputs.measure(expected, skipped=head.outputs))

    telling = [at for at, count in enumerate(counts) if count]
    kept, set_aside = [photos[at] for at in telling], sum(at < len(aside) for at in telling)
    evaluator = PlanEvaluator(reference, kept, set_aside, measure, {})
    return DetectorEvaluation(head, evaluator, outputs, photos, found)
