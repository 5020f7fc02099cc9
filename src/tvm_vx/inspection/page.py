"""A package's report as an HTML page."""

from collections import Counter
from pathlib import Path
from typing import Any

from tvm_vx.inspection.report import OVERHEADS, Report
from tvm_vx.pages import render_page
from tvm_vx.runtime import timing

_BOX = {"width": 150, "height": 26, "across": 162, "down": 42}


def _graph(layers: list[dict[str, Any]]) -> dict[str, Any]:
    """Each layer sits one row below the lowest of its inputs."""
    places: dict[str, tuple[int, int]] = {}
    filled: Counter[int] = Counter()
    for layer in layers:
        row = max((places[name][1] + 1 for name in layer["inputs"] if name in places), default=0)
        places[layer["name"]] = filled[row], row
        filled[row] += 1
    corners = {name: (column * _BOX["across"] + 30, row * _BOX["down"] + 2) for name, (column, row) in places.items()}
    edges = [
        (*corners[name], *corners[layer["name"]]) for layer in layers for name in layer["inputs"] if name in corners
    ]
    size = max(filled.values(), default=1) * _BOX["across"] + 30, len(filled) * _BOX["down"]
    return {"corners": corners, "edges": edges, "size": size, "box": _BOX}


def report_page(report: Report) -> bytes:
    return render_page(
        Path(__file__).with_name("page.html.j2"),
        **report.content,
        report=report.content,
        graph=_graph(sorted(report.layers, key=lambda layer: layer["index"])),
        most=max((layer["ms"] or 0 for layer in report.layers), default=0) or 1,
        timing=timing,
        overheads=OVERHEADS,
    )
