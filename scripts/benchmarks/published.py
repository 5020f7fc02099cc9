"""The times that others measured on boards, each with the work in its model's -O0 graph.

Run it to count that work again, after a change to the -O0 lowering or to the counting. It needs the SDK, and a
folder with the files that published_times.toml names, which are not part of the project.
"""

import argparse
import json
import logging
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from scripts.benchmarks.networks import NETWORKS
from tvm_vx import stages
from tvm_vx.codegen.npu.driver_compiler import DriverCompiler
from tvm_vx.options import Options
from tvm_vx.quantization.nominal import nominal_plan
from tvm_vx.runtime.driver import sdk
from tvm_vx.target import Chip, find_chip
from tvm_vx.target.cost.work import Work

TIMES_FILE = Path(__file__).with_name("published_times.toml")
WORK_FILE = Path(__file__).with_name("published_work.json")


@dataclass(frozen=True)
class Timing:
    family: str
    model: str
    chip: str
    ms: float
    work: Work
    """By the driver's schedule."""
    predicted_work: Work
    """By the graph alone."""


def _listed() -> Iterator[tuple[dict[str, Any], str, dict[str, Any]]]:
    for model in tomllib.loads(TIMES_FILE.read_text())["models"]:
        name = PurePosixPath((model.get("file") or model["built"]).split(":")[-1]).name
        yield from ((model, name, time) for time in model["times"])


def timings() -> list[Timing]:
    counted = json.loads(WORK_FILE.read_text())
    return [
        Timing(entry["family"], model, time["chip"], time["ms"], **counted[f"{model} on {time['chip']}"])
        for entry, model, time in _listed()
    ]


def _lowered(path: Path, precision: str, chip: Chip) -> stages.Lowered:
    planned = stages.plan(stages.prepare(stages.import_model(path, chip.name, Options(opt_level=0))))
    if not planned.imported.is_quantized:
        planned = replace(planned, plan=nominal_plan(planned.graph, precision))
    lowered = stages.lower(stages.quantize(planned))
    if lowered.partitioned.fallbacks or len(lowered.npu_graphs) != 1:
        sys.exit(f"{path.name} is not one NPU graph on {chip.name}, so it is not like the model that was timed.")
    return lowered


def _count(lowered: stages.Lowered, driver: DriverCompiler) -> dict[str, Work]:
    schedules = {name: driver.blocks(graph) for name, graph in lowered.npu_graphs.items()}
    works = {"work": lowered.estimate(schedules).work, "predicted_work": lowered.estimate().work}
    return {key: {kind: round(work[kind]) for kind in sorted(work)} for key, work in works.items()}


def _source(model: str, folder: Path, scratch: Path) -> Path:
    if model not in NETWORKS:
        return folder / model
    net, outputs = NETWORKS[model]()
    return net.save(outputs, scratch / f"{model}.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds the model files")
    parser.add_argument("--chips", nargs="+", metavar="CHIP", help="count only their times again")
    arguments = parser.parse_args()
    folder = arguments.folder
    listed = {(model, time["chip"]): entry.get("precision", "uint8") for entry, model, time in _listed()}
    pairs = [(model, chip) for model, chip in listed if chip in (arguments.chips or [chip])]
    if missing := sorted({model for model, _ in pairs if model not in NETWORKS and not (folder / model).is_file()}):
        sys.exit(f"{folder} lacks {', '.join(missing)}. {TIMES_FILE.name} says where they are.")
    logging.disable(logging.WARNING)
    counts = json.loads(WORK_FILE.read_text()) if arguments.chips else {}
    with tempfile.TemporaryDirectory() as scratch:
        for chip in map(find_chip, dict.fromkeys(name for _, name in pairs)):
            with DriverCompiler(sdk.require(), chip.simulator_id) as driver:
                for model in (model for model, name in pairs if name == chip.name):
                    lowered = _lowered(_source(model, folder, Path(scratch)), listed[model, chip.name], chip)
                    counts[f"{model} on {chip.name}"] = _count(lowered, driver)
    lines = [f' "{name}": {json.dumps(counted)}' for name, counted in counts.items()]
    WORK_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
