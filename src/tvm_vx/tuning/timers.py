"""Timing CPU code: here, in turns with the default, or on boards through MetaSchedule's RPC runner."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tvm
from tvm.s_tir import meta_schedule as ms

from tvm_vx.codegen.cpu.build import TIR_PIPELINE, build
from tvm_vx.codegen.cpu.kernels import make_kernel
from tvm_vx.codegen.cpu.machine import Machine
from tvm_vx.codegen.cpu.schedules import Schedule
from tvm_vx.ir.graph import Graph
from tvm_vx.runtime.driver.toolchain import link_library
from tvm_vx.runtime.rpc import Tracker
from tvm_vx.tuning.meta import finished
from tvm_vx.tuning.tasks import Task

_BURST_SECONDS = 3e-4
_SESSION_SECONDS = 30
Burst = Callable[[], float]


def _tensor(shape: Sequence[int], dtype: str) -> Any:
    values = np.random.default_rng(0).uniform(0.25, 1, [int(extent) for extent in shape])
    return tvm.runtime.tensor(np.asarray(values, dtype))


def _burst(module: Any, name: str, *arguments: Any) -> Burst:
    """Gives the seconds of one call, from enough of them that the clock does not matter."""
    once = module.time_evaluator(name, tvm.cpu(), number=1, repeat=3)(*arguments).min
    timer = module.time_evaluator(name, tvm.cpu(), number=int(_BURST_SECONDS / max(once, 1e-7)) + 1)
    return lambda: timer(*arguments).min


def in_turns(first: Burst, second: Burst, turns: int) -> tuple[float, float]:
    """The first's least seconds, and the second's time over the first's. What disturbs a turn disturbs both."""
    pairs = [(first(), second()) if turn % 2 else (second(), first())[::-1] for turn in range(turns)]
    return min(a for a, _ in pairs), statistics.median(b / a for a, b in pairs)


def _compiled(task: Task, schedule: Schedule, machine: Machine) -> tuple[Any, list[tuple[list[int], str]]]:
    function = make_kernel(task.group, schedule, machine.lanes, task.integers).function
    entry = function.with_attrs({"global_symbol": "main", "tirx.is_entry_func": True})
    operands = [([int(extent) for extent in each.shape], str(each.dtype)) for each in function.params]
    return tvm.tirx.build(entry, machine.target, pipeline=TIR_PIPELINE), operands


class Timer(Protocol):
    def build(self, task: Task, schedule: Schedule, folder: Path) -> Path:
        """The file that `run` is given, in a folder of its own."""

    def run(self, inputs: Sequence[Any]) -> list[Any]: ...


class LocalTimer:
    def __init__(self, machine: Machine, known: Mapping[Task, float]) -> None:
        """`known` has the defaults' seconds from earlier sessions, to which new times are scaled."""
        self._machine, self._seconds = machine, dict(known)
        self._defaults: dict[Task, Burst] = {}
        self._built: dict[str, tuple[Task, Burst]] = {}

    def _kernel(self, task: Task, schedule: Schedule) -> Burst:
        module, operands = _compiled(task, schedule, self._machine)
        return _burst(module, "main", *(_tensor(*each) for each in operands))

    def build(self, task: Task, schedule: Schedule, folder: Path) -> Path:
        if task not in self._defaults:
            self._defaults[task] = self._kernel(task, task.default)
        kernel = self._defaults[task] if schedule == task.default else self._kernel(task, schedule)
        self._built[str(path := folder / "kernel")] = task, kernel
        return path

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        results = []
        for task, kernel in (self._built.pop(str(each.artifact_path)) for each in inputs):
            default = self._defaults[task]
            seconds, ratio = in_turns(default, kernel, 8)
            if ratio < 1:  # A closer look at one that may win.
                seconds, ratio = in_turns(default, kernel, 24)
            results.append(finished(self._seconds.setdefault(task, seconds) * (1 if kernel is default else ratio)))
        return results


class RemoteTimer:
    def __init__(self, machine: Machine, runner: Any, compiler: str | None, flags: Sequence[str]) -> None:
        """Without `compiler`, a server links the object file itself."""
        self._machine, self._runner, self._compiler, self._flags = machine, runner, compiler, flags
        self._operands: dict[str, list[Any]] = {}

    def build(self, task: Task, schedule: Schedule, folder: Path) -> Path:
        module, operands = _compiled(task, schedule, self._machine)
        module.write_to_file(str(path := folder / "kernel.o"))
        if self._compiler:
            path = link_library(folder, "kernel.so", self._flags, self._compiler)
        self._operands[str(path)] = [ms.arg_info.TensorInfo(dtype, shape) for shape, dtype in operands]
        return path

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The kernel takes its weights packed, and so not the workload's arguments."""
        paths = [str(each.artifact_path) for each in inputs]
        futures = self._runner.run([ms.runner.RunnerInput(path, "cpu", self._operands.pop(path)) for path in paths])
        return [
            finished(None, str(each.error_msg)) if each.error_msg else finished(min(map(float, each.run_secs)))
            for each in (future.result() for future in futures)
        ]


@contextlib.contextmanager
def rpc_runner(tracker: Tracker) -> Iterator[Any]:
    config = ms.runner.RPCConfig(tracker.host, tracker.port, tracker.key, session_timeout_sec=_SESSION_SECONDS)
    timing = ms.runner.EvaluatorConfig(number=3, repeat=5, min_repeat_ms=20)
    made = ms.runner.RPCRunner(config, timing, max_workers=tracker.servers(tracker.connect()))
    try:
        yield made
    finally:
        made.pool.shutdown()


def whole_model(graph: Graph, machine: Machine, *schedules: Mapping[str, Schedule]) -> list[float]:
    """The seconds of one inference with the defaults, and with each set of schedules."""
    inputs, bursts = [_tensor(node.shape, node.dtype) for node in graph.inputs], []
    for chosen in ({}, *schedules):
        loaded = tvm.relax.VirtualMachine(build(graph, machine, chosen), tvm.cpu())
        loaded.save_function("main", "timed", *inputs, include_return=False)
        bursts.append(_burst(loaded.module, "timed"))
    found = [in_turns(bursts[0], each, max(min(int(0.5 / bursts[0]()), 200), 8)) for each in bursts[1:]]
    seconds = min(each for each, _ in found)
    return [seconds, *(seconds * ratio for _, ratio in found)]
