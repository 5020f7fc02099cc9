"""From what calibration observed to a plan for a goal, with its accuracy measured after every pass."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from tvm_vx.ir.choices import Decision
from tvm_vx.ir.graph import Node
from tvm_vx.pipeline import Pipeline
from tvm_vx.quantization.evaluation.accuracy import AccuracyResult, Scale
from tvm_vx.quantization.evaluation.by_task import TaskEvaluation, task_evaluation
from tvm_vx.quantization.evaluation.evaluator import Errors, KeptOutputs, PlanEvaluator, affordable_samples
from tvm_vx.quantization.evaluation.sensitivity import sensitivities
from tvm_vx.quantization.plan import Plan
from tvm_vx.quantization.search import outcome
from tvm_vx.quantization.search.calibration import Calibrated
from tvm_vx.quantization.search.costs import PlanCosts
from tvm_vx.quantization.search.layers import LayerPlans
from tvm_vx.quantization.search.noises import Noises, changes_under
from tvm_vx.quantization.search.outcome import Goal, Outcome
from tvm_vx.quantization.search.search import Effort, Search
from tvm_vx.quantization.search.space import NARROW, WIDE, Space
from tvm_vx.quantization.search.trials import Trials
from tvm_vx.quantization.statistics.format_groups import FormatGroups
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.target import find_chip
from tvm_vx.target.cost.prices import REFERENCE_CHIP
from tvm_vx.tasks.best_class import BestClass
from tvm_vx.tasks.detect.detections import DetectionCount
from tvm_vx.tasks.detect.heads import KINDS
from tvm_vx.tasks.recognition import Wanted
from tvm_vx.verification.measure.parts import Measure

_NAMED_LAYERS = 5
# Accuracy that costs less than this share of the time is always bought.
_NEXT_TO_NO_TIME = 0.02
# Ranges are chosen at this target, whatever is asked. Cutting them has to earn its risk on data that was not seen.
_USUAL_TARGET_DB, _WORTH_CUTTING_DB = 30.0, 0.5
_LITTLE_DB = 2.0
# With a plan, every tensor that can have a format is named.
_FALLBACK = "fp16"


@dataclass
class _Judge:
    """One way to judge plans: by a model's values, or by its task."""

    evaluator: PlanEvaluator
    scale: Scale
    wide_outputs: Sequence[Node]
    """Those with parts of unlike range, which never share an 8-bit scale."""
    trials: Trials
    """They leave out the last passes, which seldom change a number."""
    by_task: TaskEvaluation | None = None
    spaces: dict[Hashable, tuple[Space, Noises, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Checked:
    """A plan that was run after every pass."""

    plan: Plan
    errors: Errors
    values: AccuracyResult
    """With a task, it is only for information."""
    detections: DetectionCount | None = None


class Planner:
    def __init__(self, calibrated: Calibrated, pipeline: Pipeline) -> None:
        self._calibrated, self._pipeline, self._outputs = calibrated, pipeline, calibrated.outputs
        self._chip = pipeline.chip or find_chip(REFERENCE_CHIP)
        self._tasks: dict[Wanted, _Judge | None] = {}
        self._reference = KeptOutputs(calibrated.reference)
        self._prices: dict[Hashable, float] = {}

    def _judge(self, evaluator: PlanEvaluator, wide_outputs: Sequence[Node], with_logits: bool = False) -> _Judge:
        scale = Scale(evaluator, self._outputs.outputs, with_logits, self._calibrated.observed.fitted_count)
        with_formats = partial(self._pipeline.quantize, self._outputs.graph, fallback=_FALLBACK)
        return _Judge(evaluator, scale, wide_outputs, Trials(evaluator, scale, with_formats))

    @cached_property
    def _by_values(self) -> _Judge:
        reference, observed, outputs = self._reference, self._calibrated.observed, self._outputs
        kept, set_aside = affordable_samples(outputs.graph, observed)
        evaluator = PlanEvaluator(reference, kept, set_aside, outputs.measure, self._calibrated.feeds, observed.apart)
        measure = evaluator.measure
        assert isinstance(measure, Measure)
        return self._judge(
            evaluator, [x for at, x in enumerate(outputs.counted.outputs) if measure.has_unlike_parts(at)]
        )

    def _by_task(self, wanted: Wanted) -> _Judge | None:
        calibrated = self._calibrated
        found = task_evaluation(wanted, self._reference, self._outputs, calibrated.observed, calibrated.feeds)
        if found is None:
            return None
        wide = [*self._by_values.wide_outputs, *found.joined]
        return replace(self._judge(found.evaluator, wide, isinstance(found.task, BestClass)), by_task=found)

    def _judge_for(self, goal: Goal) -> _Judge:
        if goal.task and goal.task not in self._tasks:
            self._tasks[goal.task] = self._by_task(goal.task)
        return (self._tasks[goal.task] if goal.task else None) or self._by_values

    @property
    def samples(self) -> list[Sample]:
        return self._by_values.evaluator.samples

    def _new_space(self, judge: _Judge, goal: Goal, method: str) -> Space:
        found = self._calibrated
        pinned, is_roomy = (found.in_fp32, judge.wide_outputs), goal.method == "auto"
        groups = FormatGroups(found.graph, found.observed.distributions, method, found.carried, *pinned, is_roomy)
        layers, requantize = LayerPlans(groups, found.observed, found.rounding), goal.requantize
        return Space(groups, layers, found.blank, self._chip, requantize and goal.precision == "auto", found.in_fp32)

    def _space(self, judge: _Judge, goal: Goal) -> tuple[Space, Noises, str]:
        """With the ranges that suit uint8 best, and their method."""
        if (key := (goal.method, goal.precision, goal.requantize)) not in judge.spaces:
            method = "minmax" if goal.method == "auto" else goal.method
            space = self._new_space(judge, goal, method)
            if goal.method == "auto" and not goal.keeps_peaks:
                cut = self._new_space(judge, goal, "mse")
                plans = [each.plan(each.uniform(NARROW)) for each in (space, cut)]
                whole_db = judge.trials.level(plans[0], _USUAL_TARGET_DB, likely_next=lambda: plans[1])
                if judge.trials.level(plans[1], _USUAL_TARGET_DB) > whole_db + _WORTH_CUTTING_DB:
                    space, method = cut, "mse"
            judge.spaces[key] = space, Noises(space, judge.evaluator), method
        return judge.spaces[key]

    def _checked(self, judge: _Judge, plan: Plan, fixed: Mapping[Decision, str]) -> _Checked:
        watches_logits = judge.by_task and isinstance(judge.by_task.task, BestClass)
        shipped = self._pipeline.finished(
            self._outputs.graph if watches_logits else self._outputs.counted, plan, _FALLBACK, fixed
        )
        if judge.by_task is None:
            return _Checked(plan, errors := judge.evaluator.errors(shipped), judge.scale.figure(errors))
        outputs, by_values = KeptOutputs(judge.evaluator.interpreter(shipped)), self._by_values
        count, values = judge.by_task.count(outputs), by_values.scale.figure(by_values.evaluator.errors_of(outputs))
        plan = replace(
            plan, task=judge.by_task.task.name, detector=count.kind if count and count.kind in KINDS else None
        )
        return _Checked(plan, judge.evaluator.errors_of(outputs), values, count)

    def _searched(self, judge: _Judge, goal: Goal) -> _Checked:
        (space, noises, _), target = self._space(judge, goal), goal.min_sqnr
        costs = PlanCosts(space, replace(self._pipeline, chip=self._chip).unwatched(), self._prices)
        effort = Effort(
            _NEXT_TO_NO_TIME / (1 + goal.is_thorough),
            goal.narrow_weights and not (judge.by_task and judge.by_task.task.replaces),
        )
        search = Search(space, noises, costs, effort)

        found = self._checked(judge, search.plan(judge.trials, target), {})
        promised = judge.trials.level(found.plan, target)
        if judge.scale.sqnr(found.errors, target) >= (target if promised >= target else promised - _LITTLE_DB):
            return found
        # The last passes have cost accuracy, so this time every trial goes through them.
        finish = partial(self._pipeline.finished, self._outputs.graph, fallback=_FALLBACK)
        again = self._checked(judge, search.plan(Trials(judge.evaluator, judge.scale, finish), target), {})
        return max(found, again, key=lambda each: min(judge.scale.sqnr(each.errors, target), target))

    def _noisiest(self, judge: _Judge, space: Space, plan: Plan) -> list[str]:
        """The source nodes whose formats in `plan` do the most harm."""
        changes = changes_under(space, plan)
        ranked = sorted(zip(sensitivities(judge.evaluator, changes), changes), key=lambda pair: -pair[0])
        sources = (node.origin.source for _, change in ranked for node in [*change.weights, *change.roundings][:1])
        return list(dict.fromkeys(sources))[:_NAMED_LAYERS]

    def _outcome(self, judge: _Judge, goal: Goal, found: _Checked) -> Outcome:
        (space, _, method), judged = self._space(judge, goal), judge.scale.figure(found.errors)
        is_wrong, shortfall = outcome.is_wrong(self._calibrated.graph, found.plan, judged, goal), None
        if sentence := outcome.missed(
            judged, goal, bool(judge.by_task) and judge.scale.has_its_values(found.errors, goal.min_sqnr)
        ):
            shortfall = outcome.shortfall(sentence, is_wrong, self._noisiest(judge, space, found.plan), goal)
        return Outcome(
            plan=replace(found.plan, task=found.plan.task or goal.stated_task),
            accuracy=found.values,
            method=method,
            shortfall=shortfall,
            detections=found.detections,
            scores=judged.scores,
            is_wrong=is_wrong,
            unvaried=self._calibrated.unvaried,
        )

    def measured(self, plan: Plan, fixed: Mapping[Decision, str], goal: Goal) -> Outcome:
        """For a plan, or for choices of the last passes, that come from elsewhere."""
        judge = self._judge_for(goal)
        return self._outcome(judge, goal, self._checked(judge, plan, fixed))

    def through(self, pipeline: Pipeline) -> "Planner":
        """For the same samples and the same graph, on their way to another target."""
        return Planner(self._calibrated, pipeline)

    def plan(self, goal: Goal) -> Outcome:
        with self._calibrated.rounding.learning_meanwhile(goal.precision in ("auto", "uint8")):
            judge = self._judge_for(goal)
        if self._calibrated.blank.arrangement.runs:  # Its formats are the source's, and its parts are chosen.
            space = self._new_space(judge, goal, "minmax")
            return self.measured(space.plan(space.uniform(WIDE)), {}, goal)
        if goal.precision == "auto":
            return self._outcome(judge, goal, self._searched(judge, goal))
        space, in_uint8 = self._space(judge, goal)[0], goal.precision == "uint8"
        plan = space.plan(space.uniform(NARROW if in_uint8 else WIDE), wide=None if in_uint8 else goal.precision)
        return self.measured(plan, {}, goal)
