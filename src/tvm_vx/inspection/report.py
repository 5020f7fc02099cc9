"""What a package holds and what it costs. Nothing from the package is executed."""

import csv
import io
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tvm_vx.codegen.npu.driver_compiler import DriverCompiler
from tvm_vx.codegen.npu.graph import NpuGraph
from tvm_vx.errors import InputError, choices_hint
from tvm_vx.export.stored_graphs import npu_graphs
from tvm_vx.export.tflite.delegated import Delegated
from tvm_vx.inspection.advice import advice_on
from tvm_vx.inspection.estimate import package_estimate
from tvm_vx.package.archive import Package
from tvm_vx.package.typed_json import as_json
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.timing import NOT_ON_SILICON, SCALED
from tvm_vx.target.cost.estimate import Estimate
from tvm_vx.target.cost.schedule import Block, by_engine

CAVEAT = "Cycles are the vendor model's estimates, and are not board time; nothing has run on silicon."
LAYER_ORDERS = ("model", "time")
COLUMNS = ("name", "op", "engine", "format", "cycles", "macs", "ddr_bytes", "steps", "sqnr_db", "ms", "share")
OVERHEADS = {"graph_runs": "graph runs", "conversion": "host conversion", "copies": "port copies"}
_COPIED = ("format_version", "producer", "model", "target", "options", "state", "fallbacks", "calibration", "notes")


@dataclass(frozen=True)
class Report:
    """`content` is what `vxc inspect --json` prints; its keys are also attributes."""

    content: dict[str, Any]

    def __getattr__(self, key: str) -> Any:
        if key == "content" or key not in self.content:
            raise AttributeError(key)
        return self.content[key]

    def __getitem__(self, key: str) -> Any:
        return self.content[key]

    def to_json(self) -> dict[str, Any]:
        return self.content

    def to_csv(self) -> str:
        def cell(value: Any) -> Any:
            # A spreadsheet would run a name that starts like a formula.
            return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

        stream = io.StringIO()
        csv.writer(stream).writerows([COLUMNS, *([cell(row[key]) for key in COLUMNS] for row in self.layers)])
        return stream.getvalue()


def is_a_layer_table(path: Path) -> bool:
    """A CSV file has no room for a seal."""
    with path.open("rb") as stream:
        return stream.readline(1000) == ",".join(COLUMNS).encode() + b"\r\n"


def _schedules(package: Package, graphs: dict[str, NpuGraph]) -> dict[str, list[Block]] | None:
    if (installed := sdk.find()) is None:
        return None
    with DriverCompiler(installed, package.manifest.chip_model) as model:
        return {name: model.blocks(graph, name) for name, graph in graphs.items()}


def _estimate(package: Package) -> Estimate | None:
    if package.target == "llvm":
        return None
    if package.manifest.delegate:
        return Delegated.of(package).estimate()
    graphs = npu_graphs(package)
    return package_estimate(package, graphs, _schedules(package, graphs))


def _blocks(estimate: Estimate | None) -> list[Block] | None:
    """The driver's work, as often as one inference runs it."""
    if estimate is None or estimate.schedules is None:
        return None
    return [block for name, runs in estimate.runs.items() for block in [*estimate.schedules[name]] * runs]


def _layers(package: Package, estimate: Estimate | None, blocks: list[Block] | None) -> list[dict[str, Any]]:
    by_source: dict[str, list[Block]] = defaultdict(list)
    for block in blocks or ():
        by_source[block.source].append(block)
    layers, times = [], estimate.by_source() if estimate else {}
    for index, row in enumerate(as_json(package.manifest.layers)):
        own = by_source[row["name"]]
        costed = blocks is not None and "npu" in row["device"]
        engines = [name for name, cycles in by_engine(own).items() if cycles] or ["free" if costed else "NPU"]
        engine = "+".join([*(engines if "npu" in row["device"] else ()), *(["CPU"] if "cpu" in row["device"] else ())])
        figures = {"cycles": sum(block.cycles for block in own), "ddr_bytes": sum(block.ddr_bytes for block in own)}
        layer = {**row, "index": index, "engine": engine, "ms": None, "share": None}
        if estimate:
            ms = times.get(row["name"], 0)
            layer |= {"ms": ms, "share": ms and ms / estimate.ms}
        layers.append(layer | (figures if costed else dict.fromkeys(figures)))
    return layers


def _overheads(package: Package, estimate: Estimate) -> dict[str, float]:
    """The time that is no layer's. `copies` are the calls that only bring a graph's inputs and outputs in form."""
    layers, price = {layer.name for layer in package.manifest.layers}, estimate.board.milliseconds
    return {
        "graph_runs": price({"graph_run": estimate.work["graph_run"]}),
        "conversion": price({"converted_element": estimate.converted}),
        "copies": sum(ms for source, ms in estimate.by_source().items() if source not in layers),
    }


def _timing(package: Package, estimate: Estimate | None) -> dict[str, Any]:
    if estimate is None:
        absent = (
            "latency_ms",
            "latency_basis",
            "latency_scaled",
            "latency_note",
            "memory_bytes",
            "work",
            "overhead_ms",
        )
        return {**dict.fromkeys(absent), "advice": []}
    figures = estimate.stored()
    note = f"{NOT_ON_SILICON} {SCALED}" if figures["latency_scaled"] else NOT_ON_SILICON
    overheads, advice = _overheads(package, estimate), advice_on(estimate, package.manifest)
    return {**figures, "latency_note": note, "overhead_ms": overheads, "advice": advice}


def inspect_package(package: Package, sort: str = "model") -> Report:
    if sort not in LAYER_ORDERS:
        raise InputError(f"--sort '{sort}' is unknown. {choices_hint(sort, LAYER_ORDERS)}")
    manifest, estimate = package.manifest, _estimate(package)
    blocks = _blocks(estimate)
    layers = _layers(package, estimate, blocks)
    if sort == "time":
        layers.sort(key=lambda layer: -(layer["ms"] or 0))

    def count(test: Any) -> int | None:
        return None if blocks is None else sum(map(test, blocks))

    cycles = None if blocks is None else by_engine(blocks)
    return Report(
        {
            **{key: as_json(getattr(manifest, key)) for key in _COPIED},
            "delegate": manifest.delegate and as_json(replace(manifest.delegate, channel_orders={})),
            "sound": manifest.sound and as_json(manifest.sound),
            "task": manifest.task and manifest.task.name,
            "inputs": [port.to_json() for port in package.inputs],
            "outputs": [port.to_json() for port in package.outputs],
            "entry_points": {
                name: {"inputs": [port.to_json() for port in each.inputs], "estimate": each.manifest.estimate}
                for name, each in package.entry_points.items()
            },
            "builds": as_json(manifest.builds),
            "npu_regions": len(manifest.regions),
            "region_runs": sum(entry.runs for entry in manifest.regions),
            **_timing(package, estimate),
            "layers": layers,
            "cycles": cycles,
            "cycles_note": CAVEAT,
            "total_cycles": cycles and sum(cycles.values()),
            "macs": sum(row["macs"] for row in layers),
            "ddr_bytes": count(lambda block: block.ddr_bytes),
            "shader_ops": count(lambda block: block.engine == "SH"),
            "products_on_shader": count(lambda block: block.engine == "SH" and block.products),
            "software_ops": count(lambda block: block.engine == "SW"),
        }
    )
