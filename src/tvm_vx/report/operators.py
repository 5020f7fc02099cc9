"""The supported operators, taken from the tables that the importers and the code generator work from."""

from collections import defaultdict

import tvm_vx.codegen.ops  # noqa: F401  Importing it fills the table.
from tvm_vx.codegen.lowering import OPS
from tvm_vx.frontend.onnx.importer import CONVERTERS as ONNX
from tvm_vx.frontend.tflite.walker import CONVERTERS as TFLITE
from tvm_vx.frontend.tflite.walker import STATEFUL


def npu_operators() -> list[tuple[str, str]]:
    """The graph operators that share each lowering, and its constraints."""
    by_note = defaultdict(list)
    for name, op in OPS.items():
        by_note[op.lower, op.note].append(name)
    return [(", ".join(sorted(names)), note) for (_, note), names in by_note.items()]


def imported_operators() -> dict[str, list[str]]:
    return {"ONNX": sorted(ONNX), "TFLite": sorted([*TFLITE, *STATEFUL])}


def operators_page() -> str:
    lines = [
        "# Operators",
        "",
        "`vxc ops --markdown` writes this page from the operator definitions.",
        "",
        "The importers turn each source operator into the graph operators below. One that needs anything else, or",
        "that breaks a constraint, runs on the CPU, and `vxc inspect` says why. ONNX operators that are defined as",
        "functions are expanded, and any operator on constants is folded.",
    ]
    for source, names in imported_operators().items():
        lines += ["", f"## {source} ({len(names)})", "", ", ".join(names)]
    lines += [
        "",
        "## On the NPU",
        "",
        "Each takes uint8, int16, fp16 and fp32.",
        "",
        "| Graph operators | Notes |",
        "|---|---|",
    ]
    return "\n".join([*lines, *(f"| {names} | {note} |" for names, note in npu_operators())]) + "\n"
