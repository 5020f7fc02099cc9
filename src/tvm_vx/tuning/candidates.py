"""One way to compile a model for an NPU, and finding the best known one in records."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tvm_vx.ir.choices import STRUCTURAL, Decision
from tvm_vx.quantization.plan import Plan
from tvm_vx.quantization.stored.plan_file import parse_plan
from tvm_vx.quantization.stored.upgrade import upgraded
from tvm_vx.runtime.driver import sdk
from tvm_vx.stages import Compilation
from tvm_vx.tuning.keys import graph_key, model_key, plan_key
from tvm_vx.tuning.records import Record, Records

OF_A_LAYER = ("deconv", "fc_kernel", "stride")
"""The choices that depend on little but their layer, and so serve other models."""


@dataclass(frozen=True)
class Candidate:
    choices: Mapping[Decision, str] = field(default_factory=dict)
    plan: Plan | None = None
    """None stands for the plan that `compile` finds by itself."""
    graph: str | None = None
    """The key of the graph that `plan` was made for. The first records lack it."""

    def named(self) -> dict[str, str]:
        named = {json.dumps(decision): value for decision, value in sorted(self.choices.items())}
        return named | ({"plan": plan_key(self.plan)} if self.plan else {})

    @property
    def structure(self) -> dict[Decision, str]:
        return {decision: option for decision, option in self.choices.items() if decision[0] in STRUCTURAL}


def _decisions(named: Mapping[str, Any]) -> dict[Decision, str]:
    return {tuple(json.loads(key)): str(value) for key, value in named.items() if key != "plan"}


def current(records: Records, kind: str, compilation: Compilation, subject: str | None = None) -> list[Record]:
    """For this chip and, where there is an SDK to ask, this version of it."""
    assert compilation.target.chip is not None
    found = records.of(kind, compilation.target.chip.simulator_id, subject)
    installed = sdk.find() if found else None
    return [record for record in found if installed is None or record.details.get("sdk") == installed.version]


def known_layers(records: Records, compilation: Compilation) -> Candidate:
    """What won for layers of other models."""
    subject = model_key(compilation)
    found = [record for record in current(records, "layer", compilation) if record.details.get("model") != subject]
    return Candidate({key: value for record in found for key, value in _decisions(record.choices).items()})


def is_tuned(records: Records, compilation: Compilation) -> bool:
    return bool(compilation.target.chip and current(records, "model", compilation, model_key(compilation)))


def tuned_candidate(records: Records, compilation: Compilation) -> Candidate:
    """What won last for this model, or else what won for equal layers of others."""
    if not (current(records, "model", compilation) or current(records, "layer", compilation)):
        return Candidate()
    if winners := current(records, "model", compilation, model_key(compilation)):
        # A time from a board goes before an estimate.
        last = max(reversed(winners), key=lambda record: record.details.get("basis") == "npu")
        plan = parse_plan(last.details["plan"]) if last.details.get("plan") else None
        return Candidate(_decisions(last.choices), plan, last.details.get("graph"))
    return known_layers(records, compilation)


def applied(records: Records, compilation: Compilation) -> tuple[Compilation, Plan, Mapping[Decision, str]]:
    """The compilation, the plan and the choices that the records ask for, with the accuracy measured on those."""
    tuned = tuned_candidate(records, compilation) if compilation.target.chip else Candidate()
    if tuned.structure:
        compilation = compilation.restructured(tuned.structure)
    plan = compilation.plan
    if tuned.plan and tuned.plan.arrangement == plan.arrangement and tuned.graph in (None, graph_key(compilation)):
        plan = upgraded(tuned.plan, compilation.real_graph)
    elif tuned.plan:
        compilation.note("The tuned precisions were made for another form of this model, and are left out. Tune again.")
    if tuned.plan or tuned.choices:
        compilation.measure_again(plan, tuned.choices)
    return compilation, plan, tuned.choices
