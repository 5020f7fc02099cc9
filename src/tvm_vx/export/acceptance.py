"""Asking the driver whether it takes a lowered model, and lowering it otherwise where it does not."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from tvm_vx.codegen.npu.driver_compiler import DriverCompiler
from tvm_vx.codegen.npu.graph import NpuGraph
from tvm_vx.codegen.npu.graph_builder import Refusal
from tvm_vx.codegen.npu.workarounds.bisection import failing_calls
from tvm_vx.codegen.npu.workarounds.unknown_faults import WAYS_WITHIN_A_REGION, Avoidance, Avoided, Way
from tvm_vx.codegen.npu.worker import sources as worker_sources
from tvm_vx.codegen.npu.worker import tiny_graph
from tvm_vx.errors import DriverError, SdkError, UnsupportedError
from tvm_vx.export.nbg_versions import VersionError, in_version
from tvm_vx.parallel import Job
from tvm_vx.progress import waiting
from tvm_vx.runtime.driver import precompiled
from tvm_vx.runtime.driver.sdk import Sdk
from tvm_vx.runtime.driver.sdk import find as find_sdk
from tvm_vx.stages import Lowered
from tvm_vx.target import Chip
from tvm_vx.target.cost.schedule import Block

log = logging.getLogger(__name__)

Failure = DriverError | VersionError


@dataclass(frozen=True)
class Wanted:
    """What the output format needs of the driver."""

    nbgs: bool = False
    version: int | None = None
    board_api: str = "openvx"
    one_graph: bool = False


@dataclass(frozen=True)
class Accepted:
    lowered: Lowered
    schedules: Mapping[str, list[Block]] | None = None
    """None if the driver was not asked."""
    nbgs: Mapping[str, bytes] = field(default_factory=dict)
    """By their members' names in a package."""
    notes: tuple[str, ...] = ()


class _Exporter:
    def __init__(self, model: DriverCompiler, chip: Chip, wanted: Wanted) -> None:
        self._model, self._chip, self._wanted = model, chip, wanted

    def nbgs(self, graph: NpuGraph, name: str) -> dict[str, bytes]:
        """The board's, and the simulator's where that is another. The graph is tried even if none is wanted."""
        wanted = self._wanted
        if not wanted.nbgs:
            self._model.check_export(graph, name)
            return {}
        made = self._model.exported(graph, name)
        shipped = in_version(made, wanted.version, wanted.board_api)
        if not self._chip.simulates_its_nbgs:
            made = self._model.exported(graph, name, for_a_board=False)
        simulated = in_version(made, wanted.version)
        stand_in = {precompiled.simulator_member(name): simulated} if simulated != shipped else {}
        return {precompiled.member(name): shipped, **stand_in}

    def fails(self, graph: NpuGraph) -> bool:
        try:
            self.nbgs(graph, "part")
        except (DriverError, VersionError):
            return True
        return False


def _in_words(failure: Failure) -> str:
    return f"the driver {failure.what}" if isinstance(failure, DriverError) else str(failure)


def _refusal(layer: str, failure: Failure, wanted: Wanted) -> Exception:
    start = f"The layer '{layer}' cannot be exported in any form: {_in_words(failure)}.\n"
    if isinstance(failure, VersionError):
        return UnsupportedError(
            f"{start}If the board's library accepts a later version, name it with --nbg-version. "
            "If the board has TIM-VX, use --output-format cpp."
        )
    remedy = "Use --output-format c or tar, which can run it on the CPU." if wanted.one_graph else "Please report it."
    return DriverError(f"{start}{remedy}\n{failure}")


def _untried_ways(last: Avoidance | None, failure: Failure, wanted: Wanted) -> list[Way]:
    # The CPU is no cure for a version that the user chose too early for the chip.
    ways = WAYS_WITHIN_A_REGION if wanted.one_graph or isinstance(failure, VersionError) else tuple(Way)
    tried = list(Way)[: list(Way).index(last.way) + 1] if last else []
    return [way for way in ways if way not in tried]


def _notes(avoided: Avoided) -> Iterator[str]:
    layers: dict[Avoidance, list[str]] = defaultdict(list)
    for layer, avoidance in avoided.items():
        layers[avoidance].append(layer)
    for avoidance, (first, *others) in layers.items():
        more = f" and {len(others)} like it" if others else ""
        yield f"At the layer '{first}'{more}, {avoidance.failure}. So it {avoidance.way.value}. Please report this."


@contextlib.contextmanager
def getting_ready(chip: Chip | None) -> Iterator[None]:
    """The first compile on a machine builds the library that hands graphs to the driver. It starts on another core."""
    installed = find_sdk() if chip else None
    with Job(lambda: installed and installed.library(worker_sources()), installed is not None) as building:
        yield
        if building.is_started:
            with contextlib.suppress(SdkError):  # It is raised again where the library is needed.
                building.result()


def accepted(lower: Callable[[Avoided], Lowered], sdk: Sdk, chip: Chip, wanted: Wanted) -> Accepted:
    """The first lowering of which the driver exports every region. `lower` is told which layers to treat otherwise."""
    avoided: dict[str, Avoidance] = {}
    lowered = lower(avoided)
    with DriverCompiler(sdk, chip.simulator_id) as model:
        exporter = _Exporter(model, chip, wanted)
        while True:
            nbgs: dict[str, bytes] = {}
            try:
                for name, graph in lowered.npu_graphs.items():
                    with waiting(f"The driver is compiling {name}"):
                        nbgs |= exporter.nbgs(graph, name)
            except (DriverError, VersionError) as failure:
                if exporter.fails(tiny_graph()) and isinstance(failure, DriverError):
                    raise  # The SDK is at fault, and no layer.
                with waiting(f"Looking for the layer at which {_in_words(failure)}"):
                    layers = list(dict.fromkeys(call.source for call in failing_calls(graph, exporter.fails)))
                lowered = _lowered_otherwise(lower, avoided, layers, failure, wanted)
                continue
            schedules = {name: model.blocks(graph, name) for name, graph in lowered.npu_graphs.items()}
            return Accepted(lowered, schedules, nbgs, tuple(_notes(avoided)))


def _lowered_otherwise(
    lower: Callable[[Avoided], Lowered],
    avoided: dict[str, Avoidance],
    layers: list[str],
    failure: Failure,
    wanted: Wanted,
) -> Lowered:
    """Takes the next way round these layers, and adds it to `avoided`."""
    for way in _untried_ways(avoided.get(layers[0]), failure, wanted):
        for layer in layers:
            if way in _untried_ways(avoided.get(layer), failure, wanted):
                avoided[layer] = Avoidance(way, _in_words(failure))
        log.info("At the layer '%s', %s. Trying a form in which it %s.", layers[0], _in_words(failure), way.value)
        try:
            return lower(avoided)
        except Refusal:
            continue
    raise _refusal(layers[0], failure, wanted) from failure
