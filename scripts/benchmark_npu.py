"""Estimated NPU cycles at -O0, by default and tuned, beside the vendor tool's. Nothing here has run on silicon.

On imx8mp each model is compiled with --min-sqnr 1 dB above its floor: the lower of 30 dB and the vendor's
accuracy less 1 dB. A figure that does not count under the rules in docs/performance.md is marked with !.
"""

import functools
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import corpus
import numpy as np
from reporting import corpus_parser, in_fresh_processes, print_header, print_row

import tvm_vx
from tvm_vx.formats import sqnr_db
from tvm_vx.report.inspection import npu_graphs
from tvm_vx.report.reference import source_runtime
from tvm_vx.target import find_chip

_BYTES_PER_CYCLE = 3.8


@dataclass(frozen=True)
class Figure:
    engines: dict[str, int]
    shader_ops: int
    sqnr_db: float
    counts: bool = True

    @property
    def cycles(self) -> int:
        return sum(self.engines.values())

    def __str__(self) -> str:
        parts = "/".join(f"{self.engines.get(engine, 0) / 1000:.0f}" for engine in ("NN", "TP", "SH"))
        return f"{self.cycles:,}{'' if self.counts else ' !'} ({parts}; {self.shader_ops}; {self.sqnr_db:.1f})"


def accuracy(entry: corpus.Entry, package: tvm_vx.Package, device: str) -> float:
    """LiteRT's two sets of 8-bit kernels round differently; a quantized model is held to the nearer."""
    samples, port = entry.samples(), package.outputs[0]
    if entry.calibration is not None:
        return tvm_vx.verify(entry.path, package, samples, device=device, reset_state=not entry.in_order).sqnr_db
    got = port.real(tvm_vx.run(package, samples, device=device)[port.name])
    runtimes = [source_runtime(entry.path, exact=exact) for exact in (True, False)]
    rows = [dict(zip(samples, values)) for values in zip(*samples.values())]
    return max(sqnr_db(port.real(np.stack([runtime.run(row)[port.name] for row in rows])), got) for runtime in runtimes)


def floor_cycles(package: tvm_vx.Package) -> int:
    """Each convolution has to read its weights, at one byte each, and to do its multiplications."""
    rate, total = find_chip(package.target).macs_per_cycle, 0.0
    for call in (call for graph in npu_graphs(package).values() for call in graph.operations if "Conv2d" in call.call):
        weights, result = call.inputs[1].size, call.outputs[0]
        total += max(weights / _BYTES_PER_CYCLE, weights * result.size / result.shape[1] / rate)
    return round(total)


def measure(target: str, trials: int, entry: corpus.Entry) -> tuple[dict[str, Figure], int, int]:
    floor = min(30, entry.vendor["sqnr_db"] - 1)
    options = {"calibration": entry.calibration, "min_sqnr": floor + 1, **entry.load_options}
    packages = {
        "-O0": tvm_vx.compile(entry.path, target, opt_level=0, **options),
        "default": tvm_vx.compile(entry.path, target, **options),
    }
    started = time.perf_counter()
    if trials:
        with tempfile.TemporaryDirectory() as scratch:
            tvm_vx.tune(entry.path, target, records := Path(scratch) / "records", trials=trials, **options)
            seconds = round(time.perf_counter() - started)
            packages["tuned"] = tvm_vx.compile(entry.path, target, tuning_records=records, **options)
    figures = {}
    for name, package in packages.items():
        report = tvm_vx.inspect(package)
        found = accuracy(entry, package, "sim" if trials and name != "-O0" else "cpu")
        whole = (report.region_runs, report.fallbacks, report.products_on_shader, report.software_ops) == (1, [], 0, 0)
        figures[name] = Figure(report.cycles, report.shader_ops, found, whole and found >= floor)
    return figures, floor_cycles(packages["-O0"]), seconds if trials else 0


def chart(ratios: dict[str, tuple[float, float]]) -> str:
    """Bars of the vendor's cycles over ours, by default and tuned."""
    unit, left, height = 95, 160, 22 * len(ratios) + 50
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{left + unit * 6}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="{left}" y="16">Vendor cycles over ours, estimated: default (dark) and tuned (light)</text>',
    ]
    for at, (name, (default, tuned)) in enumerate(sorted(ratios.items(), key=lambda item: -item[1][1])):
        y = 28 + 22 * at
        parts.append(f'<text x="{left - 8}" y="{y + 12}" text-anchor="end">{name}</text>')
        parts += [
            f'<rect x="{left}" y="{y}" width="{unit * each:.0f}" height="16" fill="{colour}"/>'
            for each, colour in ((tuned, "#8fbde6"), (default, "#1f6fb5"))
        ]
        parts.append(f'<text x="{left + unit * max(default, tuned) + 6:.0f}" y="{y + 12}">{tuned:.2f}</text>')
    parts.append(f'<path d="M{left + unit} 24V{height - 20}" stroke="#000" stroke-dasharray="3"/>')
    return "\n".join(
        [*parts, f'<text x="{left + unit}" y="{height - 6}" text-anchor="middle">vendor tool</text>', "</svg>\n"]
    )


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--target", default="imx8mp", help="the vendor's figures exist only for imx8mp")
    parser.add_argument("--trials", type=int, default=48, help="0 leaves out tuning and the simulator")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    entries = [entry for entry in corpus.entries(arguments.models) if arguments.models or entry.vendor.get("race")]
    against_vendor, ratios = arguments.target == "imx8mp", {}
    print("Each cell: cycles (thousands on NN/TP/SH; shader operations; dB).\n")
    print_header(
        [
            "model",
            "vendor tool",
            "-O0",
            "default",
            "tuned",
            "floor",
            "tuning s",
            "vendor / best" if against_vendor else "-O0 / best",
        ]
    )
    results = in_fresh_processes(
        functools.partial(measure, arguments.target, arguments.trials), entries, arguments.jobs
    )
    for entry, (figures, floor, seconds) in zip(entries, results):
        vendor = Figure(
            entry.vendor["cycles_by_engine"], entry.vendor["ops_by_engine"].get("SH", 0), entry.vendor["sqnr_db"]
        )
        baseline, best = (vendor if against_vendor else figures["-O0"]).cycles, figures.get("tuned", figures["default"])
        ratios[entry.name] = baseline / figures["default"].cycles, baseline / best.cycles
        ours = (figures.get(name) for name in ("-O0", "default", "tuned"))
        print_row(
            entry.name,
            vendor if against_vendor else None,
            *ours,
            floor,
            seconds or None,
            f"{ratios[entry.name][1]:.2f}",
        )
    for name, column in zip(("default", "best"), zip(*ratios.values())):
        print(f"\n{name}: geometric mean {statistics.geometric_mean(column):.2f}, lowest {min(column):.2f}")
    if arguments.chart:
        arguments.chart.write_text(chart(ratios))


if __name__ == "__main__":
    main()
