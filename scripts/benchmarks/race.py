"""Our estimated board time beside another compiler's, under the two fixed price lists: its table and its chart."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import tvm_vx
from scripts.common.reporting import print_header, print_row
from tvm_vx.codegen.npu.driver_compiler import DriverCompiler
from tvm_vx.export.stored_graphs import npu_graphs
from tvm_vx.target.cost.lists import LISTS, Tally, tally_of

VENDORS_CHIP = "imx8mp"


@dataclass(frozen=True)
class Figure:
    tally: Tally
    accuracy: str
    counts: bool = True

    @staticmethod
    def of(package: tvm_vx.Package, driver: DriverCompiler, accuracy: str, is_right: bool) -> "Figure":
        blocks = [block for name, graph in npu_graphs(package).items() for block in driver.blocks(graph, name)]
        report = tvm_vx.inspect(package)
        placement = report.region_runs, report.fallbacks, report.products_on_shader, report.software_ops
        return Figure(tally_of(blocks), accuracy, is_right and placement == (1, [], 0, 0))

    def ms(self, prices: str) -> float:
        return LISTS[prices].milliseconds(self.tally)


@dataclass(frozen=True)
class Race:
    name: str
    baseline: Figure
    ours: Figure

    @property
    def label(self) -> str:
        return self.name + ("" if self.ours.counts else " !")

    def gain(self, prices: str) -> float:
        return self.baseline.ms(prices) / self.ours.ms(prices)


def _mean(races: Sequence[Race], prices: str) -> float:
    return statistics.geometric_mean(each.gain(prices) for each in races)


def print_races(races: Sequence[Race], baseline: str) -> None:
    times = (f"{prices}: {header}" for prices in LISTS for header in (f"{baseline} / our ms", "gain"))
    print_header(["model", *times, f"{baseline} accuracy", "ours"])
    for each in races:
        pair = each.baseline, each.ours
        cells = (
            cell
            for prices in LISTS
            for cell in (" / ".join(f"{side.ms(prices):#.3g}" for side in pair), f"{each.gain(prices):.2f}")
        )
        print_row(each.label, *cells, *(side.accuracy for side in pair))
    means = [_mean(races, prices) for prices in LISTS]
    print_row("**geometric mean**", *(cell for mean in means for cell in (None, f"**{mean:.2f}**")), None, None)


def print_gains(races: Sequence[Race]) -> None:
    """With no times, so that the manual has one for each model: its estimate."""
    print_header(["Model", *(f"Gain, {prices}" for prices in LISTS), "The vendor's accuracy", "Ours"])
    for each in races:
        gains = (f"{each.gain(prices):.2f}" for prices in LISTS)
        print_row(each.label, *gains, each.baseline.accuracy, each.ours.accuracy)
    print_row("**Geometric mean**", *(f"**{_mean(races, prices):.2f}**" for prices in LISTS), None, None)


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
