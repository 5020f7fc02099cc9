"""The typed graph between Relax and C++: TIM-VX calls on tensors, with axes outermost first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvm_vx.formats import Array, Format, Shape

_WEIGHT_ALIGNMENT = 64


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: str
    format: Format | None = None
    """How integer codes map to real values; None for floats, booleans and plain integers."""
    data: Array | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def byte_size(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    def like(self, shape: Shape) -> "Tensor":
        """A new tensor in the same format."""
        return Tensor(tuple(shape), self.dtype, self.format)


@dataclass(eq=False)
class Operation:
    call: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    parameters: dict[str, Any] = field(default_factory=dict)
    source: str = ""
    """The model's node that this call works for."""


def needed(operations: Sequence[Operation], outputs: Sequence[Tensor]) -> list[Operation]:
    """Those that the outputs depend on."""
    wanted, kept = set(outputs), []
    for operation in reversed(operations):
        if wanted.intersection(operation.outputs):
            wanted.update(operation.inputs)
            kept.append(operation)
    return kept[::-1]


@dataclass
class NpuGraph:
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)

    def tensors(self) -> list[Tensor]:
        """Every tensor once: inputs, outputs, then the rest in order of use."""
        used = (tensor for call in self.operations for tensor in (*call.inputs, *call.outputs))
        return list(dict.fromkeys((*self.inputs, *self.outputs, *used)))

    @property
    def memory_needed(self) -> int:
        """A generous guess at the bytes that the simulator needs for this graph."""
        operands = sum(tensor.byte_size for call in self.operations for tensor in (*call.inputs[1:], *call.outputs))
        return 4 * operands + 32_768 * len(self.operations)

    def weights(self) -> tuple[bytes, dict[Tensor, int]]:
        """All constants in one block, equal ones stored once, and where each starts."""
        block = bytearray()
        starts: dict[bytes, int] = {}
        offsets = {}
        for tensor in self.tensors():
            if tensor.data is not None:
                content = tensor.data.tobytes()
                if content not in starts:
                    starts[content] = len(block)
                    block += content + bytes(-len(content) % _WEIGHT_ALIGNMENT)
                offsets[tensor] = starts[content]
        return bytes(block), offsets

    def to_json(self) -> dict[str, Any]:
        """Everything but the constants' content, which is in `weights()`."""
        ids = {tensor: index for index, tensor in enumerate(self.tensors())}
        _, offsets = self.weights()
        return {
            "tensors": [
                {
                    "shape": list(tensor.shape),
                    "dtype": tensor.dtype,
                    "format": tensor.format and tensor.format.to_json(),
                    "offset": offsets.get(tensor),
                }
                for tensor in ids
            ],
            "inputs": [ids[tensor] for tensor in self.inputs],
            "outputs": [ids[tensor] for tensor in self.outputs],
            "operations": [
                {
                    "call": operation.call,
                    "inputs": [ids[tensor] for tensor in operation.inputs],
                    "outputs": [ids[tensor] for tensor in operation.outputs],
                    "parameters": operation.parameters,
                    "source": operation.source,
                }
                for operation in self.operations
            ],
        }

    @staticmethod
    def from_json(content: dict[str, Any], weights: bytes) -> "NpuGraph":
        def read(entry: dict[str, Any]) -> Tensor:
            number_format = entry["format"] and Format.from_json(entry["format"])
            tensor = Tensor(tuple(map(int, entry["shape"])), entry["dtype"], number_format)
            if entry["offset"] is not None:
                flat = np.frombuffer(weights, tensor.dtype, tensor.size, entry["offset"])
                tensor.data = flat.reshape(tensor.shape)
            return tensor

        tensors = [read(entry) for entry in content["tensors"]]

        def pick(entry: dict[str, Any]) -> tuple[list[Tensor], list[Tensor]]:
            return [tensors[i] for i in entry["inputs"]], [tensors[i] for i in entry["outputs"]]

        operations = [
            Operation(entry["call"], *pick(entry), entry["parameters"], entry["source"])
            for entry in content["operations"]
        ]
        return NpuGraph(*pick(content), operations)
