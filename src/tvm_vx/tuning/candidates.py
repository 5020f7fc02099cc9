"""One way to compile a model for an NPU, and finding the best known one in records."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tvm_vx import stages
from tvm_vx.ir.choices import STRUCTURAL, Decision
from tvm_vx.quantization.plan import Plan
from tvm_vx.quantization.stored.reading import parse_plan
from tvm_vx.runtime.driver import sdk
from tvm_vx.stages import Fixed, Imported, Planned, Prepared
from tvm_vx.tuning.keys import graph_key, model_key, plan_key
from tvm_vx.tuning.records import Record, Records

OF_A_LAYER = ("clamp", "deconv", "fc_kernel", "stride")
"""The choices that depend on little but their layer, and so serve other models."""
_OTHER_FORM = "The tuned precisions were made for another form of this model, and are left out. Tune again."


def _structural(choices: Fixed) -> dict[Decision, str]:
    return {decision: option for decision, option in choices.items() if decision[0] in STRUCTURAL}


@dataclass(frozen=True)
class Candidate:
    choices: Fixed = field(default_factory=dict)
    plan: Plan | None = None
    """None stands for the plan that `compile` finds by itself."""
    graph: str | None = None
    """The key of the graph that `plan` was made for."""

    def named(self) -> dict[str, str]:
        named = {json.dumps(decision): value for decision, value in sorted(self.choices.items())}
        return named | ({"plan": plan_key(self.plan)} if self.plan else {})

    @property
    def structure(self) -> dict[Decision, str]:
        return _structural(self.choices)


@dataclass(frozen=True)
class Tuned:
    """A model as its records ask for it."""

    planned: Planned
    choices: Fixed = field(default_factory=dict)
    is_known: bool = False
    """Whether they hold anything for it."""


def _decisions(named: Mapping[str, Any]) -> dict[Decision, str]:
    return {tuple(json.loads(key)): str(value) for key, value in named.items() if key != "plan"}


def current(records: Records, kind: str, imported: Imported, subject: str | None = None) -> list[Record]:
    """For this chip and, where there is an SDK to ask, this version of it."""
    found = records.of(kind, imported.target.chip.simulator_id, subject) if imported.target.chip else []
    installed = sdk.find() if found else None
    return [record for record in found if installed is None or record.details.get("sdk") == installed.version]


def known_layers(records: Records, imported: Imported, subject: str) -> dict[Decision, str]:
    """What won for layers of other models."""
    found = [record for record in current(records, "layer", imported) if record.details.get("model") != subject]
    return {key: value for record in found for key, value in _decisions(record.choices).items()}


def _latest(winners: list[Record]) -> Record | None:
    """A time from a board goes before an estimate."""
    return max(reversed(winners), key=lambda record: record.details.get("basis") == "npu", default=None)


def _for_like_models(records: Records, prepared: Prepared, planned: Planned) -> Record | None:
    """A model's key changes with its samples and its target. Choices that are all still open here serve it."""
    winners = [record for record in current(records, "model", planned.imported) if _decisions(record.choices)]
    open_here = {*prepared.choices, *stages.lower(stages.quantize(planned)).choices} if winners else set()
    return _latest([record for record in winners if open_here.issuperset(_decisions(record.choices))])


def _with_recorded_plan(planned: Planned, record: Record) -> Planned:
    saved = parse_plan(record.details["plan"])
    is_its_graph = record.details.get("graph") in (None, graph_key(planned.graph))
    if saved.plan.arrangement != planned.plan.arrangement or not is_its_graph:
        return replace(planned, notes=(*planned.notes, _OTHER_FORM))
    return replace(planned, plan=replace(saved.for_graph(planned.graph), structure=planned.plan.structure))


def _measured(planned: Planned, choices: Fixed) -> Planned:
    """The reported accuracy has to be that of what is shipped."""
    if not (planned.planner and planned.outcome):
        return planned
    return replace(planned, outcome=planned.planner.measured(planned.plan, choices, planned.imported.goal))


def tuned(records: Records, imported: Imported) -> Tuned:
    """With what won last for this model, or else with what won for equal layers of others."""
    prepared = stages.prepare(imported)
    planned = stages.plan(prepared)
    if not (current(records, "model", imported) or current(records, "layer", imported)):
        return Tuned(planned)
    subject = model_key(planned)
    own = _latest(current(records, "model", imported, subject))
    winner = own or _for_like_models(records, prepared, planned)
    choices = {} if own else known_layers(records, imported, subject)
    choices |= _decisions(winner.choices) if winner else {}
    if _structural(choices):
        planned = stages.plan(stages.prepare(imported, _structural(choices)))
    if own and own.details.get("plan"):
        planned = _with_recorded_plan(planned, own)
    elif winner and winner.details.get("plan"):
        planned = replace(planned, notes=(*planned.notes, _OTHER_FORM))
    return Tuned(_measured(planned, choices), choices, is_known=bool(winner or choices))
