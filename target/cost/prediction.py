"""The driver's schedule, guessed from the NPU graph alone: which engine runs each call, and what crosses to DDR."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tvm_vx.target.chips import Chip
from tvm_vx.target.cost.graph import CONVOLUTIONS, MOVES, Call, Graph, Tensor, is_depthwise, is_view
from tvm_vx.target.cost.prices import board_of
from tvm_vx.target.cost.residence import Residence
from tvm_vx.target.cost.rules import pools_cheaply
from tvm_vx.target.cost.schedule import TP_CORES, Block

_TABLES = (
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Relu",
    "Sigmoid",
    "SoftRelu",
    "Swish",
    "Tanh",
    "Clip",
    "Elu",
    "Erf",
    "Gelu",
    "Mish",
)
_SHADER_ONLY = ("Gather", "Matmul", "Resize")
_WEIGHTS_SAMPLED = 4_096
# The rest were read from the driver's schedules.
_READS_BY_A_WINDOW, _READS_OF_ODD_PLANES, _DDR_BURST = 2.0, 1.8, 64
_POOL_AS_FC_READS = 8


class _Step(NamedTuple):
    engine: str
    operation: str
    elements: int
    ddr_bytes: float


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
    is_newer = board_of(chip.name).fast_depthwise  # From the VIP9000 on.
    if is_view(call) or (after_convolution and (call.call == "Relu" or (is_newer and call.call == "LeakyRelu"))):
        return None
    if call.call in CONVOLUTIONS:
        return "NN" if x.dtype in chip.convolutions else "SH"
    if call.call == "Matmul" and x.dtype in board_of(chip.name).nn_matmuls:
        return "NN"
    if call.call in _SHADER_ONLY:
        return "SH"
    if call.call == "Pool2d" and call.parameters["type"] == "AVG" and "float16" in (x.dtype, call.outputs[0].dtype):
        return "SH"
    if chip.stream_processor:
        return "NN" if x.dtype in chip.convolutions or not call.call.startswith(("Reduce", "Arg")) else "SH"
    if x.dtype == "float32":
        return "SH"
    if call.call == "Pool2d":
        overlaps = call.parameters["type"] == "MAX" and max(call.parameters["kernel"]) > 2
        return mover if overlaps and not is_newer else "NN" if x.dtype == call.outputs[0].dtype == "uint8" else "SH"
    if call.call == "Add" and all(each.dtype == "uint8" and each.shape == x.shape for each in call.inputs):
        return "NN" if len(x.shape) == 4 and call.outputs[0].dtype == "uint8" else "SH"
    return mover if call.call in (*MOVES, *_TABLES) else "SH"


def _reads(call: Call) -> float:
    """How often a convolution reads its input from DDR."""
    x, weights = call.inputs[:2]
    if math.prod(weights.shape[2:]) > 1:
        # A row longer than a burst is read in tiles, each with its margins.
        return _READS_BY_A_WINDOW * (max(weights.shape[3] / 3, 1) if x.shape[3] > _DDR_BURST else 1)
    return _READS_OF_ODD_PLANES if x.byte_size // x.shape[1] % _DDR_BURST else 1


def _steps(call: Call, engine: str, chip: Chip, moved: Callable[[Tensor], float]) -> Iterator[_Step]:
    """The operations that a call becomes."""
    x, elements = call.inputs[0], call.outputs[0].size
    ddr_bytes = sum(map(moved, (*call.inputs, *call.outputs)))
    if call.call in ("Slice", "StridedSlice"):
        ddr_bytes -= moved(x) * (1 - elements / x.size)
    stride = math.prod(call.parameters.get("strides", ()))
    if call.call == "Pool2d" and engine == "NN" and not pools_cheaply(math.prod(call.parameters["kernel"])):
        ddr_bytes += _POOL_AS_FC_READS * x.byte_size
    elif call.call == "DeConv2d" and not chip.stream_processor:
        yield _Step("TP", "UPSAMPLE", elements, 2 * moved(call.outputs[0]))
    elif call.call in CONVOLUTIONS and engine == "NN":
        ddr_bytes += (_reads(call) - 1) * moved(x)
        if chip.native_strides or (is_depthwise(call) and x.dtype == "uint8"):
            elements *= stride  # It computes every position and keeps some.
        elif stride > 1:
            yield _Step("TP", "RESHUFFLE", x.size, moved(x))
    yield _Step(engine, call.call.upper(), elements, ddr_bytes)


def _is_on_one_core(call: Call, engine: str) -> bool:
    return engine == "TP" and call.call in _TABLES and math.prod(call.inputs[0].shape[:-2]) < TP_CORES


def predicted_schedule(graph: Graph, chip: Chip) -> list[Block]:
    """Its blocks have none of the vendor model's cycles."""
    producers = {tensor: call for call in graph.operations for tensor in call.outputs}
    engines = [_engine(call, chip, producers) for call in graph.operations]
    residence, blocks = Residence(graph, engines, board_of(chip.name).sram_bytes), []
    stored = {x: _stored_bytes(x) for x in {x for call in graph.operations for x in call.inputs} if x.data is not None}

    def moved(tensor: Tensor) -> float:
        return residence.ddr_bytes(tensor) if tensor.data is None else stored[tensor]

    for at, (call, chosen) in enumerate(zip(graph.operations, engines)):
        multiplies = call.call in (*CONVOLUTIONS, "Matmul")
        for engine, operation, elements, ddr_bytes in _steps(call, chosen, chip, moved) if chosen else ():
            alone = _is_on_one_core(call, engine)
            first = Block(engine, operation, 0, round(ddr_bytes), call.source, multiplies, 0, at, elements, True, alone)
            blocks += [first, *[replace(first, ddr_bytes=0, elements=0, starts=False)] * (residence.tiles[at] - 1)]
    return blocks
