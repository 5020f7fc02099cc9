"""Asking the driver for its schedule. Its cycles are estimates: nothing here has been measured on silicon."""

import dataclasses
import json
import math
import re

from tvm_vx.codegen import templates
from tvm_vx.codegen.npu_graph import NpuGraph
from tvm_vx.codegen.worker import open_graph, serialize
from tvm_vx.files import cached_folder, digest
from tvm_vx.runtime.driver import Driver
from tvm_vx.runtime.sdk import Sdk
from tvm_vx.target.costs import Block

_PRODUCTS = re.compile("CONV(?!ERT)|FULLY|GEMM|MATRIX|MATMUL|TENSOR2ROW", re.IGNORECASE)
_EXTENT = re.compile(r"^OutImage[XYZ]: ?(\d+)(?: \(sub: (\d+)\))?", re.MULTILINE)
_PRODUCT_CALLS = ("Conv2d", "DeConv2d", "GroupedConv2d", "Matmul")


def parse(log: str, graph: NpuGraph) -> list[Block]:
    def field(text: str, name: str) -> str:
        found = re.search(rf"\b{name}: ?(\S+)", text)
        return found[1] if found else "0"

    texts = log.split("**********Show Perf********")[1:]
    numbers = [int(field(text, "uid")) for text in texts]
    known = [number if 0 < number <= len(graph.operations) else None for number in numbers]
    blocks, started = [], set[str]()
    for at, text in enumerate(texts):
        # Work that the driver added has no number. It prepares the next numbered call, or ends the last.
        number = next(filter(None, [*known[at:], *known[at::-1]]), 1) if known[at] is None else known[at]
        index = (number or 1) - 1
        call = graph.operations[index]
        engine, name = field(text, "operation_target").rsplit("_", 1)[-1], field(text, "operation_name")
        products = bool(_PRODUCTS.search(name)) or (known[at] is not None and call.call == "Matmul")
        depth = call.inputs[1].size // call.outputs[0].shape[1] if products and call.call in _PRODUCT_CALLS else 1
        traffic = int(field(text, "ReadBW")) + int(field(text, "WriteBW"))
        cycles = int(field(text, "CycleCount"))
        arithmetic = call.outputs[0].size * max(depth, 1)
        elements = math.prod(int(tile or whole) for whole, tile in _EXTENT.findall(text))
        starts = (identity := field(text, "abs_op_id")) not in started
        started.add(identity)
        blocks.append(Block(engine, name, cycles, traffic, call.source, products, arithmetic, index, elements, starts))
    if re.search(r"\bSW \[\(", log):
        blocks.append(Block("SW", "software", 0, 0, "", False, 0))
    return blocks


class CycleModel:
    """Costs graphs in one driver process, which it starts again after a crash. Results are cached."""

    def __init__(self, sdk: Sdk, simulator_id: str) -> None:
        self._sdk, self._simulator_id = sdk, simulator_id
        self._driver: Driver | None = None
        self._memory = 0

    def __enter__(self) -> "CycleModel":
        return self

    def __exit__(self, *_: object) -> None:
        if self._driver:
            self._driver.stop()

    def _measure(self, graph: NpuGraph, name: str) -> list[Block]:
        if self._driver is None or not self._driver.alive or graph.memory_needed > self._memory:
            self.__exit__()
            self._memory = max(2 * graph.memory_needed, 1 << 26)
            self._driver = Driver(self._sdk, self._simulator_id, cycles=True, memory=self._memory)
        handle = open_graph(self._driver, graph, name)
        self._driver.compile(handle)
        blocks = parse(self._driver.last_log, graph)
        self._driver.close(handle)
        return blocks

    def blocks(self, graph: NpuGraph, name: str = "region") -> list[Block]:
        sources = json.dumps([operation.source for operation in graph.operations])
        content = (serialize(graph), graph.weights()[0], sources, templates.source_file("vx_region.h"))
        columns = " ".join(field.name for field in dataclasses.fields(Block))
        folder = cached_folder(
            "cycles",
            digest(self._simulator_id, self._sdk.version, columns, *content),
            lambda draft: (draft / "blocks.json").write_text(
                json.dumps([dataclasses.astuple(block) for block in self._measure(graph, name)])
            ),
        )
        return [Block(*fields) for fields in json.loads((folder / "blocks.json").read_text())]
