"""A package as a TFLite file: its NBG in the operator that the VX delegate loads, with any builtin conversions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import tflite

from tvm_vx.errors import InputError
from tvm_vx.export import nbg
from tvm_vx.files import PathLike
from tvm_vx.formats import Format, Shape
from tvm_vx.package.archive import Package
from tvm_vx.package.ports import Port
from tvm_vx.runtime import exported_files

CUSTOM_OPERATOR = "vsi-npu"
_SCHEMA_VERSION = 3
_ALIGNMENT = 64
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
            for port, value in zip(package.outputs, package.manifest["program"]["outputs"])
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


class _Writer:
    def __init__(self, metadata: bytes) -> None:
        self.builder = flatbuffers.Builder(1 << 16)
        self.buffers = [self.table("Buffer"), self.table("Buffer", Data=metadata)]

    def table(self, kind: str, **fields: Any) -> int:
        """Strings and vectors among the fields are made first, as FlatBuffers requires."""
        made = {name: self._field(value) for name, value in fields.items() if value is not None}
        getattr(tflite, f"{kind}Start")(self.builder)
        for name, value in made.items():
            getattr(tflite, f"{kind}Add{name}")(self.builder, value)
        return int(getattr(tflite, f"{kind}End")(self.builder))

    def _field(self, value: Any) -> Any:
        builder = self.builder
        if isinstance(value, bytes):
            builder.Prep(_ALIGNMENT, len(value))
        makers: dict[type, Callable[[Any], int]] = {
            str: builder.CreateString,
            bytes: builder.CreateByteVector,
            np.ndarray: builder.CreateNumpyVector,
            list: self._tables,
        }
        return makers[type(value)](value) if type(value) in makers else value

    def _tables(self, offsets: Sequence[int]) -> int:
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return int(self.builder.EndVector())

    def tensor(self, tensor: _Tensor) -> int:
        coded = tensor.format if tensor.is_coded else None
        quantization = coded and self.table(
            "QuantizationParameters",
            Scale=np.array(coded.scales, np.float32),
            ZeroPoint=np.array(coded.zero_points, np.int64),
        )
        kind = getattr(tflite.TensorType, tensor.dtype.upper())
        buffer = len(self.buffers) if tensor.is_ones else 0
        if tensor.is_ones:
            self.buffers.append(self.table("Buffer", Data=np.ones(tensor.shape, tensor.dtype).tobytes()))
        return self.table(
            "Tensor", Name=tensor.name, Shape=_ints(tensor.shape), Type=kind, Quantization=quantization, Buffer=buffer
        )

    def code(self, builtin: str) -> int:
        number = getattr(tflite.BuiltinOperator, builtin)
        name = CUSTOM_OPERATOR if builtin == "CUSTOM" else None
        return self.table(
            "OperatorCode",
            BuiltinCode=number,
            DeprecatedBuiltinCode=number,
            CustomCode=name,
            Version=_VERSIONS[builtin],
        )


def _ints(values: Any) -> Any:
    return np.array(list(values), np.int32)


def files_of(package: Package, output: Path) -> dict[PathLike, bytes]:
    (binary, description), graph = nbg.described(package), _Graph(package)
    writer = _Writer(exported_files.tflite_metadata(description))
    table, used = writer.table, list(dict.fromkeys(builtin for builtin, _, _ in graph.operators))
    operators = [
        table(
            "Operator",
            OpcodeIndex=used.index(builtin),
            Inputs=_ints(operands),
            Outputs=_ints(results),
            CustomOptions=binary if builtin == "CUSTOM" else None,
        )
        for builtin, operands, results in graph.operators
    ]
    subgraph = table(
        "SubGraph",
        Name="main",
        Tensors=[writer.tensor(tensor) for tensor in graph.tensors],
        Inputs=_ints(graph.inputs.values()),
        Outputs=_ints(graph.outputs.values()),
        Operators=operators,
    )
    inputs, outputs = (
        [table("TensorMap", Name=port.alias or port.name, TensorIndex=places[port.name]) for port in ports]
        for ports, places in ((package.inputs, graph.inputs), (package.outputs, graph.outputs))
    )
    model = table(
        "Model",
        Version=_SCHEMA_VERSION,
        Description=package.manifest["producer"],
        OperatorCodes=[writer.code(builtin) for builtin in used],
        Subgraphs=[subgraph],
        Buffers=writer.buffers,
        Metadata=[table("Metadata", Name="tvm_vx", Buffer=1)],
        SignatureDefs=[table("SignatureDef", SignatureKey="serving_default", Inputs=inputs, Outputs=outputs)],
    )
    writer.builder.Finish(model, file_identifier=b"TFL3")
    return {output: bytes(writer.builder.Output()), **nbg.stand_in_files(package, output)}
