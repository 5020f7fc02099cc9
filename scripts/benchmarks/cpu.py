"""Time on the LLVM target over the source runtime's, interleaved, through each one's Python call."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import tvm_vx
from scripts.common import corpus
from scripts.common.doc_sections import PERFORMANCE, section
from scripts.common.reporting import corpus_parser, print_header, print_row
from tvm_vx.verification.sources.runtimes import source_runtime

_IN_8_BITS = ("mobilenet_v1_uint8", "resnet8_int8", "kws_dscnn_int8", "micro_speech_int8")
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


def _kind(entry: corpus.Entry) -> str | None:
    if entry.calibration:
        return "Float TFLite" if entry.path.suffix == ".tflite" else "Float ONNX"
    return "8-bit TFLite" if entry.name in _IN_8_BITS else None


def _print_tables(entries: list[corpus.Entry]) -> None:
    kinds: dict[str, list[list[float]]] = defaultdict(list)
    print_header(["model", "ours us", "theirs us", "1 thread", "2 threads"])
    for entry in entries:
        package = tvm_vx.compile(entry.path, "llvm", **entry.load_options)
        times = [compared(entry, package, threads) for threads in (1, 2)]
        kinds[_kind(entry) or "Other"].append(ratios := [ours / theirs for ours, theirs in times])
        print_row(entry.name, *(round(1e6 * each) for each in times[0]), *(f"{each:.2f}" for each in ratios))
    print()
    print_header(["Geometric mean (highest)", "1 thread", "2 threads"])
    for kind, rows in sorted(kinds.items()):
        print_row(kind, *(f"{statistics.geometric_mean(each):.2f} ({max(each):.2f})" for each in zip(*rows)))


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--twin", action="store_true", help="time the twin against the simulator instead")
    parser.add_argument("--write", action="store_true", help="write the manual's tables")
    arguments = parser.parse_args()
    if arguments.twin:
        for entry in corpus.entries(arguments.models or ["mobilenet_v2_qdq"]):
            twin_against_simulator(entry)
        return
    chosen = [each for each in corpus.entries(arguments.models) if arguments.models or _kind(each)]
    with section(PERFORMANCE, "cpu", arguments.write and not arguments.models):
        _print_tables(chosen)


if __name__ == "__main__":
    main()
