"""Estimated board time beside the vendor tool's, under two fixed price lists. Nothing here has run on silicon.

Each model is compiled with --min-sqnr 1 dB above its floor. A figure that does not count under the rules in
docs/performance.md is marked with !. The driver's schedules are cached, so a second run only compiles.
"""

import argparse
import logging
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm_vx
from scripts.common import corpus
from scripts.common.doc_sections import PERFORMANCE, ROOT, section
from scripts.common.reporting import corpus_parser, print_header, print_row
from tvm_vx.codegen.npu.driver_compiler import DriverCompiler
from tvm_vx.export.stored_graphs import npu_graphs
from tvm_vx.progress import progress
from tvm_vx.runtime.driver import sdk
from tvm_vx.target import find_chip
from tvm_vx.target.cost.lists import LISTS, Tally, tally_of

VENDORS_CHIP = "imx8mp"
# LiteRT's own two sets of kernels do not agree to 30 dB on it.
_LOWER_FLOORS = {"mobilenet_v1_uint8": 20.0}


@dataclass(frozen=True)
class AccuracyResult:
    tally: Tally
    sqnr_db: float
    counts: bool = True

    @property
    def shader_ops(self) -> int:
        return sum(count for kind, (count, _) in self.tally.items() if kind.startswith("SH:"))

    def ms(self, prices: str) -> float:
        return LISTS[prices].milliseconds(self.tally)


@dataclass(frozen=True)
class Race:
    name: str
    baseline: AccuracyResult
    ours: AccuracyResult

    def gain(self, prices: str) -> float:
        return self.baseline.ms(prices) / self.ours.ms(prices)


def _floor(entry: corpus.Entry) -> float:
    return _LOWER_FLOORS.get(entry.name, min(30, entry.vendor["sqnr_db"] - 1))


def _figure(entry: corpus.Entry, package: tvm_vx.Package, driver: DriverCompiler, device: str) -> AccuracyResult:
    blocks = [block for name, graph in npu_graphs(package).items() for block in driver.blocks(graph, name)]
    report = tvm_vx.inspect(package)
    found = tvm_vx.verify(entry.path, package, entry.samples(), device=device, reset_state=not entry.in_order)
    whole = (report.region_runs, report.fallbacks, report.products_on_shader, report.software_ops) == (1, [], 0, 0)
    sqnr_db = found.outputs[0].overall_db
    return AccuracyResult(tally_of(blocks), sqnr_db, whole and sqnr_db >= _floor(entry))


def race(entry: corpus.Entry, arguments: argparse.Namespace, driver: DriverCompiler) -> Race:
    options: dict[str, Any] = {"calibration": entry.calibration, "min_sqnr": _floor(entry) + 1, **entry.load_options}
    with tempfile.TemporaryDirectory() as scratch:
        records = Path(scratch) / "records" if arguments.trials else None
        if records:
            tvm_vx.tune(entry.path, arguments.target, records, trials=arguments.trials, **options)
        package = tvm_vx.compile(entry.path, arguments.target, tuning_records=records, **options)
    if arguments.target == VENDORS_CHIP:
        baseline = AccuracyResult(entry.vendor["operations"], entry.vendor["sqnr_db"])
    else:
        direct = tvm_vx.compile(entry.path, arguments.target, opt_level=0, **options)
        baseline = _figure(entry, direct, driver, arguments.device)
    return Race(entry.name, baseline, _figure(entry, package, driver, arguments.device))


def _mean(races: Sequence[Race], prices: str) -> float:
    return statistics.geometric_mean(each.gain(prices) for each in races)


def print_races(races: Sequence[Race], baseline: str) -> None:
    times = (f"{prices}: {header}" for prices in LISTS for header in (f"{baseline} / our ms", "gain"))
    print_header(["model", *times, "shader operations", "dB"])
    for each in races:
        pair = each.baseline, each.ours
        cells = (
            cell
            for prices in LISTS
            for cell in (" / ".join(f"{side.ms(prices):.3f}" for side in pair), f"{each.gain(prices):.2f}")
        )
        print_row(
            each.name + ("" if each.ours.counts else " !"),
            *cells,
            " / ".join(str(side.shader_ops) for side in pair),
            " / ".join("exact" if side.sqnr_db >= 200 else f"{side.sqnr_db:.1f}" for side in pair),
        )
    means = (cell for prices in LISTS for cell in (None, f"**{_mean(races, prices):.2f}**"))
    print_row("**geometric mean**", *means, None, None)


def print_headline(races: Sequence[Race]) -> None:
    likely, harsh = (_mean(races, prices) for prices in LISTS)
    slower = [sum(each.gain(prices) < 1 for each in races) for prices in LISTS]
    print(
        f"On `{VENDORS_CHIP}`, the vendor tool's estimated board time over ours is {likely:.2f} at likely prices, and "
        f"{harsh:.2f} if shader\noperations are dear, as a geometric mean of {len(races)} models. Ours is the slower "
        f"on {slower[0]} and {slower[1]} of them."
    )
    if uncounted := sum(not each.ours.counts for each in races):
        print(f"{uncounted} of the figures miss the comparison's rules on accuracy or placement.")


def chart(races: Sequence[Race]) -> str:
    left, span, height = 160, 480, 30 * len(races) + 50
    unit = span / max(1, *(each.gain(prices) for each in races for prices in LISTS))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{left + span + 50}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="{left}" y="16">The vendor tool\'s estimated time over ours: likely (dark) and harsh (light)</text>',
    ]
    for at, each in enumerate(sorted(races, key=lambda each: -each.gain("likely"))):
        top = 28 + 30 * at
        parts.append(f'<text x="{left - 8}" y="{top + 16}" text-anchor="end">{each.name}</text>')
        for y, prices, colour in zip((top, top + 12), LISTS, ("#1f6fb5", "#8fbde6")):
            width = round(unit * each.gain(prices))
            parts.append(f'<rect x="{left}" y="{y}" width="{width}" height="12" fill="{colour}"/>')
            parts.append(f'<text x="{left + span + 14}" y="{y + 10}" font-size="11">{each.gain(prices):.2f}</text>')
    even = round(left + unit)
    parts.append(f'<path d="M{even} 24V{height - 20}" stroke="#000" stroke-dasharray="3"/>')
    return "\n".join([*parts, f'<text x="{even}" y="{height - 6}" text-anchor="middle">vendor tool</text>', "</svg>\n"])


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--target", default=VENDORS_CHIP, help="another chip is compared with its own -O0")
    parser.add_argument("--trials", type=int, default=0, help="tune each model first")
    parser.add_argument("--device", choices=("cpu", "sim"), default="cpu", help="where accuracy is measured")
    parser.add_argument("--write", action="store_true", help="update the README, docs/performance.md and its chart")
    arguments = parser.parse_args()
    against_vendor = arguments.target == VENDORS_CHIP
    if arguments.write and (arguments.models or arguments.trials or arguments.device != "cpu" or not against_vendor):
        parser.error("the manual gives the default run, so --write takes no other argument")
    logging.disable(logging.WARNING)
    entries = [entry for entry in corpus.entries(arguments.models) if arguments.models or entry.vendor.get("race")]
    # One driver for all, because it compiles each kind of shader once in its life.
    with DriverCompiler(sdk.require(), find_chip(arguments.target).simulator_id) as driver:
        races = [race(entry, arguments, driver) for entry in progress(entries, "Models")]
    with section(PERFORMANCE, "race", arguments.write):
        print_races(races, "vendor's" if against_vendor else "-O0")
    if against_vendor:
        with section(ROOT / "README.md", "race", arguments.write):
            print_headline(races)
    if arguments.write:
        PERFORMANCE.with_name("race.svg").write_text(chart(races))


if __name__ == "__main__":
    main()
