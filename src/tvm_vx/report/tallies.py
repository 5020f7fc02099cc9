"""What `verify` adds up as the samples go by, in memory that does not grow with their outputs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tvm_vx.accuracy.detections import CONFIDENT, FAINT, DetectionCount
from tvm_vx.accuracy.detectors import Detector, Found
from tvm_vx.accuracy.measure import Measure, PartAccuracy
from tvm_vx.formats import Array, decibels, sqnr_db
from tvm_vx.runtime.ports import Port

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
    def __init__(self, detector: Detector, is_listing: bool) -> None:
        """A listing has no other check, so where the source is sure of nothing, its best rows stand in."""
        self._detector, self._least = detector, _LEAST_CONFIDENT / 2 if is_listing else FAINT
        self._is_listing, self._found = is_listing, list[list[Found]]()

    def add(self, sides: Sequence[Sequence[Array]]) -> list[Found]:
        """The real outputs of the source, the package, and then any other kernel sets of the source."""
        self._found.append([self._detector.detections(each, self._least) for each in sides])
        return self._found[-1][:2]

    def counts(self) -> list[DetectionCount]:
        """For the package, and for each other kernel set."""
        best = max(float(each[0].scores.max(initial=0)) for each in self._found)
        confident = max(best * 0.8, _LEAST_CONFIDENT) if self._is_listing and best < CONFIDENT else CONFIDENT
        theirs, *others = zip(*self._found)
        return [DetectionCount.of(self._detector.kind, list(zip(theirs, each)), confident) for each in others]
