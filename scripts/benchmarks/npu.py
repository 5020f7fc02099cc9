"""The small models' estimated board time beside the vendor tool's. Nothing here has run on silicon.

Each model is compiled with --min-sqnr 1 dB above its floor. A figure that does not count under the rules in
docs/performance.md is marked with !. The driver's schedules are cached, so a second run only compiles.
"""

import argparse
import logging
import tempfile
from pathlib import Path
from typing import Any

import tvm_vx
from scripts.benchmarks.race import VENDORS_CHIP, Figure, Race, print_races
from scripts.common import corpus
from scripts.common.doc_sections import PERFORMANCE, section
from scripts.common.reporting import corpus_parser
from tvm_vx.codegen.npu.driver_compiler import DriverCompiler
from tvm_vx.progress import progress
from tvm_vx.runtime.driver import sdk
from tvm_vx.target import find_chip

# LiteRT's own two sets of kernels do not agree to 30 dB on it.
_LOWER_FLOORS = {"mobilenet_v1_uint8": 20.0}


def _floor(entry: corpus.Entry) -> float:
    return _LOWER_FLOORS.get(entry.name, min(30, entry.vendor["sqnr_db"] - 1))


def _in_decibels(sqnr_db: float) -> str:
    return "exact" if sqnr_db >= 200 else f"{sqnr_db:.1f} dB"


def _figure(entry: corpus.Entry, package: tvm_vx.Package, driver: DriverCompiler, device: str) -> Figure:
    found = tvm_vx.verify(entry.path, package, entry.samples(), device=device, reset_state=not entry.in_order)
    sqnr_db = found.outputs[0].overall_db
    return Figure.of(package, driver, _in_decibels(sqnr_db), sqnr_db >= _floor(entry))


def race(entry: corpus.Entry, arguments: argparse.Namespace, driver: DriverCompiler) -> Race:
    options: dict[str, Any] = {"calibration": entry.calibration, "min_sqnr": _floor(entry) + 1, **entry.load_options}
    with tempfile.TemporaryDirectory() as scratch:
        records = Path(scratch) / "records" if arguments.trials else None
        if records:
            tvm_vx.tune(entry.path, arguments.target, records, trials=arguments.trials, **options)
        package = tvm_vx.compile(entry.path, arguments.target, tuning_records=records, **options)
    if arguments.target == VENDORS_CHIP:
        baseline = Figure(entry.vendor["operations"], _in_decibels(entry.vendor["sqnr_db"]))
    else:
        direct = tvm_vx.compile(entry.path, arguments.target, opt_level=0, **options)
        baseline = _figure(entry, direct, driver, arguments.device)
    return Race(entry.name, baseline, _figure(entry, package, driver, arguments.device))


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--target", default=VENDORS_CHIP, help="another chip is compared with its own -O0")
    parser.add_argument("--trials", type=int, default=0, help="tune each model first")
    parser.add_argument("--device", choices=("cpu", "sim"), default="cpu", help="where accuracy is measured")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    arguments = parser.parse_args()
    against_vendor = arguments.target == VENDORS_CHIP
    if arguments.write and (arguments.models or arguments.trials or arguments.device != "cpu" or not against_vendor):
        parser.error("the manual gives the default run, so --write takes no other argument")
    logging.disable(logging.WARNING)
    entries = [entry for entry in corpus.entries(arguments.models) if arguments.models or entry.vendor.get("race")]
    # One driver for all, because it compiles each kind of shader once in its life.
    with DriverCompiler(sdk.require(), find_chip(arguments.target).simulator_id) as driver:
        races = [race(entry, arguments, driver) for entry in progress(entries, "Models")]
    with section(PERFORMANCE, "small", arguments.write):
        print_races(races, "vendor's" if against_vendor else "-O0")


if __name__ == "__main__":
    main()
