"""Checking: running plans on the samples, and keeping every result."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from tvm_vx.ir.graph import Graph
from tvm_vx.parallel import Job
from tvm_vx.quantization.evaluation.accuracy import Scale
from tvm_vx.quantization.evaluation.evaluator import Errors, PlanEvaluator
from tvm_vx.quantization.plan import FULL_LEVELS, Plan

Finish = Callable[[Plan], Graph]
"""Gives the graph with the plan's formats."""


def gives_accuracy_away(plan: Plan) -> bool:
    """Such a plan has to meet a stricter test."""
    return bool(plan.per_channel) or any(layer.levels < FULL_LEVELS for layer in plan.layers.values())


def _key(plan: Plan) -> Hashable:
    layers = tuple((each.input, each.levels) for each in plan.layers.values())
    return tuple(plan.tensors.values()), layers, tuple(plan.per_channel)


class Trials:
    def __init__(self, evaluator: PlanEvaluator, scale: Scale, finish: Finish) -> None:
        self._evaluator, self._scale, self._finish = evaluator, scale, finish
        self._tried: dict[Hashable, Errors] = {}

    def _run(self, plan: Plan) -> Errors:
        return self._evaluator.errors(self._finish(plan))

    def errors(self, plan: Plan, likely_next: Plan | None = None) -> Errors:
        """Another core tries `likely_next` meanwhile."""
        if (key := _key(plan)) not in self._tried:
            is_new = likely_next is not None and _key(likely_next) not in (key, *self._tried)
            with Job(partial(self._run, likely_next or plan), is_new and self._evaluator.is_worth_a_fork) as other:
                self._tried[key] = self._run(plan)
                if likely_next and other.is_started:
                    self._tried[_key(likely_next)] = other.result()
        return self._tried[key]

    def level(self, plan: Plan, target: float, likely_next: Plan | None = None) -> float:
        """The target, plus the least margin of anything that is judged."""
        return self._scale.sqnr(self.errors(plan, likely_next), target, gives_accuracy_away(plan))

    def passes(self, plan: Plan, target: float, likely_next: Plan | None = None) -> bool:
        return self.level(plan, target, likely_next) >= target

    def first_passing(self, plans: Sequence[Callable[[], Plan]], target: float) -> int | None:
        """Of plans in rising order of cost, found by cutting them in three again and again.

        Accuracy need not rise with the cost. But which plans are tried depends only on which have passed so far, and a
        plan that passes one target passes every lower one. So a lower target never ends at a later plan.
        """
        failing, passing = -1, len(plans)
        while passing - failing > 1:
            third = (passing - failing) / 3
            lower, upper = (failing + max(round(share * third), 1) for share in (1, 2))
            upper = min(upper, passing - 1)
            if self.passes(plans[lower](), target, likely_next=plans[upper]()):
                passing = lower
            elif self.passes(plans[upper](), target):
                failing, passing = lower, upper
            else:
                failing = upper
        return passing if passing < len(plans) else None
