"""The supported operators, taken from the tables that the importers and the code generator work from."""

import tomllib
from collections import defaultdict
from pathlib import Path

import tvm_vx.codegen.npu.ops  # noqa: F401  Importing it fills the table.
from tvm_vx.codegen.npu.graph_builder import OPS
from tvm_vx.frontend.onnx.importer import CONVERTERS as ONNX
from tvm_vx.frontend.tflite.walker import CONVERTERS as TFLITE
from tvm_vx.frontend.tflite.walker import STATEFUL

MEASURED_ON = "imx8mp"
_INTRODUCTION = f"""\
# Operators

`vxc ops --markdown` writes this page. For your own model, `vxc inspect` gives the engine of each layer.

An NPU has three engines. **NN** does convolutions and is by far the fastest. **TP** moves data, pools, and looks
activations up in tables. The **shader** is a vector unit for arithmetic and floating point. What none of them can do
runs on the board's **CPU**.

The tables say where each operator runs in uint8 on `{MEASURED_ON}`. They come from the driver's own schedule for a
small model of each ONNX operator on the simulator (`scripts/docs/operator_engines.py`); a TFLite operator stands with
the ONNX operator that is imported alike, and one that a convolution absorbs has no operation of its own.
Indices, shapes and weights are constants there. A small tensor is moved by the shader in place of TP, products in
floating point run on the shader, and arithmetic on integers runs on the CPU.

ONNX operators that are defined as functions of others are expanded, and any operator on constants is folded.
"""
_NOTHING = "No operation of its own"
_ORDER = ("NN", "TP", "shader", "No", "At", "As", "CPU")


def _places(source: str) -> dict[str, str]:
    """Where each source operator runs."""
    files = (Path(__file__).with_name(name) for name in ("engines.toml", "operators.toml"))
    measured, others = (tomllib.loads(file.read_text(encoding="utf-8")) for file in files)
    found = {op: " and ".join(", ".join(engines).rsplit(", ", 1)) or _NOTHING for op, engines in measured.items()}
    own = {op: found.get(like, like) for like, names in others[source].items() for op in names.split()}
    return found | own if source == "ONNX" else own


def operators_by_place(source: str) -> list[tuple[str, str]]:
    by_place = defaultdict(list)
    for op, place in sorted(_places(source).items()):
        by_place[place].append(op)
    ordered = sorted(by_place, key=lambda place: (_ORDER.index(place.split()[0].rstrip(",")), len(place), place))
    return [(place, ", ".join(by_place[place])) for place in ordered]


def npu_operators() -> list[tuple[str, str]]:
    """The graph operators that share each lowering, and its constraints."""
    by_note = defaultdict(list)
    for name, op in OPS.items():
        by_note[op.lower, op.note].append(name)
    return [(", ".join(sorted(names)), note) for (_, note), names in by_note.items()]


def imported_operators() -> dict[str, list[str]]:
    return {"ONNX": sorted(ONNX), "TFLite": sorted([*TFLITE, *STATEFUL])}


def _table(titles: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    return "".join(f"| {left} | {right} |\n" for left, right in (titles, ("---", "---"), *rows))


def operators_page() -> str:
    parts = [_INTRODUCTION]
    for source in imported_operators():
        parts += [
            f"## {source} ({len(_places(source))})\n",
            _table(("Runs on", "Operators"), operators_by_place(source)),
        ]
    parts += [
        "## Graph operators\n",
        "The importers turn each source operator into these. Each takes uint8, int16, fp16 and fp32. One that breaks\n"
        "a constraint runs on the CPU, and `vxc inspect` says why.\n",
        _table(("Graph operators", "Notes"), npu_operators()),
    ]
    return "\n".join(parts)
