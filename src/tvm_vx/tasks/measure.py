"""Judging plans by a task's scores. The noise of what they are made from shows a search where they are lost."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package.ports import Port
from tvm_vx.tasks.detect.detections import DetectionNoise
from tvm_vx.tasks.detect.objects import Detect
from tvm_vx.tasks.task import Score, Task
from tvm_vx.verification.measure.parts import WELL_ABOVE_THE_FLOOR_DB, Measure, PartAccuracy

_ONLY_GUIDES = -np.inf


class TaskMeasure:
    def __init__(self, task: Task, ports: Sequence[Port], expected: Sequence[Sequence[Array]], values: Measure) -> None:
        self._task, self._ports, self._values = task, ports, values
        self._labels = [*map(self.result, expected)]
        self.owners, self.ceilings = (
            values.owners,
            np.where(np.isin(values.owners, task.replaces), _ONLY_GUIDES, values.ceilings),
        )

    def noise(self, at: int, outputs: Sequence[Array]) -> Array:
        return self._values.noise(at, outputs)

    def weights(self, at: int, outputs: Sequence[Array], of_parts: Array) -> dict[int, Array]:
        return self._values.weights(at, outputs, of_parts)

    def figures(self, noise: Array) -> list[PartAccuracy]:
        return self._values.figures(noise)

    def result(self, outputs: Sequence[Array]) -> Any:
        return self._task.result([port.real(each) for port, each in zip(self._ports, outputs)])

    def scores(self, results: Sequence[Any]) -> list[Score]:
        """From the `result` of every sample."""
        return self._task.scores(list(zip(self._labels, results)))


class DetectorMeasure(TaskMeasure):
    """`values` skips the head's outputs, nearly all of which belong to cells with nothing in them."""

    def __init__(
        self, task: Detect, ports: Sequence[Port], expected: Sequence[Sequence[Array]], values: Measure
    ) -> None:
        super().__init__(task, ports, expected, values)
        self._drift = DetectionNoise(task.head, ports, expected)
        self._count = len(self._drift.names)
        of_extras = WELL_ABOVE_THE_FLOOR_DB if type(task) is Detect else _ONLY_GUIDES
        self.owners = np.array([*[task.head.outputs[0]] * self._count, *self.owners], int)
        self.ceilings = np.array([_ONLY_GUIDES, _ONLY_GUIDES, *[of_extras] * (self._count - 2), *self.ceilings])

    def noise(self, at: int, outputs: Sequence[Array]) -> Array:
        return np.concatenate([self._drift.noise(at, outputs), super().noise(at, outputs)])

    def weights(self, at: int, outputs: Sequence[Array], of_parts: Array) -> dict[int, Array]:
        own = self._drift.weights(at, outputs, of_parts[: self._count])
        return super().weights(at, outputs, of_parts[self._count :]) | own

    def figures(self, noise: Array) -> list[PartAccuracy]:
        return [*self._drift.figures(noise[:, : self._count]), *super().figures(noise[:, self._count :])]
