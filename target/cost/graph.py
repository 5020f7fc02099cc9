"""What the estimator reads of an NPU graph. The code generator's classes fit these."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from tvm_vx.formats import Array, Shape

CONVOLUTIONS = ("Conv2d", "GroupedConv2d", "DeConv2d")
MOVES = ("Concat", "Slice", "StridedSlice", "Transpose")


class Tensor(Protocol):
    shape: Shape
    dtype: str
    data: Array | None

    @property
    def size(self) -> int: ...
    @property
    def byte_size(self) -> int: ...


class Call(Protocol):
    call: str
    source: str

    @property
    def inputs(self) -> Sequence[Tensor]: ...
    @property
    def outputs(self) -> Sequence[Tensor]: ...
    @property
    def parameters(self) -> Mapping[str, Any]: ...


class Graph(Protocol):
    @property
    def inputs(self) -> Sequence[Tensor]: ...
    @property
    def outputs(self) -> Sequence[Tensor]: ...
    @property
    def operations(self) -> Sequence[Call]: ...


def products(call: Call) -> int:
    """Its multiply-accumulates."""
    if call.call == "Matmul":
        return call.outputs[0].size * call.inputs[0].shape[-1]
    if call.call not in CONVOLUTIONS:
        return 0
    image = call.inputs[0] if call.call == "DeConv2d" else call.outputs[0]
    return image.size // image.shape[1] * call.inputs[1].size


def is_depthwise(call: Call) -> bool:
    return bool(call.parameters.get("multiplier"))


def width(tensor: Tensor) -> int:
    """The bytes of an element."""
    return tensor.byte_size // tensor.size


def is_view(call: Call) -> bool:
    """Whether its inputs and its result can share memory, so that nothing moves."""
    x, result = call.inputs[0], call.outputs[0]
    if call.call == "Concat":
        return all(extent == 1 for extent in result.shape[: call.parameters["axis"]])
    if call.call == "Slice":
        outermost = next((axis for axis, extent in enumerate(result.shape) if extent > 1), len(result.shape))
        return x.shape[outermost + 1 :] == result.shape[outermost + 1 :]
    return call.call == "Reshape"


def buffers(graph: Graph) -> dict[Tensor, Tensor]:
    """For each tensor that is computed or given, the one whose memory it uses."""
    owners = {tensor: tensor for tensor in graph.inputs}
    for call in graph.operations:
        # A piece of a graph reads tensors that nothing in it makes.
        owners |= {tensor: tensor for tensor in call.inputs if tensor not in owners and tensor.data is None}
        shares = call.call != "Concat" and is_view(call) and call.inputs[0] in owners
        owners |= {tensor: owners[call.inputs[0]] if shares else tensor for tensor in call.outputs}
    return owners
