"""Judging a detector's plans by what it finds on the calibration photos.

Nearly all of a head's values belong to cells with nothing in them. To hold those to 30 dB takes 16 bits throughout,
and finds no more.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm_vx.formats import Array
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.quantization.evaluation.evaluator import PlanEvaluator
from tvm_vx.quantization.evaluation.observed_outputs import ObservedOutputs
from tvm_vx.quantization.interpreter import Interpreter, Kernels
from tvm_vx.quantization.statistics.observation import Numbered, Observed, SampleGroup
from tvm_vx.tasks.detect.detections import CONFIDENT, FAINT, DetectionCount
from tvm_vx.tasks.detect.heads import Candidates, Head, boxes_and_scores, recognise
from tvm_vx.tasks.detect.measure import DetectorMeasure

_LEAST_DETECTIONS = 10
_MOST_PHOTOS = 32


@dataclass(frozen=True)
class Detecting:
    kind: str
    size: tuple[int, int]
    """The input's width and height."""


class DetectorEvaluation:
    def __init__(self, reference: Interpreter, kernels: Kernels, watched: ObservedOutputs, observed: Observed) -> None:
        self._reference, self._kernels, self._watched = reference, kernels, watched
        self._aside = observed.set_aside[: _MOST_PHOTOS // 4]
        self._photos = [*self._aside, *observed.fitted[: _MOST_PHOTOS - len(self._aside)]]
        self._expected = self._outputs(reference, self._photos)
        self._head: Candidates | None = None

    def _outputs(self, interpreter: Interpreter, photos: Sequence[Numbered]) -> list[list[Array]]:
        ports = self._watched.ports[: self._watched.outputs]
        return [[port.real(x).copy() for port, x in zip(ports, interpreter.run(photo))] for _, photo in photos]

    def judge(self, detecting: Detecting) -> PlanEvaluator | None:
        """None if this is no detector, or if it finds too little in the photos to tell plans apart."""
        head = (
            boxes_and_scores(self._expected, self._watched.chosen_from)
            if self._watched.exact
            else recognise(detecting.kind, self._expected, detecting.size)
        )
        if not isinstance(head, Candidates):
            return None
        counts = [len(head.detections(each, CONFIDENT).scores) for each in self._expected]
        if sum(counts) < _LEAST_DETECTIONS:
            return None
        self._head, ports = head, self._watched.ports

        def measure(expected: Sequence[Sequence[Array]], _: SampleGroup | None) -> DetectorMeasure:
            return DetectorMeasure(head, ports, expected, self._watched.measure(expected, skipped=head.outputs))

        aside = sum(map(bool, counts[: len(self._aside)]))
        telling = [photo for photo, count in zip(self._photos, counts) if count]
        return PlanEvaluator(self._reference, self._kernels, telling, aside, measure, {})

    @property
    def joined(self) -> list[Node]:
        """The output that holds both boxes and scores, which never share an 8-bit scale."""
        return [self._watched.graph.outputs[self._head.output]] if isinstance(self._head, Head) else []

    def count(self, final: Graph) -> DetectionCount:
        assert self._head is not None
        sides = self._expected, self._outputs(Interpreter(final, self._kernels, reuse_buffers=True), self._photos)
        pairs = [tuple(self._head.detections(each, FAINT) for each in pair) for pair in zip(*sides)]
        return DetectionCount.of(self._head.kind, [(theirs, ours) for theirs, ours in pairs])
