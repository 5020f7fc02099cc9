"""Whether a detector finds what its source finds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.accuracy.detectors import Candidates, Found
from tvm_vx.accuracy.measure import PartAccuracy
from tvm_vx.formats import Array, decibels
from tvm_vx.ir.ops import overlaps
from tvm_vx.runtime.ports import Port

CONFIDENT, FAINT = 0.4, 0.25
"""A detection that scores the first on one side has to score the second on the other."""
_SAME_BOX = 0.5
ALLOWED_SHARE = 0.1


def partners(own: Found, others: Found, confident: float = CONFIDENT) -> list[tuple[int, int | None, float]]:
    """Each confident detection, the one of the others that is most like it if any is, and their overlap."""
    found = []
    for at in np.flatnonzero(own.scores >= confident):
        is_candidate = (others.classes == own.classes[at]) & (others.scores >= confident * FAINT / CONFIDENT)
        shares = np.append(np.nan_to_num(overlaps(own.boxes[at], others.boxes)) * is_candidate, 0)
        found.append((int(at), int(shares.argmax()) if shares.max() >= _SAME_BOX else None, float(shares.max())))
    return found


@dataclass(frozen=True)
class DetectionCount:
    kind: str
    source: int
    """How many of the source's detections are confident."""
    kept: int
    lost: int
    ours: int
    invented: int
    score_drift: float
    """The mean change in score of those that are kept."""
    mean_iou: float
    confident: float = CONFIDENT

    @staticmethod
    def of(kind: str, pairs: Sequence[tuple[Found, Found]], confident: float = CONFIDENT) -> "DetectionCount":
        """`pairs` holds the source's detections and ours for each sample."""
        source, returned, drifts, shares = 0, list[int | None](), [], []
        for theirs, ours in pairs:
            for at, partner, share in partners(theirs, ours, confident):
                source += 1
                drifts += [] if partner is None else [abs(float(theirs.scores[at] - ours.scores[partner]))]
                shares += [] if partner is None else [share]
            returned += [partner for _, partner, _ in partners(ours, theirs, confident)]
        means = (sum(each) / max(len(each), 1) for each in (drifts, shares))
        kept = len(shares)
        return DetectionCount(kind, source, kept, source - kept, len(returned), returned.count(None), *means, confident)

    @property
    def holds(self) -> bool:
        return self.lost <= ALLOWED_SHARE * self.source and self.invented <= ALLOWED_SHARE * self.ours

    def __str__(self) -> str:
        return f"{self.kept} of {self.source} detections kept, {self.lost} lost, {self.invented} invented"


class DetectionNoise:
    """A `Measure` of a head's likely candidates alone, which changes smoothly where a count of detections jumps."""

    owners = np.zeros(2, int)

    def __init__(self, head: Candidates, ports: Sequence[Port], expected: Sequence[Sequence[Array]]) -> None:
        self._head, self._ports = head, ports
        self._expected = [*map(self._candidates, expected)]
        likely = [scores[scores >= FAINT] for _, scores in self._expected]
        self._signal = sum(float(np.sum(each**2)) for each in likely) / len(expected)

    def _candidates(self, outputs: Sequence[Array]) -> tuple[Array, Array]:
        return self._head.candidates([port.real(each) for port, each in zip(self._ports, outputs)])

    def noise(self, at: int, outputs: Sequence[Array]) -> Array:
        (boxes, scores), (our_boxes, our_scores) = self._expected[at], self._candidates(outputs)
        in_scores = np.sum((scores - our_scores) ** 2, where=~(np.maximum(scores, our_scores) < FAINT))
        likely = np.flatnonzero((best := scores.max(1)) >= FAINT)
        sides = np.tile(np.maximum(np.abs(boxes[likely, 2:] - boxes[likely, :2]), 1e-3), 2)
        in_boxes = np.sum(((boxes[likely] - our_boxes[likely]) / sides * best[likely, None]) ** 2) / 2
        return np.asarray(
            np.nan_to_num(np.array([in_scores, in_boxes], np.float64) / self._signal, nan=1e9, posinf=1e9)
        )

    def figures(self, noise: Array) -> list[PartAccuracy]:
        parts = zip(("scores of detections", "boxes of detections"), noise.mean(0))
        return [PartAccuracy(self._ports[0].name, part, decibels(1, float(mean))) for part, mean in parts]
