"""What `verify` adds up as the samples go by, in memory that does not grow with their outputs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvm_vx.formats import Array, decibels, sqnr_db
from tvm_vx.package.decoders.boxes import Found
from tvm_vx.package.ports import Port
from tvm_vx.tasks.detect.average_precision import FLOOR, LABEL_SCORE, LEAST_SCORE, SUPPRESSION, average_precision
from tvm_vx.tasks.detect.detections import CONFIDENT, FAINT, DetectionCount, partners
from tvm_vx.tasks.detect.extras import Extras
from tvm_vx.tasks.detect.heads import Detector
from tvm_vx.tasks.detect.listings import Listing
from tvm_vx.tasks.detect.objects import Detect
from tvm_vx.tasks.task import Task
from tvm_vx.verification.measure.parts import Measure, PartAccuracy
from tvm_vx.verification.result import DetectionVerdict, ScoreVerdict

_TOP = 5
# Below this, rows that suppression lists are noise in any model.
_LEAST_CONFIDENT = 0.05


class _Decibels:
    """Figures of several runs of samples as one."""

    def __init__(self) -> None:
        self._runs: list[tuple[float, float]] = []

    def add(self, figure: float, signal: float) -> None:
        self._runs.append((figure, signal if math.isfinite(signal) and signal > 0 else 1e-300))

    @property
    def total(self) -> float:
        figures, signals = np.array(self._runs).T
        if len(figures) == 1 or figures.min() <= -200:
            return float(figures.min())
        return decibels(1, float(np.sum(signals / signals.sum() * 10 ** (-figures / 10))))


class Parts:
    """The parts of the outputs, which are found anew for each run of samples and joined by their names."""

    def __init__(self) -> None:
        self._figures: dict[tuple[int, str, str], _Decibels] = defaultdict(_Decibels)
        self._decisions: dict[tuple[int, str, str], Array] = {}

    def add(self, measure: Measure, results: Sequence[Sequence[Array]]) -> None:
        for at, part, signal in zip(measure.owners, measure.judge(results), measure.signals):
            self._figures[key := (int(at), part.output, part.part)].add(part.sqnr_db, signal * measure.count)
            if part.decisions is not None:
                self._decisions[key] = self._decisions.get(key, 0) + np.array([part.decisions, part.flipped])

    def figures(self) -> list[tuple[int, PartAccuracy]]:
        """Each with the position of its output."""
        counts = {key: each.tolist() for key, each in self._decisions.items()}
        return [
            (key[0], PartAccuracy(key[1], key[2], x.total, *counts.get(key, ()))) for key, x in self._figures.items()
        ]


@dataclass
class Whole:
    """One output as other tools judge it."""

    overall: _Decibels = field(default_factory=_Decibels)
    largest_error: float = 0.0

    def add(self, expected: Sequence[Array], results: Sequence[Array]) -> None:
        pairs = [(a.ravel()[: b.size], b.ravel()[: a.size]) for a, b in zip(expected, results)]
        wanted, got = (np.concatenate(side).astype(np.float64) for side in zip(*pairs))
        self.overall.add(sqnr_db(wanted, got), float(np.sum(wanted**2, where=np.isfinite(wanted))))
        gaps = np.abs(wanted - got).max(initial=0, where=np.isfinite(wanted) & np.isfinite(got))
        self.largest_error = max(self.largest_error, float(gaps))


class Classes:
    """A classifier's choices, from its first output."""

    def __init__(self, port: Port) -> None:
        self._is_a_class = port.format is None and "int" in port.dtype and math.prod(port.shape) == 1
        self._has_scores = sum(extent > 1 for extent in port.shape) == 1 and not port.length
        self._theirs, self._ours, self._in_our_top = list[int](), list[int](), 0

    def add(self, expected: Array, result: Array) -> None:
        for side, values in ((self._theirs, expected), (self._ours, result)):
            side.append(int(values.item() if self._is_a_class else values.argmax()) if values.size else -1)
        if self._has_scores:
            self._in_our_top += self._theirs[-1] in np.argsort(-result.ravel().astype(np.float64), kind="stable")[:_TOP]

    def right(self, truth: Array) -> dict[str, int]:
        return {"package": int((truth == self._ours).sum()), "source": int((truth == self._theirs).sum())}

    @property
    def agreement(self) -> dict[str, int] | None:
        same = int(np.equal(self._theirs, self._ours).sum())
        return {"top1": same, "top5": self._in_our_top} if self._has_scores else None


class Detections:
    def __init__(self, detector: Detector) -> None:
        self._detector, self._is_listing = detector, isinstance(detector, Listing)
        self._shown: list[list[Found]] = []
        self._scored: list[list[Found]] = []
        self._extras: list[list[tuple[Array, Array]]] = []

    def _paired_extras(self, sides: Sequence[Sequence[Array]], found: Sequence[Found]) -> list[tuple[Array, Array]]:
        """The source's and each other side's. Before suppression, they are those of the same candidates."""
        pairs = []
        for outputs, own in zip(sides[1:], found[1:]):
            theirs = ours = found[0].rows
            if self._is_listing:
                matched = [(a, b) for a, b, _ in partners(found[0], own, self._least) if b is not None]
                theirs, ours = found[0].rows[[a for a, _ in matched]], own.rows[[b for _, b in matched]]
            pairs.append((self._detector.extras(sides[0], theirs), self._detector.extras(outputs, ours)))
        return pairs

    @property
    def _least(self) -> float:
        return _LEAST_CONFIDENT / 2 if self._is_listing else FAINT

    def add(self, sides: Sequence[Sequence[Array]]) -> list[Found]:
        """The real outputs of the source, the package, and then any other kernel sets of the source."""
        self._shown.append([self._detector.detections(each, self._least) for each in sides])
        self._scored.append([self._detector.detections(x, min(self._least, LEAST_SCORE), SUPPRESSION) for x in sides])
        self._extras.append(self._paired_extras(sides, self._shown[-1]))
        return self._shown[-1][:2]

    @property
    def _best(self) -> float:
        return max(float(each[0].scores.max(initial=0)) for each in self._shown)

    @property
    def has_labels(self) -> bool:
        return self._best >= LABEL_SCORE

    def verdict(self) -> DetectionVerdict:
        """A listing has no other check, so where the source is sure of nothing, its best rows stand in."""
        is_unsure = self._is_listing and self._best < CONFIDENT
        confident = max(self._best * 0.8, _LEAST_CONFIDENT) if is_unsure else CONFIDENT
        (theirs, *others), (labels, *scored) = zip(*self._shown), zip(*self._scored)
        ours, *own = (DetectionCount.of(self._detector.kind, list(zip(theirs, each)), confident) for each in others)
        score, *own_scores = (average_precision(list(zip(labels, x)), min(confident, LABEL_SCORE)) for x in scored)
        misses = max((each.lost + each.invented for each in own), default=None)
        return DetectionVerdict(
            **vars(ours),
            score=score,
            passed=score >= FLOOR,
            source_misses=misses,
            source_score=min(own_scores, default=None),
        )

    def extras(self) -> list[list[tuple[str, float]]]:
        """The parts of key points and mask coefficients, for the package and for each other kernel set."""
        sides = []
        for pairs in zip(*self._extras):
            judge = Extras([theirs for theirs, _ in pairs])
            noises = np.concatenate([judge.row_noises(at, ours) for at, (_, ours) in enumerate(pairs)])
            # Suppression may keep a neighbouring candidate, which is as good and has other coefficients.
            typical = np.median(noises, 0) * len(noises) if self._is_listing and noises.size else noises.sum(0)
            sides.append([(name, decibels(*each)) for name, *each in zip(judge.names, judge.signals, typical)])
        return sides


class Scores:
    def __init__(self, task: Task) -> None:
        self.task, self._results = task, list[list[Any]]()

    def add(self, sides: Sequence[Sequence[Array]]) -> None:
        """As `Detections.add` takes them."""
        self._results.append([self.task.result(each) for each in sides])

    def verdicts(self) -> list[ScoreVerdict]:
        """Without the score of a detector's boxes, which `Detections` has."""
        theirs, *others = zip(*self._results)
        found = [
            ScoreVerdict(ours.metric, ours.score, ours.floor, ours.passed, min((x.score for x in own), default=None))
            for ours, *own in zip(*(self.task.scores(list(zip(theirs, each))) for each in others))
        ]
        return found[isinstance(self.task, Detect) :]
