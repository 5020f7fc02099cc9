"""The driver's schedule, guessed from the NPU graph alone: which engine runs each call, and what crosses to DDR."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tvm_vx.target.chips import Chip
from tvm_vx.target.cost.graph import CONVOLUTIONS, Call, Graph, Tensor, buffers, is_view
from tvm_vx.target.cost.prices import board_of
from tvm_vx.target.cost.rules import pools_cheaply
from tvm_vx.target.cost.schedule import Block

_MOVES = ("Concat", "Slice", "StridedSlice", "Transpose")
_TABLES = ("HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "SoftRelu", "Swish", "Tanh", "Clip", "Erf")
_SHADER_ONLY = ("Gather", "Matmul", "Resize")
_WEIGHTS_SAMPLED = 4_096
# The rest were read from the driver's schedules.
_SHARE_LEFT_BY_TILING = 0.45
_READS_BY_A_CONVOLUTION = 1.6
_POOL_AS_FC_READS = 8


def _stored_bytes(constant: Tensor) -> float:
    """The driver compresses 8-bit weights to about their entropy."""
    if constant.data is None or constant.dtype != "uint8":
        return constant.byte_size
    counts = np.bincount(constant.data.ravel()[:: constant.size // _WEIGHTS_SAMPLED | 1])
    shares = counts[counts > 0] / counts.sum()
    return constant.size * min(1.0, (1 - float(shares @ np.log2(shares))) / 8)


def _engine(call: Call, chip: Chip, producers: dict[Tensor, Call]) -> str | None:
    """None for a call that costs nothing of its own."""
    x, mover = call.inputs[0], "NN" if chip.stream_processor else "TP"
    after_convolution = x in producers and producers[x].call in CONVOLUTIONS
    if is_view(call) or (call.call == "Relu" and after_convolution):
        return None
    if call.call in CONVOLUTIONS:
        return "NN" if x.dtype in chip.convolutions else "SH"
    if call.call == "Matmul" and x.dtype in board_of(chip.name).nn_matmuls:
        return "NN"
    if call.call in _SHADER_ONLY:
        return "SH"
    if chip.stream_processor:
        return "NN" if x.dtype in chip.convolutions or not call.call.startswith(("Reduce", "Arg")) else "SH"
    if x.dtype == "float32":
        return "SH"
    if call.call == "Pool2d":
        overlaps = call.parameters["type"] == "MAX" and max(call.parameters["kernel"]) > 2
        return mover if overlaps else "NN" if x.dtype == "uint8" else "SH"
    if call.call == "Add" and all(each.dtype == "uint8" and each.shape == x.shape for each in call.inputs):
        return "NN" if len(x.shape) == 4 and call.outputs[0].dtype == "uint8" else "SH"
    return mover if call.call in (*_MOVES, *_TABLES) else "SH"


class _Traffic:
    """A tensor stays on the chip if it fits there beside the other operands of each call that touches it."""

    def __init__(self, graph: Graph, engines: list[str | None], chip: Chip) -> None:
        board, self._owners = board_of(chip.name), buffers(graph)
        self._share: dict[Tensor, float] = defaultdict(float)
        self._stored: dict[Tensor, float] = {}
        crowded, untiled = set[Tensor](), set[Tensor]()
        for call, engine in zip(graph.operations, engines):
            operands = [tensor for tensor in (*call.inputs, *call.outputs) if engine and tensor in self._owners]
            if sum(tensor.byte_size for tensor in operands) > board.sram_bytes:
                crowded.add(self._owners[max(operands, key=lambda tensor: tensor.byte_size)])
                crowded.update(self._owners[tensor] for tensor in operands if tensor.byte_size > board.sram_bytes)
            if engine != "NN":
                untiled.update(self._owners[tensor] for tensor in operands)
        self._share |= {tensor: 1.0 if tensor in untiled else _SHARE_LEFT_BY_TILING for tensor in crowded}
        self._share |= {self._owners.get(tensor, tensor): 1.0 for tensor in (*graph.inputs, *graph.outputs)}

    def of(self, tensor: Tensor) -> float:
        if tensor in self._owners:
            return tensor.byte_size * self._share[self._owners[tensor]]
        if tensor not in self._stored:
            self._stored[tensor] = _stored_bytes(tensor)
        return self._stored[tensor]


def _steps(call: Call, engine: str, chip: Chip, traffic: _Traffic) -> Iterator[tuple[str, str, int, float]]:
    """The engine, operation, elements written and DDR bytes of each operation that a call becomes."""
    x, elements = call.inputs[0], call.outputs[0].size
    ddr_bytes = sum(map(traffic.of, (*call.inputs, *call.outputs)))
    stride = math.prod(call.parameters.get("strides", ()))
    if call.call == "Pool2d" and engine == "NN" and not pools_cheaply(math.prod(call.parameters["kernel"])):
        ddr_bytes += _POOL_AS_FC_READS * x.byte_size
    elif call.call == "DeConv2d" and not chip.stream_processor:
        yield "TP", "UPSAMPLE", elements, 2 * traffic.of(call.outputs[0])
    elif call.call in CONVOLUTIONS and engine == "NN":
        ddr_bytes += (_READS_BY_A_CONVOLUTION - 1) * traffic.of(x)
        if chip.native_strides or (call.parameters.get("multiplier") and x.dtype == "uint8"):
            elements *= stride  # It computes every position and keeps some.
        elif stride > 1:
            yield "TP", "RESHUFFLE", x.size, 2 * traffic.of(x)
    yield engine, call.call.upper(), elements, ddr_bytes


def predicted_schedule(graph: Graph, chip: Chip) -> list[Block]:
    """Its blocks have none of the vendor model's cycles."""
    producers = {tensor: call for call in graph.operations for tensor in call.outputs}
    engines = [_engine(call, chip, producers) for call in graph.operations]
    traffic, blocks = _Traffic(graph, engines, chip), []
    for at, (call, chosen) in enumerate(zip(graph.operations, engines)):
        multiplies = call.call in (*CONVOLUTIONS, "Matmul")
        for engine, operation, elements, ddr_bytes in _steps(call, chosen, chip, traffic) if chosen else ():
            blocks.append(Block(engine, operation, 0, round(ddr_bytes), call.source, multiplies, 0, at, elements))
    return blocks
