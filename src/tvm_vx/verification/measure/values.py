"""Judging the values of one output, part by part. A part's signal is its variance."""

import numpy as np

from tvm_vx.formats import Array, decibels
from tvm_vx.verification.measure.columns import LEAST_MASK, columns_of, masked
from tvm_vx.verification.measure.readings import Reading

# Fewer values than this have no variance to speak of, and are judged against their size.
_LEAST_VALUES = 3
MOMENTS = 4
_LISTED_RUNS = 4
_SCORE_OF_A_SAMPLE, _SCORE_OF_A_VALUE = 0.5, 0.05


def moments(expected: Array, got: Array) -> Array:
    """What `varying_db` needs of some values. Those of more values add up."""
    return np.array([expected.size, np.sum(expected), np.sum(expected**2), np.sum((expected - got) ** 2)], np.float64)


def varying_db(summed: Array) -> float:
    """For values that are one part. As in `Values`, an offset is no signal, unless nothing else is there."""
    count, total, power, noise = summed
    variation = power - total**2 / max(count, 1)
    varies = count >= _LEAST_VALUES and variation > 1e-12 * power
    return decibels(variation if varies else power, noise)


def _place(members: Array) -> str:
    """Where a part lies in one sample, as NumPy would index it."""
    anywhere, entries = np.asarray(members.any(0)), []
    for axis, extent in enumerate(anywhere.shape):
        used = np.flatnonzero(anywhere.any(tuple(each for each in range(anywhere.ndim) if each != axis)))
        runs = np.split(used, np.flatnonzero(np.diff(used) > 1) + 1)
        listed = [str(run[0]) if len(run) == 1 else f"{run[0]}:{run[-1] + 1}" for run in runs[:_LISTED_RUNS]]
        entries.append(":" if len(used) == extent else "+".join(listed) + "+..." * (len(runs) > _LISTED_RUNS))
    return f"[{', '.join(entries)}]" if set(entries) - {":"} else "values"


def class_axis(expected: Array) -> int | None:
    """The axis of one sample along which values are probabilities that add up to one."""
    if not expected.size or expected.min() < 0 or not expected.max() <= 1:
        return None
    axes = [axis for axis in range(1, expected.ndim) if expected.shape[axis] > 1]
    return next((axis - 1 for axis in axes[::-1] if np.abs(expected.sum(axis) - 1).max() < 0.05), None)


class Values:
    def __init__(self, expected: Array, reading: Reading, alone: bool = False) -> None:
        """`expected` has a leading axis of samples. `alone` says that they are a few, picked from others."""
        self._alone = alone
        self._expected, self._masks = expected, masked(expected)
        self._special = self._masks | ~np.isfinite(expected)
        self._has_special = bool(self._special.any())
        filled = np.isin(expected, np.array(reading.fills, np.float32)) & ~self._special
        self.ordinary = ~self._special & ~filled
        self.scores = self.ordinary & (reading.scores | (class_axis(expected) is not None))
        self.names: list[str] = []
        self.signals: list[float] = []
        self.ranges: list[tuple[float, float]] = []
        """Of each part that varies: its largest magnitude, and the distance between its extremes."""
        self._labels = np.zeros(expected.shape, np.int16)
        for number in np.unique(reading.parts):
            if (members := self.ordinary & (reading.parts == number)).any():
                self._add_by_columns(members, whole=reading.is_state or bool(self.scores[members].all()))
        for name, members in (("filled", filled), ("masked", self._special)):
            if members.any():
                self._add(name, members, self._power(members) if name == "filled" else float(members.sum()))

    def _power(self, members: Array) -> float:
        """What stands in for the variance of a constant. A part that is all zeros borrows the rest's size."""
        rest = self._expected[self.ordinary]
        typical = float(np.mean(rest**2)) if rest.size else 0.0
        return float(np.sum(self._expected[members] ** 2)) or typical * int(members.sum())

    def _add(self, name: str, members: Array, signal: float) -> None:
        self._labels[members] = len(self.names)
        self.names.append(name if name not in self.names else f"{name} {len(self.names) + 1}")
        self.signals.append(signal)

    def _add_by_columns(self, members: Array, whole: bool) -> None:
        tame = np.where(members, self._expected, 0)
        splits = (
            []
            if whole or (self._alone and len(tame) == 1)
            else [columns.groups() for columns in columns_of(tame, members)]
        )
        groups = max(splits, key=np.max, default=np.array(0))
        for number in np.unique(groups):
            if not (part := members & (groups == number)).any():
                continue
            values = tame[part]
            variation = float(np.sum((values - values.mean()) ** 2))
            for columns in [] if whole or self._alone else columns_of(tame, part):
                variation = columns.without_offsets(variation)
            if varies := values.size >= _LEAST_VALUES and np.ptp(values) > 0:
                self.ranges.append((float(np.abs(values).max()), float(np.ptp(values))))
            signal = variation if varies else self._power(part)
            self._add(_place(part), part, self._among_others(part, signal) if self._alone else signal)

    def _among_others(self, part: Array, signal: float) -> float:
        """Scores that all say no have next to no variance, and nor have one or two values that hardly move."""
        samples, count = len(part), int(part.sum())
        if self.scores[part].all():
            return max(signal, _SCORE_OF_A_SAMPLE**2 * samples, _SCORE_OF_A_VALUE**2 * count)
        return self._power(part) if count < _LEAST_VALUES * samples else signal

    def noise(self, at: int, got: Array) -> Array:
        """Each part's summed squared error in one sample. It is NaN or infinite where nothing is right."""
        expected = self._expected[at]
        errors = (got - expected) ** 2
        if self._has_special:
            # Any mask is as good as another, as long as it still masks. A NaN agrees with nothing.
            agree = (got == expected) | (self._masks[at] & (got <= -LEAST_MASK / 2))
            errors = np.where(self._special[at], np.where(agree, 0, np.inf), errors)
        if len(self.names) == 1:
            return np.array([errors.sum()])
        return np.bincount(self._labels[at].ravel(), errors.ravel(), len(self.names))

    def weights(self, at: int, of_parts: Array) -> Array:
        """For each value of one sample, that of its part. A mask has none, since any mask is as good as another."""
        return np.where(self._special[at], 0, of_parts[self._labels[at]])
