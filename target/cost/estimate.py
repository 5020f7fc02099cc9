"""The one sum of what an inference costs. The passes, the precision search, the tuner and the reports all use it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tvm_vx.package.manifest import StoredEstimate
from tvm_vx.package.ports import Port
from tvm_vx.target.chips import Chip
from tvm_vx.target.cost.graph import Call, Graph
from tvm_vx.target.cost.lists import LISTS, tally_of
from tvm_vx.target.cost.memory import memory_bytes
from tvm_vx.target.cost.prediction import predicted_schedule
from tvm_vx.target.cost.prices import Board, board_of, latency_range
from tvm_vx.target.cost.schedule import Block
from tvm_vx.target.cost.work import Work, npu_work, total


def converted_elements(ports: Iterable[Port], state: Mapping[str, str]) -> int:
    """State stays in the NPU's format from one inference to the next."""
    kept = {*state, *state.values()}
    return sum(math.prod(port.shape) for port in ports if port.stored and port.name not in kept)


@dataclass(frozen=True)
class Estimate:
    chip: Chip
    graphs: Mapping[str, Graph]
    runs: Mapping[str, int]
    """How often an inference runs each graph."""
    cpu_layers: Mapping[str, Work] = field(default_factory=dict)
    converted: int = 0
    """The values of inputs and outputs that the host converts."""
    schedules: Mapping[str, Sequence[Block]] | None = None
    """The driver's, for each graph. Without them they are predicted."""

    @cached_property
    def board(self) -> Board:
        return board_of(self.chip.name)

    @cached_property
    def calls(self) -> dict[Call, Work]:
        found = {}
        for name, graph in self.graphs.items():
            schedule = predicted_schedule(graph, self.chip) if self.schedules is None else self.schedules[name]
            for call, work in zip(graph.operations, npu_work(graph, schedule, self.chip)):
                found[call] = total([work], self.runs[name])
        return found

    @property
    def _host_work(self) -> Work:
        return total([{"converted_element": self.converted}, *self.cpu_layers.values()])

    @cached_property
    def work(self) -> Work:
        return total([{"graph_run": sum(self.runs.values())}, self._host_work, *self.calls.values()])

    @cached_property
    def ms(self) -> float:
        return self.board.milliseconds(self.work)

    @property
    def cautious_cycles(self) -> float:
        """What choices are compared by."""
        return self.board.cautious_cycles(self.work)

    @property
    def listed_ms(self) -> list[float]:
        """Under each of the fixed price lists, which take the driver's own cycles."""
        assert self.schedules is not None
        tallies = {name: tally_of(blocks) for name, blocks in self.schedules.items()}
        on_the_host = self.board.milliseconds(self._host_work)
        return [
            on_the_host + sum(self.runs[name] * prices.milliseconds(tally) for name, tally in tallies.items())
            for prices in LISTS.values()
        ]

    def by_source(self) -> dict[str, float]:
        """The milliseconds of each source layer, and of the calls that are no layer's."""
        parts = {name: [work] for name, work in self.cpu_layers.items()}
        for call, work in self.calls.items():
            parts.setdefault(call.source, []).append(work)
        return {name: self.board.milliseconds(total(works)) for name, works in parts.items()}

    def stored(self) -> StoredEstimate:
        return {
            "latency_ms": latency_range(self.ms),
            "latency_basis": "graph" if self.schedules is None else "schedule",
            "latency_scaled": not self.board.fitted_times,
            "memory_bytes": sum(map(memory_bytes, self.graphs.values())),
            "work": self.work,
        }
