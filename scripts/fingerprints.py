"""Print a checksum of each corpus model's NPU graphs and weights, and its compile time, as JSON lines.

A change that only moves code must leave every checksum as it was. Run this before and after it, or with
another checkout's `src` on PYTHONPATH, and give the first run's output to --against.
"""

import hashlib
import json
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tvm_vx
from scripts.common import corpus
from scripts.common.reporting import corpus_parser, in_fresh_processes, peak_megabytes


def fingerprint(job: tuple[corpus.Entry, str]) -> dict[str, Any]:
    entry, target = job
    started, busy = time.perf_counter(), time.process_time()
    package = tvm_vx.compile(entry.path, target, calibration=entry.calibration, **entry.load_options)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - busy
    kept = sorted(name for name in package.files if name.endswith((".json", ".weights", ".cc", ".toml")))
    return {
        "model": entry.name,
        "target": target,
        "seconds": round(seconds, 1),
        "cpu_seconds": round(cpu_seconds, 1),
        "megabytes": peak_megabytes(),
        "files": {name: hashlib.sha256(package.files[name]).hexdigest()[:16] for name in kept},
    }


def _regions(row: dict[str, Any]) -> dict[str, str]:
    return {name: checksum for name, checksum in row["files"].items() if name.startswith("regions/")}


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--target", default="imx8mp")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--against", type=Path, metavar="FILE", help="exit 1 if a graph differs from this earlier run")
    arguments = parser.parse_args()
    lines = arguments.against.read_text().splitlines() if arguments.against else []
    before = {(row["model"], row["target"]): row for row in map(json.loads, lines)}
    jobs, changed = [(entry, arguments.target) for entry in corpus.entries(arguments.models)], []
    for row in in_fresh_processes(fingerprint, jobs, arguments.jobs):
        print(json.dumps(row), flush=True)
        earlier = before.get((row["model"], row["target"]))
        if arguments.against and (earlier is None or _regions(earlier) != _regions(row)):
            changed.append(row["model"])
    if changed:
        sys.exit(f"These differ from {arguments.against}, or are missing there: {', '.join(changed)}")


if __name__ == "__main__":
    main()
