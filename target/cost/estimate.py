"""The one sum of what an inference costs. The passes, the precision search, the tuner and the reports all use it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tvm_vx.package.cameras import frame_shape
from tvm_vx.package.decoders.boxes import Boxes
from tvm_vx.package.decoders.task import StoredTask
from tvm_vx.package.fitting import Span
from tvm_vx.package.manifest import StoredEstimate
from tvm_vx.package.ports import Port
from tvm_vx.package.preprocessing import Preprocessing
from tvm_vx.target.chips import Chip
from tvm_vx.target.cost.graph import Call, Graph
from tvm_vx.target.cost.lists import LISTS, tally_of
from tvm_vx.target.cost.memory import memory_bytes
from tvm_vx.target.cost.prediction import predicted_schedule
from tvm_vx.target.cost.prices import Board, board_of, latency_range
from tvm_vx.target.cost.schedule import Block
from tvm_vx.target.cost.work import Work, npu_work, total

# Mixing a sample from four takes as long as converting two values, and a vector copies or compares 16 bytes in one.
_RESAMPLING, _VECTOR_BYTES = 2, 16


def frame_conversions(photos: Preprocessing, on_the_npu: bool) -> int:
    """The host's work on a frame of the camera's size: fitting it, or else copying it."""
    assert photos.camera is not None
    if on_the_npu:
        return math.prod(photos.frame_port.shape) // _VECTOR_BYTES
    across, down = (each.stop - each.start for each in map(Span.covered, photos.camera_placement))
    return _RESAMPLING * across * down * math.prod(frame_shape(photos.camera, 2, 2)) // 4


def converted_elements(
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    state: Mapping[str, str],
    photos: Preprocessing | None = None,
    task: StoredTask | None = None,
) -> int:
    """State stays in the NPU's format from one inference to the next. A detector's codes are only compared."""
    kept = {*state, *state.values()}
    given, made = ([port for port in ports if port.stored and port.name not in kept] for ports in (inputs, outputs))
    count = sum(math.prod(port.shape) for port in given)
    if task and isinstance(task.decoder, Boxes):
        count += sum(math.prod(port.shape) * np.dtype(port.stored_dtype).itemsize for port in made) // _VECTOR_BYTES
    else:
        count += sum(math.prod(port.shape) for port in made)
    return count + (frame_conversions(photos, photos.fits_on_the_npu) if photos and photos.camera_size else 0)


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
