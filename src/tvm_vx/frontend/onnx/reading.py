"""Parsing an ONNX file, with its external data and local functions."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from tvm_vx import limits
from tvm_vx.errors import InputError, UnsupportedError, first_line
from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import const
from tvm_vx.ir.graph import Node

OLDEST_OPSET = 7
_NARROW = {"int4": "int8", "uint4": "uint8", "int2": "int8", "uint2": "uint8"}
_WIDENED = ("float16", "bfloat16", "float64")


@dataclass(frozen=True)
class Narrow(ops.Constant):
    """Integers that the file stores in fewer than 8 bits."""

    source_dtype: str = ""


def code_type(element_type: int) -> tuple[str, str]:
    """The type that holds such codes here, and their own."""
    name = onnx.helper.tensor_dtype_to_np_dtype(element_type).name
    return _NARROW.get(name) or declared_dtype(element_type), name


def declared_dtype(element_type: int) -> str:
    """The NumPy name of a type that tensors may have at run time."""
    name = onnx.helper.tensor_dtype_to_np_dtype(element_type).name if element_type else "undefined"
    if name in ("bool", "float16", "float32", "float64") or (name.lstrip("u")[:3] == "int" and name not in _NARROW):
        return name
    raise UnsupportedError(
        f"the type {onnx.TensorProto.DataType.Name(element_type)} is not supported; export it as FLOAT"
    )


def working_dtype(dtype: str) -> str:
    """Every real type is computed in float32."""
    return "float32" if dtype in _WIDENED else dtype


def working_array(array: Array) -> Array:
    name = _NARROW.get(array.dtype.name, working_dtype(array.dtype.name))
    if name != "float32" and np.dtype(name).kind not in "iub":
        raise UnsupportedError(f"constants of type {array.dtype.name} are not supported")
    with np.errstate(over="ignore"):
        return array.astype(name, copy=False)


@dataclass
class ExternalData:
    model: Path
    files: set[Path] = field(default_factory=set)
    """Those that have been read."""


def _byte_count(tensor: onnx.TensorProto) -> int:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return -(-math.prod(tensor.dims) * (int(dtype.name[-1]) if dtype.name in _NARROW else 8 * dtype.itemsize) // 8)


def _external_bytes(tensor: onnx.TensorProto, external: ExternalData) -> bytes:
    folder = external.model.parent
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    path = (folder / location).resolve()
    # A hub's cache has both as links into one folder, which is then the model's own too.
    is_named_inside = Path(os.path.abspath(folder / location)).is_relative_to(os.path.abspath(folder))
    is_beside_it = is_named_inside and path.parent == external.model.resolve().parent
    if not (path.is_relative_to(folder.resolve()) or is_beside_it):
        raise InputError(f"the external data '{location}' of '{tensor.name}' lies outside the model's folder")
    if not path.is_file():
        raise InputError(f"the external data file '{location}' is missing. Copy it next to the model")
    offset, size = int(entries.get("offset", 0)), path.stat().st_size
    length = int(entries["length"]) if "length" in entries else _byte_count(tensor)
    if min(offset, length) < 0 or offset + length > size or length > limits.FILE_BYTES:
        raise InputError(f"the external data file '{location}' does not hold '{tensor.name}'. Copy it again")
    external.files.add(path)
    with path.open("rb") as stream:
        stream.seek(offset)
        return stream.read(length)


def constant(tensor: onnx.TensorProto, external: ExternalData) -> Node:
    """Integers of fewer than 8 bits are widened, and marked as narrow."""
    limits.check_shape(tensor.dims, f"the constant '{tensor.name}'")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        content = _external_bytes(tensor, external)
        tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=content)
    try:
        array = onnx.numpy_helper.to_array(tensor)
    except ValueError as error:  # ONNX's checker lets surplus data pass.
        raise InputError(f"the constant '{tensor.name}' is truncated or damaged. Export the model again") from error
    node = const(working_array(array))
    return replace(node, operator=Narrow(source_dtype=array.dtype.name)) if array.dtype.name in _NARROW else node


def parse(content: bytes) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        raise InputError("it is not an ONNX or TFLite model, or it is truncated. Export it again") from error
    if not model.HasField("graph") or not model.opset_import:
        raise InputError("it holds no complete ONNX graph; it may be truncated. Export or download it again")
    if not model.functions:
        return model
    _check_function_depth(model)
    try:
        return onnx.inliner.inline_local_functions(model)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"its local functions cannot be inlined: {first_line(error)}") from error


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def reads(node: onnx.NodeProto) -> list[str]:
    inner = [name for graph in subgraphs(node) for each in graph.node for name in reads(each)]
    return [*node.input, *inner, *(out.name for graph in subgraphs(node) for out in graph.output)]


def needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, operands first, with unused outputs unnamed."""
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    order: dict[int, None] = {}
    entered: set[int] = set()
    pending = [(makers[name], False) for name in reversed(list(outputs)) if name in makers]
    while pending:
        at, expanded = pending.pop()
        if expanded:
            order[at] = None
        elif at not in entered:
            entered.add(at)
            pending.append((at, True))
            pending.extend((makers[name], False) for name in reversed(reads(nodes[at])) if name in makers)
    return [nodes[at] for at in order]


def _check_function_depth(model: onnx.ModelProto) -> None:
    """The inliner has no limits of its own, and a few nested functions can expand without end."""
    bodies = {(function.domain, function.name): function.node for function in model.functions}
    sizes: dict[tuple[str, str], int] = {}

    def size(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > limits.NESTING:
            raise InputError(f"its functions nest more than {limits.NESTING} deep")
        total = 0
        for node in nodes:
            key = (node.domain, node.op_type)
            if key in bodies and key not in sizes:
                sizes[key] = size(bodies[key], depth + 1)
            total += sizes.get(key, 1) + sum(size(graph.node, depth + 1) for graph in subgraphs(node))
        return total

    if size(model.graph.node, 0) > limits.NODES:
        raise InputError(f"its functions expand to more than {limits.NODES:,} nodes")
