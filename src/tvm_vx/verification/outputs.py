"""Comparing the outputs of the source and of a package, some samples at a time."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.formats import Array, sqnr_db
from tvm_vx.ir.analysis.postprocessing import postprocessing
from tvm_vx.package.archive import Package
from tvm_vx.package.ports import Port
from tvm_vx.package.preprocessing import image_input
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.stages import Imported
from tvm_vx.tasks.detect.candidates import Candidates, Samples
from tvm_vx.tasks.detect.heads import Detector, recognise
from tvm_vx.tasks.detect.listings import Listing, listing
from tvm_vx.tasks.detect.objects import Detect
from tvm_vx.tasks.recognition import OF_OBJECTS, Wanted, of_head, of_values
from tvm_vx.tasks.task import Task
from tvm_vx.verification import tallies
from tvm_vx.verification.measure.levels import band_name
from tvm_vx.verification.measure.parts import Measure, PartAccuracy, is_a_signal
from tvm_vx.verification.measure.readings import readings, row_axes_in
from tvm_vx.verification.measure.rows import in_expected_order
from tvm_vx.verification.result import DetectionVerdict, ScoreVerdict

if TYPE_CHECKING:
    from tvm_vx.verification.gallery import Gallery

log = logging.getLogger(__name__)

_SOURCE, _PACKAGE = 0, 1


@dataclass(frozen=True)
class SampleResults:
    number: int
    sample: Sample
    sides: Sequence[Sequence[Array]]
    """The outputs of the source, of the package, and of the source's other kernel sets."""
    rankings: dict[int, Array]
    band: int
    """How quiet the sample is. At 0 it is not."""

    def against_the_last(self) -> "SampleResults":
        """With the last kernel set as the source."""
        return replace(self, sides=[self.sides[-1], self.sides[_PACKAGE]])

    def by_name(self, ports: Sequence[Port]) -> list[Sample]:
        """The outputs of the source and of the package."""
        return [{port.name: each for port, each in zip(ports, side)} for side in self.sides[: _PACKAGE + 1]]


@dataclass(frozen=True)
class ComparedPart:
    output: int
    accuracy: PartAccuracy
    spread: float | None
    """How far the source runtime's kernel sets agree with each other."""
    is_spared: bool = False
    """Only the task's score of it counts."""


def _image_size(package: Package) -> tuple[int, int] | None:
    port = image_input(package.inputs)
    has_image = package.manifest.preprocessing or (port and port.shape[0] == 1)
    return package.preprocessing.size if has_image else None


class OutputComparison:
    def __init__(self, package: Package, imported: Imported, task: str, kind: str, gallery: "Gallery | None") -> None:
        """`kind` is that of the detector."""
        model, kind = imported.model, kind if task in ("auto", *OF_OBJECTS) else "none"
        self._ports, self._gallery, self._nodes = package.outputs, gallery, model.graph.outputs
        self._wanted = Wanted(task, kind, _image_size(package), imported.data.known)
        self._scores: tallies.Scores | None = None
        self._readings = readings(model.graph, model.feeds.values())[: len(self._ports)]
        after_suppression = postprocessing(model.graph)
        self._listed = {
            at: port.length[0] if port.length else None
            for at, (port, node) in enumerate(zip(self._ports, model.graph.outputs))
            if port.length or node in after_suppression
        }
        """The outputs that list detections, each with the axis whose length varies."""
        self.wholes = [tallies.Whole() for _ in self._ports]
        self.classes = tallies.Classes(self._ports[0])
        self.starts_with_a_signal = False
        self._parts: list[tallies.Parts] = []
        self._detector: Detector | None = None
        self._detections: tallies.Detections | None = None

    def _real(self, outputs: Sequence[Array]) -> list[Array]:
        return [port.real(values) for port, values in zip(self._ports, outputs)]

    def _start(self, first: Sequence[SampleResults]) -> None:
        expected, size = [self._real(each.sides[_SOURCE]) for each in first], self._wanted.size or (1, 1)
        self._parts = [tallies.Parts() for _ in first[0].sides[_PACKAGE:]]
        self.starts_with_a_signal = not self._ports[0].length and is_a_signal(np.stack([each[0] for each in expected]))
        if self._listed:
            self._detector = listing(expected, self._listed, size)
        else:
            self._detector = recognise(self._wanted.detections, expected, size, self._wanted.known)
        self._detections = tallies.Detections(self._detector) if self._detector else None
        if task := self._task(expected):
            self._scores = None if type(task) is Detect else tallies.Scores(task)
        for at, port in enumerate(self._ports):
            if port.length and at not in self._unmeasured:
                raise InputError(
                    f"verify cannot line up the rows of '{port.name}'. Compile with a --cut-after before it."
                )

    def _task(self, expected: Samples) -> Task | None:
        if isinstance(self._detector, Candidates):
            return of_head(self._detector, self._wanted, expected)
        return None if self._detector else of_values(self._wanted, self._nodes, expected)

    @property
    def task_name(self) -> str:
        """Where any score is given."""
        return self._scores.task.name if self._scores else "detect"

    @property
    def _unmeasured(self) -> Sequence[int]:
        """Lists of detections come in any order, so their values are not compared one by one."""
        return self._detector.outputs if isinstance(self._detector, Listing) else []

    def _add_parts(self, results: Sequence[SampleResults], label: str | None = None) -> None:
        rankings = {at: [each.rankings[at] for each in results] for at in results[0].rankings}
        expected = [each.sides[_SOURCE] for each in results]
        measure = Measure(self._ports, self._readings, expected, rankings, self._unmeasured, label)
        for side, parts in enumerate(self._parts, _PACKAGE):
            parts.add(measure, [each.sides[side] for each in results])

    def _add_task(self, results: SampleResults, sides: Sequence[Sequence[Array]]) -> None:
        firsts = [sides[_SOURCE][0], sides[_PACKAGE][0]]
        self.classes.add(*firsts)
        found = self._detections.add(sides) if self._detections else []
        if self._scores:
            self._scores.add(sides)
        if self._gallery:
            self._gallery.add(
                results.number, results.sample, results.by_name(self._ports), found, 0 if found else sqnr_db(*firsts)
            )

    def add(self, results: Sequence[SampleResults]) -> None:
        if not self._parts:
            self._start(results)
        self._add_parts(results)
        for band in sorted({each.band for each in results} - {0}):
            self._add_parts([each for each in results if each.band == band], band_name(band))
        reals = [[self._real(side) for side in each.sides] for each in results]
        axes = {at: axis for at, axis in row_axes_in(self._readings).items() if at not in self._listed}
        ordered = [in_expected_order(sides[_SOURCE], sides[_PACKAGE], axes) for sides in reals]
        for at, whole in enumerate(self.wholes):
            whole.add([sides[_SOURCE][at] for sides in reals], [each[at] for each in ordered])
        for each, sides in zip(results, reals):
            self._add_task(each, sides)

    def detections(self) -> DetectionVerdict | None:
        if self._detections is None:
            return None
        found = self._detections.verdict()
        if not self._detections.has_labels and not isinstance(self._detector, Listing):
            log.warning("The source detects nothing in these samples, so its raw outputs are judged instead.")
            return None if found.passed else found
        return found

    def scores(self) -> list[ScoreVerdict]:
        finds_nothing = self._detections and not self._detections.has_labels
        return self._scores.verdicts() if self._scores and not finds_nothing else []

    def _extras(self, is_spared: bool) -> list[ComparedPart]:
        """What detections have beside their boxes and scores."""
        if not (self._detector and self._detections):
            return []
        at, parts = self._detector.outputs[0], []
        for (name, ours), *of_kernel_sets in zip(*self._detections.extras()):
            spread = min((sqnr for _, sqnr in of_kernel_sets), default=None)
            parts.append(ComparedPart(at, PartAccuracy(self._ports[at].name, name, ours), spread, is_spared))
        return parts

    def parts(self, by_task: bool) -> list[ComparedPart]:
        """`by_task` spares what the task's scores judge."""
        replaced = self._scores.task.replaces if self._scores else self._detector.outputs if self._detector else []
        spared = replaced if by_task else []
        parts = []
        for (at, ours), *of_kernel_sets in zip(*(each.figures() for each in self._parts)):
            spread = min((part.sqnr_db for _, part in of_kernel_sets), default=None)
            parts.append(ComparedPart(at, ours, spread, is_spared=at in spared))
        return [*parts, *self._extras(is_spared=by_task and self._scores is not None)]
