"""A package's report as text that fits the terminal."""

import textwrap
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tvm_vx.inspection.report import OVERHEADS, Report
from tvm_vx.runtime import timing
from tvm_vx.runtime.tflite_backends import VENDORS
from tvm_vx.terminal import placement, print_fallbacks, printable

_WORDS = {"name": "layer", "op": "op", "engine": "engine", "format": "format"}
_FIGURES = {"ms": "est. ms", "share": "share", "sqnr_db": "dB"}
_FIGURES_WHEN_WIDE = {"macs": "MACs", "ddr_bytes": "DDR bytes", "cycles": "cycles"}
_WIDE = 120
_LONGEST = {"op": 12, "format": 11}
_SHORTEST_NAME = 12


def _shortened(text: str, width: int) -> str:
    """Names that an exporter made differ at their ends, so the middle goes."""
    if cell_len(text) <= width:
        return text
    for kept in range(width - 1, 2, -1):
        if cell_len(short := f"{text[: kept // 3]}…{text[kept // 3 - kept :]}") <= width:
            return short
    return "…"


def _cell(row: dict[str, Any], key: str) -> str:
    if (value := row.get(key, "")) in (None, ""):
        return "-" if value is None else ""
    if key in _WORDS:
        steps = f" x{row['steps']}" if key == "op" and (row["steps"] or 0) > 1 else ""
        text = printable(value).replace("\n", r"\n")
        room = _LONGEST[key] - len(steps) if key in _LONGEST else len(text)
        return (text if len(text) <= room else f"{text[: room - 1]}…") + steps
    return format(value, {"ms": ".3f", "share": ".1%", "sqnr_db": ".1f"}.get(key, ","))


def _table(report: Report, width: int) -> Table:
    rows, total = list(report.layers), {"name": "total", **{key: report[key] for key in ("macs", "ddr_bytes")}}
    total["cycles"] = report.total_cycles
    if report.latency_ms:
        total["ms"] = likely = report.latency_ms["likely"]
        for key, ms in report.overhead_ms.items():
            rows += [{"name": f"({OVERHEADS[key]})", "ms": ms, "share": ms / likely}] if ms else []
    headers = (
        {"index": "#"} | _WORDS | _FIGURES | (_FIGURES_WHEN_WIDE if width >= _WIDE or not report.latency_ms else {})
    )
    columns = {
        key: [header, *(_cell(row, key) for row in (*rows, total))]
        for key, header in headers.items()
        if key == "name" or any(row[key] is not None for row in report.layers)
    }
    others = sum(max(map(cell_len, cells)) + 1 for key, cells in columns.items() if key != "name")
    columns["name"] = [_shortened(name, max(width - others, _SHORTEST_NAME)) for name in columns["name"]]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0, show_footer=True)
    for key, (header, *_, footer) in columns.items():
        table.add_column(header, footer, justify="left" if key in _WORDS else "right", no_wrap=True)
    for cells in list(zip(*columns.values()))[1:-1]:
        table.add_row(*map(Text, cells))
    return table


def _remarks(report: Report) -> Iterator[str]:
    if report.latency_ms:
        yield f"Estimated {timing.headline(report.content)}"
        yield timing.NOT_ON_SILICON
        if report.latency_scaled:
            yield timing.SCALED
        if report.delegate and (nbg := report.delegate["nbg"]):
            yield f"These are for the file's own operators. With the NBG beside it: {timing.headline(nbg['estimate'])}"
        if report.delegate and report.delegate["name"] != VENDORS:
            yield "They are what the vendor's driver would take for the same layers, and this driver may be slower."
        elif report.cycles:
            engines = ", ".join(f"{engine} {cycles:,}" for engine, cycles in report.cycles.items())
            yield f"They come from the driver's schedule. Its cycles, which are not board time: {engines}."
        else:
            yield "They come from the graph alone. For the driver's schedule, run: vxc sdk install"
    if report.products_on_shader:
        yield f"{report.products_on_shader} convolution or matrix step(s) run on the slow shader."
    if report.software_ops:
        yield "The driver runs part of the graph in software, which these figures leave out."
    yield from (f"Advice: {each['text']}" for each in report.advice)
    yield from (f"Note: {note}" for note in report.notes)


def print_report(report: Report) -> None:
    console = Console()

    def say(text: str) -> None:
        print(textwrap.fill(printable(text), console.width, subsequent_indent="  ", break_on_hyphens=False))

    placed = placement(report.npu_regions, len(report.fallbacks), report.delegate and report.delegate["title"])
    say(f"{report.model['name']} for {report.target}: {placed}")
    for kind in ("inputs", "outputs"):
        for port in report[kind]:
            say(f"  {kind[:-1]:6} {port['name']}: {port['dtype']} {port['shape']}")
    for name, each in [*report.entry_points.items()][1:]:
        shapes = ", ".join(f"{port['name']} {port['shape']}" for port in each["inputs"])
        time = f", an estimated {each['estimate']['latency_ms']['likely']:.3g} ms" if each["estimate"] else ""
        say(f"  also   {shapes} (--entry-point {name}){time}")
    if sound := report.sound:
        step = sound["hop"] * sound["frames"]
        say(f"  sound  {step} samples a step at {sound['rate']:,} Hz, which last {1000 * step / sound['rate']:.3g} ms")
    print()
    console.print(_table(report, console.width))
    print()
    for remark in _remarks(report):
        say(remark)
    print_fallbacks(report.fallbacks)
