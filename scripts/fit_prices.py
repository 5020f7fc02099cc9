"""Fit the prices of board time to the published times, and to any that `vxc run --save-timing` wrote.

It prints each time beside the estimate from a fit that did not see its family of networks, on any chip.
"""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tomlkit
from scipy.optimize import least_squares

from scripts.benchmarks import published
from scripts.benchmarks.published import Timing
from scripts.common.doc_sections import PERFORMANCE, section
from scripts.common.reporting import print_header, print_row
from tvm_vx.formats import Array
from tvm_vx.target.cost.prices import PRICES_FILE, REFERENCE_CHIP, SPREAD, board_of

# Each price starts from a guess and moves only as far as the times demand. One that no timed model uses stays put.
GUESSES = {
    "npu_cycles": {
        "operation_start": (1500, "starting an operation on the NN or TP engine"),
        "tile_start": (700, "starting each further tile of it"),
        "shader_start": (2000, "starting one on the shader"),
        "nn_pass": (1, "as many 8-bit products as the NN engine has multipliers"),
        "depthwise_pass": (3, "as many in a depthwise layer, which leaves most multipliers idle"),
        "skipped_pass": (0.01, "as many zero weights, where a depthwise layer is run as a full one"),
        "nn_element": (0.125, "a byte of results that six NN cores write"),
        "depthwise_element": (0.25, "one that a depthwise layer writes, before the VIP9000"),
        "tp_element": (0.34, "a byte that three TP cores copy, pool or look up"),
        "transposed_element": (1.05, "one that is transposed"),
        "shader_element": (0.25, "an element that the shader computes on"),
        "prelu_element": (1, "one of a PReLU"),
        "shader_mac": (0.2, "a product on the shader"),
        "softmax_class": (137, "a class of a softmax on the shader"),
        "ddr_byte": (0.1, "a byte to or from DDR"),
    },
    "host_ns": {
        "graph_run": (60_000, "handing a graph to the NPU and waiting for it"),
        "converted_element": (1.5, "an input or output value that the host converts"),
        "cpu_mac": (0.5, "a product in a CPU fallback"),
        "cpu_element": (5, "an element of a CPU fallback"),
    },
}
# Standard deviations of logarithms: of a time about its estimate, a price about its guess, and a slowdown about 1.
_TIME_DOUBT, _PRICE_DOUBT, _CHIP_DOUBT = 0.25, 0.7, 0.3


def fit(timings: Sequence[Timing]) -> dict[str, Any]:
    """The tables of prices.toml."""
    kinds = [(table, kind, guess) for table, guesses in GUESSES.items() for kind, (guess, _) in guesses.items()]
    chips = sorted({each.chip for each in timings})
    others = [chip for chip in chips if chip != REFERENCE_CHIP]

    def prices(moves: Array) -> dict[str, Any]:
        factors = np.exp(moves).tolist()
        tables: dict[str, Any] = {table: {} for table in GUESSES}
        for (table, kind, guess), factor in zip(kinds, factors):
            tables[table][kind] = guess * factor
        slowdowns = dict(zip(others, factors[len(kinds) :]))
        tables["chips"] = {
            chip: {"slowdown": slowdowns.get(chip, 1.0), "fitted_times": sum(each.chip == chip for each in timings)}
            for chip in chips
        }
        return tables

    def misses(moves: Array) -> list[float]:
        tried = prices(moves)
        errors = [math.log(board_of(each.chip, tried).milliseconds(each.work) / each.ms) for each in timings]
        doubts = [_TIME_DOUBT] * len(errors) + [_PRICE_DOUBT] * len(kinds) + [_CHIP_DOUBT] * len(others)
        return [miss / doubt for miss, doubt in zip([*errors, *moves], doubts)]

    return prices(least_squares(misses, np.zeros(len(kinds) + len(others))).x)


@dataclass(frozen=True)
class LeftOut:
    timing: Timing
    ms: float
    graph_only_ms: float


def left_out(timings: Sequence[Timing]) -> list[LeftOut]:
    families = {each.family for each in timings}
    fits = {family: fit([each for each in timings if each.family != family]) for family in families}
    boards = [board_of(each.chip, fits[each.family]) for each in timings]
    return [
        LeftOut(each, board.milliseconds(each.work), board.milliseconds(each.predicted_work))
        for each, board in zip(timings, boards)
    ]


def factor(estimated: float, measured: float) -> float:
    return max(estimated / measured, measured / estimated)


def prices_text(prices: dict[str, Any]) -> str:
    def rounded(value: float) -> float:
        return float(f"{value:.3g}")

    document = tomlkit.document().add(tomlkit.comment("Written by scripts/fit_prices.py.")).add(tomlkit.nl())
    for table, guesses in GUESSES.items():
        document[table] = {
            kind: tomlkit.item(rounded(prices[table][kind])).comment(meaning) for kind, (_, meaning) in guesses.items()
        }
    document["chips"] = {
        chip: facts | {"slowdown": rounded(facts["slowdown"])} for chip, facts in prices["chips"].items()
    }
    return tomlkit.dumps(document)


def measured(path: Path) -> Timing:
    record = json.loads(path.read_text())
    name, ms = record["model"]["name"], statistics.median(record["times_ms"])
    return Timing(name, name, record["target"], ms, record["work"], record["work"])


def print_errors(rows: Sequence[LeftOut]) -> None:
    print_header(["Estimate", "Median error", "Largest error", "Times inside the range"])
    for name, errors in {
        "From the driver's schedule": [factor(row.ms, row.timing.ms) for row in rows],
        "From the graph alone": [factor(row.graph_only_ms, row.timing.ms) for row in rows],
    }.items():
        inside = f"{sum(error <= SPREAD for error in errors)} of {len(errors)}"
        print_row(name, f"{statistics.median(errors):.2f} times", f"{max(errors):.2f} times", inside)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measured", nargs="*", type=Path, help="files from `vxc run --save-timing`")
    parser.add_argument("--write", action="store_true", help="update the prices, and their errors in the manual")
    arguments = parser.parse_args()
    timings = [*published.timings(), *map(measured, arguments.measured)]
    rows = left_out(timings)
    print_header(["model", "chip", "measured ms", "estimated ms", "from the graph alone"])
    for row in rows:
        print_row(
            row.timing.model, row.timing.chip, *(f"{ms:.3g}" for ms in (row.timing.ms, row.ms, row.graph_only_ms))
        )
    print()
    with section(PERFORMANCE, "errors", arguments.write):
        print_errors(rows)
    if arguments.write:
        PRICES_FILE.write_text(prices_text(fit(timings)))


if __name__ == "__main__":
    main()
