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
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from scripts.benchmarks.standard_networks import NETWORKS
from tvm_vx import stages
from tvm_vx.codegen.npu.driver_compiler import DriverCompiler
from tvm_vx.options import Options
from tvm_vx.runtime.driver import sdk
from tvm_vx.target import Chip, find_chip
from tvm_vx.target.cost.work import Work

TIMES_FILE = Path(__file__).with_name("published_times.toml")
WORK_FILE = Path(__file__).with_name("published_work.json")


@dataclass(frozen=True)
class Timing:
    network: str
    model: str
    chip: str
    ms: float
    work: Work
    """By the driver's schedule."""
    predicted_work: Work
    """By the graph alone."""


def _listed() -> Iterator[tuple[str, str, dict[str, Any]]]:
    for model in tomllib.loads(TIMES_FILE.read_text())["models"]:
        name = PurePosixPath(model.get("file", model["network"]).split(":")[-1]).name
        yield from ((model["network"], name, time) for time in model["times"])


def timings() -> list[Timing]:
    counted = json.loads(WORK_FILE.read_text())
    return [
        Timing(network, model, time["chip"], time["ms"], **counted[f"{model} on {time['chip']}"])
        for network, model, time in _listed()
    ]


def _count(path: Path, options: Options, chip: Chip, driver: DriverCompiler) -> dict[str, Work]:
    lowered = stages.by_default(stages.import_model(path, chip.name, options))
    if lowered.partitioned.fallbacks or len(lowered.npu_graphs) != 1:
        sys.exit(f"{path.name} is not one NPU graph on {chip.name}, so it is not like the model that was timed.")
    schedules = {name: driver.blocks(graph) for name, graph in lowered.npu_graphs.items()}
    works = {"work": lowered.estimate(schedules).work, "predicted_work": lowered.estimate().work}
    return {key: {kind: round(work[kind]) for kind in sorted(work)} for key, work in works.items()}


def _source(model: str, folder: Path, scratch: Path) -> tuple[Path, Options]:
    if model not in NETWORKS:
        return folder / model, Options(opt_level=0)
    net, output = NETWORKS[model]()
    options = Options(calibration=net.samples(1), calibration_method="minmax", precision="uint8", opt_level=0)
    return net.save(output, scratch / f"{model}.onnx"), options


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds the model files")
    parser.add_argument("--chips", nargs="+", metavar="CHIP", help="count only their times again")
    arguments = parser.parse_args()
    folder, listed = arguments.folder, dict.fromkeys((model, time["chip"]) for _, model, time in _listed())
    pairs = [(model, chip) for model, chip in listed if chip in (arguments.chips or [chip])]
    if missing := sorted({model for model, _ in pairs if model not in NETWORKS and not (folder / model).is_file()}):
        sys.exit(f"{folder} lacks {', '.join(missing)}. {TIMES_FILE.name} says where they are.")
    logging.disable(logging.WARNING)
    counts = json.loads(WORK_FILE.read_text()) if arguments.chips else {}
    with tempfile.TemporaryDirectory() as scratch:
        for chip in map(find_chip, dict.fromkeys(name for _, name in pairs)):
            with DriverCompiler(sdk.require(), chip.simulator_id) as driver:
                for model in (model for model, name in pairs if name == chip.name):
                    path, options = _source(model, folder, Path(scratch))
                    counts[f"{model} on {chip.name}"] = _count(path, options, chip, driver)
    lines = [f' "{name}": {json.dumps(counted)}' for name, counted in counts.items()]
    WORK_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
