"""What both searches share of MetaSchedule: contexts, its task scheduler, and the way results reach our records."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api

from tvm_vx.progress import progress

_SEED = 1
_KEY = "vx.candidate"


def context(module: Any, target: Any, name: str, space: Any, strategy: Any) -> Any:
    """`TuneContext(...)` would first import every tensor intrinsic of TVM's, which takes half a minute."""
    log = ms.logging.get_logger(ms.tune_context.__name__)
    made = _ffi_api.TuneContext(module, target, space, strategy, name, 1, _SEED, ms.logging.get_logging_func(log))
    _ffi_api.TuneContextInitialize(made)
    return made


def choosing_context(workload: Any, name: str, strategy: Any = None) -> Any:
    """For a task whose schedules only sample choices."""
    space = ms.space_generator.ScheduleFn(lambda made: made, [], [], {})
    return context(workload, tvm.target.Target("llvm"), name, space, strategy)


def annotations(module: Any) -> dict[str, Any]:
    """Those of the root block, where a trace leaves its decisions for the builder."""
    return dict(module["main"].body.block.annotations.items())


def keyed(schedule: Any, key: str) -> Any:
    schedule.annotate(schedule.get_sblock("root"), _KEY, key)
    return schedule


def key_of(module: Any) -> str:
    return str(annotations(module)[_KEY])


def candidate(schedule: Any) -> Any:
    return ms.MeasureCandidate(schedule, ms.arg_info.ArgInfo.from_entry_func(schedule.mod))


def finished(seconds: float | None, error: str | None = None) -> Any:
    result = ms.runner.RunnerResult(None if seconds is None else [seconds], error)
    return ms.runner.RunnerFuture(lambda: True, lambda: result)


class Session:
    """One run of the task scheduler. An error in one of our parts ends it, and is raised again as it was."""

    def __init__(self, title: str, trials: int) -> None:
        self.left = trials
        self._steps = iter(progress(range(trials), title, trials))
        self._errors: list[BaseException] = []

    def _kept(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def guarded(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except BaseException as error:
                self._errors.append(error)
                raise RuntimeError("tuning has stopped") from None

        return guarded

    def strategy(self, propose: Callable[[int], Sequence[Any]], batch: int) -> Any:
        """`propose` gives up to so many schedules, and none when it has no more."""

        def generate() -> list[Any] | None:
            found = propose(min(batch, self.left)) if self.left > 0 else []
            self.left -= len(found)
            return [candidate(each) for each in found] or None

        return _Strategy(self._kept(generate))

    def tune(
        self,
        tasks: Sequence[tuple[Any, float]],
        build: Callable[[Any], Any],
        run: Callable[[Sequence[Any]], list[Any]],
        measured: Callable[[int, Sequence[Any], Sequence[Any]], None],
    ) -> None:
        """`tasks` are contexts with their weights. `measured` gets a task's number, candidates and results."""

        def note(task: int, candidates: Sequence[Any], results: Sequence[Any]) -> None:
            measured(task, candidates, results)
            for _ in results:
                next(self._steps, None)

        try:
            ms.task_scheduler.GradientBased(seed=_SEED).tune(
                tasks=[each for each, _ in tasks],
                task_weights=[float(weight) for _, weight in tasks],
                max_trials_global=self.left,
                max_trials_per_task=self.left,
                num_trials_per_iter=self.left,
                builder=_Builder(self._kept(build)),
                runner=_Runner(self._kept(run)),
                measure_callbacks=[_Callback(self._kept(note)), ms.measure_callback.RemoveBuildArtifact()],
                database=None,
                cost_model=None,
            )
        except RuntimeError:
            if self._errors:
                raise self._errors[0] from self._errors[0].__cause__
            raise
        finally:
            for _ in self._steps:
                pass


@derived_object
class _Strategy(ms.search_strategy.PySearchStrategy):
    def __init__(self, generate: Callable[[], list[Any] | None]) -> None:
        self._generate = generate

    def generate_measure_candidates(self) -> list[Any] | None:
        return self._generate()

    def _initialize_with_tune_context(self, context: Any) -> None: ...

    def pre_tuning(self, *_: Any) -> None: ...

    def post_tuning(self) -> None: ...

    def notify_runner_results(self, *_: Any) -> None: ...

    def clone(self) -> Any:
        return _Strategy(self._generate)


@derived_object
class _Builder(ms.builder.PyBuilder):
    def __init__(self, build_one: Callable[[Any], Any]) -> None:
        self._build_one = build_one

    def build(self, build_inputs: Sequence[Any]) -> list[Any]:
        return [self._build_one(each.mod) for each in build_inputs]


@derived_object
class _Runner(ms.runner.PyRunner):
    def __init__(self, run_all: Callable[[Sequence[Any]], list[Any]]) -> None:
        self._run_all = run_all

    def run(self, runner_inputs: Sequence[Any]) -> list[Any]:
        return self._run_all(runner_inputs)


@derived_object
class _Callback(ms.measure_callback.PyMeasureCallback):
    def __init__(self, note: Callable[..., None]) -> None:
        self._note = note

    def apply(self, _scheduler: Any, task: int, candidates: Sequence[Any], _built: Any, results: Sequence[Any]) -> None:
        self._note(task, candidates, results)
