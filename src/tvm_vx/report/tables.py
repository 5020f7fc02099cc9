"""Results as text for a terminal."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from tvm_vx.report.verification import Verification

_WIDTH_IN_A_PIPE = 400


def printable(text: object) -> str:
    """A model's names can hold a terminal's control characters."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in str(text))


def _cell(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.1f}"
    return "-" if value is None else printable(value)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], footer: Sequence[Any] | None = None) -> None:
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


def print_fallbacks(fallbacks: Sequence[dict[str, str]]) -> None:
    for each in fallbacks:
        print(printable(f"On the CPU: '{each['node']}' ({each['op']}), because {each['reason']}. {each['remedy']}"))


def print_verification(result: "Verification") -> None:
    print(f"{result.samples} sample(s) on {result.device} against {result.runtime}")
    print_table(
        ["output", "SQNR dB", "largest error"],
        ([each.name, each.sqnr_db, f"{each.largest_error:.3g}"] for each in result.outputs),
    )
    if result.top1:
        print("Top-1: " + ", ".join(f"{name} {right}/{result.samples}" for name, right in result.top1.items()))
    if result.layers:
        print()
        print_table(
            ["layer", "op", "own dB", "accumulated dB"],
            ([each.name, each.op, each.own_db, each.accumulated_db] for each in result.layers),
        )
    if found := result.first_departure:
        print(
            printable(
                f"The simulator first leaves the twin at '{found.name}' ({found.op}), by "
                f"{found.steps:g} steps of {found.format}."
            )
        )
    elif result.layers and result.device == "sim":
        print("The simulator follows the twin at every layer.")
    print(
        f"PASS: every output reaches {result.min_sqnr:g} dB"
        if result.passed
        else f"FAIL: an output is below {result.min_sqnr:g} dB. --per-layer shows where accuracy is lost."
    )
