"""Tuning a model for an NPU: each trial compiles it with other choices and asks the vendor's cycle model."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tvm_vx.calibrate.plan_file import parse_plan, plan_text
from tvm_vx.codegen.cycles import CycleModel
from tvm_vx.compiler import Compilation, Lowered
from tvm_vx.errors import SdkError
from tvm_vx.export.packaging import Packager
from tvm_vx.formats import sqnr_db
from tvm_vx.ir import ops
from tvm_vx.ir.choices import Decision
from tvm_vx.ir.plan import Plan
from tvm_vx.progress import progress
from tvm_vx.runtime import sdk
from tvm_vx.runtime.runner import Runner
from tvm_vx.target.costs import charged_cycles
from tvm_vx.tuning.keys import model_key, plan_key
from tvm_vx.tuning.records import FAILED, Record, Records

log = logging.getLogger(__name__)

_AGREEMENT_DB, _AGREEMENT_SLACK_DB = 25.0, 6.0
# What widening a tensor is taken to cost, relative to the planner's own estimate.
_WIDENING_WEIGHTS = (1.0, 0.25, 4.0, 0.06)
_CHECKED_WINNERS = 3
# Another plan sits closer to the accuracy target, and has to pay for that.
_WORTH_NEW_NUMBERS = 0.97


@dataclass(frozen=True)
class Candidate:
    choices: Mapping[Decision, str] = field(default_factory=dict)
    plan: Plan | None = None
    """None stands for the plan that `compile` finds by itself."""

    def named(self) -> dict[str, str]:
        named = {json.dumps(decision): value for decision, value in sorted(self.choices.items())}
        return named | ({"plan": plan_key(self.plan)} if self.plan else {})


def _decisions(named: Mapping[str, Any]) -> dict[Decision, str]:
    return {tuple(json.loads(key)): str(value) for key, value in named.items() if key != "plan"}


def _current(records: Records, kind: str, compilation: Compilation, subject: str | None = None) -> list[Record]:
    """For this chip and, where there is an SDK to ask, this version of it."""
    assert compilation.target.chip is not None
    installed, found = sdk.find(), records.of(kind, compilation.target.chip.simulator_id, subject)
    return [record for record in found if installed is None or record.details.get("sdk") == installed.version]


def _known_layers(records: Records, compilation: Compilation) -> Candidate:
    """What won for layers of other models."""
    subject = model_key(compilation)
    found = [record for record in _current(records, "layer", compilation) if record.details.get("model") != subject]
    return Candidate({key: value for record in found for key, value in _decisions(record.choices).items()})


def is_tuned(records: Records, compilation: Compilation) -> bool:
    return bool(compilation.target.chip and _current(records, "model", compilation, model_key(compilation)))


def tuned_candidate(records: Records, compilation: Compilation) -> Candidate:
    """What won for this model, or else what won for equal layers of others."""
    if not (_current(records, "model", compilation) or _current(records, "layer", compilation)):
        return Candidate()
    if winners := _current(records, "model", compilation, model_key(compilation)):
        best = min(winners, key=lambda record: record.cost)
        return Candidate(
            _decisions(best.choices), parse_plan(best.details["plan"]) if best.details.get("plan") else None
        )
    return _known_layers(records, compilation)


@dataclass(frozen=True)
class Cost:
    charged: float
    cycles: int


class NpuTuner:
    def __init__(self, compilation: Compilation, records: Records, model: CycleModel) -> None:
        assert compilation.target.chip is not None
        self._compilation, self._records, self._model = compilation, records, model
        self._machine, self._sdk = compilation.target.chip.simulator_id, sdk.require().version
        self._subject = model_key(compilation)
        self._quantized: tuple[Plan, Any] | None = None
        trials = _current(records, "trial", compilation, self._subject)
        self._costs = {json.dumps(each.choices): Cost(each.cost, each.details["cycles"]) for each in trials}
        self.resumed = len(self._costs)
        self._offers = self._lowered(Candidate()).choices.offers
        self._improvements: list[tuple[Candidate, Cost]] = []

    def _lowered(self, candidate: Candidate) -> Lowered:
        plan = candidate.plan or self._compilation.plan
        if self._quantized is None or self._quantized[0] is not plan:
            self._quantized = plan, self._compilation.quantized(plan)
        return self._compilation.lowered(self._quantized[1], candidate.choices)

    def _record(self, kind: str, subject: str, candidate: Candidate, cost: Cost, **details: Any) -> None:
        offers = {json.dumps(key): self._offers[key].options for key in candidate.choices if key in self._offers}
        record = Record(
            kind,
            self._machine,
            subject,
            candidate.named(),
            cost.charged,
            {"sdk": self._sdk, "cycles": cost.cycles, **details},
        )
        self._records.add(record, offers)

    def _cost(self, candidate: Candidate) -> Cost:
        if (key := json.dumps(candidate.named())) not in self._costs:
            lowered = self._lowered(candidate)
            runs = Counter(node.name for node in lowered.partitioned.main.nodes if node.is_a(ops.RegionCall))
            try:
                blocks = [
                    block
                    for name, graph in lowered.npu_graphs.items()
                    for block in self._model.blocks(graph, name) * runs[name]
                ]
                self._costs[key] = Cost(
                    charged_cycles(blocks) + FAILED / 100 * len(lowered.partitioned.fallbacks),
                    sum(block.cycles for block in blocks),
                )
            except SdkError as error:
                if not self._improvements:
                    raise
                log.warning("A candidate is dropped. %s", error)
                self._costs[key] = Cost(FAILED, 0)
            self._record("trial", self._subject, candidate, self._costs[key])
        return self._costs[key]

    def _candidates(self) -> Iterator[Candidate]:
        """One change at a time to the best so far: precision first, then the layers, heaviest first."""
        yield Candidate()
        known = _known_layers(self._records, self._compilation).choices
        yield Candidate(
            {key: value for key, value in known.items() if key in self._offers and value in self._offers[key].options}
        )
        planner, goal = self._compilation.planner, self._compilation.goal
        for weight in _WIDENING_WEIGHTS if planner and goal.precision == "auto" else ():
            assert planner is not None
            outcome = planner.plan(replace(goal, widening_weight=weight, rounds=12))
            if not outcome.shortfall and outcome.plan != self._compilation.plan:
                yield replace(self._improvements[-1][0], plan=outcome.plan)
        self._offers = self._lowered(self._improvements[-1][0]).choices.offers
        changes = [
            (offer.weight / (1 + rank), decision, option)
            for decision, offer in self._offers.items()
            for rank, option in enumerate(each for each in offer.options if each != offer.chosen)
        ]
        for _, decision, option in sorted(changes, key=lambda change: -change[0]):
            best = self._improvements[-1][0]
            yield replace(best, choices={**best.choices, decision: option})

    def _search(self, trials: int) -> Iterator[None]:
        tried = set()
        for candidate in self._candidates():
            if (key := json.dumps(candidate.named())) in tried:
                continue
            tried.add(key)
            cost = self._cost(candidate)
            best = self._improvements[-1][1] if self._improvements else None
            changes_numbers = self._improvements and candidate.plan is not self._improvements[-1][0].plan
            share = _WORTH_NEW_NUMBERS if changes_numbers else 1
            if best is None or (cost.charged < share * best.charged and cost.cycles <= self._improvements[0][1].cycles):
                self._improvements.append((candidate, cost))
            yield
            if len(tried) >= trials:
                return

    def _agreement(self, candidate: Candidate) -> float:
        """How close the simulator comes to the twin, on one sample."""
        compilation = self._compilation
        package = Packager(compilation, self._lowered(candidate), {}).package(candidate.plan or compilation.plan)
        with Runner(package) as twin, Runner(package, "sim") as simulator:
            sample = compilation.planner.samples[0] if compilation.planner else twin.filled("random")
            expected, got = twin.step(sample), simulator.step(sample)
        return min(sqnr_db(port.real(expected[port.name]), port.real(got[port.name])) for port in package.outputs)

    def _is_right(self, candidate: Candidate) -> bool:
        try:
            found = self._agreement(candidate)
            # Some models amplify a last-bit difference; the default shows how much.
            return found >= _AGREEMENT_DB or found >= self._agreement(Candidate()) - _AGREEMENT_SLACK_DB
        except SdkError as error:
            log.warning("A candidate is dropped. %s", error)
            return False

    def tune(self, trials: int) -> dict[str, Any]:
        """`trials` includes those that the records hold already."""
        for _ in progress(self._search(trials), "Tuning for the NPU", trials):
            pass
        default, *better = self._improvements
        recorded = [record.choices for record in _current(self._records, "model", self._compilation, self._subject)]
        checked = (
            each for each in better[::-1][:_CHECKED_WINNERS] if each[0].named() in recorded or self._is_right(each[0])
        )
        winner, cost = next(checked, default)
        if winner.named() not in recorded:
            self._record("model", self._subject, winner, cost, plan=winner.plan and plan_text(winner.plan))
            for decision, option in winner.choices.items():
                self._record("layer", decision[1], Candidate({decision: option}), cost, model=self._subject)
        return {
            "trials": len(self._costs) - self.resumed,
            "resumed": self.resumed,
            "default_cycles": default[1].cycles,
            "tuned_cycles": cost.cycles,
            "choices": [[*decision, option] for decision, option in winner.choices.items()],
        }
