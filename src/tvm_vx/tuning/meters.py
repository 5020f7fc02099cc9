"""What a lowered model costs: the estimate on the driver's schedule, or the time that boards take."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tvm_vx.codegen.npu.driver_compiler import DriverCompiler
from tvm_vx.errors import SdkError, VxError
from tvm_vx.export.packaging import package_of
from tvm_vx.package.archive import Package
from tvm_vx.runtime.rpc import ITS_OWN, LostError, RemoteBackend, Tracker
from tvm_vx.stages import Lowered

_TIMED_RUNS = 5
_LONGEST_SECONDS = 900


@dataclass(frozen=True)
class Cost:
    ms: float
    cautious: float = 0.0
    """The estimate with a dear shader, TP engine and memory."""
    cycles: int = 0
    basis: str = "estimate"
    """Or the device that was timed."""
    listed: Sequence[float] = ()
    """The milliseconds under each fixed price list."""

    def is_safely_below(self, other: "Cost") -> bool:
        """Whether no other way of pricing makes it the slower."""
        return self.cautious <= other.cautious and all(a <= b for a, b in zip(self.listed, other.listed))


class Meter(Protocol):
    name: str
    """Trials of one name are comparable."""
    least_gain: float

    def batch(self) -> int: ...

    def costs(self, trials: Sequence[Lowered]) -> list[Cost | VxError]: ...


class Estimator:
    name, least_gain = "estimate", 1e-4

    def __init__(self, model: DriverCompiler) -> None:
        self._model = model

    def batch(self) -> int:
        return 1

    def _cost(self, trial: Lowered) -> Cost | VxError:
        try:
            schedules = {name: self._model.blocks(graph, name) for name, graph in trial.npu_graphs.items()}
        except SdkError as error:
            return error
        estimate = trial.estimate(schedules)
        cycles = sum(block.cycles * estimate.runs[name] for name, blocks in schedules.items() for block in blocks)
        return Cost(estimate.ms, estimate.cautious_cycles, cycles, listed=estimate.listed_ms)

    def costs(self, trials: Sequence[Lowered]) -> list[Cost | VxError]:
        return [self._cost(each) for each in trials]


class Boards:
    """Each server under the key takes one trial at a time."""

    least_gain = 0.02

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self.name = tracker, f"rpc {tracker.key}"

    def batch(self) -> int:
        return self._tracker.servers(self._tracker.connect())

    def _timed(self, package: Package) -> Cost:
        inputs = [np.zeros(port.shape, port.stored_dtype) for port in package.all_inputs]
        board, seconds = RemoteBackend(self._tracker, package, ITS_OWN, None, _LONGEST_SECONDS), []
        try:
            for _ in range(1 + (_TIMED_RUNS if board.device == "npu" else 1)):  # The first builds the graphs.
                board.run(inputs)
                seconds.append(board.seconds)
        finally:
            board.close()
        return Cost(1000 * min(seconds[1:]), basis=board.device)

    def costs(self, trials: Sequence[Lowered]) -> list[Cost | VxError]:
        results: list[Cost | VxError] = [LostError(f"No server '{self._tracker.key}' answered.") for _ in trials]

        def measure(at: int, package: Package) -> None:
            try:
                results[at] = self._timed(package)
            except VxError as error:
                results[at] = error

        # Daemons, since a request waits for ever if the last board has gone.
        threads = [
            threading.Thread(target=measure, args=(at, package_of(each)), daemon=True) for at, each in enumerate(trials)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(_LONGEST_SECONDS)
        return list(results)
