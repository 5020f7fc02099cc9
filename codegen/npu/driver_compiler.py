"""Asking the driver what a board makes of a graph. Its cycles are estimates: nothing has been measured on silicon."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from tvm_vx.codegen import templates
from tvm_vx.codegen.npu.graph import NpuGraph
from tvm_vx.codegen.npu.worker import open_graph, serialize
from tvm_vx.files import cached_folder, digest
from tvm_vx.runtime.driver.process import BLOCK_MARK, Driver, without_start_up_work
from tvm_vx.runtime.driver.sdk import DRIVER_SETTINGS, Sdk
from tvm_vx.target import find_chip
from tvm_vx.target.cost.prices import board_of
from tvm_vx.target.cost.schedule import TP_CORES, Block

_PRODUCTS = re.compile("CONV(?!ERT)|FULLY|GEMM|MATRIX|MATMUL|TENSOR2ROW", re.IGNORECASE)
_EXTENT = re.compile(r"^OutImage[XYZ]: ?(\d+)(?: \(sub: (\d+)\))?", re.MULTILINE)
_PRODUCT_CALLS = ("Conv2d", "DeConv2d", "GroupedConv2d", "Matmul")
_BY_PLANES = ("ACTIVATION", "TENSOR_COPY")
# The cycle model counts some transposes hundreds of times over. Those get the usual cycles for each element.
_MOST_READS, _USUAL_TRANSPOSE_CYCLES = 20, 0.53


def _field(text: str, name: str) -> str:
    found = re.search(rf"\b{name}: ?(\S+)", text)
    return found[1] if found else "0"


def _call_numbers(texts: Sequence[str], graph: NpuGraph) -> list[int | None]:
    """From 1. The driver gives a convolution the number of the activation that it fuses with, which is undone."""
    numbers = [int(_field(text, "uid")) for text in texts]
    known = [number if 0 < number <= len(graph.operations) else None for number in numbers]
    listed = set(known)
    unlisted = {
        call.outputs[0]: number
        for number, call in enumerate(graph.operations, 1)
        if call.call in _PRODUCT_CALLS and number not in listed
    }
    return [number and unlisted.get(graph.operations[number - 1].inputs[0], number) for number in known]


def parse(log: str, graph: NpuGraph, simulator_id: str) -> list[Block]:
    texts = without_start_up_work(log).split(BLOCK_MARK)[1:]
    known = _call_numbers(texts, graph)
    blocks, started, tp_cores = [], set[str](), board_of(find_chip(simulator_id).name).tp_cores
    for at, text in enumerate(texts):
        # Work that the driver added has no number. It prepares the next numbered call, or ends the last.
        number = next(filter(None, [*known[at:], *known[at::-1]]), 1) if known[at] is None else known[at]
        index = (number or 1) - 1
        call = graph.operations[index]
        engine, name = _field(text, "operation_target").rsplit("_", 1)[-1], _field(text, "operation_name")
        products = bool(_PRODUCTS.search(name)) or (known[at] is not None and call.call == "Matmul")
        depth = call.inputs[1].size // call.outputs[0].shape[1] if products and call.call in _PRODUCT_CALLS else 1
        traffic = int(_field(text, "ReadBW")) + int(_field(text, "WriteBW"))
        cycles = int(_field(text, "CycleCount"))
        alone = engine == "TP" and name.endswith(_BY_PLANES) and int(_field(text, "OrigInImageZ")) < TP_CORES
        if "TENSOR_TRANS" in name and traffic > _MOST_READS * call.inputs[0].byte_size:
            traffic, cycles = 2 * call.inputs[0].byte_size, round(_USUAL_TRANSPOSE_CYCLES * call.inputs[0].size)
        elif engine == "TP" and not alone and "TENSOR_TRANS" not in name:
            traffic //= tp_cores  # The model counts it once for each core.
        arithmetic = call.outputs[0].size * max(depth, 1)
        elements = math.prod(int(tile or whole) for whole, tile in _EXTENT.findall(text))
        starts = (identity := _field(text, "abs_op_id")) not in started
        started.add(identity)
        blocks.append(
            Block(engine, name, cycles, traffic, call.source, products, arithmetic, index, elements, starts, alone)
        )
    if re.search(r"\bSW \[\(", log):
        blocks.append(Block("SW", "software", 0, 0, "", False, 0))
    return blocks


def compiling_driver(sdk: Sdk, simulator_id: str, graph: NpuGraph, for_a_board: bool = True) -> Driver:
    """Compiling takes seconds, so a driver that hangs in it is not waited for as long as one that runs."""
    weight_mb = sum(tensor.byte_size for tensor in graph.tensors() if tensor.data is not None) / 1e6
    seconds = 120 + len(graph.operations) + 10 * weight_mb
    return Driver(sdk, simulator_id, for_a_board=for_a_board, cycles=True, memory=graph.memory_needed, seconds=seconds)


class DriverCompiler:
    """Compiles graphs as a board's driver would. Results are cached."""

    def __init__(self, sdk: Sdk, simulator_id: str, stock_flags: bool = False) -> None:
        self._sdk, self._simulator_id, self._stock_flags = sdk, simulator_id, stock_flags
        self._driver: Driver | None = None
        self._memory = 0

    def __enter__(self) -> "DriverCompiler":
        return self

    def __exit__(self, *_: object) -> None:
        if self._driver:
            self._driver.stop()

    def _measure(self, graph: NpuGraph, name: str) -> list[Block]:
        """In one driver process, which is started again after a crash."""
        if self._driver is None or not self._driver.alive or graph.memory_needed > self._memory:
            self.__exit__()
            self._memory = max(2 * graph.memory_needed, 1 << 26)
            self._driver = Driver(
                self._sdk,
                self._simulator_id,
                for_a_board=True,
                cycles=True,
                stock_flags=self._stock_flags,
                memory=self._memory,
            )
        handle = open_graph(self._driver, graph, name)
        self._driver.compile(handle)
        blocks = parse(self._driver.last_log, graph, self._simulator_id)
        self._driver.close(handle)
        return blocks

    def _cached(self, kind: str, graph: NpuGraph, fill: Callable[[Path], object]) -> Path:
        sources = json.dumps([operation.source for operation in graph.operations])
        content = (serialize(graph), graph.weights()[0], sources, templates.source_file("region/vx_region.h"))
        columns = " ".join(field.name for field in dataclasses.fields(Block))
        driver = json.dumps([self._simulator_id, self._sdk.version, DRIVER_SETTINGS, self._stock_flags])
        return cached_folder(kind, digest(driver, columns, *content), fill)

    def _stored_blocks(self, graph: NpuGraph, measure: Callable[[], list[Block]]) -> list[Block]:
        def fill(draft: Path) -> None:
            (draft / "blocks.json").write_text(json.dumps([dataclasses.astuple(block) for block in measure()]))

        folder = self._cached("blocks", graph, fill)
        return [Block(*fields) for fields in json.loads((folder / "blocks.json").read_text())]

    def blocks(self, graph: NpuGraph, name: str = "region") -> list[Block]:
        return self._stored_blocks(graph, lambda: self._measure(graph, name))

    def _export(self, graph: NpuGraph, name: str, for_a_board: bool) -> bytes:
        """Each graph has a process of its own, so that it does not depend on what the driver saw before."""
        with compiling_driver(self._sdk, self._simulator_id, graph, for_a_board) as driver:
            binary = driver.export(open_graph(driver, graph, name))
            if for_a_board:
                self._stored_blocks(graph, lambda: parse(driver.last_log, graph, self._simulator_id))
        return binary

    def exported(self, graph: NpuGraph, name: str = "region", for_a_board: bool = True) -> bytes:
        """The graph's NBG, for a board or else for the simulator. Nothing is computed on the way."""

        def fill(draft: Path) -> None:
            (draft / "graph.nb").write_bytes(self._export(graph, name, for_a_board))

        folder = self._cached("nbgs" if for_a_board else "stand-ins", graph, fill)
        if for_a_board:
            self._cached("exportable", graph, lambda _: None)
        return (folder / "graph.nb").read_bytes()

    def check_export(self, graph: NpuGraph, name: str = "region") -> None:
        """Raises what exporting would. It keeps no NBG, which would hold the weights again."""
        self._cached("exportable", graph, lambda _: self._export(graph, name, True))
