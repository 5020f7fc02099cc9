"""One model through onnxruntime, the twin's kernels and the simulator, with no C++ compile in between."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tvm_vx import stages
from tvm_vx.codegen.cpu.build import build_functions
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.codegen.host.program import host_code
from tvm_vx.codegen.npu import driver_compiler
from tvm_vx.codegen.npu.graph import NpuGraph
from tvm_vx.codegen.npu.worker import open_graph
from tvm_vx.export.manifests import fallbacks_of, manifest_of, region_of
from tvm_vx.export.nbg_versions import in_version
from tvm_vx.formats import Array, decibels
from tvm_vx.ir.choices import Decision
from tvm_vx.ir.graph import Graph
from tvm_vx.options import Options
from tvm_vx.package.archive import Package
from tvm_vx.package.manifest import MAIN
from tvm_vx.package.program import Program
from tvm_vx.quantization.interpreter.kernels import Kernels
from tvm_vx.quantization.plan import Plan
from tvm_vx.quantization.stored.reading import SavedPlan
from tvm_vx.runtime.backends import Backend, HostProgram
from tvm_vx.runtime.cpu_code import CpuCode
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.driver.precompiled import open_binary
from tvm_vx.runtime.driver.process import Driver, GraphHandle
from tvm_vx.runtime.runner import Runner
from tvm_vx.target import Host, Target
from tvm_vx.target.cost.schedule import Block
from tvm_vx.verification.layers.simulator_mismatches import mismatches
from tvm_vx.verification.measure.values import moments, varying_db
from tvm_vx.verification.result import Mismatch
from tvm_vx.verification.sources.runtimes import source_runtime

Samples = Mapping[str, Array]
CALIBRATING = 32
"""So many samples seldom leave another one outside their ranges."""
_drivers: dict[str, Driver] = {}
_kernels = Kernels()


def held_out(samples: Samples) -> tuple[Samples, Samples]:
    """Two samples to judge by, and the others."""
    return {name: each[:2] for name, each in samples.items()}, {name: each[2:] for name, each in samples.items()}


def shared_driver(simulator_id: str) -> Driver:
    """One process for each chip: a family of shader kernels takes seconds to compile on first use."""
    if simulator_id not in _drivers or not _drivers[simulator_id].alive:
        _drivers[simulator_id] = Driver(sdk.require(), simulator_id, cycles=True, memory=1 << 27)
    return _drivers[simulator_id]


def stop_drivers() -> None:
    while _drivers:
        _drivers.popitem()[1].stop()


@contextmanager
def quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


class CompiledGraphs:
    """Functions on the CPU, by name."""

    def __init__(self, graphs: Mapping[str, Graph]) -> None:
        self.run = CpuCode(build_functions(graphs, machine_for(Host())), [], threads=None).run


class OpenGraphs:
    """Regions in a driver that stays open, by name."""

    def __init__(self, driver: Driver, graphs: Mapping[str, NpuGraph], handles: Mapping[str, GraphHandle]) -> None:
        self._driver, self._graphs, self._handles = driver, graphs, handles

    def run(self, name: str, inputs: Sequence[Array]) -> list[Array]:
        outputs = [(tensor.shape, tensor.dtype) for tensor in self._graphs[name].outputs]
        return self._driver.run(self._handles[name], inputs, outputs)

    def close(self) -> None:
        for handle in self._handles.values() if self._driver.alive else ():
            self._driver.close(handle)


class RunnerOn(Runner):
    """A package's conversions, state and checks, round a backend that is already open."""

    def __init__(self, package: Package, backend: Backend, checks: bool = False) -> None:
        self._given = backend
        super().__init__(package, checks=checks)

    def _local_backend(self, *_: Any) -> Backend:
        return self._given


@dataclass
class Trial:
    """Each method that runs the model returns every output, with a leading axis of samples, as real numbers."""

    path: Path
    samples: Samples
    target: str | Target = "llvm"
    options: dict[str, Any] = field(default_factory=dict)
    choices: Mapping[str, str] = field(default_factory=dict)
    """An option for each knob, taken wherever a layer has it."""
    planned_by: Callable[[Graph], Plan] | None = None
    """Stands in for a plan file that a user wrote for the prepared graph."""

    def __post_init__(self) -> None:
        with quiet():
            self.imported = stages.import_model(self.path, self.target, Options(**self.options))
            self.planned = self._planned()
            self.quantized = stages.quantize(self.planned)
            self.lowered = stages.lower(self.quantized)
            if fixed := self._forced(self.lowered.choices):
                self.lowered = stages.lower(self.quantized, fixed)
        self.fallbacks = fallbacks_of(self.lowered)
        self.blocks: list[Block] = []
        """What the driver scheduled, once the simulator has run."""

    def _forced(self, decisions: Iterable[Decision]) -> dict[Decision, str]:
        return {key: self.choices[key[0]] for key in decisions if key[0] in self.choices}

    def _planned(self) -> stages.Planned:
        if self.planned_by is None:
            prepared = stages.prepare(self.imported)
            fixed = self._forced(prepared.choices)
            return stages.plan(stages.prepare(self.imported, fixed) if fixed else prepared)
        planned = stages.plan(stages.prepare(replace(self.imported, saved=SavedPlan(Plan(), {}))))
        return stages.with_plan(planned, self.planned_by(planned.graph))

    def each_sample(self) -> list[dict[str, Array]]:
        return [dict(zip(self.samples, map(np.asarray, values))) for values in zip(*self.samples.values())]

    def expected(self) -> list[Array]:
        runtime = source_runtime(self.path, signature=self.options.get("signature"))
        results = [runtime.run(sample) for sample in self.each_sample()]
        return [
            np.stack([port.real(each[port.name]) for each in results])
            for port in self.lowered.outputs
            if not port.internal
        ]

    def _run(self, backend: Backend) -> list[Array]:
        program = Program([], [])  # The backend has its own.
        package = Package(manifest_of(self.lowered, program, {}), {})
        with RunnerOn(package, backend) as runner:
            rows = []
            for sample in self.each_sample():
                runner.step(sample)
                rows.append([port.from_stored(each) for port, each in zip(package.all_outputs, runner.results)])
        return [
            port.real(np.stack(column)) for port, column in zip(package.all_outputs, zip(*rows)) if not port.internal
        ]

    def twin(self) -> list[Array]:
        return self._run(self.backend(simulator=False))

    def _driver(self) -> Driver:
        assert self.imported.target.chip is not None
        return shared_driver(self.imported.target.chip.simulator_id)

    def _exported(self, graph: NpuGraph, name: str) -> GraphHandle:
        """The NBG that a board gets, or its stand-in."""
        chip = self.imported.target.chip
        assert chip is not None
        with driver_compiler.DriverCompiler(sdk.require(), chip.simulator_id) as model:
            made = in_version(model.exported(graph, name), chip.nbg_version)
            if not chip.simulates_its_nbgs:
                made = in_version(model.exported(graph, name, for_a_board=False), chip.nbg_version)
            self.blocks += model.blocks(graph, name)
        return open_binary(self._driver(), made, region_of(name, graph, 1))

    def _built(self, graph: NpuGraph, name: str) -> GraphHandle:
        """Much the quicker, since the driver keeps its compiled shaders."""
        handle = open_graph(driver := self._driver(), graph, name)
        driver.compile(handle)
        self.blocks += driver_compiler.parse(driver.last_log, graph, self.imported.target.chip.simulator_id)
        return handle

    def simulated(self, exported: bool = False) -> list[Array]:
        return self._run(self.backend(simulator=True, exported=exported))

    def backend(self, simulator: bool, exported: bool = False) -> Backend:
        main, graphs = self.lowered.partitioned.main, self.lowered.npu_graphs
        if not simulator:
            program = Program.of_one_function(MAIN, len(main.inputs), len(main.outputs))
            return HostProgram(program, functions=CompiledGraphs({MAIN: main}))
        host, self.blocks = host_code(main), []
        handles = {name: (self._exported if exported else self._built)(graph, name) for name, graph in graphs.items()}
        functions = CompiledGraphs(host.functions) if host.functions else None
        return HostProgram(host.program, OpenGraphs(self._driver(), graphs, handles), functions)

    def mismatches(self) -> list[Mismatch]:
        """The nodes at which the simulator leaves the twin, on the first sample."""
        chip = self.imported.target.chip
        assert chip is not None
        sample = {port.name: port.start() for port in self.imported.model.inputs} | self.each_sample()[0]
        return list(mismatches(self.lowered.graph, chip, sample, self._driver(), _kernels))

    @property
    def products_on_shader(self) -> int:
        return sum(block.engine == "SH" and block.products for block in self.blocks)

    @property
    def uses_software(self) -> bool:
        return any(block.engine == "SW" for block in self.blocks)


def _varying_db(expected: Array, got: Array) -> float:
    finite = np.isfinite(expected)
    if not (np.array_equal(expected[~finite], got[~finite], equal_nan=True) and np.isfinite(got[finite]).all()):
        return decibels(0, 1)
    return varying_db(moments(expected[finite].astype(np.float64), got[finite].astype(np.float64)))


def worst_db(expected: list[Array], got: list[Array]) -> float:
    """As in `verify`, an offset is no signal."""
    assert [each.shape for each in expected] == [each.shape for each in got]
    return min(map(_varying_db, expected, got))
