"""Time on the LLVM target over the source runtime's, interleaved, through each one's Python call."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tvm_vx
from scripts.common import corpus
from scripts.common.reporting import corpus_parser, print_header, print_row
from tvm_vx.verification.sources.runtimes import source_runtime

TUNED = ("lstm", "mlp_b1", "mlp_b16", "dtln1", "mnist_cnn", "decoder")
_ROUNDS, _SECONDS_A_ROUND = 5, 0.04


def interleaved(*calls: Callable[[], object]) -> list[float]:
    """Each call's median seconds. Runs come in bursts, so that each has warm caches and the cores to itself."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, taken in zip(calls, times):
            time.sleep(0.05)  # The other runtime's threads spin for a while.
            call()
            until = time.perf_counter() + _SECONDS_A_ROUND
            while (started := time.perf_counter()) < until or not taken:
                call()
                taken.append(time.perf_counter() - started)
    return [statistics.median(taken) for taken in times]


def compared(entry: corpus.Entry, package: tvm_vx.Package, threads: int) -> list[float]:
    sample = {name: each[0] for name, each in entry.samples(1).items()}
    feeds = sample | dict(tvm_vx.load(entry.path, **entry.load_options).frozen)
    theirs = source_runtime(entry.path, threads, exact=False)
    with tvm_vx.Runner(package, threads=threads, checks=False) as ours:
        return interleaved(lambda: ours.run(sample), lambda: theirs.run(feeds))


def twin_against_simulator(entry: corpus.Entry) -> None:
    package = tvm_vx.compile(entry.path, "imx8mp", **entry.load_options)
    sample = {name: each[0] for name, each in entry.samples(1).items()}
    with (
        tvm_vx.Runner(package, threads=1, checks=False) as twin,
        tvm_vx.Runner(package, "sim", checks=False) as simulator,
    ):
        (fast,) = interleaved(lambda: twin.run(sample))
        for _ in range(2):  # The first run builds the graph.
            simulator.run(sample)
    print(
        f"{entry.name}: twin {1000 * fast:.1f} ms, simulator {simulator.seconds:.1f} s: "
        f"{simulator.seconds / fast:.0f} times as fast"
    )


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--trials", type=int, default=60, help="for the models that are tuned; 0 leaves tuning out")
    parser.add_argument("--twin", action="store_true", help="time the twin against the simulator instead")
    arguments = parser.parse_args()
    if arguments.twin:
        for entry in corpus.entries(arguments.models or ["mobilenet_v2_qdq"]):
            twin_against_simulator(entry)
        return
    groups: dict[str, list[float]] = {}
    print_header(["model", "ours us", "theirs us", "1 thread", "2 threads", "tuned, 1 thread"])
    for entry in (each for each in corpus.entries(arguments.models) if arguments.models or each.calibration):
        package = tvm_vx.compile(entry.path, "llvm", **entry.load_options)
        times = {"1 thread": compared(entry, package, 1), "2 threads": compared(entry, package, 2)}
        if arguments.trials and entry.name in TUNED:
            with tempfile.TemporaryDirectory() as scratch:
                tvm_vx.tune(
                    entry.path,
                    "llvm",
                    records := Path(scratch) / "records",
                    trials=arguments.trials,
                    threads=1,
                    **entry.load_options,
                )
                times["tuned"] = compared(
                    entry, tvm_vx.compile(entry.path, "llvm", tuning_records=records, **entry.load_options), 1
                )
        for name, (ours, theirs) in times.items():
            groups.setdefault(f"{entry.path.suffix[1:]}, {name}", []).append(ours / theirs)
        print_row(
            entry.name,
            *(round(1e6 * each) for each in times["1 thread"]),
            *(f"{ours / theirs:.2f}" for ours, theirs in times.values()),
        )
    for name, ratios in sorted(groups.items()):
        print(f"\n{name}: geometric mean {statistics.geometric_mean(ratios):.2f}, highest {max(ratios):.2f}")


if __name__ == "__main__":
    main()
