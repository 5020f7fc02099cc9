"""Where a decoder's values lie in a model's outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.formats import Array

_OUTPUT_STEP = 1 << 40


@dataclass(frozen=True)
class View:
    """A table of one output's elements."""

    output: int
    start: int
    rows: int
    row_step: int
    columns: int
    column_step: int

    @staticmethod
    def of(places: Array) -> View | None:
        """From a table that was cut out of `numbered` outputs. None if it is empty, or its steps are uneven."""
        if not places.size:
            return None
        first, (rows, columns) = int(places[0, 0]), places.shape
        down, across = int(places[min(1, rows - 1), 0]) - first, int(places[0, min(1, columns - 1)]) - first
        is_even = (places == first + down * np.arange(rows)[:, None] + across * np.arange(columns)).all()
        if not is_even or min(down, across) < 0 or places[-1, -1] // _OUTPUT_STEP != first // _OUTPUT_STEP:
            return None
        return View(*divmod(first, _OUTPUT_STEP), rows, down, columns, across)

    @staticmethod
    def along(outputs: Sequence[Array], output: int, axis: int = -1) -> View | None:
        """A whole output, with this axis as the columns."""
        places = np.moveaxis(np.atleast_1d(numbered(outputs)[output]), axis, -1)
        return View.of(places.reshape(-1, places.shape[-1]))

    def table(self, outputs: Sequence[Array]) -> Array:
        """It only moves values."""
        flat, steps = outputs[self.output].reshape(-1), (self.row_step, self.column_step)
        last = self.start + (self.rows - 1) * self.row_step + (self.columns - 1) * self.column_step
        if min(self.start, *steps) < 0 or last >= flat.size:
            raise InputError("The package is damaged: its task reads past an output. Compile the model again.")
        strides = [step * flat.strides[0] for step in steps]
        return np.lib.stride_tricks.as_strided(flat[self.start :], (self.rows, self.columns), strides, writeable=False)

    def reals(self, outputs: Sequence[Array]) -> Array:
        return self.table(outputs).astype(np.float64)


def numbered(outputs: Sequence[Array]) -> list[Array]:
    """Arrays of the same shapes, in which each element says where it is."""
    return [at * _OUTPUT_STEP + np.arange(each.size).reshape(each.shape) for at, each in enumerate(outputs)]


def sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))
