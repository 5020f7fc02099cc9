"""Compile every corpus model with default flags, for llvm and for imx8mp, and print its accuracy."""

import time
from typing import Any

import corpus
import numpy as np
from reporting import corpus_parser, in_fresh_processes, peak_megabytes, print_header, print_row

import tvm_vx

# The simulator does about this many multiply-accumulates in ten seconds.
_SIMULATED_MACS = 130_000_000
COLUMNS = [
    "model",
    "llvm dB",
    "twin dB",
    "sim dB (samples)",
    "stream dB twin / sim",
    "wrong: ours / source",
    "fallbacks",
    "on shader",
    "compile s",
    "MB",
]


def row(entry: corpus.Entry) -> list[Any]:
    def verify(package: tvm_vx.Package, samples: Any, **options: Any) -> Any:
        return tvm_vx.verify(entry.path, package, samples, **{"reset_state": not entry.in_order, **options})

    started = time.perf_counter()
    package = tvm_vx.compile(entry.path, "imx8mp", calibration=entry.calibration, **entry.load_options)
    seconds, megabytes = round(time.perf_counter() - started), peak_megabytes()
    on_cpu = verify(tvm_vx.compile(entry.path, "llvm", **entry.load_options), entry.samples())
    report = tvm_vx.inspect(package)
    simulated = verify(package, entry.samples(int(np.clip(_SIMULATED_MACS // report.macs, 1, 8))), device="sim")
    stream = wrong = None
    if entry.facts.get("state"):
        frames = entry.samples(None, "stream.npz")
        stream = " / ".join(
            f"{verify(package, frames, device=each, reset_state=False).sqnr_db:.1f}" for each in ("cpu", "sim")
        )
    if (labels := entry.labels) is not None:
        wrong = " / ".join(
            str(len(labels) - right) for right in verify(package, entry.samples(None), labels=labels).top1.values()
        )
    return [
        entry.name,
        min(output.sqnr_db for output in on_cpu.outputs),
        verify(package, entry.samples()).sqnr_db,
        f"{simulated.sqnr_db:.1f} ({simulated.samples})",
        stream,
        wrong,
        "; ".join(f"{each['op']}: {each['reason']}" for each in report.fallbacks) or 0,
        report.products_on_shader + report.software_ops,
        seconds,
        megabytes,
    ]


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    print_header(COLUMNS)
    for cells in in_fresh_processes(row, corpus.entries(arguments.models), arguments.jobs):
        print_row(*cells)


if __name__ == "__main__":
    main()
