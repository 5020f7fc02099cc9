"""Pricing a graph, or a piece of one, by lowering it. `target/cost` has the prices."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from tvm_vx.codegen.npu.graph import NpuGraph, Tensor
from tvm_vx.codegen.npu.graph_builder import OPS, Refusal
from tvm_vx.codegen.npu.lower_region import lower_piece, lower_region
from tvm_vx.codegen.partition.regions import Partitioned
from tvm_vx.ir import ops
from tvm_vx.ir.builders.decomposition import decomposed
from tvm_vx.ir.choices import Cycles
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.target import Chip
from tvm_vx.target.cost.estimate import Estimate
from tvm_vx.target.cost.prices import board_of
from tvm_vx.target.cost.residence import leaves_at_a_branch
from tvm_vx.target.cost.schedule import Block
from tvm_vx.target.cost.work import Work


def cpu_work(nodes: Collection[Node]) -> Work:
    """A slice or a gather reads only what it writes."""
    read = (node if node.is_a(ops.Slice, ops.Take) or not node.args else node.args[0] for node in nodes)
    elements = sum(max(node.size, source.size) for node, source in zip(nodes, read) if not node.is_a(ops.Reshape))
    return {"cpu_element": elements, "cpu_mac": sum(node.products for node in nodes)}


def by_source(nodes: Iterable[Node]) -> dict[str, list[Node]]:
    found = defaultdict(list)
    for node in nodes:
        found[node.origin.source].append(node)
    return found


def region_runs(main: Graph) -> Counter[str]:
    return Counter(node.name for node in main.nodes if node.is_a(ops.RegionCall))


def estimate_of(
    parts: Partitioned,
    chip: Chip,
    graphs: Mapping[str, NpuGraph] | None = None,
    converted: int = 0,
    schedules: Mapping[str, Sequence[Block]] | None = None,
) -> Estimate:
    """`graphs` are the regions, if they are lowered already. The last two are as `Estimate` takes them."""
    graphs = graphs or {name: lower_region(region, chip) for name, region in parts.regions.items()}
    cpu_layers = {source: cpu_work(nodes) for source, nodes in by_source(parts.fallbacks).items()}
    return Estimate(chip, graphs, region_runs(parts.main), cpu_layers, converted, schedules)


def graph_run_cycles(chip: Chip) -> float:
    return board_of(chip.name).cautious_cycles({"graph_run": 1})


class Branches(NamedTuple):
    """Which ends of a piece are no plain links in a chain of layers."""

    before: bool = False
    after: bool = False


def _in_ddr(piece: NpuGraph, branches: Branches, chip: Chip) -> list[Tensor]:
    made = {tensor for call in piece.operations for tensor in call.outputs}
    read = {tensor for call in piece.operations for tensor in call.inputs if tensor.data is None}
    ends = [*(read - made if branches.before else ()), *(made - read if branches.after else ())]
    return [tensor for tensor in ends if leaves_at_a_branch(tensor, board_of(chip.name).sram_bytes)]


def _check_delegated(piece: Graph, chip: Chip) -> None:
    taken = chip.delegate and chip.delegate.graph_operators
    for node in piece.nodes if taken else ():
        is_free = not node.args or node.is_a(ops.Convert, ops.Reshape)
        if taken and not is_free and not (node.op in taken and node.format):
            raise Refusal("the delegate leaves it to the CPU")


def piece_cycles(piece: Graph, chip: Chip, branches: Branches) -> Cycles:
    """What a piece adds to the region that it is in. If the NPU refuses it, it cuts that region in two."""
    try:
        _check_delegated(piece, chip)
        lowered = lower_piece(decomposed(piece, keep=OPS), chip)
        lowered.inputs = _in_ddr(lowered, branches, chip)
        work = Estimate(chip, {"piece": lowered}, {"piece": 1}).work | {"graph_run": 0}
    except Refusal:
        work = cpu_work([node for node in piece.nodes if node.args]) | {"graph_run": 1}
    board = board_of(chip.name)
    return Cycles(board.cycles(work), board.cautious_cycles(work))
