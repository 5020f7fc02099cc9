"""From calibration samples to a quantization plan."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from tvm_vx.formats import FLOOR_DB, PLENTY_DB
from tvm_vx.frontend.model import Model
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph
from tvm_vx.quantization.evaluation.accuracy import AccuracyResult, Scale
from tvm_vx.quantization.evaluation.detecting import Detecting, DetectorEvaluation
from tvm_vx.quantization.evaluation.evaluator import Change, Errors, PlanEvaluator, affordable_samples
from tvm_vx.quantization.evaluation.observed_outputs import ObservedOutputs
from tvm_vx.quantization.interpreter import Interpreter, Kernels
from tvm_vx.quantization.plan import FULL_LEVELS, Plan
from tvm_vx.quantization.rounding.weights import keeps_its_numbers
from tvm_vx.quantization.search.learned_rounding import LearnedRounding
from tvm_vx.quantization.search.solver import (
    REQUANTIZED,
    WIDE,
    Decisions,
    PrecisionVariable,
    Repricing,
    cheapest,
    cycles_of,
    with_cheap_accuracy,
)
from tvm_vx.quantization.search.space import Exact, Space, weights_under
from tvm_vx.quantization.statistics.format_groups import FormatGroups
from tvm_vx.quantization.statistics.observation import observe
from tvm_vx.quantization.statistics.state import unbounded_tensors
from tvm_vx.quantization.statistics.unvaried import following
from tvm_vx.quantization.statistics.variations import Variations
from tvm_vx.relay_passes.quantize.lower_per_channel import lower_per_channel
from tvm_vx.relay_passes.quantize.quantize import quantize
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.target import Chip
from tvm_vx.tasks.detect import average_precision
from tvm_vx.tasks.detect.detections import DetectionCount
from tvm_vx.tasks.detect.extras import NAME as EXTRAS
from tvm_vx.tasks.detect.heads import KINDS
from tvm_vx.verification.measure.parts import WELL_ABOVE_THE_FLOOR_DB, Measure
from tvm_vx.verification.measure.readings import readings

_NAMED_LAYERS = 5
# Bounds each bisection on a very large graph, where trying one plan takes seconds.
_NODES_TRIED = 40_000
# Narrower weights have to save this share of the model's estimated time.
_WORTH_NARROWING = 0.1
# Any time is well spent to get this far from a wrong result.
_ABOVE_THE_FLOOR_DB = 24.0
# The NPU takes fp32 functions from tables that hold no more than this.
_MOST_FROM_FP32_DB = 50.0
# The last bits of int16 weights may be dropped for this share of the noise that the target allows.
_NOISE_FOR_SIZE = 0.05
# Accuracy that costs less than this share of the time is always bought.
_NEXT_TO_NO_TIME = 0.02
_LITTLE_DB, _SPARE_DB = 2.0, 0.5

Finish = Callable[[Graph, Plan], Graph]
"""From a real-valued graph and a plan to the graph after every pass."""


class Backend(Protocol):
    """The rest of the compiler."""

    kernels: Kernels

    def finished(self, graph: Graph, plan: Plan, fixed: Any = None) -> Graph: ...

    def cycles(self, plan: Plan) -> float: ...


@dataclass(frozen=True)
class Goal:
    precision: str = "auto"
    min_sqnr: float = 30.0
    method: str = "auto"
    narrow_weights: bool = True
    requantize: bool = True
    rounds: int = 7
    """How many plans each bisection may try."""
    widening_weight: float = 1.0
    """Scales the estimated cost of int16 and fp16, which only the cycle model knows well."""
    detecting: Detecting | None = None
    """If the model turns out to be such a detector, keeping its detections takes the place of `min_sqnr`."""


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    accuracy: AccuracyResult
    method: str
    shortfall: str | None = None
    detections: DetectionCount | None = None
    task_score: float | None = None
    is_wrong: bool = False
    """Whether `verify` would fail it on these samples."""
    unvaried: Sequence[str] = ()


class Planner:
    """Observes the samples once, and can then plan for several goals."""

    def __init__(
        self,
        graph: Graph,
        model: Model,
        arrangement: Plan,
        samples: Iterable[Sample],
        variations: Variations,
        chip: Chip,
        backend: Backend,
    ) -> None:
        """`graph` is the model's, prepared and then arranged."""
        self.graph = graph
        self._graph, self._chip, self.kernels = graph, chip, backend.kernels
        self._finish, self._cycles = backend.finished, backend.cycles
        inputs, feeds, self._arrangement = model.inputs, model.feeds, arrangement
        self._watched = watched = ObservedOutputs(graph, model.outputs, readings(model.graph, feeds.values()))
        reference = Interpreter(watched.graph, self.kernels, reuse_buffers=True)
        self._observed = observed = observe(reference, samples, model, variations)
        self._rounder = LearnedRounding(reference, [sample for _, sample in observed.fitted])
        self._carried = graph.carried(feeds)
        self._spaces: dict[tuple[str, str, bool], tuple[Space, str, Errors]] = {}
        self._tried: dict[Hashable, Errors] = {}
        visible = {port.name: feeds[port.name] for port in inputs if port.name in feeds and not port.internal}
        kept, set_aside = affordable_samples(watched.graph, observed)
        self._judge = PlanEvaluator(reference, self.kernels, kept, set_aside, watched.measure, visible, observed.apart)
        self._finder = partial(DetectorEvaluation, reference, self.kernels, watched, observed)
        measure = self._judge.measure
        assert isinstance(measure, Measure)
        self._packed = [node for at, node in enumerate(watched.counted.outputs) if measure.has_unlike_parts(at)]
        self._scale = Scale(self._judge, watched.outputs)
        self._in_fp32 = watched.exact | observed.mask_tensors
        self._in_fp32 |= unbounded_tensors(reference, self._carried, observed.fitted)
        unranged = {name: following(graph, name) for name in observed.unvaried}
        self.unvaried = [name for name, nodes in unranged.items() if any(not node.format for node in nodes)]
        """The inputs that never varied, and so keep a part of the model in fp32."""
        self._in_fp32 = self._in_fp32.union(*unranged.values())

    @property
    def samples(self) -> list[Sample]:
        return self._judge.samples

    def _roughly(self, graph: Graph, plan: Plan) -> Graph:
        """Quicker than all passes, and the same unless one of the last changes numbers."""
        return lower_per_channel(quantize(graph, plan), plan.per_channel, self._chip)

    def _errors(self, plan: Plan, finish: Finish) -> Errors:
        layers = tuple((each.input, each.levels) for each in plan.layers.values())
        if (key := (finish, tuple(plan.tensors.values()), layers, tuple(plan.per_channel))) not in self._tried:
            self._tried[key] = self._judge.errors(finish(self._watched.graph, plan))
        return self._tried[key]

    def _level(self, plan: Plan, finish: Finish, target: float, strict: bool = False) -> float:
        return self._scale.sqnr(self._errors(plan, finish), target, strict)

    def _space(self, goal: Goal) -> tuple[Space, str, Errors]:
        """The space with the ranges that suit uint8 best, their method, and the errors in uint8."""
        found = []
        for method in ("minmax", "mse") if goal.method == "auto" else (goal.method,):
            pinned, roomy = (self._in_fp32, self._packed), goal.method == "auto"
            ties = FormatGroups(self._graph, self._observed.distributions, method, self._carried, *pinned, roomy)
            requantize = goal.requantize and goal.precision == "auto"
            space = Space(ties, self._observed, self._rounder, self._chip, requantize, self._in_fp32)
            space.arrangement = self._arrangement
            plan = space.plan(space.uniform(FULL_LEVELS))
            found.append((space, method, self._errors(plan, self._roughly)))
        # Cutting ranges has to earn its risk on data that calibration has not seen.
        return max(found, key=lambda each: self._scale.sqnr(each[2], goal.min_sqnr) - (0.5 if each[1] == "mse" else 0))

    def _passes(
        self, plan: Callable[[Decisions], Plan], finish: Finish, goal: Goal, decisions: Decisions, strict: bool = False
    ) -> bool:
        return self._level(plan(decisions), finish, goal.min_sqnr, strict) >= goal.min_sqnr

    def _cheapest(
        self,
        units: Sequence[PrecisionVariable],
        plan: Callable[[Decisions], Plan],
        finish: Finish,
        goal: Goal,
        strict: bool = False,
        narrowing: bool = False,
    ) -> Decisions | None:
        passes = partial(self._passes, plan, finish, goal, strict=strict)
        return cheapest(units, narrowing, passes, self._rounds(goal), 10 ** (-goal.min_sqnr / 10))

    def _rounds(self, goal: Goal) -> int:
        return min(goal.rounds, max(_NODES_TRIED // len(self._graph.nodes), 2))

    def _wide_levels(self, space: Space, goal: Goal, finish: Finish, exact: Exact) -> dict[str, int]:
        """The formula that proposes them can be far off, as in a stream, so their noise is measured."""

        def noise(levels: dict[str, int]) -> float:
            plan = space.plan(space.uniform(WIDE), exact=exact, wide_levels=levels)
            return float(10 ** (-self._level(plan, finish, goal.min_sqnr) / 10))

        asked = allowed = _NOISE_FOR_SIZE * 10 ** (-goal.min_sqnr / 10)
        for _ in range(2):
            levels = space.wide_levels(asked)
            if not levels or (made := noise(levels)) <= 2 * allowed or (made := made - noise({})) <= 2 * allowed:
                return levels
            asked *= allowed / made
        return {}

    def _mix(self, space: Space, goal: Goal, finish: Finish, exact: Exact, enough: bool = False) -> Plan | None:
        """The cheapest mix of 8 and 16 bits. `enough` says that uint8 is known to reach the target."""
        wide_levels: dict[str, int] = {}

        def plan(decisions: Decisions) -> Plan:
            return space.plan(decisions, exact=exact, wide_levels=wide_levels)

        plain, cycles = space.uniform(FULL_LEVELS), space.cycles_in_uint8()
        requantizing = WIDE in plain.values()
        narrowing = goal.narrow_weights and space.most_saved_by_narrowing() >= _WORTH_NARROWING * cycles
        has_plenty = enough and self._level(plan(plain), finish, PLENTY_DB) >= PLENTY_DB
        if has_plenty and not narrowing and plain != space.uniform(WIDE):
            return plan(plain)
        space.measure(self._judge, goal.widening_weight, exact)
        wide_levels |= self._wide_levels(space, goal, finish, exact) if goal.narrow_weights else {}
        is_plain = enough and not requantizing and exact == Exact()
        best = plain if is_plain else self._cheapest(space.units, plan, finish, goal, strict=requantizing)
        if best is None:
            return None
        if not requantizing and space.can_be_repriced():
            closer = Repricing(best, lambda each: self._cycles(plan(each)), partial(self._passes, plan, finish, goal))
            best = closer.improve(partial(self._cheapest, space.units, plan, finish, goal))
        worthwhile = _WORTH_NARROWING * (cycles + cycles_of(best))
        if narrowing and space.most_saved_by_narrowing() >= worthwhile:
            narrow = self._cheapest(space.units, plan, finish, goal, strict=True, narrowing=True)
            best = narrow if narrow and cycles_of(best) - cycles_of(narrow) >= worthwhile else best
        return plan(self._with_cheap_accuracy(space, best, plan, finish, goal))

    def _with_cheap_accuracy(
        self, space: Space, best: Decisions, plan: Callable[[Decisions], Plan], finish: Finish, goal: Goal
    ) -> Decisions:
        before = self._level(plan(best), finish, goal.min_sqnr)
        if (
            self._level(plan(best), finish, PLENTY_DB) >= PLENTY_DB
            and self._errors(plan(best), finish).task_score is None
        ):
            return best
        cycles = self._cycles(plan(best))

        def is_cheap(decisions: Decisions) -> bool:
            return self._cycles(plan(decisions)) < (1 + _NEXT_TO_NO_TIME) * cycles

        better = with_cheap_accuracy(best, space.tail, is_cheap, _NEXT_TO_NO_TIME * cycles, self._rounds(goal))
        after = self._level(plan(better), finish, goal.min_sqnr)
        return better if after >= max(min(before, goal.min_sqnr), before - _SPARE_DB) else best

    def _with_fp32(self, space: Space, goal: Goal, finish: Finish) -> Plan:
        """For a target that 16 bits miss. fp32 may double the time, or take any time to mend a wrong result."""
        wide = space.uniform(WIDE)
        most = min(goal.min_sqnr, _MOST_FROM_FP32_DB)
        if self._level(space.plan(wide), finish, most) >= most:
            return space.plan(wide)
        units = space.beyond_16_bits(self._judge)
        attempts = [(most, space.cycles_in_uint8())]
        if self._level(space.plan(wide), finish, FLOOR_DB + _LITTLE_DB) < FLOOR_DB + _LITTLE_DB:
            attempts.append((min(goal.min_sqnr, _ABOVE_THE_FLOOR_DB), math.inf))
        for target, budget in attempts:
            nearer = replace(goal, min_sqnr=target, narrow_weights=False)
            found = self._cheapest(units, lambda each: space.plan(wide, exact=space.exact(each)), finish, nearer)
            if found is not None and cycles_of(found) <= budget:
                exact = space.exact(found)
                mixed = self._mix(space, nearer, finish, exact) if target == goal.min_sqnr else None
                return mixed or space.plan(wide, exact=exact)
        return space.plan(wide)

    def _search(self, space: Space, goal: Goal, finish: Finish, enough: bool = False) -> Plan:
        return self._mix(space, goal, finish, space.required, enough) or self._with_fp32(space, goal, finish)

    def _noisiest(self, plan: Plan) -> list[str]:
        """The source nodes whose formats in `plan` do the most harm."""
        ties = FormatGroups(self._graph, self._observed.distributions, "minmax", self._carried)
        planned = {tie: stored for name, tie in ties.of.items() if (stored := plan.tensors[name].format)}
        changes = [(tie.nodes[0], Change(dict.fromkeys(tie.nodes, stored))) for tie, stored in planned.items()]
        for name, layer in plan.layers.items():
            if given := layer.input.format:
                steps = [node for node, own in ties.names.items() if own == name]
                changes.append((steps[0], Change({}, dict.fromkeys(steps, given), weights_under(steps, layer))))
        noises = self._judge.sensitivities([change for _, change in changes])
        worst = sorted(zip(noises, changes), key=lambda pair: -pair[0])
        return list(dict.fromkeys(node.origin.source for _, (node, _) in worst))[:_NAMED_LAYERS]

    def _shortfall(self, plan: Plan, figure: AccuracyResult, goal: Goal, is_wrong: bool) -> str | None:
        finds_too_little = figure.task_score is not None and figure.task_score < average_precision.FLOOR
        if finds_too_little:
            missed = (
                f"The detections have an {average_precision.METRIC} of {figure.task_score:.3f} against the source's, "
                f"and the floor is {average_precision.FLOOR}."
            )
        elif figure.sqnr_db < min(goal.min_sqnr, WELL_ABOVE_THE_FLOOR_DB if EXTRAS in figure.worst.part else math.inf):
            missed = (
                f"The target of {goal.min_sqnr:g} dB is not reached: {figure.worst} has {figure.sqnr_db:.1f} dB"
                f"{' as a stream' * figure.streamed}."
            )
        else:
            return None
        nodes = ", ".join(f"'{name}'" for name in self._noisiest(plan)) or "that the model quantized"
        remedy = "Calibrate on more samples, use the slow --precision fp32, or lower --min-sqnr"
        return (
            f"{missed}{' The result is likely to be wrong.' * is_wrong} The most noise comes from the layers {nodes}. "
            f"{remedy if goal.precision == 'auto' else 'Try --precision auto'}."
        )

    def _final_errors(self, plan: Plan, finish: Finish | None = None) -> Errors:
        return self._judge.errors((finish or self._finish)(self._watched.counted, plan))

    def figure(self, plan: Plan, finish: Finish | None = None) -> AccuracyResult:
        return self._scale.figure(self._final_errors(plan, finish))

    def outcome(self, plan: Plan, figure: AccuracyResult, goal: Goal, method: str) -> Outcome:
        score = figure.task_score
        is_low = figure.pooled.sqnr_db < min(FLOOR_DB, goal.min_sqnr)
        is_low |= score is not None and score < average_precision.FLOOR
        # A deep quantized model amplifies one step of rounding, in its own runtime too. `verify` judges its layers.
        has_own_layers = any(node.is_a(ops.Weighted) and keeps_its_numbers(node) for node in self._graph.nodes)
        is_as_given = has_own_layers and not plan.layers and REQUANTIZED not in plan.per_channel.values()
        is_wrong = is_low and not is_as_given
        return Outcome(
            plan, figure, method, self._shortfall(plan, figure, goal, is_wrong), None, score, is_wrong, self.unvaried
        )

    def measured(self, plan: Plan, fixed: Any, goal: Goal) -> Outcome:
        return self.outcome(plan, self.figure(plan, partial(self._finish, fixed=fixed)), goal, goal.method)

    def _by_detections(self, goal: Goal, detecting: Detecting) -> Outcome | None:
        if (judge := (finder := self._finder()).judge(detecting)) is None:
            return None
        other = copy.copy(self)
        other._judge, other._scale, other._spaces, other._tried = judge, Scale(judge, self._watched.outputs), {}, {}
        other._packed = [*self._packed, *finder.joined]
        found = other.plan(replace(goal, narrow_weights=False, detecting=None))
        count = finder.count(self._finish(self._watched.counted, found.plan))
        found.plan.detector = count.kind if count.kind in KINDS else None
        return replace(found, accuracy=self.figure(found.plan), detections=count)

    def plan(self, goal: Goal) -> Outcome:
        if goal.detecting and (outcome := self._by_detections(goal, goal.detecting)):
            return outcome
        if (key := (goal.method, goal.precision, goal.requantize)) not in self._spaces:
            self._spaces[key] = self._space(goal)
        (space, method, errors), target = self._spaces[key], goal.min_sqnr
        if goal.precision != "auto":
            in_uint8 = goal.precision == "uint8"
            plan = space.plan(space.uniform(FULL_LEVELS if in_uint8 else WIDE), None if in_uint8 else goal.precision)
            return self.outcome(plan, self.figure(plan), goal, method)
        plan = self._search(space, goal, self._roughly, self._scale.sqnr(errors, target) >= target)
        final, promised = self._final_errors(plan), self._level(plan, self._roughly, target)
        # The last passes have cost accuracy. A little is made up for by aiming higher, and more by running them all.
        lost = promised - self._scale.sqnr(final, target)
        higher = replace(goal, min_sqnr=target + min(lost, _LITTLE_DB) + _SPARE_DB)
        for again, finish in ((higher, self._roughly), (goal, self._finish)):
            if self._scale.sqnr(final, target) < (target if promised >= target else promised - _LITTLE_DB):
                other = self._search(space, again, finish)
                tried = (plan, final), (other, self._final_errors(other))
                plan, final = max(tried, key=lambda each: self._scale.sqnr(each[1], target))
        return self.outcome(plan, self._scale.figure(final), goal, method)
