"""From a plan's errors on the calibration samples to one figure, and how far that figure can be trusted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tvm_vx.formats import FLOOR_DB, PLENTY_DB, Array, decibels
from tvm_vx.quantization.evaluation.evaluator import Errors, Noise, PlanEvaluator
from tvm_vx.tasks.task import Score
from tvm_vx.verification.measure.parts import WELL_ABOVE_THE_FLOOR_DB, PartAccuracy

# Accuracy is only given away if the target holds on every run of this many samples, and on a classifier's logits.
_BLOCK = 8
_LEAST_SET_ASIDE = 4
_DOUBT_DB = 2.0
_EXACT_DB = decibels(1, 0)


@dataclass(frozen=True)
class AccuracyResult:
    worst: PartAccuracy
    streamed: bool
    """Whether the worst part is at its worst in a stream that feeds back its own state."""
    set_aside: int
    doubt: str | None
    """Why other samples may well give less."""
    pooled: PartAccuracy
    """The worst part as `verify` would find it on all the samples."""
    scores: Sequence[Score] = ()

    @property
    def sqnr_db(self) -> float:
        return self.worst.sqnr_db


class _Set(NamedTuple):
    """Some samples' noise."""

    noise: Array
    measure: Noise
    is_made_up: bool = False

    def margin(self, target: float) -> float:
        """By how many decibels the worst part passes what is asked of it."""
        asked = np.minimum(self.measure.ceilings[: self.noise.shape[1]], target)
        return min((decibels(1, float(x)) - each for x, each in zip(self.noise.mean(0), asked)), default=_EXACT_DB)

    @property
    def worst(self) -> PartAccuracy:
        parts = zip(self.measure.figures(self.noise), self.measure.ceilings)
        judged = (part for part, ceiling in parts if ceiling > 0)
        return min(judged, key=lambda part: part.sqnr_db, default=PartAccuracy("", "values", _EXACT_DB))


def _db(noise: Array) -> float:
    return decibels(1, float(noise.mean(0).max(initial=0)))


class Scale:
    def __init__(self, judge: PlanEvaluator, outputs: int, with_logits: bool = False, fitted: int = 0) -> None:
        """Past the model's `outputs` come the logits, which are only watched unless `with_logits` is set.

        `fitted` counts the samples that set ranges, and not only those that there is room and time to judge by.
        """
        self._are_few = fitted < 3 * _LEAST_SET_ASIDE
        self._judge, self._outputs, self._with_logits = judge, outputs, with_logits

    def _sets(self, errors: Errors, watched: bool = False) -> list[_Set]:
        """The samples that set no range, all samples, the stream, and those that are judged apart."""
        judge = self._judge

        def counted(noise: Array, measure: Noise, is_made_up: bool = False) -> _Set:
            return _Set(
                noise if watched or self._with_logits else noise[:, : (measure.owners < self._outputs).sum()],
                measure,
                is_made_up,
            )

        sets = [counted(errors.alone[: judge.set_aside or None], judge.measure), counted(errors.alone, judge.measure)]
        if errors.streamed is not None and judge.stream_measure:
            sets.append(counted(errors.streamed, judge.stream_measure))
        return sets + [counted(x, measure, group.is_made_up) for x, (group, measure) in zip(errors.apart, judge.apart)]

    def sqnr(self, errors: Errors, target: float, strict: bool = False) -> float:
        """The target, plus the least margin of anything that is judged."""
        sets = self._sets(errors, watched=strict)
        whole = sets[1]
        for first in range(0, len(whole.noise) - _BLOCK + 1, _BLOCK) if strict else ():
            sets.append(_Set(whole.noise[first : first + _BLOCK], whole.measure))
        margins = [each.margin(target) for each in sets]
        margins += [each.decibels - min(target, WELL_ABOVE_THE_FLOOR_DB + each.room_db) for each in errors.scores]
        margins += [score.decibels - min(target, FLOOR_DB) for score in errors.other_scores]
        return target + min(margins)

    def has_its_values(self, errors: Errors, target: float) -> bool:
        """Whether every part that is judged by its values has what is asked of it."""
        return all(each.margin(target) >= 0 for each in self._sets(errors) if not each.is_made_up)

    def _doubt(self, alone: Array, sqnr_db: float) -> str | None:
        aside = self._judge.set_aside
        if not alone.any():
            return None
        if aside < _LEAST_SET_ASIDE and self._are_few:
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

    def figure(self, errors: Errors) -> AccuracyResult:
        sets = self._sets(errors)
        # Copies count only where they come out wrong, since less is asked of them.
        parts = [(each.worst, at) for at, each in enumerate(sets) if not each.is_made_up or each.margin(FLOOR_DB) < 0]
        worst, at = min(parts, key=lambda pair: pair[0].sqnr_db)
        pooled = min((each.worst for each in sets[1:] if not each.is_made_up), key=lambda part: part.sqnr_db)
        streamed, doubt = at == 2 and errors.streamed is not None, self._doubt(sets[1].noise, worst.sqnr_db)
        return AccuracyResult(worst, streamed, self._judge.set_aside, doubt, pooled, errors.scores)
