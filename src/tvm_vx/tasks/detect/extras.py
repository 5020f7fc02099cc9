"""What a detection has beside its box and its score: key points, or a mask's coefficients."""

from collections.abc import Sequence

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.verification.measure.readings import PLAIN
from tvm_vx.verification.measure.values import Values

NAME = "key points or mask coefficients"


class Extras:
    def __init__(self, expected: Sequence[Array]) -> None:
        """`expected` has a table for each sample, with a row for each of its detections."""
        self._starts = np.cumsum([0, *map(len, expected)])
        rows = np.concatenate(expected).astype(np.float64)
        self._values = Values(rows, PLAIN, alone=True) if rows.size else None
        self.names = [NAME + f" {name}" * (name != "values") for name in self._values.names] if self._values else []
        self.signals = np.array(self._values.signals if self._values else [])
        """Of each part, over all rows."""

    def row_noises(self, at: int, got: Array) -> Array:
        """[row, part], for one sample."""
        rows = [self._values.noise(self._starts[at] + k, row) for k, row in enumerate(got)] if self._values else []
        return np.reshape(rows, (len(rows), len(self.names)))

    def weights(self, at: int, of_parts: Array) -> Array | float:
        """[row, column], for one sample."""
        rows = range(self._starts[at], self._starts[at + 1])
        return np.array([self._values.weights(row, of_parts) for row in rows]) if self._values and rows else 0.0
