"""Export each corpus model as a C project for each chip, build it, and run its self-test on the simulator.

Chips other than the i.MX 8M Plus get the models under 200 million multiply-accumulates (MACs).
A second run goes on where the first stopped. Exports and logs stay in build/corpus/CHIP/NAME.
"""

from pathlib import Path

from scripts.common import corpus, whole_way
from scripts.common.doc_sections import ROOT, section
from scripts.common.reporting import corpus_parser, print_header, print_row
from tvm_vx.target import chips

_MOST_MACS = 200e6


def _job(entry: corpus.Entry, chip: str) -> whole_way.Job:
    options = entry.load_options
    shapes = " ".join(f"{name}:{list(shape)}".replace(" ", "") for name, shape in options["input_shapes"].items())
    flags = ["--input-shapes", shapes]
    for flag in ("state", "freeze"):
        for name, value in (options[flag] or {}).items():
            flags += [f"--{flag}", f"{name}={value}"]
    return whole_way.Job(entry.name, entry.path, chip, flags, entry.calibration)


def main() -> int:
    parser = corpus_parser(__doc__)
    parser.add_argument("--chips", nargs="+", choices=list(chips()), default=list(chips()))
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "corpus")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--write", action="store_true", help="write the manual's table, if everything was run")
    arguments = parser.parse_args()
    jobs = [
        _job(entry, chip)
        for chip in arguments.chips
        for entry in corpus.entries(arguments.models)
        if chip == "imx8mp" or (entry.facts.get("macs") or 0) < _MOST_MACS
    ]
    results = list(zip(jobs, whole_way.outcomes(jobs, arguments.work, arguments.jobs)))
    is_whole = not arguments.models and set(arguments.chips) == set(chips())
    with section(ROOT / "docs" / "testing.md", "exports", arguments.write and is_whole):
        print_header(["Chip", "Models", "Passed", "Failed"])
        for chip in arguments.chips:
            failures = {job.name: outcome.failure for job, outcome in results if job.chip == chip}
            failed = [name for name, failure in failures.items() if failure]
            print_row(f"`{chip}`", len(failures), len(failures) - len(failed), ", ".join(failed) or "none")
    return int(any(outcome.failure for _, outcome in results))


if __name__ == "__main__":
    raise SystemExit(main())
