"""Whether a detector finds what its source finds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.accuracy.detectors import Candidates, Found, suppressed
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
        drift, iou = (sum(each) / max(len(each), 1) for each in (drifts, shares))
        kept, invented = len(shares), returned.count(None)
        return DetectionCount(kind, source, kept, source - kept, len(returned), invented, drift, iou, confident)

    @property
    def holds(self) -> bool:
        return self.lost <= ALLOWED_SHARE * self.source and self.invented <= ALLOWED_SHARE * self.ours

    def __str__(self) -> str:
        return f"{self.kept} of {self.source} detections kept, {self.lost} lost, {self.invented} invented"


def _drifts(found: Found, boxes: Array, scores: Array) -> Array:
    """For each detection, how its score and its box differ from the other side's best candidate in that place."""
    rows = []
    for box, kind, score in zip(*found):
        live = np.flatnonzero(scores[:, kind] > FAINT / 4)
        shares = np.append(overlaps(box, boxes[live]), 1)
        rivals = np.append(scores[live, kind], 1e-9) * (shares >= _SAME_BOX)
        rows.append([score - rivals.max(), score * (1 - shares[rivals.argmax()]) / 2])
    return np.reshape(rows, (-1, 2))


class DetectionNoise:
    """A `Measure` of the drift of a head's detections, which changes smoothly where a count of them jumps."""

    owners = np.zeros(2, int)

    def __init__(self, head: Candidates, ports: Sequence[Port], expected: Sequence[Sequence[Array]]) -> None:
        self._head, self._ports = head, ports
        self._expected = [*map(self._read, expected)]
        self._signal = sum(float(np.sum(found.scores**2)) for found, _, _ in self._expected) / len(expected)

    def _read(self, outputs: Sequence[Array]) -> tuple[Found, Array, Array]:
        boxes, scores = self._head.candidates([port.real(each) for port, each in zip(self._ports, outputs)])
        return suppressed(boxes, scores, FAINT), boxes.copy(), scores.copy()

    def noise(self, at: int, outputs: Sequence[Array]) -> Array:
        theirs, ours = self._expected[at], self._read(outputs)
        drifts = np.concatenate([_drifts(theirs[0], *ours[1:]), _drifts(ours[0], *theirs[1:])])
        return np.asarray(np.nan_to_num((drifts**2).sum(0) / 2 / self._signal, nan=1e9, posinf=1e9))

    def figures(self, noise: Array) -> list[PartAccuracy]:
        parts = zip(("scores of detections", "boxes of detections"), noise.mean(0))
        return [PartAccuracy(self._ports[0].name, part, decibels(1, float(mean))) for part, mean in parts]
