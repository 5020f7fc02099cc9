"""Tuning a model for an NPU. MetaSchedule's task scheduler builds it with other choices, and has each one costed."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tvm.s_tir import meta_schedule as ms

from tvm_vx import stages
from tvm_vx.errors import InputError, SdkError, VxError
from tvm_vx.export.packaging import package_of
from tvm_vx.formats import sqnr_db
from tvm_vx.ir.choices import FOLDS, STRUCTURAL, Decision, OpenChoice
from tvm_vx.quantization.stored.writing import plan_text
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.rpc import LostError
from tvm_vx.runtime.runner import Runner
from tvm_vx.stages import Imported, Lowered, Planned, Prepared, Quantized
from tvm_vx.tuning import meta
from tvm_vx.tuning.candidates import OF_A_LAYER, Candidate, current, known_layers
from tvm_vx.tuning.cost_model import Change, ChangeModel
from tvm_vx.tuning.keys import graph_key, model_key
from tvm_vx.tuning.meters import Cost, Meter
from tvm_vx.tuning.records import FAILED, Record, Records, choosing

log = logging.getLogger(__name__)

_AGREEMENT_DB, _AGREEMENT_SLACK_DB = 25.0, 6.0
_OTHER_GOALS: tuple[dict[str, Any], ...] = ({"is_thorough": True}, {"precision": "uint8"}, {"precision": "int16"})
_CHECKED_WINNERS = 3
# Each holds all that calibration observed.
_KEPT_FORMS = 4
# Another plan sits closer to the accuracy target, and has to pay for that.
_WORTH_NEW_NUMBERS = 0.03


def _key(candidate: Candidate) -> str:
    return json.dumps(candidate.named())


class NpuTuner:
    def __init__(self, imported: Imported, records: Records, meter: Meter) -> None:
        assert imported.target.chip is not None
        self._imported, self._records, self._meter = imported, records, meter
        self._machine, self._sdk = imported.target.chip.simulator_id, sdk.require().version
        self._forms: dict[str, tuple[Prepared, Planned]] = {}
        self._quantized: Quantized | None = None
        self._usual_form = self._form(Candidate())
        self._subject = model_key(self._usual_form)
        trials = current(records, "trial", imported, self._subject)
        self._costs = {
            json.dumps(each.choices): Cost(**each.details["cost"])
            for each in trials
            if each.details.get("meter") == meter.name
        }
        self._resumed, self._lost, self._seen = len(self._costs), 0, set[str]()
        self._offers: dict[Decision, OpenChoice] = {}
        self._improvements: list[tuple[Candidate, Cost]] = []
        self._usual = {decision: offer.chosen for decision, offer in self._offers_of(Candidate()).items()}
        self._exhausted, self._winner, self._model = False, Candidate(), ChangeModel()
        self._workload, self._name = choosing(self._subject, {}, {}).mod, imported.model.path.name
        self._context = meta.choosing_context(self._workload, self._name)

    def _stages(self, candidate: Candidate) -> tuple[Prepared, Planned]:
        if (key := json.dumps(sorted(candidate.structure.items()))) not in self._forms:
            if len(self._forms) > _KEPT_FORMS:
                del self._forms[[*self._forms][1]]  # The first is the usual one.
            prepared = stages.prepare(self._imported, candidate.structure)
            self._forms[key] = prepared, stages.plan(prepared)
        return self._forms[key]

    def _form(self, candidate: Candidate) -> Planned:
        """With the candidate's structure, and the plan that `compile` finds for that."""
        return self._stages(candidate)[1]

    def _trial(self, candidate: Candidate) -> Lowered:
        form = self._form(candidate)
        plan = candidate.plan or form.plan
        if self._quantized is None or self._quantized.planned.plan is not plan:
            self._quantized = stages.quantize(replace(form, plan=plan))
        return stages.lower(self._quantized, candidate.choices)

    def _offers_of(self, candidate: Candidate) -> dict[Decision, OpenChoice]:
        found = {**self._stages(candidate)[0].choices, **self._trial(candidate).choices}
        self._offers |= found
        return found

    def _options(self, candidate: Candidate) -> dict[str, Sequence[str]]:
        return {json.dumps(key): self._offers[key].options for key in candidate.choices}

    def _record(self, kind: str, subject: str, candidate: Candidate, cost: Cost, **details: Any) -> None:
        details |= {"sdk": self._sdk, "cycles": cost.cycles, "meter": self._meter.name, "cost": asdict(cost)}
        record = Record(kind, self._machine, subject, candidate.named(), min(cost.ms / 1000, FAILED), details)
        self._records.add(record, self._options(candidate))

    @property
    def _best(self) -> Candidate:
        return self._improvements[-1][0] if self._improvements else Candidate()

    def _is_accurate(self, form: Planned) -> bool:
        """Whether another form of the graph reaches the target, or is as near to it as the usual one."""
        ours, usual = form.outcome, self._usual_form.outcome
        return not (ours and usual and ours.shortfall and ours.accuracy.sqnr_db < usual.accuracy.sqnr_db)

    def _schedule(self, candidate: Candidate) -> Any:
        return meta.keyed(choosing(self._subject, candidate.named(), self._options(candidate)), _key(candidate))

    def _changed(self, decision: Decision, option: str) -> Candidate:
        choices = {**self._best.choices, decision: option}
        return replace(self._best, choices={key: to for key, to in choices.items() if to != self._usual.get(key)})

    def _changes(self, is_open: Callable[[str], bool]) -> Iterator[Candidate]:
        """One change at a time to the best so far, in the cost model's order."""
        changes = {
            (decision, option): Change.of(decision[0], offer, option)
            for decision, offer in self._offers_of(self._best).items()
            for option in offer.options
            if is_open(decision[0]) and option != offer.chosen
        }
        waiting = {}
        for change, expected in changes.items():
            self._model.expect(_key(alone := self._changed(*change)), expected)
            waiting[change] = meta.candidate(self._schedule(alone))
        while waiting:
            change = [*waiting][int(self._model.predict(self._context, [*waiting.values()]).argmax())]
            del waiting[change]
            self._model.expect(_key(candidate := self._changed(*change)), changes[change])
            if self._is_accurate(self._form(candidate)):
                yield candidate

    def _candidates(self) -> Iterator[Candidate | None]:
        """None ends a batch, where what follows depends on its results."""
        while not self._improvements:
            yield from (Candidate(), None)
        known, offers = known_layers(self._records, self._imported, self._subject), self._offers
        yield Candidate({key: value for key, value in known.items() if key in offers and value in offers[key].options})
        if self._imported.options.quantization is None:  # A saved plan fixes the graph.
            yield from self._changes(lambda knob: knob in STRUCTURAL and knob not in FOLDS)
        yield None
        form = self._form(self._best)
        for change in _OTHER_GOALS if form.planner and self._imported.goal.precision == "auto" else ():
            assert form.planner is not None and form.outcome is not None
            if form.outcome.scores:  # Its precision has been searched by its task.
                break
            outcome = form.planner.plan(replace(self._imported.goal, **change))
            if not outcome.shortfall and outcome.plan != form.plan:
                yield replace(self._best, plan=outcome.plan, graph=graph_key(form.graph))
        yield None
        # Until no single change gains: choices act on each other, and a batch keeps only its best.
        while True:
            before = len(self._improvements)
            yield from self._changes(lambda knob: knob not in STRUCTURAL)
            yield None
            if len(self._improvements) == before:
                break
        # Last, because each is calibrated anew. Another plan names the tensors of the graph as it is.
        if self._imported.options.quantization is None and self._best.plan is None:
            yield from self._changes(lambda knob: knob in FOLDS)

    def _judge(self, candidate: Candidate, cost: Cost) -> None:
        # Here, so that a resumed search learns what the first one did, and goes the same way.
        result = ms.runner.RunnerResult([cost.ms / 1000], None)
        self._model.update(self._context, [meta.candidate(self._schedule(candidate))], [result])
        if self._improvements:
            best, old = self._improvements[-1]
            new_numbers = candidate.plan is not best.plan or candidate.structure != best.structure
            gain = max(self._meter.least_gain, _WORTH_NEW_NUMBERS * new_numbers)
            if cost.ms >= (1 - gain) * old.ms or not cost.is_safely_below(old):
                return
        self._improvements.append((candidate, cost))

    def _note(self, candidate: Candidate, result: Cost | VxError) -> None:
        if isinstance(result, LostError):
            log.warning("A trial was lost. %s", result)
            self._lost += 1
            return
        if isinstance(result, VxError):
            if not self._improvements:
                raise result
            log.warning("A candidate is dropped. %s", result)
        cost = self._costs[_key(candidate)] = result if isinstance(result, Cost) else Cost(1000 * FAILED)
        self._record("trial", self._subject, candidate, cost)
        self._judge(candidate, cost)

    def _next(self, candidates: Iterator[Candidate | None], count: int) -> list[Candidate]:
        """Those that the records hold are judged on the way."""
        batch: list[Candidate] = []
        for candidate in candidates:
            if candidate is None:
                if batch:
                    return batch
            elif (key := _key(candidate)) in self._costs:
                if key not in self._seen:
                    self._seen.add(key)
                    self._judge(candidate, self._costs[key])
            elif count == 0:
                return batch
            elif key not in self._seen or not self._improvements:
                self._seen.add(key)
                batch.append(candidate)
                if len(batch) == count:
                    return batch
        self._exhausted = True
        return batch

    def _search(self, budget: int) -> None:
        candidates, session = self._candidates(), meta.Session("Tuning for the NPU", budget)
        proposed: dict[str, Candidate] = {}
        built: dict[str, tuple[Candidate, Lowered]] = {}

        def propose(count: int) -> list[Any]:
            batch = self._next(candidates, min(count, self._meter.batch()))
            proposed.update({_key(candidate): candidate for candidate in batch})
            return [self._schedule(candidate) for candidate in batch]

        def build(module: Any) -> Any:
            candidate = proposed[meta.key_of(module)]
            try:
                built[path := str(Path(tempfile.mkdtemp(dir=scratch)) / "model")] = candidate, self._trial(candidate)
            except InputError as error:
                self._note(candidate, error)
                return ms.builder.BuilderResult(None, str(error))
            return ms.builder.BuilderResult(path, None)

        def run(inputs: Sequence[Any]) -> list[Any]:
            batch = [built.pop(str(each.artifact_path)) for each in inputs]
            results = self._meter.costs([trial for _, trial in batch])
            for (candidate, _), result in zip(batch, results):
                self._note(candidate, result)
            return [
                meta.finished(each.ms / 1000) if isinstance(each, Cost) else meta.finished(None, str(each))
                for each in results
            ]

        if budget > 0:
            with tempfile.TemporaryDirectory(prefix="vxc-") as scratch:
                task = meta.choosing_context(self._workload, self._name, session.strategy(propose, budget))
                session.tune([(task, 1)], build, run, lambda *_: None)
        if len(self._seen) < len(self._costs):
            self._next(candidates, 0)

    def _agreement(self, candidate: Candidate) -> float:
        """How close the simulator comes to the twin, on one sample."""
        package, planner = package_of(self._trial(candidate)), self._usual_form.planner
        with Runner(package, checks=False) as twin, Runner(package, "sim", checks=False) as simulator:
            sample = planner.samples[0] if planner else twin.filled("random")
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

    def winner(self) -> Lowered:
        return self._trial(self._winner)

    def tune(self, trials: int) -> dict[str, Any]:
        """`trials` includes those that the records hold already."""
        self._search(max(trials - self._resumed, 0))
        if not self._improvements:
            raise SdkError("No trial could be measured; the messages above say why. Check the servers.")
        default, *better = self._improvements
        recorded = [record.choices for record in current(self._records, "model", self._imported, self._subject)]
        checked = (
            each for each in better[::-1][:_CHECKED_WINNERS] if each[0].named() in recorded or self._is_right(each[0])
        )
        winner, cost = next(checked, default)
        self._winner = winner
        if [winner.named()] != recorded[-1:]:
            details = {
                "plan": winner.plan and plan_text(replace(self._form(winner), plan=winner.plan).stored_plan),
                "graph": winner.graph,
                "basis": cost.basis,
            }
            self._record("model", self._subject, winner, cost, **details)
            for decision, option in winner.choices.items():
                if decision[0] in OF_A_LAYER:
                    self._record("layer", decision[1], Candidate({decision: option}), cost, model=self._subject)
        changes = [
            {
                "layer": self._offers[key].example.origin.source,
                "choice": key[0],
                "from": self._usual.get(key),
                "to": option,
            }
            for key, option in winner.choices.items()
        ]
        return {
            "trials": len(self._costs) - self._resumed,
            "lost": self._lost,
            "resumed": self._resumed,
            "exhausted": self._exhausted,
            "basis": cost.basis,
            "default_ms": default[1].ms,
            "tuned_ms": cost.ms,
            "default_cycles": default[1].cycles,
            "tuned_cycles": cost.cycles,
            "choices": [[*decision, option] for decision, option in winner.choices.items()],
            "changes": changes
            + [{"layer": "all", "choice": "precision", "from": None, "to": "another plan"}] * bool(winner.plan),
        }
