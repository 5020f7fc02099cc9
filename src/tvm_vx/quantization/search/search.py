"""The cheapest plan that reaches a target: measure each choice's noise, solve for each budget, and check by running."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

from tvm_vx.formats import FLOOR_DB, PLENTY_DB
from tvm_vx.ir.analysis.postprocessing import picks_peaks
from tvm_vx.quantization.plan import FULL_LEVELS, NARROWER_LEVELS, Plan
from tvm_vx.quantization.search.costs import PlanCosts
from tvm_vx.quantization.search.noises import Fp32, Noises, narrowable_layers
from tvm_vx.quantization.search.solver import Solution, frontier
from tvm_vx.quantization.search.space import NARROW, WIDE, Decisions, Space
from tvm_vx.quantization.search.trials import Trials

# Narrower weights are tried if the narrowest would save this share of the model's estimated time.
_WORTH_NARROWING = 0.05
# Any time is well spent to get this far from a wrong result, if 16 bits leave it near the floor.
_ABOVE_THE_FLOOR_DB, _NEAR_THE_FLOOR_DB = 24.0, FLOOR_DB + 2
_SPACING_AT_ANY_COST = 0.1
# What reaches this in 8 bits is not tried in 16 to see whether it needs fp32.
_SAFE_IN_16_BITS_DB = 15.0
# The NPU takes fp32 functions from tables that hold no more than this.
_MOST_FROM_FP32_DB = 50.0
# The last bits of int16 weights may be dropped for one of these shares of the noise that the target allows.
_NOISE_FOR_SIZE = (0.05, 0.005, 0.0005)


@dataclass(frozen=True)
class Effort:
    spacing: float
    """Between one budget and the next. Accuracy that fits into the first is always bought."""
    narrows_weights: bool


def _is_narrowed(choice: object) -> bool:
    return isinstance(choice, int) and choice < FULL_LEVELS


class Search:
    def __init__(self, space: Space, noises: Noises, costs: PlanCosts, effort: Effort) -> None:
        self._space, self._noises, self._costs, self._effort = space, noises, costs, effort
        self._plain, self._wide = space.uniform(NARROW), space.uniform(WIDE)
        self._frontier = cache(self._new_frontier)

    def _narrowed_layers(self) -> tuple[str, ...]:
        """None unless the fewest levels everywhere would be worth it."""
        layers = narrowable_layers(self._space) if self._effort.narrows_weights else []
        fewest = {each: min(NARROWER_LEVELS) for each in self._plain if each.layer in layers and NARROW in each.choices}
        is_worth_it = fewest and self._saved_by_narrowing({**self._plain, **fewest}) >= _WORTH_NARROWING
        return tuple(layers) if is_worth_it else ()

    def _saved_by_narrowing(self, decisions: Decisions) -> float:
        full = {variable: NARROW if _is_narrowed(choice) else choice for variable, choice in decisions.items()}
        return 1 - self._costs.total(decisions) / self._costs.total(full)

    def _new_frontier(self, fp32: Fp32, narrowed: tuple[str, ...] = ()) -> list[Solution]:
        """fp32 may add as much time as the whole model takes in uint8."""
        most = math.inf if fp32 is Fp32.NOTHING else self._costs.total(self._wide) + self._costs.total(self._plain)
        spacing = self._effort.spacing
        solutions = frontier(self._noises.options(fp32, narrowed), self._costs, spacing, most)
        return [each for each in solutions if not narrowed or self._saved_by_narrowing(each.decisions) > spacing]

    def _solution(self, decisions: Decisions) -> Solution:
        return Solution(decisions, self._costs.total(decisions), 0)

    def _cheapest(self, trials: Trials, target: float, *frontiers: Sequence[Solution]) -> Solution | None:
        best = None
        for solutions in frontiers:
            plans = [partial(self._space.plan, each.decisions) for each in solutions]
            cheaper = sum(best is None or each.cycles < best.cycles for each in solutions)
            if (at := trials.first_passing(plans, target, cheaper)) is not None:
                best = solutions[at]
        return best

    def _needs_fp32(self, trials: Trials) -> bool:
        """This must not depend on the target, or a higher one could find a cheaper plan."""
        plain, wide = (self._space.plan(each) for each in (self._plain, self._wide))
        return not trials.passes(plain, _SAFE_IN_16_BITS_DB) and not trials.passes(wide, PLENTY_DB)

    def _within_budget(self, trials: Trials, target: float, narrowed: tuple[str, ...]) -> Solution | None:
        wide, fp32 = self._solution(self._wide), Fp32.TENSORS if self._needs_fp32(trials) else Fp32.NOTHING
        frontiers = [self._frontier(fp32, narrowed)] if narrowed else []
        frontiers += [self._frontier(fp32), [wide]]
        if self._space.per_channel:  # The frontier starts with every layer requantized.
            frontiers.append([self._solution(self._plain)])
        if found := self._cheapest(trials, target, *frontiers):
            return found
        target = min(target, _MOST_FROM_FP32_DB)
        # A few near ties are not worth the shader's time for whole layers.
        is_only_ties = picks_peaks(self._space.groups.graph)
        if found := self._cheapest(trials, min(target, _NEAR_THE_FLOOR_DB) if is_only_ties else target, [wide]):
            return found
        # Only what is dearer than all that has failed, so that a higher target never costs less.
        tried = max(each.cycles for solutions in frontiers for each in solutions)
        return self._cheapest(trials, target, [each for each in self._frontier(Fp32.LAYERS) if each.cycles > tried])

    def _at_any_cost(self, trials: Trials, target: float) -> Solution | None:
        if trials.passes(self._space.plan(self._wide), _NEAR_THE_FLOOR_DB):
            return None
        everything = frontier(self._noises.options(Fp32.LAYERS), self._costs, _SPACING_AT_ANY_COST)
        return self._cheapest(trials, min(target, _ABOVE_THE_FLOOR_DB), self._frontier(Fp32.LAYERS), everything)

    def _smallest(self, trials: Trials, decisions: Decisions, target: float) -> Plan:
        """With the last bits of large int16 layers at zero, where the target has room. That costs no time."""
        whole = self._space.plan(decisions)
        for share in _NOISE_FOR_SIZE if self._effort.narrows_weights else ():
            levels = self._noises.wide_levels(share * 10 ** (-target / 10))
            if (plan := self._space.plan(decisions, wide_levels=levels)) == whole or trials.passes(plan, target):
                return plan
        return whole

    def plan(self, trials: Trials, target: float) -> Plan:
        """If nothing reaches the target, 16 bits throughout."""
        best = self._within_budget(trials, target, self._narrowed_layers()) or self._at_any_cost(trials, target)
        return self._smallest(trials, best.decisions, target) if best else self._space.plan(self._wide)
