"""Try each driver fault on each simulated chip, without its rule and with it, and print a Markdown table.

present         wrong, crashed, hung or logged a failure without the rule, and right with it
absent          right both ways
rule fails      not right even with the rule
not reached     on this chip the case never makes the calls that the rule avoids

Exits with 1 if a rule fails, or if a fault is present on a chip where faults.toml does not apply its rule.
"""

import argparse
import math
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from unittest import mock

from scripts.boards.fault_cases import CASES, Case, GraphCase, ModelCase, RawGraph, SettingCase
from scripts.common.onnx_graphs import Net
from scripts.common.reporting import print_header, print_row
from scripts.common.trial import Trial, shared_driver, worst_db
from tvm_vx.codegen.npu import worker
from tvm_vx.errors import InputError, SdkError, VxError, choices_hint, first_line
from tvm_vx.formats import FP32
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.driver.process import Driver
from tvm_vx.target import Chip, Target, chips, find_chip
from tvm_vx.target.faults import faults

_HANG_SECONDS = 180
Run = Callable[[], float]
"""Gives the worst output's signal to noise ratio, in dB."""


class Finding(StrEnum):
    """Of a fault's cases, the one whose finding stands first here speaks for all."""

    RULE_FAILS = "rule fails"
    PRESENT = "present"
    ABSENT = "absent"
    NOT_REACHED = "not reached"


@dataclass(frozen=True)
class _ChipWithRule(Chip):
    """Follows a rule that `faults.toml` may not give it, so that the control shows whether the rule would help."""

    added_fault: str = ""

    def has_fault(self, name: str) -> bool:
        return name == self.added_fault or super().has_fault(name)


def _trial(case: ModelCase, chip: Chip, folder: Path) -> Trial:
    net = Net()
    path = net.save(case.make(net), folder / "model.onnx")
    samples = {name: values * case.scale for name, values in net.samples(2).items()}
    options = {"precision": case.precision, "calibration": samples, "calibration_method": "minmax"}
    return Trial(path, samples, Target(chip), options)


def _model_runs(case: ModelCase, fault: str, chip: Chip, folder: Path) -> tuple[Run, Run] | None:
    chip = replace(chip, ignored_faults=frozenset({fault, *case.hidden_by}))
    bypass = _trial(case, chip, folder)
    control = _trial(case, _ChipWithRule(**vars(chip), added_fault=fault), folder)
    calls = [[*map(worker.serialize, each.lowered.npu_graphs.values())] for each in (bypass, control)]
    if bypass.fallbacks or calls[0] == calls[1]:
        return None
    expected = control.expected()

    def decibels(trial: Trial) -> float:
        """The driver's software path counts as a failure: it is very slow, and some boards lack it."""
        found = worst_db(expected, trial.simulated())
        return -math.inf if trial.uses_software else found

    return lambda: decibels(bypass), lambda: decibels(control)


def _worker_library(header_edit: tuple[str, str] | None = None) -> Path:
    sources = dict(worker.sources())
    if header_edit:
        header = sources["vx_region.h"].decode()
        assert header.count(header_edit[0]) == 1, f"vx_region.h has to hold '{header_edit[0]}' once"
        sources["vx_region.h"] = header.replace(*header_edit).encode()
    return sdk.require().library(sources)


def _raw_db(raw: RawGraph, driver: Driver, library: Path) -> float:
    graph = raw.graph
    handle = driver.open("reproducer", library, "vx_build", worker.serialize(graph).encode(), graph.weights()[0])
    results = driver.run(handle, raw.inputs, [(each.shape, each.dtype) for each in graph.outputs])
    driver.close(handle)
    return worst_db(raw.expected, [(each.format or FP32).decode(codes) for each, codes in zip(graph.outputs, results)])


def _graph_db(case: GraphCase, chip: Chip, with_rule: bool) -> float:
    case.make(raw := RawGraph(), with_rule)
    return _raw_db(raw, shared_driver(chip.simulator_id), _worker_library())


def _setting_db(case: SettingCase, chip: Chip, with_rule: bool) -> float:
    """In a process of its own, because the driver reads its settings once."""
    case.make(raw := RawGraph())
    library = _worker_library(None if with_rule else case.header_edit)
    no_settings = {name: value for name, value in os.environ.items() if not name.startswith("VIV_VX_")}
    with mock.patch.dict(os.environ, {**no_settings, **case.environment}, clear=True):
        driver = Driver(sdk.require(), chip.simulator_id)
    with driver:
        return min(_raw_db(raw, driver, library) for _ in range(case.repeats))


def _runs(case: Case, fault: str, chip: Chip, folder: Path) -> tuple[Run, Run] | None:
    """Without the rule and with it, or None if the rule changes nothing that the NPU runs."""
    if isinstance(case, ModelCase):
        return _model_runs(case, fault, chip, folder)
    if isinstance(case, GraphCase):
        return lambda: _graph_db(case, chip, with_rule=False), lambda: _graph_db(case, chip, with_rule=True)
    return lambda: _setting_db(case, chip, with_rule=False), lambda: _setting_db(case, chip, with_rule=True)


def _measure(run: Run) -> tuple[float, str]:
    """The decibels, and the result in words."""
    try:
        decibels = run()
    except RuntimeError as error:  # TVM's virtual machine keeps the text of an SdkError, but not its type.
        _, is_the_drivers, what = first_line(error).partition(": the driver ")
        if not is_the_drivers:
            raise
        return -math.inf, f"the driver {what.rstrip('.')}"
    return decibels, f"{decibels:.1f} dB"


def _try_case(case: Case, fault: str, chip: Chip) -> Finding:
    with tempfile.TemporaryDirectory(prefix="vxc-survey-") as folder:
        if not (runs := _runs(case, fault, chip, Path(folder))):
            return Finding.NOT_REACHED
        # In this order, or a tensor that the driver leaves unwritten could hold the control's right values.
        (bypass_db, bypass), (control_db, control) = map(_measure, runs)
        if control_db < case.floor_db:
            # An earlier fault may have damaged the shared process.
            shared_driver(chip.simulator_id).stop()
            control_db, control = _measure(runs[1])
    print(f"{chip.name} {fault}: {bypass}; with the rule, {control}", file=sys.stderr)
    if control_db < case.floor_db:
        return Finding.RULE_FAILS
    return Finding.PRESENT if bypass_db < case.floor_db else Finding.ABSENT


def try_fault(fault: str, chip: Chip) -> Finding:
    return min((_try_case(case, fault, chip) for case in CASES[fault]), key=list(Finding).index)


def _survey_chip(chip: Chip, names: Sequence[str]) -> dict[str, Finding]:
    # Otherwise a chip that the simulator does not know would seem to have every fault.
    if not worker.runs_a_tiny_graph(sdk.require(), chip.simulator_id):
        raise SdkError(f"The simulator gets a ReLU wrong on {chip.name}, so it cannot be surveyed.")
    findings = {name: try_fault(name, chip) for name in names if name in CASES}
    shared_driver(chip.simulator_id).stop()
    return findings


def _problem(fault: str, chip: Chip, finding: Finding) -> str | None:
    if finding == Finding.RULE_FAILS:
        return f"`{fault}`: the rule fails on `{chip.name}`."
    if finding == Finding.PRESENT and not chip.has_fault(fault):
        return f"`{fault}` is present on `{chip.name}`, where faults.toml does not apply its rule."
    return None


def survey(names: Sequence[str], surveyed: Sequence[Chip]) -> int:
    if unknown := next((name for name in names if name not in faults()), None):
        raise InputError(f"'{unknown}' is not a known fault. {choices_hint(unknown, faults())}")
    findings = {chip: _survey_chip(chip, names) for chip in surveyed}
    print(f"SDK {sdk.require().version}\n")
    print_header(["Fault", *(chip.name for chip in findings)])
    for name in names:
        print_row(name, *(found.get(name, "no reproducer") for found in findings.values()))
    problems = [
        text for chip, found in findings.items() for name in found if (text := _problem(name, chip, found[name]))
    ]
    print("", *(f"- {text}" for text in problems), sep="\n")
    return int(bool(problems))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help="by default, all")
    parser.add_argument("--chips", nargs="+", default=[*chips()], metavar="CHIP", help="names or simulator ids")
    arguments = parser.parse_args()
    # --chips takes every word after it, and no fault has the name of a chip.
    names = arguments.faults + [word for word in arguments.chips if word in faults()]
    os.environ.setdefault("TVM_VX_DRIVER_TIMEOUT", str(_HANG_SECONDS))
    try:
        return survey(names or [*faults()], [find_chip(word) for word in arguments.chips if word not in faults()])
    except VxError as error:
        print(error, file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
