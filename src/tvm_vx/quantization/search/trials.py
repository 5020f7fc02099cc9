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

    def _run(self, plan: Plan, may_fork: bool = False) -> Errors:
        return self._evaluator.errors(self._finish(plan), may_fork)

    def errors(self, plan: Plan, likely_next: Callable[[], Plan] | None = None) -> Errors:
        """Another core takes half of the samples, or tries `likely_next` if building a graph is the slow part."""
        if (key := _key(plan)) in self._tried:
            return self._tried[key]
        following = likely_next() if likely_next and self._evaluator.is_slow_to_build else plan
        is_new = _key(following) not in (key, *self._tried)
        with Job(partial(self._run, following), is_new and self._evaluator.is_worth_a_fork) as other:
            self._tried[key] = self._run(plan, may_fork=not other.is_started)
            if other.is_started:
                self._tried[_key(following)] = other.result()
        return self._tried[key]

    def level(self, plan: Plan, target: float, likely_next: Callable[[], Plan] | None = None) -> float:
        """The target, plus the least margin of anything that is judged."""
        return self._scale.sqnr(self.errors(plan, likely_next), target, gives_accuracy_away(plan))

    def passes(self, plan: Plan, target: float, likely_next: Callable[[], Plan] | None = None) -> bool:
        return self.level(plan, target, likely_next) >= target

    def first_passing(self, plans: Sequence[Callable[[], Plan]], target: float, wanted: int) -> int | None:
        """Among the first `wanted` of plans in rising order of cost, by bisection.

        Accuracy need not rise with the cost, so the search then steps over single failures. Which plans are tried
        depends only on which have passed so far, and a plan that passes one target passes every lower one. So a lower
        target never ends at a later plan.
        """
        failing, passing = -1, len(plans)
        while passing - failing > 1:
            middle = (failing + passing) // 2
            if middle >= wanted or self.passes(plans[middle](), target, plans[max((failing + middle) // 2, 0)]):
                passing = middle
            else:
                failing = middle
        at = passing - 1
        while at >= max(passing - 2, 0):
            if at >= wanted or self.passes(plans[at](), target):
                passing = at
            at -= 1
        return passing if passing < wanted else None
