"""Whether a detector finds what its source finds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.formats import Array, decibels
from tvm_vx.ir.ops import overlaps
from tvm_vx.package.ports import Port
from tvm_vx.tasks.detect.extras import Extras
from tvm_vx.tasks.detect.heads import Candidates, Found
from tvm_vx.verification.measure.parts import PartAccuracy

CONFIDENT, FAINT = 0.4, 0.25
"""A detection that scores the first on one side has to score the second on the other."""
_SAME_BOX = 0.5
# Candidates that score this on either side may become detections.
_LIVE = 0.1
_NUDGE = 2.0**-10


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

    def __str__(self) -> str:
        return f"{self.kept} of {self.source} detections kept, {self.lost} lost, {self.invented} invented"


@dataclass(frozen=True)
class _Expected:
    boxes: Array
    scores: Array
    best: Array
    """Each candidate's best score."""
    rows: Array
    """The candidates that become labels."""


class DetectionNoise:
    """A `Measure` of how far a head's live candidates drift, which changes smoothly where a score of them jumps."""

    def __init__(self, head: Candidates, ports: Sequence[Port], expected: Sequence[Sequence[Array]]) -> None:
        self._head, self._ports = head, ports
        self._expected, extras = list[_Expected](), []
        for outputs in map(self.real, expected):
            boxes, scores = head.candidates(outputs)
            rows = head.detections(outputs, FAINT).rows
            self._expected.append(_Expected(boxes.copy(), scores.copy(), scores.max(1), rows))
            extras.append(head.extras(outputs, rows))
        signal = np.mean([np.sum(each.best**2, where=each.best > _LIVE) for each in self._expected])
        self._extras = Extras(extras)
        self._signals = np.array([max(signal, 1), max(signal, 1), *self._extras.signals / len(expected)])
        self.names = ["scores of detections", "boxes of detections", *self._extras.names]

    def real(self, outputs: Sequence[Array]) -> list[Array]:
        return [port.real(each) for port, each in zip(self._ports, outputs)]

    def _drifts(self, at: int, real: Sequence[Array]) -> tuple[Array, Array]:
        """The candidates that are live on either side, and for each the squared drift of its scores and of its box."""
        theirs, (boxes, scores) = self._expected[at], self._head.candidates(real)
        live = np.flatnonzero(~(np.maximum(theirs.best, scores.max(1)) <= _LIVE))
        of_scores = np.abs(scores[live] - theirs.scores[live]).max(1, initial=0)
        misfits = 1 - overlaps(theirs.boxes[live], boxes[live])
        of_boxes = theirs.best[live] * misfits * (theirs.boxes[live] != boxes[live]).any(1)
        return live, np.square([of_scores, of_boxes])

    def noise(self, at: int, outputs: Sequence[Array]) -> Array:
        real = self.real(outputs)
        of_extras = self._extras.row_noises(at, self._head.extras(real, self._expected[at].rows)).sum(0)
        sums = np.array([*self._drifts(at, real)[1].sum(1), *of_extras])
        return np.asarray(np.nan_to_num(np.where(sums == 0, 0, sums / self._signals), nan=1e9, posinf=1e9))

    def weights(self, at: int, outputs: Sequence[Array], of_parts: Array) -> dict[int, Array]:
        """As `Measure.weights`. Candidates do not act on each other, so a nudge to a whole column shows each one's."""
        real, factors = [each.astype(np.float32) for each in self.real(outputs)], of_parts / self._signals
        found, is_live = [np.zeros_like(each) for each in real], self._expected[at].best > _LIVE
        (boxes, scores, _), weights = self._head.tables(real), self._head.tables(found)
        likely = np.flatnonzero(scores[is_live].max(0, initial=0) > _LIVE)
        for table, table_weights, columns in ((boxes, weights[0], range(4)), (scores, weights[1], likely)):
            for column in columns:
                before = table[:, column].copy()
                nudge = _NUDGE * (np.abs(before[is_live]).max(initial=0) or 1)
                table[is_live, column] += nudge
                live, drifts = self._drifts(at, real)
                table[:, column], table_weights[live, column] = before, factors[:2] @ drifts / nudge**2
        weights[2][self._expected[at].rows] = self._extras.weights(at, factors[2:])
        return {output: np.nan_to_num(found[output]) for output in self._head.outputs}

    def figures(self, noise: Array) -> list[PartAccuracy]:
        output = self._ports[self._head.outputs[0]].name
        return [PartAccuracy(output, name, decibels(1, float(mean))) for name, mean in zip(self.names, noise.mean(0))]
