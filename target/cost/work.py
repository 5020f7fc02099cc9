"""Counting what a schedule does, in the units that `prices.toml` prices.

The vendor model's cycles are not among them: it counts a move once for each TP core, and no shader arithmetic.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from tvm_vx.target.chips import Chip
from tvm_vx.target.cost.graph import Call, Graph, products
from tvm_vx.target.cost.schedule import Block

Work = dict[str, float]

# The NN engine multiplies 16-bit numbers a byte by a byte.
_PASSES_FOR_16_BITS = 4
_BILINEAR_TAPS = 4
# One thread walks a whole row. This count is assumed: every timed softmax has one row.
_SOFTMAX_ROWS_AT_ONCE = 64
_ADDED_BY_THE_DRIVER = re.compile("COPY|CONCAT|RESHUFFLE")


def total(parts: Iterable[Mapping[str, float]], times: int = 1) -> Work:
    sums: Work = defaultdict(float)
    for part in parts:
        for kind, amount in part.items():
            sums[kind] += times * amount
    return dict(sums)


def _elements(block: Block, call: Call) -> Work:
    """The engine's own work, beside its products."""
    kind = {"NN": "nn_element", "TP": "tp_element", "SH": "shader_element"}[block.engine]
    if _ADDED_BY_THE_DRIVER.search(block.operation):
        return {kind: block.elements * (call.inputs[0].byte_size // call.inputs[0].size if block.engine == "TP" else 1)}
    if call.call == "Softmax" and block.engine == "SH":
        x = call.inputs[0]
        return {"softmax_class": block.starts * max(x.shape[call.parameters["axis"]], x.size / _SOFTMAX_ROWS_AT_ONCE)}
    if call.call == "Resize":
        return {kind: _BILINEAR_TAPS * block.elements}
    if call.call == "Transpose" and block.engine == "TP":
        *others, innermost = call.parameters["axes"]
        kind = kind if innermost == len(others) else "transposed_element"
    # A reduction reads more than it writes, and the driver describes only one plane of a transpose.
    whole_input = call.call.startswith(("Arg", "Pool", "Reduce", "Transpose"))
    return {kind: call.inputs[0].size * block.starts if whole_input else block.elements}


def _block_work(block: Block, call: Call) -> Work:
    start = "shader_start" if block.engine == "SH" else "operation_start"
    return {start: block.starts, "ddr_byte": block.ddr_bytes, **_elements(block, call)}


def npu_work(graph: Graph, schedule: Iterable[Block], chip: Chip) -> list[Work]:
    """For each call of one run. The schedule is the driver's or the predicted one."""
    blocks_of: dict[int, list[Block]] = defaultdict(list)
    for block in schedule:
        if block.engine != "SW":
            blocks_of[block.call].append(block)
    found = []
    for at, call in enumerate(graph.operations):
        parts = [_block_work(block, call) for block in blocks_of[at]]
        if count := products(call):
            on_shader = any(block.engine == "SH" and block.products for block in blocks_of[at])
            passes = 1 if call.inputs[0].dtype == "uint8" else _PASSES_FOR_16_BITS
            parts.append({"shader_mac": count} if on_shader else {"nn_pass": passes * count / chip.macs_per_cycle})
        found.append(total(parts))
    return found
