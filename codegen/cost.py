"""The estimated board time of a partitioned graph, by which the compiler compares its choices."""

from collections import Counter
from collections.abc import Collection

from tvm_vx.codegen.npu.lower_region import lower_region
from tvm_vx.codegen.partition.regions import Partitioned
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node
from tvm_vx.target import Chip
from tvm_vx.target.cost.prediction import predicted_schedule
from tvm_vx.target.cost.prices import board_of
from tvm_vx.target.cost.work import npu_work, total


def cpu_elements(nodes: Collection[Node]) -> int:
    """A slice or a gather reads only what it writes."""
    read = (node if node.is_a(ops.Slice, ops.Take) or not node.args else node.args[0] for node in nodes)
    return sum(max(node.size, source.size) for node, source in zip(nodes, read) if not node.is_a(ops.Reshape))


def cycles_of(partitioned: Partitioned, chip: Chip) -> float:
    """Of one inference, apart from the host's conversion of inputs and outputs."""
    graphs = {name: lower_region(region, chip) for name, region in partitioned.regions.items()}
    runs = Counter(node.name for node in partitioned.main.nodes if node.is_a(ops.RegionCall))
    on_npu = (total(npu_work(each, predicted_schedule(each, chip), chip), runs[name]) for name, each in graphs.items())
    on_cpu = {
        "graph_run": runs.total(),
        "cpu_element": cpu_elements(partitioned.fallbacks),
        "cpu_mac": sum(node.products for node in partitioned.fallbacks),
    }
    return board_of(chip.name).cautious_cycles(total([on_cpu, *on_npu]))
