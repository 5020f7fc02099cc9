"""What a package holds and what it costs. Nothing from the package is executed."""

import csv
import io
import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from tvm_vx.codegen.cycles import CycleModel
from tvm_vx.codegen.npu_graph import NpuGraph
from tvm_vx.errors import InputError, first_line
from tvm_vx.runtime import sdk
from tvm_vx.runtime.package import Package
from tvm_vx.target.costs import Block, by_engine

CAVEAT = "Cycles are the vendor model's estimates and undercount the shader; nothing has run on silicon."
COLUMNS = ("name", "op", "engine", "format", "cycles", "macs", "ddr_bytes", "steps", "sqnr_db")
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


def npu_graphs(package: Package) -> dict[str, NpuGraph]:
    try:
        return {
            entry["name"]: NpuGraph.from_json(
                json.loads(package.files[f"regions/{entry['name']}.json"]),
                package.files[f"regions/{entry['name']}.weights"],
            )
            for entry in package.manifest["regions"]
        }
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"The package's NPU graphs are damaged ({first_line(error)}). Compile the model again."
        ) from error


def _blocks(package: Package) -> list[Block] | None:
    """Each region's work, as often as one inference runs it."""
    if package.target == "llvm" or (installed := sdk.find()) is None:
        return None
    runs = {entry["name"]: entry["runs"] for entry in package.manifest["regions"]}
    with CycleModel(installed, package.manifest["simulator_id"]) as model:
        return [
            block for name, graph in npu_graphs(package).items() for block in model.blocks(graph, name) * runs[name]
        ]


def inspect_package(package: Package) -> Report:
    manifest, blocks = package.manifest, _blocks(package)
    by_source: dict[str, list[Block]] = defaultdict(list)
    for block in blocks or ():
        by_source[block.source].append(block)
    layers = []
    for row in manifest["layers"]:
        own = by_source[row["name"]]
        costed = blocks is not None and "npu" in row["device"]
        engines = [name for name, cycles in by_engine(own).items() if cycles] or ["free" if costed else "NPU"]
        engine = "+".join([*(engines if "npu" in row["device"] else ()), *(["CPU"] if "cpu" in row["device"] else ())])
        figures = {"cycles": sum(block.cycles for block in own), "ddr_bytes": sum(block.ddr_bytes for block in own)}
        layers.append({"sqnr_db": None, **row, "engine": engine, **(figures if costed else dict.fromkeys(figures))})

    def count(test: Any) -> int | None:
        return None if blocks is None else sum(map(test, blocks))

    cycles = None if blocks is None else by_engine(blocks)
    return Report(
        {
            **{key: manifest[key] for key in _COPIED},
            "inputs": [port.to_json() for port in package.inputs],
            "outputs": [port.to_json() for port in package.outputs],
            "builds": manifest["builds"],
            "npu_regions": len(manifest["regions"]),
            "region_runs": sum(entry["runs"] for entry in manifest["regions"]),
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
