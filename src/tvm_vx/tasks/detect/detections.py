"""Whether a detector finds what its source finds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.formats import Array, decibels
from tvm_vx.package.decoders.boxes import Found, overlaps
from tvm_vx.package.ports import Port
from tvm_vx.tasks.detect.candidates import Candidates
from tvm_vx.tasks.detect.extras import Extras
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
            boxes, scores = head.decoded(head.table(outputs))
            rows = head.detections(outputs, FAINT).rows
            self._expected.append(_Expected(boxes.copy(), scores.copy(), scores.max(1), rows))
            extras.append(head.extras(outputs, rows))
        signal = np.mean([np.sum(each.best**2, where=each.best > _LIVE) for each in self._expected])
        self._extras = Extras(extras)
        self._signals = np.array([max(signal, 1), max(signal, 1), *self._extras.signals / len(expected)])
        self.names = ["scores of detections", "boxes of detections", *self._extras.names]

    def real(self, outputs: Sequence[Array]) -> list[Array]:
        return [port.real(each) for port, each in zip(self._ports, outputs)]

    def _drifts(self, at: int, rows: Array, boxes: Array, scores: Array) -> Array:
        """For each of these candidates, the squared drift of its scores and of its box."""
        theirs = self._expected[at]
        of_scores = np.abs(scores - theirs.scores[rows]).max(1, initial=0)
        misfits = 1 - overlaps(theirs.boxes[rows], boxes)
        return np.square([of_scores, theirs.best[rows] * misfits * (theirs.boxes[rows] != boxes).any(1)])

    def noise(self, at: int, outputs: Sequence[Array]) -> Array:
        table, theirs = self._head.table(self.real(outputs)), self._expected[at]
        boxes, scores = self._head.decoded(table)
        live = np.flatnonzero(~(np.maximum(theirs.best, scores.max(1)) <= _LIVE))
        of_extras = self._extras.row_noises(at, table[theirs.rows, self._head.width :]).sum(0)
        sums = np.array([*self._drifts(at, live, boxes[live], scores[live]).sum(1), *of_extras])
        return np.asarray(np.nan_to_num(np.where(sums == 0, 0, sums / self._signals), nan=1e9, posinf=1e9))

    def weights(self, at: int, outputs: Sequence[Array], of_parts: Array) -> dict[int, Array]:
        """As `Measure.weights`. Candidates do not act on each other, so a nudge to a whole column shows each one's."""
        head, real, factors = self._head, self.real(outputs), of_parts / self._signals
        live, whole = np.flatnonzero(self._expected[at].best > _LIVE), head.table(real)
        table, weights = whole[live].astype(np.float32), np.zeros(whole.shape, np.float32)
        for column in range(head.width) if live.size else ():
            before = table[:, column].copy()
            nudge = _NUDGE * (np.abs(before).max() or 1)
            table[:, column] += nudge
            boxes, scores = head.decoded(table, live)
            # A score that stays far too low to be read may drift.
            scores = np.where(scores.max(0) > _LIVE, scores, self._expected[at].scores[live])
            weights[live, column] = factors[:2] @ self._drifts(at, live, boxes, scores) / nudge**2
            table[:, column] = before
        weights[self._expected[at].rows, head.width :] = self._extras.weights(at, factors[2:])
        return head.spread(np.nan_to_num(weights), real)

    def figures(self, noise: Array) -> list[PartAccuracy]:
        output = self._ports[self._head.outputs[0]].name
        return [PartAccuracy(output, name, decibels(1, float(mean))) for name, mean in zip(self.names, noise.mean(0))]
