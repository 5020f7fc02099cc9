"""Judging an output by what is decided from it.

A decision that flips costs the margin by which the source had made it. So a flip at a near tie costs next to
nothing, and a confident one a great deal.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tvm_vx.formats import Array

_THRESHOLD = 0.5


class Decisions(Protocol):
    name: str
    count: int
    signal: float

    def losses(self, at: int, got: Array) -> Array:
        """The squared cost of each of a sample's decisions, which is zero where it is the source's."""


def _only(members: Array, values: Array) -> Array:
    """The others can never win. Large outputs are not copied for nothing."""
    return values if members.all() else np.where(members, values, -np.inf)


class Choices:
    """An output that names one candidate of each row."""

    name = "choices"

    def __init__(self, rows: Sequence[Array]) -> None:
        self._rows = [_only(np.isfinite(each), each) for each in rows]
        self._best = [each.max(1) for each in self._rows]
        self.count, self.signal = sum(map(len, rows)), 0.0
        for each, best in zip(self._rows, self._best):
            open_ = np.isfinite(each)
            leads = best - np.sum(each, 1, where=open_) / np.maximum(open_.sum(1), 1)
            self.signal += float(np.sum(leads**2, where=np.isfinite(leads)))

    def losses(self, at: int, got: Array) -> Array:
        rows, picks = self._rows[at], np.nan_to_num(got.ravel(), nan=-1).clip(-1, self._rows[at].shape[1]).astype(int)
        valid = (picks >= 0) & (picks < rows.shape[1])
        picked = np.where(valid, rows[np.arange(len(rows)), picks % rows.shape[1]], -np.inf)
        return np.where(picked == self._best[at], 0, self._best[at] - picked) ** 2


class TopClass(Choices):
    """Logits or probabilities, of which the largest wins. Those outside `members` take no part."""

    name = "top class"

    def __init__(self, expected: Array, members: Array, axis: int) -> None:
        self._axis, self._members = axis, members
        super().__init__([self._as_rows(at, each) for at, each in enumerate(expected)])

    def _as_rows(self, at: int, values: Array) -> Array:
        kept = _only(self._members[at], values)
        return np.moveaxis(kept, self._axis, -1).reshape(-1, values.shape[self._axis])

    def losses(self, at: int, got: Array) -> Array:
        return super().losses(at, self._as_rows(at, got).argmax(1))


class OverHalf:
    """Scores, each of which says yes or no."""

    name = f"over {_THRESHOLD}"

    def __init__(self, expected: Array, members: Array) -> None:
        self._members = members
        self._margins = [each[kept] - _THRESHOLD for each, kept in zip(expected, members)]
        positive = expected[members & (expected > _THRESHOLD)]
        self.count, self.signal = int(members.sum()), max(float(np.sum(positive**2)), 1.0)

    def losses(self, at: int, got: Array) -> Array:
        margins = self._margins[at]
        return np.where((margins > 0) == (got[self._members[at]] > _THRESHOLD), 0, margins**2)


class Equal:
    """Booleans, indices and counts, which are right or wrong. One wrong in a hundred is 20 dB."""

    name = "equal"

    def __init__(self, expected: Array) -> None:
        self._expected, self.count, self.signal = expected, expected.size, float(expected.size)

    def losses(self, at: int, got: Array) -> Array:
        return np.asarray(self._expected[at] != got, np.float64)
