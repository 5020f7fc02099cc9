"""Counting what a schedule does, in the units that `prices.toml` prices.

The vendor model's cycles are not among them: it counts a move once for each TP core, and no shader arithmetic.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from tvm_vx.target.chips import Chip
from tvm_vx.target.cost.graph import Call, Graph, is_depthwise, products, width
from tvm_vx.target.cost.prices import Board, board_of
from tvm_vx.target.cost.schedule import TP_CORES, Block

Work = dict[str, float]

# The NN engine multiplies 16-bit numbers a byte by a byte.
_PASSES_FOR_16_BITS = 4
_BILINEAR_TAPS = 4
_REFERENCE_NN_CORES = 6
# One thread walks a whole row. This count is assumed: every timed softmax has one row.
_SOFTMAX_ROWS_AT_ONCE = 64
_ADDED_BY_THE_DRIVER = re.compile("COPY|CONCAT|RESHUFFLE")


def total(parts: Iterable[Mapping[str, float]], times: int = 1) -> Work:
    sums: Work = defaultdict(float)
    for part in parts:
        for kind, amount in part.items():
            sums[kind] += times * amount
    return dict(sums)


def _on_the_tp(block: Block, call: Call, board: Board) -> Work:
    x, result = call.inputs[0], call.outputs[0]
    is_added = _ADDED_BY_THE_DRIVER.search(block.operation)
    # The driver describes only one plane of a transpose.
    elements = x.size * block.starts if not is_added and call.call in ("Pool2d", "Transpose") else block.elements
    if not is_added and call.call == "Transpose" and call.parameters["axes"][-1] != len(x.shape) - 1:
        return {"transposed_element": elements * width(x)}
    element_bytes = width(x) if is_added else (width(x) + width(result)) / 2
    return {"tp_element": elements * element_bytes * TP_CORES / (1 if block.on_one_core else board.tp_cores)}


def _on_the_shader(block: Block, call: Call) -> Work:
    x = call.inputs[0]
    if _ADDED_BY_THE_DRIVER.search(block.operation):
        return {"shader_element": block.elements}
    if call.call == "Softmax":
        return {"softmax_class": block.starts * max(x.shape[call.parameters["axis"]], x.size / _SOFTMAX_ROWS_AT_ONCE)}
    if call.call == "Resize":
        return {"shader_element": _BILINEAR_TAPS * block.elements}
    if call.call == "Prelu":
        return {"prelu_element": block.elements}
    reads_more = call.call.startswith(("Arg", "Pool", "Reduce", "Transpose"))
    return {"shader_element": x.size * block.starts if reads_more else block.elements}


def _on_the_nn(block: Block, call: Call, board: Board) -> Work:
    x, result = call.inputs[0], call.outputs[0]
    elements = x.size * block.starts if call.call.startswith(("Pool", "Reduce", "Transpose")) else block.elements
    kind = "depthwise_element" if is_depthwise(call) and not board.fast_depthwise else "nn_element"
    return {kind: elements * (width(x) + width(result)) / 2 * _REFERENCE_NN_CORES / board.nn_cores}


def _block_work(block: Block, call: Call, board: Board) -> Work:
    if block.engine == "SH":
        return {"shader_start": block.starts, "ddr_byte": block.ddr_bytes, **_on_the_shader(block, call)}
    own = _on_the_tp(block, call, board) if block.engine == "TP" else _on_the_nn(block, call, board)
    return {"operation_start" if block.starts else "tile_start": 1, "ddr_byte": block.ddr_bytes, **own}


def _products(call: Call, chip: Chip, board: Board) -> Work:
    """On the NN engine."""
    x = call.inputs[0]
    passes = products(call) * (1 if x.dtype == "uint8" else _PASSES_FOR_16_BITS) / chip.macs_per_cycle
    if not is_depthwise(call):
        return {"nn_pass": passes}
    if board.native_depthwise and x.dtype == "uint8":
        return {"depthwise_pass": passes}
    return {"depthwise_pass": passes, "skipped_pass": passes * (x.shape[1] - 1)}


def npu_work(graph: Graph, schedule: Iterable[Block], chip: Chip) -> list[Work]:
    """For each call of one run. The schedule is the driver's or the predicted one."""
    blocks_of: dict[int, list[Block]] = defaultdict(list)
    for block in schedule:
        if block.engine != "SW":
            blocks_of[block.call].append(block)
    found, board = [], board_of(chip.name)
    for at, call in enumerate(graph.operations):
        parts = [_block_work(block, call, board) for block in blocks_of[at]]
        if count := products(call):
            on_shader = any(block.engine == "SH" and block.products for block in blocks_of[at])
            parts.append({"shader_mac": count} if on_shader else _products(call, chip, board))
        found.append(total(parts))
    return found
