"""A package as a TFLite file: its NBG in the operator that the VX delegate loads, with any builtin conversions."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tvm_vx.errors import InputError
from tvm_vx.export import nbg
from tvm_vx.files import PathLike
from tvm_vx.formats import Format, Shape
from tvm_vx.package.archive import Package
from tvm_vx.package.ports import Port
from tvm_vx.runtime import exported_files

CUSTOM_OPERATOR = "vsi-npu"
_SCHEMA_VERSION = 3
# The first version of each builtin that takes every type that it is given here.
_VERSIONS = {"QUANTIZE": 2, "DEQUANTIZE": 3, "CAST": 1, "CUSTOM": 1, "TILE": 1}
_MOST_AXES, _LONGEST_AXIS = 6, 65_535


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: Shape
    dtype: str
    format: Format | None = None
    is_ones: bool = False

    @property
    def is_coded(self) -> bool:
        return self.format is not None and not self.format.is_float


def check(package: Package) -> None:
    nbg.OneGraph.of(package)
    if hidden := [port.name for port in (*package.all_inputs, *package.all_outputs) if port.internal]:
        raise InputError(
            f"The model keeps '{hidden[0]}' inside itself, which the delegate's operator cannot. Use --output-format c."
        )
    if any(port.format and port.format.axis is not None for port in (*package.inputs, *package.outputs)):
        raise InputError("An input or output has a scale for each channel, which the delegate lacks. Use tar.")
    # The operator's own kernel does nothing, so one that the delegate declined would give wrong results.
    for port in package.inputs:
        if len(port.shape) > _MOST_AXES or max(port.shape[1:], default=1) > _LONGEST_AXIS:
            raise InputError(
                f"The delegate takes inputs of at most {_MOST_AXES} axes of {_LONGEST_AXIS:,}, and '{port.name}' is "
                f"{list(port.shape)}. Use --output-format c."
            )


def _conversions(start: _Tensor, end: _Tensor) -> list[tuple[str, _Tensor]]:
    """Each builtin on the way, with its result."""
    if start.is_coded and end.is_coded and {start.dtype, end.dtype} <= {"uint8", "int8"}:
        return [("QUANTIZE", end)]
    if not (start.is_coded or end.is_coded or start.dtype == "float16"):
        return [("CAST", end)]
    real = end if end.dtype == "float32" else _Tensor(f"{start.name}/real", start.shape, "float32")
    first = (
        []
        if start.dtype == "float32"
        else [("DEQUANTIZE" if start.is_coded or start.dtype == "float16" else "CAST", real)]
    )
    return first if real is end else [*first, ("QUANTIZE" if end.is_coded else "CAST", end)]


class _Graph:
    def __init__(self, package: Package) -> None:
        graph = nbg.OneGraph.of(package)
        self.tensors: list[_Tensor] = []
        self.operators: list[tuple[str, list[int], list[int]]] = []
        self.inputs = {port.name: self._add(self._outside(port)) for port in package.inputs}
        operands = [self._operand(self.inputs[port.name], self._inside(port)) for port in graph.inputs]
        results = [self._add(self._inside(port)) for port in graph.outputs]
        self.operators.append(("CUSTOM", operands, results))
        first = len(package.all_inputs)
        self.outputs = {
            port.name: self._result(results[value - first], self._outside(port))
            for port, value in zip(package.outputs, package.manifest.program.outputs)
        }

    @staticmethod
    def _outside(port: Port) -> _Tensor:
        return _Tensor(port.name, port.shape, port.dtype, port.format)

    def _inside(self, port: Port) -> _Tensor:
        is_coded = port.stored and not port.stored.is_float and port.stored.dtype != "int32"
        if not port.stored or (port.stored.dtype, port.stored if is_coded else None) == (port.dtype, port.format):
            return self._outside(port)
        return _Tensor(f"{port.name}/npu", port.shape, port.stored.dtype, port.stored if is_coded else None)

    def _add(self, tensor: _Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _fenced(self, at: int) -> int:
        """A copy by an operator with an int64 operand, which the delegate declines, so that its graph ends here.

        It cannot build a graph that has the NBG and anything else: the tensors between them lose their descriptions.
        """
        tensor = self.tensors[at]
        once = self._add(_Tensor(f"{tensor.name}/once", (len(tensor.shape),), "int64", is_ones=True))
        self.operators.append(("TILE", [at, once], [copy := self._add(replace(tensor, name=f"{tensor.name}/copy"))]))
        return copy

    def _operand(self, at: int, wanted: _Tensor) -> int:
        return at if self.tensors[at] == wanted else self._fenced(self._convert(at, wanted))

    def _result(self, at: int, wanted: _Tensor) -> int:
        return at if self.tensors[at] == wanted else self._convert(self._fenced(at), wanted)

    def _convert(self, at: int, wanted: _Tensor) -> int:
        for builtin, result in _conversions(self.tensors[at], wanted):
            self.operators.append((builtin, [at], [at := self._add(result)]))
        return at


def _tensor(tensor: _Tensor, buffers: list[Any]) -> Any:
    """A constant adds its buffer."""
    made = schema.TensorT(list(tensor.shape), getattr(schema.TensorType, tensor.dtype.upper()), name=tensor.name)
    if tensor.format and tensor.is_coded:
        scales, zero_points = list(tensor.format.scales), list(tensor.format.zero_points)
        made.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=zero_points)
    if tensor.is_ones:
        made.buffer = len(buffers)
        buffers.append(schema.BufferT(np.ones(tensor.shape, tensor.dtype).view(np.uint8)))
    return made


def _operator_code(builtin: str) -> Any:
    number, name = getattr(schema.BuiltinOperator, builtin), CUSTOM_OPERATOR if builtin == "CUSTOM" else None
    return schema.OperatorCodeT(
        deprecatedBuiltinCode=number, customCode=name, version=_VERSIONS[builtin], builtinCode=number
    )


def _signature(package: Package, graph: _Graph) -> Any:
    inputs, outputs = (
        [schema.TensorMapT(port.alias or port.name, places[port.name]) for port in ports]
        for ports, places in ((package.inputs, graph.inputs), (package.outputs, graph.outputs))
    )
    return schema.SignatureDefT(inputs, outputs, "serving_default")


def files_of(package: Package, output: Path) -> dict[PathLike, bytes]:
    (binary, description), graph = nbg.described(package), _Graph(package)
    used = list(dict.fromkeys(builtin for builtin, _, _ in graph.operators))
    buffers = [schema.BufferT(), schema.BufferT(np.frombuffer(exported_files.tflite_metadata(description), np.uint8))]
    options = {"CUSTOM": np.frombuffer(binary, np.uint8)}
    subgraph = schema.SubGraphT(
        tensors=[_tensor(tensor, buffers) for tensor in graph.tensors],
        inputs=list(graph.inputs.values()),
        outputs=list(graph.outputs.values()),
        operators=[
            schema.OperatorT(used.index(builtin), operands, results, customOptions=options.get(builtin))
            for builtin, operands, results in graph.operators
        ],
        name="main",
    )
    model = schema.ModelT(
        version=_SCHEMA_VERSION,
        operatorCodes=[_operator_code(builtin) for builtin in used],
        subgraphs=[subgraph],
        description=package.manifest.producer,
        buffers=buffers,
        metadata=[schema.MetadataT("tvm_vx", buffer=1)],
        signatureDefs=[_signature(package, graph)],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return {output: bytes(builder.Output()), **nbg.stand_in_files(package, output)}
