"""What the data says about the parts of an output: columns of unlike range, offsets, and mask values."""

import numpy as np

from tvm_vx.formats import Array

UNLIKE = 8.0
"""Ranges that differ by more than this factor are unlike."""
LEAST_MASK = 9_900.0
"""The mildest mask in use is -1e4, to which a logit may have been added."""
# Up to here a user reads each column. More are a spectrum or an embedding, whose ranges fall off gradually.
_FEW_COLUMNS = 32
_LEAST_VALUES = 6
# How many times the variance inside the columns has to go into the whole before their means count as offsets.
_OFFSETS_OF_FEW, _OFFSETS_OF_MANY = 25.0, 1_000.0


def alike(ranges: Array) -> Array:
    """A group number for each range, from the largest down. Zero, for a range that is unknown, joins the largest."""
    distinct = np.unique(ranges[ranges > 0])[::-1]
    groups, top = np.zeros(max(len(distinct), 1), int), 0
    for at in range(1, len(distinct)):
        starts = distinct[top if len(distinct) <= _FEW_COLUMNS else at - 1] > UNLIKE * distinct[at]
        groups[at], top = groups[at - 1] + starts, at if starts else top
    return np.where(ranges > 0, groups[np.searchsorted(-distinct, -ranges).clip(max=len(groups) - 1)], 0)


def masked(values: Array) -> Array:
    """Where values are a mask: far below all others, and one constant or close to a power of ten."""
    low = (values <= -LEAST_MASK) & np.isfinite(values)
    if not low.any():
        return low
    depths = np.where(low, -values, 1.0)
    customary = (np.abs(depths / 10 ** np.log10(depths).round() - 1) < 0.01) | (depths > 1e8)
    low &= customary | (np.ptp(values[low]) == 0)
    others = np.abs(values[~low & np.isfinite(values)])
    return low & (depths > 30 * others.max()) if others.size else np.zeros_like(low)


class Columns:
    """The statistics of some elements of stacked samples, for each position along one axis."""

    def __init__(self, values: Array, members: Array, axis: int) -> None:
        others = tuple(each for each in range(values.ndim) if each != axis)

        def total(terms: Array) -> Array:
            return np.asarray(np.sum(terms, others, where=members, keepdims=True))

        self._counts = total(members)
        means = total(values) / np.maximum(self._counts, 1)
        self._squares = total((values - means) ** 2)
        self._used = int((self._counts > 0).sum())
        self.is_known = self._used > 1 and self._counts[self._counts > 0].min() >= _LEAST_VALUES
        # A rectified column that seldom fires has not shown its range.
        lively = 2 * total(values == 0) < self._counts
        spreads = np.sqrt(self._squares / np.maximum(self._counts, 1))
        self._spreads = np.where(lively & (spreads > 1e-9 * np.abs(means)), spreads, 0)

    def groups(self) -> Array:
        """Broadcasts over the values."""
        return alike(self._spreads)

    def without_offsets(self, variation: float) -> float:
        """The summed squares around each column's own mean, if those means are offsets that drown the rest."""
        inside = float(self._squares.sum())
        ratio = _OFFSETS_OF_FEW if self._used <= _FEW_COLUMNS else _OFFSETS_OF_MANY
        return inside if self._spreads.any() and variation > ratio * inside else variation


def columns_of(values: Array, members: Array) -> list[Columns]:
    """Along each axis that can hold features: the first ones after the samples', and the last."""
    long = [axis for axis in range(1, values.ndim) if values.shape[axis] > 1]
    axes = {*long[:1], *long[-1:], *({2} & set(long))}
    return [found for axis in sorted(axes) if (found := Columns(values, members, axis)).is_known]
