"""What calibration remembers of one tensor's values, and the range that follows from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tvm_vx.formats import Array

_BINS = 2048
_COUNTED_PER_SAMPLE = 8192
_KEPT_SHARE = 0.9999
_ROUNDING = 12 * 255**2
"""uint8's noise is the square of its range over this."""
# The headroom is at most this many tails, over the root of the number of samples.
_MOST_TAILS = 16.0
# Before a few samples have shown it, a tail is taken to be this share of the range.
_USUAL_TAIL, _SAMPLES_FOR_A_TAIL = 0.1, 4
# A sample that was set aside and goes this far past the others' peak is no longer ignored.
_SURPRISE = 1.5
Reader = Callable[[Array], Array]


@dataclass
class _End:
    """The largest value of each sample. For the lower end, the values are negated."""

    peak: float = -math.inf
    typical: float = 0.0
    """The peak without the copies at other levels, which have their own room."""
    hits: int = 0
    """How many samples reached exactly the peak."""
    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    aside: float = -math.inf
    """The peak of the samples that were set aside."""

    def add(self, value: float, is_typical: bool) -> None:
        self.hits = 1 if value > self.peak else self.hits + (value == self.peak)
        self.peak = float(np.maximum(self.peak, value))
        if is_typical:
            self.typical = max(self.typical, value)
            self.count, self.total, self.squares = self.count + 1, self.total + value, self.squares + value * value

    def headroom(self, width: float, size: int) -> float:
        """How far past the peak the range should go, for the least error from cutting and rounding together.

        One sample in `count` passes the peak, by an amount that falls off like the peaks of the samples do.
        """
        if self.peak <= 0 or self.hits > 2 or not self.count:
            return 0.0
        spread = math.sqrt(max(self.squares / self.count - (self.total / self.count) ** 2, 0))
        tail = max(spread * math.sqrt(6) / math.pi, _USUAL_TAIL * width * (self.count < _SAMPLES_FOR_A_TAIL))
        worth = _ROUNDING * tail / width / (self.count * size)
        return tail * min(math.log(max(worth, 1)), _MOST_TAILS / math.sqrt(self.count))


@dataclass
class Distribution:
    """A histogram over [-reach, reach], which doubles its reach when a larger value comes."""

    reach: float = 2.0**-40
    counts: Array = field(default_factory=lambda: np.zeros(_BINS))
    _lower: _End = field(default_factory=_End)
    _upper: _End = field(default_factory=_End)
    _size: int = 1

    @property
    def low(self) -> float:
        return -self._lower.peak

    @property
    def high(self) -> float:
        return self._upper.peak

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    def _widen(self, peak: float) -> None:
        if peak > self.reach:
            factor = 2 ** math.ceil(math.log2(peak / self.reach))
            moved = (np.arange(_BINS) - _BINS // 2) // min(factor, _BINS) + _BINS // 2
            self.counts, self.reach = np.bincount(moved, self.counts, _BINS), self.reach * factor

    def add(self, values: Array, is_typical: bool = True) -> None:
        low, high, self._size = float(values.min()), float(values.max()), values.size
        self._lower.add(-low, is_typical)
        self._upper.add(high, is_typical)
        if math.isfinite(low) and math.isfinite(high):
            self._widen(max(-low, high))
            stride = values.size // _COUNTED_PER_SAMPLE | 1
            bins = (values[::stride] * np.float64(_BINS / 2 / self.reach) + _BINS // 2).astype(np.intp)
            self.counts += np.bincount(np.minimum(bins, _BINS - 1), minlength=_BINS) * stride

    def add_aside(self, values: Array) -> None:
        for end, value in ((self._lower, -float(values.min())), (self._upper, float(values.max()))):
            end.aside = float(np.maximum(end.aside, value))

    def admit_surprises(self, always: bool) -> bool:
        """Lets the samples that were set aside widen the range, where they show it to be far too narrow."""
        allowed = max(self._lower.peak, self._upper.peak, 0) * _SURPRISE
        passing = [end for end in (self._lower, self._upper) if not end.aside <= (end.peak if always else allowed)]
        for end in passing:
            end.add(end.aside, is_typical=True)
        return bool(passing)

    def fix_ends(self, ends: Array) -> None:
        """For an input whose values can reach these and go no further."""
        self._lower, self._upper = (_End(end, max(end, 0)) for end in (-float(ends.min()), float(ends.max())))

    def _cut(self, method: str, low: float, high: float, reader: Reader) -> tuple[float, float]:
        filled = np.flatnonzero(self.counts)
        if method == "minmax" or not filled.size:
            return low, high
        centres = np.clip((filled + 0.5 - _BINS // 2) * (2 * self.reach / _BINS), low, high)
        counts = self.counts[filled]
        if method == "percentile":
            shares = np.cumsum(counts) / counts.sum()
            first, last = centres[np.minimum(np.searchsorted(shares, [1 - _KEPT_SHARE, _KEPT_SHARE]), len(centres) - 1)]
            return max(min(first - self.reach / _BINS, 0), low), min(max(last + self.reach / _BINS, 0), high)
        shrink = np.linspace(1, 0.3, 29)[:, None]
        read, nudge = reader(centres), (high - low) / 255 or 1
        cuts = np.maximum(centres, low * shrink), np.minimum(centres, high * shrink)
        below, above = ((reader(cut) - read) ** 2 @ counts for cut in cuts)
        slopes = (reader(centres + nudge / 2) - reader(centres - nudge / 2)) / nudge
        rounded = (counts * slopes**2)[np.abs(centres) > self.reach / _BINS].sum()
        rounding = (high * shrink.T - low * shrink) ** 2 / _ROUNDING * rounded
        row, column = np.unravel_index(np.argmin(below[:, None] + above + rounding), rounding.shape)
        return low * float(shrink[row, 0]), high * float(shrink[column, 0])

    def times(self, factor: float) -> tuple[float, float]:
        """A range for 16 bits, which have room for this many times what the samples reach."""
        low, high = (max(factor * end.typical, end.peak) for end in (self._lower, self._upper))
        return -low, high

    def range(
        self, method: str, wanted: tuple[float, float], roomy: bool = False, reader: Reader = np.asarray
    ) -> tuple[float, float]:
        """The range for uint8, where values outside `wanted` are as good as its ends. `roomy` adds headroom.

        Errors count as they come out of `reader`, the activation that alone reads the tensor.
        """
        limits = min(wanted[0], 0), max(wanted[1], 0)
        seen = np.clip([min(self.low, 0), max(self.high, 0)], *limits).tolist()
        low, high = self._cut(method, seen[0], seen[1], reader)
        if roomy and (width := seen[1] - seen[0]):
            under, over = (end.headroom(width, self._size) for end in (self._lower, self._upper))
            low, high = low - under, high + over
        return max(low, limits[0]), min(high, limits[1])
