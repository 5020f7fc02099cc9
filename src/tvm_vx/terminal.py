"""Results as text for a terminal."""

from __future__ import annotations

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

_WIDTH_IN_A_PIPE = 400
_FALLBACKS_OF_A_KIND = 4


def printable(text: object) -> str:
    """A model's names can hold a terminal's control characters."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in str(text))


def _cell(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.1f}"
    return "-" if value is None else printable(value)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], footer: Sequence[Any] | None = None) -> None:
    # The light runtime has this module, and no rich.
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows, table = (
        list(rows),
        Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_footer=footer is not None),
    )
    for at, header in enumerate(headers):
        numeric = any(isinstance(row[at], int | float) for row in rows)
        below = _cell(footer[at]) if footer else ""
        table.add_column(header, below, justify="right" if numeric else "left", overflow="fold", no_wrap=numeric)
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    console = Console()
    (console if console.is_terminal else Console(width=_WIDTH_IN_A_PIPE)).print(table)


def placement(regions: int, fallbacks: int, delegate: str | None) -> str:
    return f"{regions} {f'partition(s) for {delegate}' if delegate else 'NPU region(s)'}, {fallbacks} fallback(s)"


def print_fallbacks(fallbacks: Sequence[dict[str, str]]) -> None:
    """Of many with one reason, only the first few."""
    seen: Counter[str] = Counter()
    for each in fallbacks:
        seen[each["reason"]] += 1
        if seen[each["reason"]] <= _FALLBACKS_OF_A_KIND:
            print(printable(f"On the CPU: '{each['node']}' ({each['op']}), because {each['reason']}. {each['remedy']}"))
    if more := sum(max(count - _FALLBACKS_OF_A_KIND, 0) for count in seen.values()):
        print(f"On the CPU for the same reasons: {more} more, which `vxc inspect --json` lists.")


@contextlib.contextmanager
def quiet_stderr() -> Iterator[None]:
    """LiteRT announces its delegate on the process's stderr."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def shapes(ports: Iterable[Any]) -> str:
    """As --input-shapes takes them."""
    return " ".join(f"{port.name}:[{','.join(map(str, port.shape))}]" for port in ports)
