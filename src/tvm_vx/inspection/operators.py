"""The supported operators, taken from the tables that the importers and the code generator work from."""

import tomllib
from collections import defaultdict
from pathlib import Path

import tvm_vx.codegen.npu.ops  # noqa: F401  Importing it fills the table.
from tvm_vx.codegen.npu.graph_builder import OPS
from tvm_vx.frontend.onnx.dynamic import UNROUNDED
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

The tables say where each operator runs in uint8 on `{MEASURED_ON}`. Every entry is from the driver's own schedule
for a small model of that operator (`scripts/docs/operator_engines.py`). A small tensor is moved by the shader in place
of TP, products in floating point run on the shader, and arithmetic on integers runs on the CPU.

- *No operation of its own* means that the operator is worked out at compile time, joins the layer before it, becomes
  state, or stands for the operators inside it.
- A format's first table is for constant weights, indices and shapes. Its second lists the operands that change the
  place when they are *computed*, that is, when they depend on an input. Where that is refused, `--freeze` the input.
- A TFLite image has its channels last, so TP also transposes it before a model's first layer and after its last.
- ONNX operators that are defined as functions of others are expanded, and any operator on constants is folded.
"""
_NOTHING, _REFUSED = "No operation of its own", "Refused"
_ORDER = ("NN", "TP", "shader", "CPU", "refused")


def _in_words(engines: list[str]) -> str:
    if engines == ["refused"]:
        return _REFUSED
    return " and ".join(", ".join(engines).rsplit(", ", 1)) or _NOTHING


def operators_by_place(source: str, computed: bool = False) -> list[tuple[str, str]]:
    """With `computed`, each operator is followed by those of its operands."""
    measured = tomllib.loads(Path(__file__).with_name("engines.toml").read_text(encoding="utf-8"))[source]
    by_place = defaultdict[str, dict[str, list[str]]](dict)
    for key, place in measured.items():
        op, _, operand = key.removesuffix(")").partition(" (")
        if bool(operand) == computed:
            by_place[place].setdefault(op, []).append(operand)
    rows = []
    for place in sorted(by_place, key=lambda place: [_ORDER.index(engine) for engine in place.split()]):
        names = (f"{op} ({', '.join(operands)})" if computed else op for op, operands in by_place[place].items())
        rows.append((_in_words(place.split()), ", ".join(names)))
    return rows


def npu_operators() -> list[tuple[str, str]]:
    """The graph operators that share each lowering, and its constraints."""
    by_note = defaultdict(list)
    for name, op in OPS.items():
        by_note[op.lower, op.note].append(name)
    return [(", ".join(sorted(names)), note) for (_, note), names in by_note.items()]


def imported_operators() -> dict[str, list[str]]:
    return {"ONNX": sorted(ONNX.keys() - {UNROUNDED}), "TFLite": sorted([*TFLITE, *STATEFUL])}


def _table(titles: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    return "".join(f"| {left} | {right} |\n" for left, right in (titles, ("---", "---"), *rows))


def operators_page() -> str:
    parts = [_INTRODUCTION]
    for source in imported_operators():
        parts += [
            f"## {source}\n",
            _table(("Runs on", "Operators"), operators_by_place(source)),
            _table(("Runs on", "With this operand computed"), operators_by_place(source, computed=True)),
        ]
    parts += [
        "## Graph operators\n",
        "The importers turn each source operator into these. Each takes uint8, int16, fp16 and fp32. One that breaks\n"
        "a constraint runs on the CPU, and `vxc inspect` says why.\n",
        _table(("Graph operators", "Notes"), npu_operators()),
    ]
    return "\n".join(parts)
