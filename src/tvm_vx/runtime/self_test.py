"""The self-test: a stored input, what it should give, and a report of what it gave on this machine."""

from __future__ import annotations

import json
import platform
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvm_vx.errors import InputError, SdkError
from tvm_vx.files import PathLike
from tvm_vx.formats import Array
from tvm_vx.package.archive import SELF_TEST, Package
from tvm_vx.runtime import exported_files
from tvm_vx.runtime.driver import board, precompiled, sdk
from tvm_vx.runtime.driver.nbg import Header
from tvm_vx.runtime.driver.process import Driver
from tvm_vx.runtime.runner import Runner
from tvm_vx.runtime.tflite_backends import VENDORS, libraries_for

FORMAT_VERSION = 1
STAND_IN = "a stand-in, since the simulator cannot run this chip's own NBG"
_TIMED_RUNS, _TIMED_SECONDS = 10, 1.0


@dataclass
class SelfTest:
    lines: dict[str, str] = field(default_factory=dict)
    """The report, by the label of each line."""
    passed: bool = False
    times_ms: list[float] = field(default_factory=list)
    error: SdkError | None = None
    """What kept the model from running."""

    def __str__(self) -> str:
        return "\n".join(["tvm-vx self-test", *(f"{label + ':':<11}{text}" for label, text in self.lines.items())])


def stored_test(package: Package) -> dict[str, Any]:
    if SELF_TEST not in package.files:
        raise InputError("The package has no self-test. Compile the model again, on a machine that can run its twin.")
    record: dict[str, Any] = json.loads(package.files[SELF_TEST])
    if record["format_version"] != FORMAT_VERSION:
        raise InputError(f"The self-test has format version {record['format_version']!r}. Upgrade tvm-vx.")
    return record


def sample_of(package: Package, patterns: Mapping[str, Any]) -> dict[str, Array]:
    """Each input is its stored values, repeated to fill it."""
    ports = (port for port in package.inputs if port.name in patterns)
    return {port.name: np.resize(np.array(patterns[port.name], port.dtype), port.shape) for port in ports}


def observed(runner: Runner, check: Mapping[str, Any]) -> Array:
    """The values of the latest run that a check looks at. Those of a region are codes."""
    if "region" not in check:
        values = runner.package.all_outputs[check["output"]].from_stored(np.asarray(runner.results[check["output"]]))
    else:
        assert runner.regions
        values = runner.regions.latest[check["region"]][check["output"]]
    return np.ravel(values)[:: check["stride"]].astype(np.float64)


def distance(expected: Array, got: Array) -> float:
    """The root of the mean squared difference, wherever a finite number is expected."""
    finite = np.isfinite(expected)
    differences = np.nan_to_num(got[finite] - expected[finite], nan=np.inf, posinf=np.inf, neginf=np.inf)
    return float(np.sqrt(np.mean(differences**2))) if finite.any() else 0.0


def _verdict(runner: Runner, record: Mapping[str, Any]) -> tuple[bool, str]:
    checks = [check for check in record["checks"] if runner.regions or "region" not in check]
    if not checks:
        return False, "UNDECIDED: the model ran, but its outputs vary too much to judge. Use `vxc verify`."
    errors = [distance(np.array(check["values"], np.float32), observed(runner, check)) for check in checks]
    for check, error in zip(checks, errors):
        if error > check["tolerance"]:
            return False, (
                f"FAIL: '{check['name']}' is off by {error:.3g} (root mean square), where {check['tolerance']:.3g} is "
                "allowed. Do not trust this model here, and please report these lines."
            )
    return True, f"PASS: {'close to' if any(errors) else 'identical to'} what the {record['made_by']} gave"


def _describe_driver(package: Package, device: str, lines: dict[str, str]) -> None:
    if (delegation := package.manifest.delegate) and delegation.name != VENDORS:
        lines["driver"] = f"{delegation.title}, in '{libraries_for(delegation, device).lib}'"
        return
    libraries = sdk.require() if device == "sim" else sdk.on_board()
    simulated = device == "sim" or board.is_simulated()
    lines["driver"] = f"OpenVX {libraries.driver_version}" + " (the simulator)" * simulated
    with Driver(libraries, package.manifest.simulator_id if device == "sim" else None) as driver:
        found = driver.chip_id()
    lines["chip id"] = "not told by the driver" if found is None else f"0x{found:X}"
    if simulated and not package.manifest.simulates_its_nbgs and not (delegation and delegation.nbg is None):
        lines["graph"] = STAND_IN


def _run(package: Package, record: Mapping[str, Any], device: str, test: SelfTest) -> None:
    sample = sample_of(package, record["inputs"])
    record = record if device == "cpu" else {**record, **record.get("on_the_npu", {})}
    with Runner(package, device, checks=False) as runner:

        def step() -> None:
            runner.step(sample)
            test.times_ms.append(1000 * runner.seconds)

        if runner.regions:
            runner.regions.open_all()
        for _ in range(record["steps"]):
            step()
        passed, test.lines["result"] = _verdict(runner, record)
        while len(test.times_ms) < _TIMED_RUNS and sum(test.times_ms) < 1000 * _TIMED_SECONDS:
            step()
    test.passed = passed
    is_simulated = device == "sim" or (device == "npu" and board.is_simulated())
    where = " on the simulator, which says nothing about a chip" if is_simulated else " on the CPU" * (device == "cpu")
    test.lines["measured"] = f"{statistics.median(test.times_ms):.3f} ms{where}"


def model_line(package: Package) -> str:
    manifest = package.manifest
    chip = f" (chip id 0x{board.chip_id_of(manifest.simulator_id):X})" if manifest.simulator_id else ""
    graphs = (package.files.get(precompiled.member(region.name)) for region in manifest.regions)
    versions = "".join({f", NBG version 0x{Header.of(graph).version:X}" for graph in graphs if graph})
    return f"{manifest.model.name} for {package.target}{chip}{versions}, by {manifest.producer}"


def estimate_line(package: Package) -> str:
    if not (estimate := package.manifest.estimate_as_deployed):
        return "none"
    return "{likely:.3f} ms ({low:.3f} to {high:.3f}), not made on silicon".format(**estimate["latency_ms"])


@np.errstate(all="ignore")
def selftest(package: PathLike | Package, *, device: str | None = None) -> SelfTest:
    """Run the stored input of a package, or of an exported .nb or .tflite file. The default device is the NPU."""
    is_simulated = device == "sim" or board.is_simulated()
    opened = package if isinstance(package, Package) else exported_files.open_any(package, is_simulated)
    device = device or ("cpu" if opened.target == "llvm" else "npu")
    if device == "cpu" and not (opened.manifest.builds or opened.manifest.delegate):
        raise InputError("An exported NBG holds no twin. Use --device npu or --device sim.")
    record = stored_test(opened)
    machine = f"{platform.machine()}, {platform.system()} {platform.release()}, Python {platform.python_version()}"
    test = SelfTest({"model": model_line(opened), "machine": machine})
    try:
        if device in ("sim", "npu") and opened.target != "llvm":
            _describe_driver(opened, device, test.lines)
        for each in reversed(opened.entry_points.values()):  # The times are then the first's.
            test.times_ms.clear()
            _run(each, stored_test(each) if opened.other_shapes else record, device, test)
            if not test.passed:
                break
    except SdkError as error:
        test.error, test.lines["result"] = error, f"FAIL: {error}"
    test.lines["estimate"] = estimate_line(opened)
    return test
