"""Judging plans by a task's score on the calibration samples.

To hold every value of a detector's head or of a mask to 30 dB takes 16 bits throughout, and finds no more.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm_vx.formats import Array
from tvm_vx.ir.graph import Node
from tvm_vx.quantization.evaluation.evaluator import KeptOutputs, PlanEvaluator, affordable_samples
from tvm_vx.quantization.evaluation.observed_outputs import ObservedOutputs
from tvm_vx.quantization.statistics.observation import Numbered, Observed, SampleGroup
from tvm_vx.tasks.best_class import BestClass
from tvm_vx.tasks.detect.candidates import Candidates, Samples
from tvm_vx.tasks.detect.detections import CONFIDENT, FAINT, DetectionCount
from tvm_vx.tasks.detect.heads import recognise
from tvm_vx.tasks.detect.objects import Detect
from tvm_vx.tasks.detect.ssd_heads import boxes_and_scores
from tvm_vx.tasks.mask import Mask
from tvm_vx.tasks.measure import DetectorMeasure, TaskMeasure
from tvm_vx.tasks.recognition import OF_OBJECTS, Wanted, of_head, of_values
from tvm_vx.tasks.task import Task
from tvm_vx.verification.measure.parts import WELL_ABOVE_THE_FLOOR_DB

_LEAST_DETECTIONS, _LEAST_MASKS = 10, 4
_MOST_PHOTOS = 32


def _real_outputs(made: KeptOutputs, outputs: ObservedOutputs, photos: Sequence[Numbered]) -> list[list[Array]]:
    rows = made.of([photo for _, photo in photos])
    return [[port.real(each) for port, each in zip(outputs.ports[: outputs.outputs], row)] for row in rows]


@dataclass(frozen=True)
class TaskEvaluation:
    task: Task
    evaluator: PlanEvaluator
    outputs: ObservedOutputs
    photos: Sequence[Numbered]
    expected: Samples

    @property
    def joined(self) -> list[Node]:
        """The output that holds both boxes and scores, which never share an 8-bit scale."""
        head = self.task.head if isinstance(self.task, Detect) else None
        return [self.outputs.graph.outputs[head.outputs[0]]] if head and len(head.outputs) == 1 else []

    def count(self, final: KeptOutputs) -> DetectionCount | None:
        if not isinstance(self.task, Detect):
            return None
        head, sides = self.task.head, (self.expected, _real_outputs(final, self.outputs, self.photos))
        return DetectionCount.of(
            head.kind, [(head.detections(a, FAINT), head.detections(b, FAINT)) for a, b in zip(*sides)]
        )


def _task(wanted: Wanted, outputs: ObservedOutputs, real: Samples) -> Task | None:
    head = None
    if wanted.task in ("auto", *OF_OBJECTS) and wanted.detections != "none":
        chosen_from, size = outputs.chosen_from, wanted.size or (1, 1)
        head = (
            boxes_and_scores(real, chosen_from)
            if outputs.exact
            else recognise(wanted.detections, real, size, wanted.known)
        )
    if isinstance(head, Candidates):
        return of_head(head, wanted, real)
    if wanted.task in OF_OBJECTS and (head or outputs.exact):
        return None
    return of_values(wanted, outputs.counted.outputs, real)


def _telling(task: Task, real: Samples) -> list[int]:
    """The samples in which the source finds something, or none if it finds too little to tell plans apart."""
    if isinstance(task, Detect):
        counts = [int((task.head.detections(each, FAINT).scores >= CONFIDENT).sum()) for each in real]
        return [at for at, count in enumerate(counts) if count] if sum(counts) >= _LEAST_DETECTIONS else []
    is_too_empty = isinstance(task, Mask) and sum(task.result(each).any() for each in real) < _LEAST_MASKS
    return [] if is_too_empty else list(range(len(real)))


def task_evaluation(
    wanted: Wanted, reference: KeptOutputs, outputs: ObservedOutputs, observed: Observed, feeds: Mapping[str, int]
) -> TaskEvaluation | None:
    """None if every value is to be judged."""
    aside = observed.set_aside[: _MOST_PHOTOS // 4]
    photos, set_aside = [*aside, *observed.fitted[: _MOST_PHOTOS - len(aside)]], len(aside)
    task = _task(wanted, outputs, real := _real_outputs(reference, outputs, photos))
    if task is None or not (telling := _telling(task, real)):
        return None

    def measure(expected: Sequence[Sequence[Array]], apart: SampleGroup | None) -> TaskMeasure:
        if isinstance(task, Detect):
            return DetectorMeasure(task, outputs.ports, expected, outputs.measure(expected, skipped=task.head.outputs))
        made = TaskMeasure(task, outputs.ports, expected, outputs.measure(expected, apart))
        if isinstance(task, BestClass):
            made.ceilings[(made.owners == task.output) | (made.owners >= outputs.outputs)] = WELL_ABOVE_THE_FLOOR_DB
        return made

    kept, set_aside = [photos[at] for at in telling], sum(at < set_aside for at in telling)
    if isinstance(task, Detect):
        return TaskEvaluation(task, PlanEvaluator(reference, kept, set_aside, measure, {}), outputs, photos, real)
    if isinstance(task, BestClass) or feeds:
        kept, set_aside = affordable_samples(outputs.graph, observed)
    evaluator = PlanEvaluator(reference, kept, set_aside, measure, feeds, observed.apart)
    return TaskEvaluation(task, evaluator, outputs, photos, real)
