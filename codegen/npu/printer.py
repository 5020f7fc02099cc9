"""An NPU graph as C++ that builds it with TIM-VX. The weights stay in a file of their own."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tvm_vx.codegen import templates
from tvm_vx.codegen.npu.calls import Value
from tvm_vx.codegen.npu.graph import NpuGraph
from tvm_vx.codegen.npu.statements import Call, statements

# Compilers take more than linear time over one long function.
_LINES_PER_FUNCTION = 400


def _literal(value: Value) -> str:
    if isinstance(value, list):
        return "{" + ", ".join(map(_literal, value)) + "}"
    # The shortest digits that read back as the same float32.
    return f"{np.format_float_scientific(np.float32(value), trim='0')}f" if isinstance(value, float) else str(value)


def c_string(text: str) -> str:
    """A literal, for C or the assembler, in which any byte that could mean something is escaped."""
    plain = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_:./- "
    return (
        '"'
        + "".join(
            chr(byte) if byte in plain else '\\"' if byte == ord('"') else f"\\{byte:03o}"
            for byte in text.encode(errors="replace")
        )
        + '"'
    )


def comment_text(name: str) -> str:
    """A model's name for something, with nothing in it that could end or extend a C++ comment."""
    return re.sub(r"[^\w .,:;/()\[\]#+=-]", "_", name, flags=re.ASCII)[:120]


def _lines(graph: NpuGraph) -> Iterator[str]:
    source = None
    for item in statements(graph):
        if isinstance(item, Call):
            if item.source != source:
                source = item.source
                yield f"// '{comment_text(source)}'"
            named = (f"/*{name}=*/{_literal(value)}" for name, value in item.arguments.items())
            yield f"{item.name}({', '.join(['graph', _literal(item.inputs), _literal(item.outputs), *named])});"
        else:
            scheme = ", ".join([f"DataType::{item.data_type}", *map(_literal, item.scheme_arguments)])
            offset = "" if item.offset is None else f", /*offset=*/{item.offset}"
            yield f"graph.{item.role}({item.id}, {item.scheme}({scheme}), {_literal(item.shape)}{offset});"


def _region_files(name: str, graph: NpuGraph, weights_folder: Path) -> dict[str, bytes]:
    """The source, which defines `<name>_create`, and the weights that it includes."""
    lines, parts = _lines(graph), []
    while part := list(itertools.islice(lines, _LINES_PER_FUNCTION)):
        parts.append(part)
    return {
        f"{name}.cc": templates.render(
            "region/region.cc",
            name=name,
            parts=parts,
            weights=c_string(c_string(str(weights_folder / f"{name}.weights"))),
        ).encode(),
        f"{name}.weights": graph.weights()[0],
    }


def source_files(regions: dict[str, NpuGraph], weights_folder: Path = Path()) -> dict[str, bytes]:
    """Everything that a library of these regions is built from."""
    calls = [operation.call for graph in regions.values() for operation in graph.operations]
    files = {name: text.encode() for name, text in templates.headers(calls).items()}
    for name, graph in regions.items():
        files |= _region_files(name, graph, weights_folder)
    return files
