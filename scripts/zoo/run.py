"""Take each model of examples/zoo through compile, verify, every export that suits it, and their self-tests.

    python -m scripts.zoo.run --write
    python -m scripts.zoo.run yolov8n_int8 --target a311d

A second run goes on where the first stopped. Exports and logs stay in build/zoo/CHIP/NAME.
"""

import argparse
import math
import shlex
import sys
from pathlib import Path
from typing import Any

from scripts.common import corpus, whole_way
from scripts.common.doc_sections import ROOT, section
from scripts.common.reporting import print_header, print_row
from scripts.common.whole_way import Job, Outcome
from scripts.zoo import recipes, samples
from scripts.zoo.recipes import Recipe
from scripts.zoo.sources import Sources, Unavailable

GROUPS = ("detection", "segmentation", "pose", "faces", "OCR", "classification", "voice activity", "keywords", "noise")
_PATIENCE_SECONDS = 12.0
_MARKS = {"passed": "", "same NBG": "¹", "untested": "²"}


def _job(recipe: Recipe, sources: Sources, arguments: argparse.Namespace) -> Job:
    calibration, test = samples.made(recipe.samples, sources, arguments.work.absolute() / "samples")
    return Job(
        recipe.name,
        recipe.model(sources).absolute(),
        arguments.target,
        recipe.compile_flags(sources),
        calibration if recipe.calibrate else None,
        test,
        shlex.split(recipe.verify_flags),
        (arguments.only,) if arguments.only else whole_way.FORMATS,
        math.inf if arguments.every_self_test else _PATIENCE_SECONDS,
        calibration,
    )


def _score(score: dict[str, Any]) -> str:
    is_low = score["source_score"] is not None and score["score"] < score["floor"]
    return f"{score['metric']} {score['score']:.3f}" + (f" (source: {score['source_score']:.3f})" if is_low else "")


def _accuracy(verification: dict[str, Any]) -> str:
    if not verification:
        return ""
    verdict = "" if verification["passed"] else "FAIL: "
    if (task := verification["task"])["name"] not in ("values", "sound"):
        scores = [*([task | found] if (found := verification["detections"]) else []), *verification["scores"]]
        return verdict + ", ".join(map(_score, scores))
    parts = (part for output in verification["outputs"] for part in output["parts"])
    worst = min(parts, key=lambda part: part["sqnr_db"])
    own = "" if worst["source_db"] is None or worst["sqnr_db"] >= 20 else f" (source: {worst['source_db']:.1f})"
    return f"{verdict}{worst['sqnr_db']:.1f} dB{own}"


def _print_table(rows: list[tuple[Recipe, Outcome]]) -> None:
    print_header(["Model", "Task", "Million MACs", "Score", "Estimated ms", "On the CPU", "Self-tests"])
    for recipe, outcome in rows:
        report, passed = outcome.inspection, [f"{kind}{_MARKS[how]}" for kind, how in outcome.formats.items()]
        print_row(
            f"[{recipe.title}](../examples/zoo/{recipe.name}.toml)",
            f"`{recipe.task}`",
            report["macs"] / 1e6 if report else None,
            _accuracy(outcome.verification),
            f"{report['latency_ms']['likely']:.3g}" if report else None,
            len(report["fallbacks"]) if report else None,
            ", ".join([*passed, *["**failed**"] * bool(outcome.failure)]),
        )


def _print_files(rows: list[tuple[Recipe, Outcome]]) -> None:
    print_header(["Model", "Score in LiteRT", "Partitions", "On the CPU", "Estimated ms", "With its NBG"])
    for recipe, outcome in rows:
        if not (report := outcome.tflite):
            print_row(recipe.title, "**failed**" if outcome.failure else "refused", None, None, None, None)
            continue
        estimates = (report, (report["delegate"]["nbg"] or {}).get("estimate"))
        times = (each and f"{each['latency_ms']['likely']:.3g}" for each in estimates)
        print_row(
            recipe.title, _accuracy(report["verification"]), report["npu_regions"], len(report["fallbacks"]), *times
        )


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="by default, all")
    parser.add_argument("--target", default="imx8mp")
    parser.add_argument("--from", dest="folders", type=Path, action="append", default=[], help="look here for files")
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "zoo")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--only", choices=("c", "tflite"), help="export and test only this format")
    parser.add_argument("--every-self-test", action="store_true", help="even where it repeats a long run")
    parser.add_argument("--write", action="store_true", help="write the manual's table, if every recipe was run")
    return parser.parse_args()


def main() -> int:
    arguments, known = _arguments(), recipes.read_all()
    if unknown := set(arguments.names) - set(known):
        sys.exit(f"There is no recipe '{unknown.pop()}'. There are: {', '.join(known)}")
    sources = Sources([*arguments.folders, corpus.FOLDER, corpus.FOLDER.with_name("vision")], arguments.work / "files")
    names, jobs = arguments.names or list(known), []
    for name in names:
        try:
            jobs.append(_job(known[name], sources, arguments))
        except Unavailable as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
    outcomes = list(whole_way.outcomes(jobs, arguments.work, arguments.jobs))
    is_whole = len(jobs) == len(known) and arguments.target == "imx8mp"
    rows = sorted(((known[job.name], x) for job, x in zip(jobs, outcomes)), key=lambda row: GROUPS.index(row[0].group))
    if arguments.only != "tflite":
        with section(ROOT / "docs" / "zoo.md", "zoo", arguments.write and is_whole and not arguments.only):
            _print_table(rows)
    if arguments.only != "c":
        with section(ROOT / "docs" / "tflite.md", "zoo", arguments.write and is_whole):
            _print_files(rows)
    return int(len(jobs) < len(names) or any(outcome.failure for outcome in outcomes))


if __name__ == "__main__":
    raise SystemExit(main())
