"""An NPU graph as the list of builder calls that makes it, in TIM-VX's terms."""

from collections.abc import Iterator
from dataclasses import dataclass

from tvm_vx.codegen.npu.calls import CALLS, Value, timvx_axis, timvx_order
from tvm_vx.codegen.npu.graph import NpuGraph, Tensor

DATA_TYPES = {
    "bool": "BOOL8",
    "uint8": "UINT8",
    "int8": "INT8",
    "int16": "INT16",
    "int32": "INT32",
    "int64": "INT64",
    "float16": "FLOAT16",
    "float32": "FLOAT32",
}


@dataclass(frozen=True)
class Declaration:
    role: str
    id: int
    scheme: str
    data_type: str
    scheme_arguments: list[Value]
    shape: list[int]
    offset: int | None


@dataclass(frozen=True)
class Call:
    name: str
    inputs: list[int]
    outputs: list[int]
    arguments: dict[str, Value]
    source: str


def _scheme(tensor: Tensor) -> tuple[str, list[Value]]:
    number_format = tensor.format
    if number_format is None:
        return "Plain", []
    if number_format.axis is not None:
        return "PerChannel", [
            timvx_axis(number_format.axis, len(tensor.shape)),
            len(number_format.scales),
            *number_format.scales,
        ]
    if tensor.dtype == "int16" or number_format.dtype == "int64":
        assert number_format.fraction_bits is not None
        return "FixedPoint", [number_format.fraction_bits]
    return "Affine", [number_format.scale, number_format.zero_point]


def statements(graph: NpuGraph) -> Iterator[Declaration | Call]:
    """Inputs and outputs first, in order; then each call, after the tensors that it is first to use."""
    ids = {tensor: index for index, tensor in enumerate(graph.tensors())}
    _, offsets = graph.weights()
    declared: set[Tensor] = set()

    def declare(tensors: list[Tensor], role: str) -> Iterator[Declaration]:
        for tensor in tensors:
            if tensor not in declared:
                declared.add(tensor)
                scheme, arguments = _scheme(tensor)
                yield Declaration(
                    "Constant" if tensor in offsets else role,
                    ids[tensor],
                    scheme,
                    DATA_TYPES[tensor.dtype],
                    arguments,
                    timvx_order(tensor.shape),
                    offsets.get(tensor),
                )

    yield from declare(graph.inputs, "Input")
    yield from declare(graph.outputs, "Output")
    for operation in graph.operations:
        yield from declare(operation.inputs + operation.outputs, "Transient")
        rank = len(operation.inputs[0].shape)
        yield Call(
            operation.call,
            [ids[tensor] for tensor in operation.inputs],
            [ids[tensor] for tensor in operation.outputs],
            {name: kind.convert(operation.parameters[name], rank) for name, kind in CALLS[operation.call].items()},
            operation.source,
        )
