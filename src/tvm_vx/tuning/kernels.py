"""Tuning the CPU's dense and convolution kernels with MetaSchedule's evolutionary search and cost model."""

import contextlib
import itertools
import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tvm.s_tir import meta_schedule as ms

from tvm_vx.codegen.cpu import schedules
from tvm_vx.codegen.cpu.machine import Machine
from tvm_vx.codegen.cpu.schedules import Schedule
from tvm_vx.errors import InputError, SdkError
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph
from tvm_vx.runtime.cpu import use_threads
from tvm_vx.runtime.rpc import Tracker
from tvm_vx.tuning import meta, timers
from tvm_vx.tuning.kernel_space import Features, Space, schedule_of
from tvm_vx.tuning.records import Record, Records
from tvm_vx.tuning.tasks import Task, key_of, measured, tasks_of, tuned_schedules, winners

log = logging.getLogger(__name__)

_BATCH = 6
_POPULATION = 24
_FEWEST_TRIALS_A_TASK = 8


class _Search:
    """One task's. It starts from what our rules rate best, and evolution takes over from there."""

    def __init__(self, space: Space, machine: Machine, database: Any, model: Any, known: dict[Schedule, float]) -> None:
        self.space, self._database, self._model = space, database, model
        self.times: dict[Schedule, float] = {}
        self._target, self._workload = machine.target, database.commit_workload(space.module)
        self._tried: set[Schedule] = set()
        strategy = ms.search_strategy.EvolutionarySearch(
            population_size=_POPULATION, init_min_unmeasured=_POPULATION // 2, genetic_num_iters=2, max_fail_count=2
        )
        self._evolution = meta.context(space.module, machine.target, space.task.name, space.generator(), strategy)
        self._evolution.pre_tuning(2**30, 2 * _BATCH, database=database, cost_model=model)
        self.learn(known)

    def learn(self, found: Mapping[Schedule, float]) -> None:
        self.times |= found
        self._tried.update(map(self.space.identity, found))
        offered = [(self.space.decided(each), seconds) for each, seconds in found.items() if self.space.offers(each)]
        for made, seconds in offered:
            record = ms.database.TuningRecord(made.trace, self._workload, [seconds], self._target, [])
            self._database.commit_tuning_record(record)
        candidates = [ms.MeasureCandidate(made, []) for made, _ in offered]
        self._model.update(self._evolution, candidates, [ms.runner.RunnerResult([each], None) for _, each in offered])

    def _evolved(self) -> Iterator[Schedule]:
        yield from (schedule_of(each.sch.mod) for each in self._evolution.generate_measure_candidates() or ())

    def propose(self, count: int) -> list[Any]:
        default = self.space.task.default
        # Nothing can win until the default has a time, so it is tried again if its trial was lost.
        chosen = [] if default in self.times else [default]
        self._tried.add(self.space.identity(default))
        evolved = self._evolved() if len(self.times) >= _BATCH else ()
        for schedule in itertools.chain(evolved, self.space.likeliest()):
            if len(chosen) == count:
                break
            if self.space.identity(schedule) not in self._tried:
                self._tried.add(self.space.identity(schedule))
                chosen.append(schedule)
        return [self.space.traced(each) for each in chosen]


@dataclass
class KernelTuner:
    records: Records
    machine: Machine
    tracker: Tracker | None = None
    threads: int | None = None
    compiler: str | None = None
    compiler_flags: Sequence[str] = ()

    @contextlib.contextmanager
    def _timer(self, known: dict[Task, dict[Schedule, float]]) -> Iterator[timers.Timer]:
        if self.tracker is None:
            defaults = {task: times[task.default] for task, times in known.items() if task.default in times}
            yield timers.LocalTimer(self.machine, defaults)
            return
        with timers.rpc_runner(self.tracker) as runner:
            yield timers.RemoteTimer(self.machine, runner, self.compiler, self.compiler_flags)

    def _search(self, known: dict[Task, dict[Schedule, float]], budget: int) -> list[bool]:
        """Whether each trial gave a time."""
        if find_spec("xgboost") is None:
            raise InputError("Tuning CPU kernels needs MetaSchedule's cost model. Run `pip install xgboost-cpu`.")
        threaded = (self.threads != 1) if self.tracker else use_threads(self.threads) > 1
        spaces, database = [Space(task, self.machine, threaded) for task in known], ms.database.MemoryDatabase()
        model = ms.cost_model.XGBModel(
            extractor=Features(spaces), num_warmup_samples=_BATCH, early_stopping_rounds=10, num_tuning_cores=1
        )
        searches = {each.task.name: _Search(each, self.machine, database, model, known[each.task]) for each in spaces}
        session, outcomes = meta.Session("Tuning CPU kernels", budget), []

        def note(number: int, candidates: Sequence[Any], results: Sequence[Any]) -> None:
            space, found = spaces[number], {}
            for candidate, result in zip(candidates, results):
                outcomes.append(not result.error_msg)
                if result.error_msg:
                    log.warning("A trial was lost: %s", str(result.error_msg).strip().splitlines()[-1][:200])
                    continue
                schedule, seconds = schedule_of(candidate.sch.mod), float(result.run_secs[0])
                found[schedule] = seconds
                record = Record("kernel", self.machine.name, space.task.name, schedules.as_choices(schedule), seconds)
                self.records.add_traced(record, space.module, space.traced(schedule), self.machine.target)
            searches[space.task.name].learn(found)

        with self._timer(known) as timer, tempfile.TemporaryDirectory(prefix="vxc-") as scratch:

            def build(module: Any) -> Any:
                task = searches[str(module["main"].attrs["tvm_vx.layer"])].space.task
                path = timer.build(task, schedule_of(module), Path(tempfile.mkdtemp(dir=scratch)))
                return ms.builder.BuilderResult(str(path), None)

            def context(name: str, search: _Search) -> Any:
                strategy = session.strategy(search.propose, _BATCH)
                return meta.context(search.space.module, self.machine.target, name, search.space.generator(), strategy)

            session.tune(
                [(context(*each), each[1].space.task.calls) for each in searches.items()], build, timer.run, note
            )
        return outcomes

    def _together(self, graph: Graph, chosen: dict[str, Schedule], is_new: bool) -> tuple[float, float] | None:
        """The whole model's seconds before and after. A kernel that is faster alone may not be among the others."""
        if is_new and self.tracker is None and not any(node.is_a(ops.RegionCall) for node in graph.nodes):
            before, after = timers.whole_model(graph, self.machine, chosen)
            details = {"default_seconds": before}
            self.records.add(Record("kernels together", self.machine.name, key_of(chosen), {}, after, details), {})
        checks = self.records.of("kernels together", self.machine.name, key_of(chosen))
        return (checks[-1].details["default_seconds"], checks[-1].cost) if checks else None

    def tune(self, graph: Graph, trials: int) -> dict[str, Any]:
        """`trials` includes those that the records hold already."""
        tasks = tasks_of(graph, self.machine)
        known = {task: measured(self.records, self.machine, task) for task in tasks}
        resumed = sum(map(len, known.values()))
        heaviest = {task: known[task] for task in tasks[: max(trials // _FEWEST_TRIALS_A_TASK, 1)]}
        results = self._search(heaviest, trials - resumed) if tasks and trials > resumed else []
        if results and not any(results):
            raise SdkError(
                "No trial could be measured; the messages above say why. Check the servers, "
                "and that --target names their CPU."
            )
        together = self._together(graph, winners(self.records, tasks, self.machine), any(results))
        chosen, layers = tuned_schedules(self.records, graph, self.machine), list[dict[str, Any]]()
        for task in tasks:
            if task.default in (times := measured(self.records, self.machine, task)):
                now, then = (schedules.as_choices(each) for each in (chosen[task.name], task.default))
                layers.append(
                    {
                        "name": task.layer.origin.source,
                        "calls": task.calls,
                        "default_seconds": times[task.default],
                        "tuned_seconds": times[chosen[task.name]],
                        "changes": {knob: [then[knob], value] for knob, value in now.items() if value != then[knob]},
                    }
                )
        sums = [sum(each["calls"] * each[key] for each in layers) for key in ("default_seconds", "tuned_seconds")]
        before, after = together or sums
        return {
            "trials": sum(results),
            "lost": len(results) - sum(results),
            "resumed": resumed,
            "layers": layers,
            "timed": "model" if together else "layers",
            "default_seconds": before,
            "tuned_seconds": after if any(each["changes"] for each in layers) else before,
        }
