"""Reports as self-contained HTML pages."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from tvm_vx.destinations import SEAL, sealed
from tvm_vx.report import timing
from tvm_vx.report.inspection import OVERHEADS, Report
from tvm_vx.report.verdict import summary
from tvm_vx.report.verification import Verification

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


def _environment() -> jinja2.Environment:
    return jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True)


def _as_a_file(page: str) -> bytes:
    return sealed(f"{page}\n<!-- {SEAL} -->\n".encode())


def render_verification(name: str, result: Verification, pictures: Sequence[object]) -> bytes:
    page = _environment().get_template("verification.html.j2")
    return _as_a_file(page.render(name=name, result=result, lines=summary(result), pictures=pictures))


def render_page(report: Report) -> bytes:
    environment = _environment()
    environment.filters["count"] = lambda value: "-" if value is None else f"{value:,}"
    most = max((layer["ms"] or 0 for layer in report.layers), default=0)
    graph = _graph(sorted(report.layers, key=lambda layer: layer["index"]))
    page = environment.get_template("page.html.j2").render(
        report.content, graph=graph, most=most or 1, timing=timing, overheads=OVERHEADS, report=report.content
    )
    return _as_a_file(page)
