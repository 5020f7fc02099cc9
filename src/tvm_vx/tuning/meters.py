"""What a lowered model costs: the estimate on the driver's schedule, or the time that boards take."""

import math
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tvm_vx.codegen.cost import cpu_elements
from tvm_vx.codegen.npu.driver_compiler import DriverCompiler
from tvm_vx.errors import SdkError, VxError
from tvm_vx.export.packaging import Packager
from tvm_vx.ir import ops
from tvm_vx.package.archive import Package
from tvm_vx.quantization.plan import Plan
from tvm_vx.runtime.rpc import ITS_OWN, LostError, RemoteBackend, Tracker
from tvm_vx.stages import Compilation, Lowered
from tvm_vx.target.cost.lists import LISTS, tally_of
from tvm_vx.target.cost.prices import board_of
from tvm_vx.target.cost.work import npu_work, total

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


@dataclass(frozen=True)
class Trial:
    compilation: Compilation
    plan: Plan
    lowered: Lowered

    def package(self) -> Package:
        return Packager(self.compilation, self.lowered, {}).package(self.plan)


class Meter(Protocol):
    name: str
    """Trials of one name are comparable."""
    least_gain: float

    def batch(self) -> int: ...

    def costs(self, trials: Sequence[Trial]) -> list[Cost | VxError]: ...


class Estimator:
    name, least_gain = "estimate", 1e-4

    def __init__(self, model: DriverCompiler) -> None:
        self._model = model

    def batch(self) -> int:
        return 1

    def _cost(self, trial: Trial) -> Cost | VxError:
        chip, parts = trial.compilation.target.chip, trial.lowered.partitioned
        assert chip is not None
        runs = Counter(node.name for node in parts.main.nodes if node.is_a(ops.RegionCall))
        try:
            schedules = {name: self._model.blocks(graph, name) for name, graph in trial.lowered.npu_graphs.items()}
        except SdkError as error:
            return error
        ports, pairs = (*trial.lowered.inputs, *trial.lowered.outputs), trial.compilation.model.state
        state = {*pairs, *pairs.values()}
        on_cpu = {
            "graph_run": runs.total(),
            "converted_element": sum(math.prod(port.shape) for port in ports if port.stored and port.name not in state),
            "cpu_element": cpu_elements(parts.fallbacks),
            "cpu_mac": sum(node.products for node in parts.fallbacks),
        }
        graphs = trial.lowered.npu_graphs.items()
        work = total([on_cpu, *(total(npu_work(each, schedules[name], chip), runs[name]) for name, each in graphs)])
        cycles = sum(block.cycles * runs[name] for name, blocks in schedules.items() for block in blocks)
        board, tallies = board_of(chip.name), {name: tally_of(blocks) for name, blocks in schedules.items()}
        host = board.milliseconds(on_cpu | {"graph_run": 0})
        listed = [
            host + sum(runs[name] * prices.milliseconds(tally) for name, tally in tallies.items())
            for prices in LISTS.values()
        ]
        return Cost(board.milliseconds(work), board.cautious_cycles(work), cycles, listed=listed)

    def costs(self, trials: Sequence[Trial]) -> list[Cost | VxError]:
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

    def costs(self, trials: Sequence[Trial]) -> list[Cost | VxError]:
        results: list[Cost | VxError] = [LostError(f"No server '{self._tracker.key}' answered.") for _ in trials]

        def measure(at: int, package: Package) -> None:
            try:
                results[at] = self._timed(package)
            except VxError as error:
                results[at] = error

        # Daemons, since a request waits for ever if the last board has gone.
        threads = [
            threading.Thread(target=measure, args=(at, each.package()), daemon=True) for at, each in enumerate(trials)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(_LONGEST_SECONDS)
        return list(results)
