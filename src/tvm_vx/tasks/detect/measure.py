"""Judging a detector: its head by what it finds, and its other outputs as values."""

from collections.abc import Sequence

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package.ports import Port
from tvm_vx.tasks.detect.average_precision import LEAST_SCORE, SUPPRESSION, average_precision
from tvm_vx.tasks.detect.detections import DetectionNoise
from tvm_vx.tasks.detect.heads import Candidates, Found
from tvm_vx.verification.measure.parts import WELL_ABOVE_THE_FLOOR_DB, Measure, PartAccuracy


class DetectorMeasure:
    def __init__(
        self, head: Candidates, ports: Sequence[Port], expected: Sequence[Sequence[Array]], others: Measure
    ) -> None:
        """`others` skips the head's outputs."""
        self._head, self._drift, self._others = head, DetectionNoise(head, ports, expected), others
        self._labels = [*map(self.detections, expected)]
        self._count = len(self._drift.names)
        self.owners = np.array([*[head.outputs[0]] * self._count, *others.owners], int)
        # Nothing is asked of the drift of scores and boxes. It only shows a search where the score is lost.
        self.ceilings = np.array([-np.inf, -np.inf, *[WELL_ABOVE_THE_FLOOR_DB] * (self._count - 2), *others.ceilings])

    def noise(self, at: int, outputs: Sequence[Array]) -> Array:
        return np.concatenate([self._drift.noise(at, outputs), self._others.noise(at, outputs)])

    def weights(self, at: int, outputs: Sequence[Array], of_parts: Array) -> dict[int, Array]:
        own = self._drift.weights(at, outputs, of_parts[: self._count])
        return self._others.weights(at, outputs, of_parts[self._count :]) | own

    def figures(self, noise: Array) -> list[PartAccuracy]:
        return [*self._drift.figures(noise[:, : self._count]), *self._others.figures(noise[:, self._count :])]

    def detections(self, outputs: Sequence[Array]) -> Found:
        return self._head.detections(self._drift.real(outputs), LEAST_SCORE, SUPPRESSION)

    def score(self, found: Sequence[Found]) -> float:
        """From the `detections` of every sample."""
        return average_precision(list(zip(self._labels, found)))
