"""How close results are to the expected ones. An output is as good as its worst part."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.formats import Array, decibels
from tvm_vx.package.ports import Port
from tvm_vx.verification.measure.columns import UNLIKE
from tvm_vx.verification.measure.decisions import Choices, Decisions, Equal, OverHalf, TopClass
from tvm_vx.verification.measure.readings import Reading, row_axes_in
from tvm_vx.verification.measure.rows import in_expected_order
from tvm_vx.verification.measure.values import Values, class_axis

WELL_ABOVE_THE_FLOOR_DB = 23.5
"""What a search asks of a task's score, and of samples that it made up."""
# Noise that swamps any signal, and can still be summed.
_RUINED = 1e200
# The logits of neighbouring tokens are alike too, by up to about a half.
_SHORTEST_SIGNAL, _ALIKE = 128, 0.7
_EXACT_DTYPES = ("bool", "int32", "int64", "uint32", "uint64")


@dataclass(frozen=True)
class PartAccuracy:
    output: str
    part: str
    sqnr_db: float
    decisions: int | None = None
    flipped: int | None = None

    def __str__(self) -> str:
        return f"'{self.output}'" + ("" if self.part == "values" else f" {self.part}")


def _logit_axis(shape: Sequence[int]) -> int | None:
    """Where the classes would be, if these are logits. For other values, the largest of a row is a mild test."""
    if len(shape) == 4 and min(shape[1], shape[3]) > 1:
        return 1 if shape[1] < shape[3] else 3
    long = [axis for axis, extent in enumerate(shape) if extent > 1]
    return long[-1] if long and (len(shape) < 4 or len(long) == 1) else None


def is_a_signal(values: Array) -> bool:
    """Whether each sample is one long run in which neighbours are alike, as in sound and not among classes."""
    if (length := max(values.shape[1:], default=0)) < _SHORTEST_SIGNAL or values.size != len(values) * length:
        return False
    rows = values.reshape(-1, length).astype(np.float64)
    rows -= rows.mean(1, keepdims=True)
    return bool((rows[:, 1:] * rows[:, :-1]).sum() > _ALIKE * (rows**2).sum())


def _decisions(expected: Array, values: Values) -> list[Decisions]:
    axis = class_axis(expected)
    if axis is None and values.scores.any():
        return [OverHalf(expected, values.scores)]
    if axis is None and len(values.ranges) == 1 and not is_a_signal(expected):
        axis = _logit_axis(expected.shape[1:])
    found = [] if axis is None else [TopClass(expected, values.ordinary, axis)]
    return [each for each in found if each.signal]


class Measure:
    """Finds the parts once, from the expected outputs of all samples, and can then judge many results."""

    def __init__(
        self,
        ports: Sequence[Port],
        readings: Sequence[Reading],
        expected: Sequence[Sequence[Array]],
        rankings: Mapping[int, Sequence[Array]] | None = None,
        skipped: Collection[int] = (),
        apart: str | None = None,
    ) -> None:
        """`expected` holds each sample's outputs. `rankings` has the `Ranking.rows` of outputs that are choices.

        The outputs at `skipped` get no parts. `apart` describes samples that are judged apart from the others,
        by their values alone, and ends the name of each part.
        """
        self._ports, self.count = ports, len(expected)
        self._row_axes = {at: axis for at, axis in row_axes_in(readings).items() if at not in skipped}
        self._expected = expected if self._row_axes else []
        self._judges: list[tuple[Values | None, list[Decisions]]] = []
        self._names: list[tuple[str, str]] = []
        signals: list[float] = []
        owners: list[int] = []
        for at, (port, reading) in enumerate(zip(ports, readings, strict=True)):
            is_exact = port.format is None and port.dtype in _EXACT_DTYPES
            if at in skipped or (apart and (reading.is_state or (is_exact and at not in (rankings or ())))):
                self._judges.append((None, []))
                continue
            stacked, values = np.stack([port.real(sample[at]) for sample in expected]).astype(np.float64), None
            if rankings and at in rankings:
                decisions: list[Decisions] = [Choices(rankings[at])]
            elif is_exact:
                decisions = [Equal(stacked)]
            else:
                values = Values(stacked, reading, alone=bool(apart))
                decisions = [] if reading.is_state or apart else _decisions(stacked, values)
            self._judges.append((values, decisions))
            names = [*(values.names if values else ()), *(each.name for each in decisions)]
            self._names += [(port.name, f"{name} {apart}" if apart else name) for name in names]
            signals += [*(values.signals if values else ()), *(each.signal for each in decisions)]
            owners += [at] * len(names)
        self.signals = np.array(signals) / self.count
        self.owners = np.array(owners, int)
        """For each part, the position of its output."""
        self.ceilings = np.full(len(owners), np.inf)
        """For each part, the most decibels that are asked of it."""

    def _real(self, at: int, outputs: Sequence[Array]) -> list[Array]:
        if self._row_axes:
            outputs = in_expected_order(self._expected[at], outputs, self._row_axes)
        return [port.real(each).astype(np.float64) for port, each in zip(self._ports, outputs)]

    def noise(self, at: int, outputs: Sequence[Array]) -> Array:
        """For each part, one sample's noise over the signal of an average sample. Means of this give the figures.

        With fewer outputs than ports, the first parts are judged.
        """
        sums: list[float] = []
        with np.errstate(all="ignore"):
            for (values, decisions), got in zip(self._judges, self._real(at, outputs)):
                sums += [*(values.noise(at, got) if values and values.names else ())]
                sums += [each.losses(at, got).sum() for each in decisions]
            ratios = np.where(np.equal(sums, 0), 0, sums / self.signals[: len(sums)])
        return np.nan_to_num(ratios, nan=_RUINED, posinf=_RUINED)

    def weights(self, at: int, outputs: Sequence[Array], of_parts: Array) -> dict[int, Array]:
        """For each output that is judged by its values, what a squared error in each adds to `noise @ of_parts`."""
        factors, found = np.divide(of_parts, self.signals, np.zeros(len(of_parts)), where=self.signals > 0), {}
        for output, (values, _) in enumerate(self._judges):
            if values and values.names:
                found[output] = values.weights(at, factors[self.owners == output])
        return found

    def figures(self, noise: Array) -> list[PartAccuracy]:
        """From rows of `noise`."""
        return [PartAccuracy(*name, decibels(1, float(mean))) for name, mean in zip(self._names, noise.mean(0))]

    def judge(self, results: Sequence[Sequence[Array]]) -> list[PartAccuracy]:
        """Every part, for the outputs of all samples, with its flipped decisions counted."""
        figures = self.figures(np.array([self.noise(at, outputs) for at, outputs in enumerate(results)]))
        counted = {}
        with np.errstate(all="ignore"):
            for output, (port, (_, decisions)) in enumerate(zip(self._ports, self._judges)):
                for each in decisions:
                    reals = (self._real(at, outputs)[output] for at, outputs in enumerate(results))
                    flipped = sum(int(np.count_nonzero(each.losses(at, got))) for at, got in enumerate(reals))
                    counted[port.name, each.name] = each.count, flipped
        return [PartAccuracy(*name, each.sqnr_db, *counted.get(name, ())) for name, each in zip(self._names, figures)]

    def has_unlike_parts(self, output: int) -> bool:
        """Whether one scale for the whole output would leave a part a few steps."""
        ranges = values.ranges if (values := self._judges[output][0]) else []
        return bool(ranges) and max(peak for peak, _ in ranges) > UNLIKE * min(width for _, width in ranges)
