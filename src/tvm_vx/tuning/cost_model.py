"""MetaSchedule's cost model for an NPU: which change to try next, from the estimator's prices and the trials so far."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from tvm_vx.formats import Array
from tvm_vx.ir.choices import OpenChoice
from tvm_vx.tuning import meta

# A form that the estimator prices a fifth higher is then about half as likely to win.
_TRUST_IN_PRICES = 4


@dataclass(frozen=True)
class Change:
    knob: str
    option: str
    promise: float
    """How much it may gain, beside the others."""

    @staticmethod
    def of(knob: str, offer: OpenChoice, option: str) -> "Change":
        if {offer.chosen, option} <= set(offer.cycles):
            odds = (offer.cycles[offer.chosen] / max(offer.cycles[option], 1)) ** _TRUST_IN_PRICES
        else:  # A rule has listed the options, the likeliest first.
            odds = 1 / (1 + [each for each in offer.options if each != offer.chosen].index(option))
        return Change(knob, option, offer.weight * odds)


@derived_object
class ChangeModel(ms.cost_model.PyCostModel):
    """A change scores its promise, times the share of changes of its kind that have won."""

    def __init__(self) -> None:
        self._changes: dict[str, Change] = {}
        self._tried, self._won = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        self._best = np.inf

    def expect(self, key: str, change: Change) -> None:
        self._changes[key] = change

    def update(self, context: Any, candidates: Sequence[Any], results: Sequence[Any]) -> None:
        for candidate, result in zip(candidates, results):
            seconds = float(result.run_secs[0])
            if change := self._changes.get(meta.key_of(candidate.sch.mod)):
                self._tried[change.knob, change.option] += 1
                self._won[change.knob, change.option] += seconds < self._best
            self._best = min(self._best, seconds)

    def _score(self, change: Change) -> float:
        kind = change.knob, change.option
        return change.promise * (self._won[kind] + 1) / (self._tried[kind] + 2)

    def predict(self, context: Any, candidates: Sequence[Any]) -> Array:
        return np.array([self._score(self._changes[meta.key_of(each.sch.mod)]) for each in candidates], np.float64)
