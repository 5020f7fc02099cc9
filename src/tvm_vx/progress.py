"""Progress on stderr: bars on a terminal, and elsewhere a line now and then during a long wait."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from tvm_vx.parallel import is_a_fork

log = logging.getLogger(__name__)

Item = TypeVar("Item")
_FIRST_LINE_SECONDS, _LINE_SECONDS = 10.0, 30.0


def progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    hidden = not console.is_terminal or is_a_fork()
    with Progress(*columns, console=console, transient=True, disable=hidden, redirect_stdout=False) as bar:
        yield from bar.track(items, total, description=description)


def _status(description: str, elapsed: float, expected: float | None) -> str:
    if expected is None:
        return f"{description}: {elapsed:.0f} s so far"
    left = f"about {expected - elapsed:.0f} s left" if expected - elapsed >= 1 else "longer than expected"
    return f"{description}: {elapsed:.0f} s so far, {left}"


@contextmanager
def waiting(description: str, expected_seconds: float | None = None) -> Iterator[None]:
    """For one long call, which cannot say how far it is."""
    console, started, done = Console(stderr=True), time.monotonic(), threading.Event()

    def status() -> str:
        return _status(description, time.monotonic() - started, expected_seconds)

    def show_spinner() -> None:
        with console.status(escape(status())) as spinner:
            while not done.wait(0.5):
                spinner.update(escape(status()))

    def write_lines() -> None:
        pause = _FIRST_LINE_SECONDS
        while not done.wait(pause):
            log.info("%s", status())
            pause = _LINE_SECONDS

    reporter = threading.Thread(target=show_spinner if console.is_terminal else write_lines, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
