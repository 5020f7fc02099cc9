"""One inference of a package on a board: its work, layer by layer, and the time and memory that it should take."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tvm_vx.codegen.npu.graph import NpuGraph, Operation
from tvm_vx.package.archive import Package
from tvm_vx.package.ports import Port
from tvm_vx.target import Chip, find_chip
from tvm_vx.target.cost import Block
from tvm_vx.target.cost.memory import memory_bytes
from tvm_vx.target.cost.prediction import predicted_schedule
from tvm_vx.target.cost.prices import Board, board_of, latency_range
from tvm_vx.target.cost.work import Work, npu_work, total


def converted_elements(ports: Iterable[Port], state: Mapping[str, str]) -> int:
    """State stays in the NPU's format from one inference to the next."""
    kept = {*state, *state.values()}
    return sum(math.prod(port.shape) for port in ports if port.stored and port.name not in kept)


@dataclass(frozen=True)
class Estimate:
    package: Package
    graphs: Mapping[str, NpuGraph]
    schedules: Mapping[str, Sequence[Block]] | None = None
    """The driver's, for each graph. Without them they are predicted."""

    @cached_property
    def chip(self) -> Chip:
        return find_chip(self.package.target)

    @cached_property
    def board(self) -> Board:
        return board_of(self.chip.name)

    @cached_property
    def runs(self) -> dict[str, int]:
        return {entry["name"]: entry["runs"] for entry in self.package.manifest["regions"]}

    @cached_property
    def calls(self) -> dict[Operation, Work]:
        found = {}
        for name, graph in self.graphs.items():
            schedule = predicted_schedule(graph, self.chip) if self.schedules is None else self.schedules[name]
            for call, work in zip(graph.operations, npu_work(graph, schedule, self.chip)):
                found[call] = total([work], self.runs[name])
        return found

    @cached_property
    def cpu_layers(self) -> dict[str, Work]:
        # A package from before `cpu_elements` has no CPU layer's size. The largest tensor at a border stands in.
        borders = [tensor.shape for graph in self.graphs.values() for tensor in (*graph.inputs, *graph.outputs)]
        usual = max(map(math.prod, borders or [port.shape for port in self.package.all_inputs]), default=0)
        return {
            row["name"]: {
                "cpu_element": row.get("cpu_elements", usual),
                "cpu_mac": row["macs"] if row["device"] == "cpu" else 0,
            }
            for row in self.package.manifest["layers"]
            if "cpu" in row["device"]
        }

    @cached_property
    def work(self) -> Work:
        ports, state = (*self.package.all_inputs, *self.package.all_outputs), self.package.manifest["state"]
        host = {"graph_run": sum(self.runs.values()), "converted_element": converted_elements(ports, state)}
        return total([host, *self.calls.values(), *self.cpu_layers.values()])

    @cached_property
    def ms(self) -> float:
        return self.board.milliseconds(self.work)

    @cached_property
    def layer_ms(self) -> dict[str, float]:
        parts: dict[str, list[Work]] = defaultdict(list, {name: [work] for name, work in self.cpu_layers.items()})
        for call, work in self.calls.items():
            parts[call.source].append(work)
        return {
            row["name"]: self.board.milliseconds(total(parts[row["name"]])) for row in self.package.manifest["layers"]
        }

    @property
    def overhead_ms(self) -> dict[str, float]:
        """The time that is no layer's. `copies` are the calls that only bring a graph's inputs and outputs in form."""
        copies = total(work for call, work in self.calls.items() if call.source not in self.layer_ms)
        return {
            "graph_runs": self.board.milliseconds({"graph_run": self.work["graph_run"]}),
            "conversion": self.board.milliseconds({"converted_element": self.work["converted_element"]}),
            "copies": self.board.milliseconds(copies),
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "latency_ms": latency_range(self.ms),
            "latency_basis": "graph" if self.schedules is None else "schedule",
            "latency_scaled": not self.board.fitted_times,
            "memory_bytes": sum(map(memory_bytes, self.graphs.values())),
            "work": self.work,
        }
