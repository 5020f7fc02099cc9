"""Making a package's self-test. Its input is made up, so that a package gives away none of the user's data."""

import json
import logging
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tvm_vx.codegen.host.program import host_code
from tvm_vx.codegen.npu.graph import NpuGraph
from tvm_vx.codegen.tflite.flatbuffer import content_of
from tvm_vx.errors import DriverError, VxError, first_line
from tvm_vx.export.tflite.delegated import Delegated
from tvm_vx.files import cached_folder, digest
from tvm_vx.formats import Array
from tvm_vx.package.archive import SELF_TEST, TWIN_GRAPH, Package
from tvm_vx.package.ports import Port
from tvm_vx.package.tflite_files import MODEL
from tvm_vx.package.typed_json import as_json
from tvm_vx.progress import waiting
from tvm_vx.quantization.interpreter import InterpretedGraphs
from tvm_vx.runtime import tflite_backends
from tvm_vx.runtime.backends import Backend, HostProgram
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.runner import Runner
from tvm_vx.runtime.self_test import FORMAT_VERSION, distance, observed, sample_of
from tvm_vx.stages import Lowered
from tvm_vx.target.cost.simulation import simulator_seconds

log = logging.getLogger(__name__)

# A prime, so that the repeats do not line up with an image's rows.
_PATTERN_LENGTH = 509
_CHECKED_VALUES = 256
# State passes through each of its two buffers, and back.
_STEPS_WITH_STATE = 3
_NUDGES = 2
# A tolerance is a share of the expected values' spread: at least the first, and no use past the second.
_LEAST_SHARE, _MOST_SHARE = 0.1, 0.5
_NEGLIGIBLE = 1e-3
_LONGEST_SECONDS = 900

Check = dict[str, Any]


def _short(values: Array) -> list[float]:
    """The fewest digits that give the same float32."""
    return [float(str(value)) for value in values.astype(np.float32)]


def _patterns(port: Port, package: Package, random: np.random.Generator) -> list[list[float]]:
    """An input, and then the same nudged by a rounding step."""
    count = min(math.prod(port.shape), _PATTERN_LENGTH)
    nudges = [np.zeros(count), *random.integers(-1, 2, (_NUDGES, count))]
    if "float" not in port.dtype:
        are_pixels = port.dtype == "uint8" and count == _PATTERN_LENGTH
        if not (
            port.format or port.stored or are_pixels
        ):  # These may be positions or lengths, which have to stay small.
            return [random.integers(0, 2, count).tolist()] * len(nudges)
        kind = np.iinfo(port.dtype if np.dtype(port.dtype).itemsize <= 2 else np.uint8)
        codes = np.rint(random.triangular(kind.min + 1, (kind.min + kind.max) / 2, kind.max - 1, count))
        return [(codes + nudge).astype(int).tolist() for nudge in nudges]
    coded = port.stored if port.stored and not port.stored.is_float else None
    low, high = package.manifest.input_ranges.get(port.name) or (coded.limits if coded else (-1.0, 1.0))
    # Real data is mostly near zero, and a model may saturate on anything else.
    centre, shares = np.clip(0, low, high), random.uniform(0, 1, count) ** 3
    values = centre + shares * (random.uniform(low, high, count) - centre)
    step = coded.scale if coded else (high - low) / 1024
    return [_short(np.clip(values + step * nudge, low, high).astype(port.dtype)) for nudge in nudges]


def _inputs(package: Package) -> tuple[list[dict[str, Any]], int]:
    """The patterns, and then those that are nudged; and for how many steps each is run."""
    random, state = np.random.default_rng(0), package.manifest.state
    fed = {port.name: _patterns(port, package, random) for port in package.inputs if port.name not in state.values()}
    return [
        {name: each[at] for name, each in fed.items()} for at in range(1 + _NUDGES)
    ], _STEPS_WITH_STATE if state else 1


def _check(name: str, output: int, shape: Any, **more: str) -> Check:
    size = math.prod(shape)
    stride = next(n for n in range(-(-size // _CHECKED_VALUES), size + 1) if math.gcd(n, size) == 1)
    return {"name": name, "output": output, "stride": stride, **more}


def _results(runner: Runner, patterns: dict[str, Any], steps: int, checks: list[Check]) -> list[Array]:
    runner.reset()
    for _ in range(steps):
        runner.step(sample_of(runner.package, patterns))
    return [observed(runner, check) for check in checks]


def _with_jitters(
    runner: Runner, inputs: list[dict[str, Any]], steps: int, checks: list[Check]
) -> tuple[list[Array], list[float]]:
    """Rounding differs between a CPU and an NPU. What a nudge does to each result shows how much that may matter."""
    expected, *others = (_results(runner, each, steps, checks) for each in inputs)
    return expected, [3 * max(distance(values, each[at]) for each in others) for at, values in enumerate(expected)]


def _seconds(package: Package, graphs: Mapping[str, NpuGraph], steps: int) -> float:
    return steps * sum(entry.runs * simulator_seconds(graphs[entry.name]) for entry in package.manifest.regions)


def _simulated(
    package: Package, graphs: Mapping[str, NpuGraph], patterns: dict[str, Any], steps: int, checks: list[Check]
) -> list[Array]:
    """This is most of an export's time, so the same model in another format finds it in the cache."""
    manifest = package.manifest
    seconds = _seconds(package, graphs, steps)

    def fill(folder: Path) -> None:
        running = waiting("The simulator is running the self-test", seconds)
        with running, Runner(package, "sim", checks=False) as simulator:
            np.savez(folder / "results.npz", *_results(simulator, patterns, steps, checks))

    described = json.dumps([patterns, steps, checks, as_json([manifest.inputs, manifest.outputs]), manifest.state])
    driver = sdk.require().version, os.environ.get(tflite_backends.VARIABLE, "")
    folder = cached_folder("self-tests", digest(*driver, described, *package.files.values()), fill)
    with np.load(folder / "results.npz") as results:
        return list(results.values())


def _spread(values: Array) -> float:
    finite = values[np.isfinite(values)]
    return 0.0 if not finite.size else float(finite.std() if finite.size > 3 else np.abs(finite).max())


def _step(port: Port) -> float:
    """One rounding step, in the units that the user gets."""
    stored = port.stored.scale if port.stored and not port.stored.is_float and port.stored.dtype != "int32" else 0.0
    return max(stored / min(port.format.scales), 1.0) if port.format and not port.format.is_float else stored


def _finished(check: Check, values: Array, step: float, jitter: float) -> Check:
    spread = _spread(values)
    tolerance = max(_LEAST_SHARE * spread, min(jitter, _MOST_SHARE * spread), step, 1e-4 * np.abs(_spread(values[:1])))
    stored = [value if math.isfinite(value) else None for value in _short(values)]
    return check | {"tolerance": float(f"{tolerance:.3g}"), "values": stored}


def _leaves_the_twin(simulated: Array, twin: Array, step: float, jitter: float) -> bool:
    """By more than rounding can explain, even in a model that amplifies it."""
    return distance(twin, simulated) > max(_MOST_SHARE * _spread(twin), 2 * jitter, 3 * step, _NEGLIGIBLE)


class _InterpretedTwin(Runner):
    """For a package whose twin is not compiled yet. A few runs are not worth the wait."""

    def __init__(self, package: Package, lowered: Lowered) -> None:
        self._parts = lowered.partitioned
        super().__init__(package, checks=False)

    def _local_backend(self, *_: Any) -> Backend:
        host = host_code(self._parts.main)
        graphs = InterpretedGraphs(self._parts.regions | host.functions)
        return HostProgram(host.program, graphs, graphs)


def _twin(package: Package, lowered: Lowered) -> Runner:
    return _InterpretedTwin(package, lowered) if TWIN_GRAPH in package.files else Runner(package, checks=False)


def _record(package: Package, lowered: Lowered, precompiled: bool) -> dict[str, Any]:
    device = "sim" if precompiled else "cpu"
    (patterns, *nudged), steps = _inputs(package)
    lengths = {port.length[1] for port in package.outputs if port.length}
    ports = {
        at: port
        for at, port in enumerate(package.all_outputs)
        if (not port.internal or port.name in lengths) and 0 not in port.shape
    }
    checks = [_check(port.name, at, port.shape) for at, port in ports.items()]
    jitters, expected = [0.0] * len(checks), None
    try:
        with _twin(package, lowered) as twin:
            expected, jitters = _with_jitters(twin, [patterns, *nudged], steps, checks)
    except VxError:
        if device == "cpu":
            raise
    # The CPU's work can hide a wrong NPU result, as when no box passes a threshold.
    inner = [
        (_check(f"{region.name} output {at}", at, tensor.shape, region=region.name), tensor.npu_format)
        for region in (package.manifest.regions if device == "sim" and package.manifest.program.functions else ())
        for at, tensor in enumerate(region.outputs)
    ]
    if precompiled:
        simulated = _simulated(package, lowered.npu_graphs, patterns, steps, [*checks, *(check for check, _ in inner)])
        # A self-test only shows that a board equals the simulator, so the simulator has to be right.
        for port, ours, twins, jitter in zip(ports.values(), simulated, expected or (), jitters):
            if not port.length and _leaves_the_twin(ours, twins, _step(port), jitter):
                raise DriverError(
                    f"On the self-test's input, the simulator's '{port.name}' is far from the twin's, so the driver "
                    "computes a layer wrongly. To find it, compile a package with --no-precompile, and run: vxc verify "
                    "--device sim --per-layer. Another --precision or -O level may get round it."
                )
        expected = simulated
    assert expected is not None
    kept = [
        _finished(check, values, _step(port), jitter)
        for check, port, values, jitter in zip(checks, ports.values(), expected, jitters)
        if device == "sim" or package.target == "llvm" or jitter <= max(_spread(values), 3 * _step(port))
    ]
    for (check, stored), values in zip(inner, expected[len(checks) :]):
        kept.append(_finished(check, values, float(bool(stored and not stored.is_float)), 0.0))
    made_by = "simulator" if device == "sim" else "twin"
    return {"format_version": FORMAT_VERSION, "made_by": made_by, "steps": steps, "inputs": patterns, "checks": kept}


def _with_inner_outputs(package: Package, file: Delegated) -> Package:
    added = file.graph.outputs[len(package.outputs) :]
    ports = [*package.outputs, *(Port(f"{x.origin.source} ({at})", x.shape, x.dtype) for at, x in enumerate(added))]
    files = {**package.files, MODEL: content_of(file.graph, package.all_inputs, ports)}
    return Package(replace(package.manifest, outputs=ports), files) if added else package


def file_record(package: Package, file: Delegated, simulates: bool) -> dict[str, Any]:
    """For a TFLite file. LiteRT gives what a CPU should, and the simulator, if it `simulates`, what the NPU should."""
    coded = [replace(port, stored=file.first_format(x)) for port, x in zip(package.all_inputs, file.graph.inputs)]
    inputs, steps = _inputs(Package(replace(package.manifest, inputs=coded), {}))
    file = file.with_inner_outputs()
    checks = [_check(port.name, at, port.shape) for at, port in enumerate(package.outputs)]
    probed = _with_inner_outputs(package, file)
    whole = [{"name": port.name, "output": at, "stride": 1} for at, port in enumerate(probed.outputs)]
    with Runner(probed, checks=False) as litert:
        expected, jitters = _with_jitters(litert, inputs, steps, whole)

    def finished(results: list[Array], are_exact: bool) -> list[Check]:
        return [
            _finished(check, values[:: check["stride"]], step, jitter)
            for check, step, values, jitter in zip(checks, file.output_steps, results, jitters)
            if are_exact or jitter <= max(_spread(values), 3 * step)
        ]

    record = {"format_version": FORMAT_VERSION, "made_by": "CPU", "steps": steps, "inputs": inputs[0]}
    record["checks"] = finished(expected, False)
    if not simulates:
        return record
    simulated = _simulated(probed, file.npu_graphs, inputs[0], steps, whole)
    for at, (node, ours, theirs) in enumerate(zip(file.graph.outputs, simulated, expected)):
        allowed = max(_LEAST_SHARE * _spread(theirs), 2 * jitters[at], 2 * file.output_steps[at], _NEGLIGIBLE)
        if node not in file.chosen and distance(theirs, ours) > allowed:
            raise DriverError(
                f"On the self-test's input, the simulator's '{whole[at]['name']}' is far from LiteRT's, so the driver "
                "computes this file wrongly.\nUse --output-format c, whose graphs get the flags that cure the driver."
            )
    return record | {"on_the_npu": {"made_by": "simulator", "checks": finished(simulated, True)}}


def with_self_test(package: Package, lowered: Lowered, precompiled: bool) -> Package:
    """The twin gives the expected result, or the simulator if the regions are `precompiled`, which proves they load."""
    if precompiled and (seconds := _seconds(package, lowered.npu_graphs, _inputs(package)[1])) > _LONGEST_SECONDS:
        log.warning(
            "The simulator would take about %d minutes for this model, so it has not run, and the twin gives the "
            "self-test's result. Run the self-test on the board before you trust it there.",
            seconds / 60,
        )
        precompiled = False
    try:
        record = _record(package, lowered, precompiled)
    except (VxError, RuntimeError) as error:
        if precompiled:
            raise
        log.info("There is no self-test, because the twin cannot run here: %s", first_line(error))
        return package
    return replace(package, files={**package.files, SELF_TEST: json.dumps(record, separators=(",", ":")).encode()})
