"""Results as text for a terminal."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from tvm_vx.report.inspection import Report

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


def print_report(report: "Report") -> None:
    print(
        printable(
            f"{report.model['name']} for {report.target}: {report.npu_regions} NPU region(s), "
            f"{len(report.fallbacks)} fallback(s)"
        )
    )
    for kind in ("inputs", "outputs"):
        for port in report[kind]:
            print(printable(f"  {kind[:-1]:6} {port['name']}: {port['dtype']} {port['shape']}"))
    print()
    rows = (
        [
            row["name"],
            row["op"] + (f" x{row['steps']}" if (row["steps"] or 0) > 1 else ""),
            *(row[key] for key in ("engine", "format", "cycles", "macs", "ddr_bytes", "sqnr_db")),
        ]
        for row in report.layers
    )
    totals = ["total", "", "", "", report.total_cycles, report.macs, report.ddr_bytes, ""]
    print_table(["layer", "op", "engine", "format", "est. cycles", "MACs", "DDR bytes", "dB"], rows, totals)
    print()
    if report.cycles:
        print("Estimated cycles: " + ", ".join(f"{engine} {cycles:,}" for engine, cycles in report.cycles.items()))
        print(report.cycles_note)
    elif report.target != "llvm":
        print("Cycle estimates need the SDK. Run: vxc sdk install")
    if report.products_on_shader:
        print(
            f"{report.products_on_shader} convolution or matrix step(s) run on the shader, and "
            "are far slower than these figures say."
        )
    if report.software_ops:
        print("The driver runs part of the graph in software, which these figures leave out.")
    print_fallbacks(report.fallbacks)
    for note in report.notes:
        print(printable(f"Note: {note}"))
