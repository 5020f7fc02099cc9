"""From a plan's errors on the calibration samples to one figure, and how far that figure can be trusted."""

from dataclasses import dataclass

import numpy as np

from tvm_vx.accuracy.measure import PartAccuracy
from tvm_vx.calibrate.sensitivity import Errors, Judge
from tvm_vx.formats import PLENTY_DB, Array, decibels

# Accuracy is only given away if the target holds on every run of this many samples, and on a classifier's logits.
_BLOCK = 8
_LEAST_SET_ASIDE = 4
_DOUBT_DB = 2.0


@dataclass(frozen=True)
class Figure:
    worst: PartAccuracy
    streamed: bool
    """Whether the worst part is at its worst in a stream that feeds back its own state."""
    set_aside: int
    doubt: str | None
    """Why other samples may well give less."""

    @property
    def sqnr_db(self) -> float:
        return self.worst.sqnr_db


def _db(noise: Array) -> float:
    return decibels(1, float(noise.mean(0).max(initial=0)))


class Scale:
    def __init__(self, judge: Judge, outputs: int) -> None:
        """Past the model's `outputs` come the logits that are only watched."""
        self._judge, self._outputs = judge, outputs

    def _sets(self, errors: Errors, watched: bool = False) -> list[Array]:
        """The samples that set no range, all samples, and the stream. The least of their figures counts."""
        judge, sets = self._judge, []
        for noise, measure in ((errors.alone, judge.measure), (errors.streamed, judge.stream_measure)):
            if noise is not None and measure is not None:
                sets.append(noise if watched else noise[:, : (measure.owners < self._outputs).sum()])
        return [sets[0][: judge.set_aside or None], *sets]

    def sqnr(self, errors: Errors, strict: bool = False) -> float:
        sets = self._sets(errors, watched=strict)
        blocks = [sets[1][first : first + _BLOCK] for first in range(0, len(sets[1]) - _BLOCK + 1, _BLOCK)]
        return min(map(_db, [*sets, *(blocks if strict else ())]))

    def _doubt(self, alone: Array, sqnr_db: float) -> str | None:
        aside = self._judge.set_aside
        if not alone.any():
            return None
        if aside < _LEAST_SET_ASIDE:
            return (
                f"The samples are too few to tell the accuracy on others: it was measured on {aside} that set no range"
            )
        # What a run of other samples gives that holds one like the worst of these, or is two deviations off.
        excess = np.maximum((alone.max(0) - alone.mean(0)) / _BLOCK, 2 * alone.std(0) / np.sqrt(_BLOCK))
        unlucky = _db(alone.mean(0, keepdims=True) + excess)
        if unlucky < min(sqnr_db, PLENTY_DB) - _DOUBT_DB:
            return (
                f"The samples are too unlike each other to tell the accuracy on others: a few may give {unlucky:.1f} dB"
            )
        return None

    def figure(self, errors: Errors) -> Figure:
        sets, judge = self._sets(errors), self._judge
        at = int(np.argmin([*map(_db, sets)]))
        measure = judge.stream_measure if at == 2 and judge.stream_measure else judge.measure
        nothing = PartAccuracy("", "values", decibels(1, 0))
        worst = min(measure.figures(sets[at]), key=lambda part: part.sqnr_db, default=nothing)
        return Figure(worst, at == 2, judge.set_aside, self._doubt(sets[1], worst.sqnr_db))
