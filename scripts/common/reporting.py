"""What the benchmark scripts share: their arguments, fresh processes, and Markdown rows."""

import argparse
import logging
import multiprocessing
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from scripts.common import corpus

Result = TypeVar("Result")


def corpus_parser(description: str | None) -> argparse.ArgumentParser:
    if not corpus.FOLDER.is_dir():
        sys.exit(f"The model corpus is not at {corpus.FOLDER}. Set TVM_VX_MODELS to its folder.")
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help="by default, all that the benchmark covers")
    return parser


def in_fresh_processes(function: Callable[[Any], Result], items: Iterable[Any], jobs: int = 1) -> Iterator[Result]:
    """So that each item's peak memory is its own."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, logging.disable, (logging.WARNING,), max_tasks_per_child=1) as pool:
        yield from pool.map(function, items)


def peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


class CompileCost(NamedTuple):
    seconds: float
    """By the clock, since a compile uses two cores."""
    megabytes: int
    """The peak of its largest process."""


def timed_compile(*arguments: object, checkout: Path | None = None) -> CompileCost:
    """`vxc compile`, of this checkout or another."""
    environment = os.environ | ({"PYTHONPATH": str(checkout / "src")} if checkout else {})
    command = [sys.executable, "-m", "tvm_vx", "compile", *map(str, arguments)]
    start = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(command, env=environment, stdout=sys.stderr).pid, 0)
    if status:
        sys.exit(f"{arguments[0]} did not compile")
    return CompileCost(time.monotonic() - start, usage.ru_maxrss // 1024)


def print_row(*cells: Any) -> None:
    def text(cell: Any) -> str:
        if isinstance(cell, int | float):
            return f"{cell:,}" if isinstance(cell, int) else f"{cell:.1f}"
        return "" if cell is None else str(cell)

    print("| " + " | ".join(map(text, cells)) + " |", flush=True)


def print_header(names: Sequence[str]) -> None:
    print_row(*names)
    print("|---" + "|--:" * (len(names) - 1) + "|")
