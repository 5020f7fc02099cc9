"""Compile every corpus model with default flags, for llvm and for imx8mp, and print its accuracy.

All models share one driver process, through the graph worker, because each new process spends up to a minute
compiling shaders.
"""

import time
from typing import Any

import numpy as np

import tvm_vx
from scripts.common import corpus
from scripts.common.doc_sections import TESTING, section
from scripts.common.reporting import corpus_parser, in_fresh_processes, peak_megabytes, print_header, print_row
from scripts.common.trial import OpenGraphs, RunnerOn
from tvm_vx.codegen.npu import driver_compiler
from tvm_vx.codegen.npu.worker import open_graph
from tvm_vx.destinations import Destinations
from tvm_vx.export.stored_graphs import npu_graphs
from tvm_vx.inspection.estimate import package_estimate
from tvm_vx.runtime.backends import HostProgram
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.driver.process import Driver
from tvm_vx.target import find_chip
from tvm_vx.target.cost.schedule import Block
from tvm_vx.verification.comparison import Settings, compare

# The simulator does about this many multiply-accumulates in two seconds.
_SIMULATED_MACS = 40_000_000
COLUMNS = ["model", "llvm dB", "reported dB", "twin dB", "sim dB (samples)", "stream dB: twin / sim (frames)"]
COLUMNS += ["wrong: ours / source", "fallbacks", "on shader", "ms: schedule / graph", "compile s", "MB"]


def _opened(package: tvm_vx.Package, driver: Driver) -> tuple[RunnerOn, dict[str, list[Block]]]:
    """In a driver that has compiled other models' shaders already, and with its schedules."""
    graphs, handles, schedules = npu_graphs(package), {}, {}
    for name, graph in graphs.items():
        handles[name] = open_graph(driver, graph, name)
        driver.compile(handles[name])
        schedules[name] = driver_compiler.parse(driver.last_log, graph, find_chip("imx8mp").simulator_id)
    return RunnerOn(package, HostProgram(package.manifest.program, OpenGraphs(driver, graphs, handles))), schedules


def _worst(result: Any) -> float:
    return float(min(output.sqnr_db for output in result.outputs))


def on_the_cpu(entry: corpus.Entry) -> tuple[bytes, dict[str, Any]]:
    def verify(package: tvm_vx.Package, samples: Any, **options: Any) -> Any:
        return tvm_vx.verify(entry.path, package, samples, **{"reset_state": not entry.in_order, **options})

    started = time.process_time()
    package = tvm_vx.compile(entry.path, "imx8mp", calibration=entry.calibration, **entry.load_options)
    found: dict[str, Any] = {"cost": [round(time.process_time() - started), peak_megabytes()]}
    exact = verify(tvm_vx.compile(entry.path, "llvm", **entry.load_options), entry.samples())
    told = package.manifest.calibration
    reported = told and f"{told.sqnr_db:.1f}{'?' * bool(told.doubt)}"
    found["accuracy"] = _worst(exact), reported, _worst(verify(package, entry.samples()))
    if entry.facts.get("state"):
        found["stream"] = _worst(verify(package, entry.samples(None, "stream.npz"), reset_state=False))
    if (labels := entry.labels) is not None:
        right = verify(package, entry.samples(None), labels=labels).top1.values()
        found["wrong"] = " / ".join(str(len(labels) - each) for each in right)
    return package.to_bytes(), found


def row(entry: corpus.Entry, package: tvm_vx.Package, found: dict[str, Any], driver: Driver, frames: int) -> list[Any]:
    if fallbacks := "; ".join(f"{each.op}: {each.reason}" for each in package.manifest.fallbacks):
        return [entry.name, *found["accuracy"], None, None, found.get("wrong"), fallbacks, None, None, *found["cost"]]
    runner, schedules = _opened(package, driver)
    with runner:

        def simulate(samples: Any, reset: bool) -> Any:
            runner.reset()
            settings = Settings("sim", None, 0, reset, per_layer=False, detections="none", draw=None, html=None)
            return compare(entry.path, runner, runner.batch(samples), settings, Destinations())

        count = np.clip(_SIMULATED_MACS // sum(layer.macs for layer in package.manifest.layers), 1, 8)
        first = simulate(entry.samples(int(count)), not entry.in_order)
        stream = "stream" in found and simulate(entry.samples(frames, "stream.npz"), False)
    blocks = (block for schedule in schedules.values() for block in schedule)
    slow = sum(bool(block.engine == "SW" or (block.engine == "SH" and block.products)) for block in blocks)
    times = " / ".join(f"{package_estimate(package, npu_graphs(package), each).ms:.3g}" for each in (schedules, None))
    streamed = f"{found['stream']:.1f} / {_worst(stream):.1f} ({stream.samples})" if stream else None
    simulated = f"{_worst(first):.1f} ({first.samples})"
    return [entry.name, *found["accuracy"], simulated, streamed, found.get("wrong"), 0, slow, times, *found["cost"]]


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--frames", type=int, default=128, help="of each stream, on the simulator")
    parser.add_argument("--write", action="store_true", help="write the manual's table")
    arguments = parser.parse_args()
    entries = corpus.entries(arguments.models)
    with (
        section(TESTING, "corpus", arguments.write),
        Driver(sdk.require(), find_chip("imx8mp").simulator_id, cycles=True, memory=1 << 29) as driver,
    ):
        print_header(COLUMNS)
        for entry, (content, found) in zip(entries, in_fresh_processes(on_the_cpu, entries)):
            print_row(*row(entry, tvm_vx.Package.from_bytes(content), found, driver, arguments.frames))


if __name__ == "__main__":
    main()
