"""One model through onnxruntime, the twin's kernels and the simulator, with no C++ compile in between."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tvm_vx.codegen.cpu.build import build
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.codegen.npu import driver_compiler
from tvm_vx.codegen.npu.graph import NpuGraph
from tvm_vx.codegen.npu.worker import open_graph
from tvm_vx.export.nbg_versions import in_version
from tvm_vx.export.packaging import fallbacks_of, region_entry
from tvm_vx.formats import Array, sqnr_db
from tvm_vx.ir.choices import Choices
from tvm_vx.ir.graph import Graph
from tvm_vx.options import Options
from tvm_vx.quantization.interpreter import Kernels
from tvm_vx.quantization.plan import Plan
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.driver.precompiled import open_binary
from tvm_vx.runtime.driver.process import Driver, GraphHandle
from tvm_vx.stages import Compilation
from tvm_vx.target import Host, Target
from tvm_vx.target.cost import Block
from tvm_vx.verification.layers.simulator_mismatches import mismatches
from tvm_vx.verification.result import Mismatch
from tvm_vx.verification.sources.runtimes import source_runtime

Samples = Mapping[str, Array]
_drivers: dict[str, Driver] = {}
_kernels = Kernels()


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


class _Machine:
    """A runtime's backend."""

    def __init__(self, main: Graph, offloaded: bool, close: Callable[[], None] = lambda: None) -> None:
        self._main = tvm.relax.VirtualMachine(build(main, machine_for(Host()), offloaded=offloaded), tvm.cpu())["main"]
        self._close = close

    def close(self) -> None:
        self._close()

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return [each.numpy() for each in self._main(*(tvm.runtime.tensor(np.asarray(x, order="C")) for x in inputs))]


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
            self.compilation = Compilation(self.path, self.target, Options(**self.options), self.planned_by and Plan())
            if self.planned_by:
                self.compilation.plan = self.compilation.made_safe(self.planned_by(self.compilation.real_graph))
            self.quantized = self.compilation.quantized(self.compilation.plan)
            self.lowered = self.compilation.lowered(self.quantized)
            self.fixed = {key: self.choices[key[0]] for key in self.lowered.choices.offers if key[0] in self.choices}
            if self.fixed:
                self.lowered = self.compilation.lowered(self.quantized, self.fixed)
        self.fallbacks = fallbacks_of(self.lowered)
        self.blocks: list[Block] = []
        """What the driver scheduled, once the simulator has run."""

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

    def _run(self, backend: _Machine) -> list[Array]:
        lowered, feeds = self.lowered, self.compilation.model.feeds
        state, rows = {port.name: port.start() for port in lowered.inputs if port.name in feeds}, []
        for sample in self.each_sample():
            stored = [port.to_stored((state | sample)[port.name]) for port in lowered.inputs]
            rows.append([port.from_stored(each) for port, each in zip(lowered.outputs, backend.run(stored))])
            state = {name: rows[-1][at] for name, at in feeds.items()}
        backend.close()
        return [port.real(np.stack(column)) for port, column in zip(lowered.outputs, zip(*rows)) if not port.internal]

    def twin(self) -> list[Array]:
        return self._run(self.backend(simulator=False))

    def _driver(self) -> Driver:
        assert self.compilation.target.chip is not None
        return shared_driver(self.compilation.target.chip.simulator_id)

    def _exported(self, graph: NpuGraph, name: str) -> GraphHandle:
        """The NBG that a board gets, or its stand-in."""
        chip = self.compilation.target.chip
        assert chip is not None
        with driver_compiler.DriverCompiler(sdk.require(), chip.simulator_id) as model:
            made = in_version(model.exported(graph, name), chip.nbg_version)
            if not chip.simulates_its_nbgs:
                made = in_version(model.exported(graph, name, for_a_board=False), chip.nbg_version)
            self.blocks += model.blocks(graph, name)
        return open_binary(self._driver(), name, made, region_entry(name, graph, 1))

    def _built(self, graph: NpuGraph, name: str) -> GraphHandle:
        """Much the quicker, since the driver keeps its compiled shaders."""
        handle = open_graph(driver := self._driver(), graph, name)
        driver.compile(handle)
        self.blocks += driver_compiler.parse(driver.last_log, graph)
        return handle

    def simulated(self, exported: bool = False) -> list[Array]:
        return self._run(self.backend(simulator=True, exported=exported))

    def backend(self, simulator: bool, exported: bool = False) -> _Machine:
        if not simulator:
            return _Machine(self.lowered.partitioned.main, offloaded=False)
        driver, handles, self.blocks = self._driver(), [], []
        for name, graph in self.lowered.npu_graphs.items():
            handles.append(handle := (self._exported if exported else self._built)(graph, name))

            def call(*tensors: Any, graph: Any = graph, handle: Any = handle) -> None:
                views, count = [np.from_dlpack(tensor) for tensor in tensors], len(graph.inputs)
                for view, result in zip(
                    views[count:], driver.run(handle, views[:count], [(v.shape, v.dtype.name) for v in views[count:]])
                ):
                    view[...] = result

            tvm.register_global_func(name, call, override=True)

        def close() -> None:
            for handle in handles:
                driver.close(handle)

        return _Machine(self.lowered.partitioned.main, True, close)

    def mismatches(self) -> list[Mismatch]:
        """The nodes at which the simulator leaves the twin, on the first sample."""
        compilation, chip = self.compilation, self.compilation.target.chip
        assert chip is not None
        graph = compilation.pipeline.lower(self.quantized, Choices(self.fixed))
        sample = {port.name: port.start() for port in compilation.model.inputs} | self.each_sample()[0]
        return list(mismatches(graph, chip, sample, self._driver(), _kernels))

    @property
    def products_on_shader(self) -> int:
        return sum(block.engine == "SH" and block.products for block in self.blocks)

    @property
    def uses_software(self) -> bool:
        return any(block.engine == "SW" for block in self.blocks)


def worst_db(expected: list[Array], got: list[Array]) -> float:
    assert [each.shape for each in expected] == [each.shape for each in got]
    return min(map(sqnr_db, expected, got))
