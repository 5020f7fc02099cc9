"""Tuning the CPU's dense and convolution kernels, measured by MetaSchedule's runners."""

import contextlib
import logging
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm

from tvm_vx.codegen.cpu import schedules
from tvm_vx.codegen.cpu.build import TIR_PIPELINE, for_cpu, layer_name
from tvm_vx.codegen.cpu.fusion import alone
from tvm_vx.codegen.cpu.kernels import make_kernel
from tvm_vx.codegen.cpu.machine import Machine
from tvm_vx.codegen.cpu.schedules import Schedule
from tvm_vx.errors import SdkError
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.progress import progress
from tvm_vx.runtime.rpc import Tracker
from tvm_vx.runtime.toolchain import link_library
from tvm_vx.tuning.records import Record, Records

log = logging.getLogger(__name__)

# A schedule replaces the default only if it is faster by more than the noise of a measurement.
_CLEAR_GAIN = 0.95
_BATCH = 6
_SESSION_SECONDS = 30


@dataclass(frozen=True)
class Task:
    name: str
    layer: Node
    work: int
    default: Schedule


def tasks_of(graph: Graph, machine: Machine) -> list[Task]:
    """Heaviest first."""
    layers: dict[str, Node] = {}
    work: Counter[str] = Counter()
    for node in for_cpu(graph).nodes:
        if node.is_a(ops.Weighted):
            layers.setdefault(name := layer_name(node), node)
            work[name] += node.products + 4 * node.args[1].size
    return [
        Task(name, layers[name], total, schedules.default_schedule(layers[name], layers[name].size, machine.lanes))
        for name, total in work.most_common()
    ]


def _measured(records: Records, machine: Machine, task: Task) -> dict[Schedule, float]:
    offered, found = schedules.options(task.layer), {}
    for record in records.of("kernel", machine.name, task.name):
        if record.choices.keys() == offered.keys() and all(
            record.choices[knob] in each for knob, each in offered.items()
        ):
            found[schedules.from_choices(record.choices)] = record.cost
    return found


def _best(measured: Mapping[Schedule, float], default: Schedule) -> Schedule:
    fastest = min(measured, key=measured.__getitem__, default=default)
    return fastest if default in measured and measured[fastest] < _CLEAR_GAIN * measured[default] else default


def tuned_schedules(records: Records, graph: Graph, machine: Machine) -> dict[str, Schedule]:
    if not records.of("kernel", machine.name):
        return {}
    return {task.name: _best(_measured(records, machine, task), task.default) for task in tasks_of(graph, machine)}


def _proposals(task: Task, measured: Mapping[Schedule, float], lanes: int) -> list[Schedule]:
    """What is not yet measured among the default and the neighbours of the fastest, likeliest first."""
    centre = min(measured, key=measured.__getitem__, default=task.default)
    chosen = schedules.as_choices(centre)
    near = [
        schedules.from_choices({**chosen, knob: value})
        for knob, values in schedules.options(task.layer).items()
        for value in values
    ]
    near.sort(key=lambda schedule: schedules.cycles_per_product(task.layer, schedule, lanes))
    return [each for each in dict.fromkeys([task.default, *near]) if each not in measured]


@contextlib.contextmanager
def _runner(tracker: Tracker | None, threads: int | None) -> Iterator[Any]:
    from tvm.s_tir.meta_schedule import runner

    timing = runner.EvaluatorConfig(number=3, repeat=5, min_repeat_ms=20)
    wanted = {"TVM_NUM_THREADS": str(threads or len(os.sched_getaffinity(0))), "TVM_BIND_THREADS": "0"}
    before = dict(os.environ)
    os.environ.update(wanted)
    if tracker:
        config = runner.RPCConfig(tracker.host, tracker.port, tracker.key, session_timeout_sec=_SESSION_SECONDS)
        made = runner.RPCRunner(config, timing, max_workers=tracker.servers(tracker.connect()))
    else:
        made = runner.LocalRunner(evaluator_config=timing)
    try:
        yield made
    finally:
        made.pool.shutdown()
        os.environ.clear()
        os.environ.update(before)


@dataclass
class KernelTuner:
    records: Records
    machine: Machine
    tracker: Tracker | None = None
    threads: int | None = None
    compiler: str | None = None
    """Links each candidate here. Without it, a server links the object file itself."""
    compiler_flags: Sequence[str] = ()

    def _built(self, task: Task, schedule: Schedule, folder: Path) -> Any:
        from tvm.s_tir.meta_schedule import arg_info, runner

        function = make_kernel(alone(task.layer), schedule, self.machine.lanes).function
        entry = function.with_attrs({"global_symbol": "main", "tirx.is_entry_func": True})
        folder.mkdir()
        tvm.tirx.build(entry, self.machine.target, pipeline=TIR_PIPELINE).write_to_file(
            str(path := folder / "kernel.o")
        )
        if self.compiler:
            path = link_library(folder, "kernel.so", self.compiler_flags, self.compiler)
        shapes = [
            arg_info.TensorInfo(str(each.dtype), [int(extent) for extent in each.shape]) for each in function.params
        ]
        return runner.RunnerInput(str(path), "cpu", shapes)

    def _measure(self, runner: Any, task: Task, batch: Sequence[Schedule]) -> Iterator[bool]:
        with tempfile.TemporaryDirectory(prefix="vxc-") as scratch:
            futures = runner.run([self._built(task, each, Path(scratch) / str(at)) for at, each in enumerate(batch)])
            for schedule, future in zip(batch, futures):
                if (result := future.result()).error_msg:
                    log.warning("A trial was lost: %s", str(result.error_msg).strip().splitlines()[-1][:200])
                else:
                    seconds = min(float(each) for each in result.run_secs)
                    record = Record("kernel", self.machine.name, task.name, schedules.as_choices(schedule), seconds)
                    self.records.add(record, schedules.options(task.layer))
                yield not result.error_msg

    def _trials(self, tasks: Sequence[Task], budget: int) -> Iterator[bool]:
        """Each batch goes to the task with the most work for the trials that it has had."""
        with _runner(self.tracker, self.threads) as runner:
            while budget > 0:
                measured = {task: _measured(self.records, self.machine, task) for task in tasks}
                proposals = {
                    task: found for task in tasks if (found := _proposals(task, measured[task], self.machine.lanes))
                }
                if not proposals:
                    return
                task = max(proposals, key=lambda task: task.work / (1 + len(measured[task]) / _BATCH) ** 2)
                batch = proposals[task][: min(_BATCH, budget)]
                budget -= len(batch)
                yield from self._measure(runner, task, batch)

    def tune(self, graph: Graph, trials: int) -> dict[str, Any]:
        """`trials` includes those that the records hold already."""
        tasks = tasks_of(graph, self.machine)
        resumed = sum(len(_measured(self.records, self.machine, task)) for task in tasks)
        budget = max(trials - resumed, 0) if tasks else 0
        results = list(progress(self._trials(tasks, budget), "Tuning CPU kernels", budget)) if budget else []
        if results and not any(results):
            raise SdkError(
                "No trial could be measured; the messages above say why. Check the servers, "
                "and that --target names their CPU."
            )
        layers = []
        for task in tasks:
            if task.default in (measured := _measured(self.records, self.machine, task)):
                best = _best(measured, task.default)
                layers.append(
                    {
                        "name": task.layer.origin.source,
                        "default_seconds": measured[task.default],
                        "tuned_seconds": measured[best],
                    }
                )
        return {"trials": sum(results), "lost": len(results) - sum(results), "resumed": resumed, "layers": layers}
