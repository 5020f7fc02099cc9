"""The estimated board time of a partitioned graph, by which the compiler compares its choices."""

from collections import Counter
from collections.abc import Iterable, Mapping

from tvm_vx.codegen.npu_graph import NpuGraph
from tvm_vx.codegen.partition import Partitioned
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node
from tvm_vx.target import Chip
from tvm_vx.target.costs.prediction import predicted_schedule
from tvm_vx.target.costs.work import Work, npu_work, total


def cpu_elements(nodes: Iterable[Node]) -> int:
    return sum(max(each.size for each in (node, *node.args[:1])) for node in nodes if not node.is_a(ops.Reshape))


def work_of(partitioned: Partitioned, graphs: Mapping[str, NpuGraph], chip: Chip) -> Work:
    """Of one inference, apart from the host's conversion of inputs and outputs."""
    runs = Counter(node.name for node in partitioned.main.nodes if node.is_a(ops.RegionCall))
    on_npu = (total(npu_work(each, predicted_schedule(each, chip), chip), runs[name]) for name, each in graphs.items())
    on_cpu = {
        "graph_run": runs.total(),
        "cpu_element": cpu_elements(partitioned.fallbacks),
        "cpu_mac": sum(node.products for node in partitioned.fallbacks),
    }
    return total([on_cpu, *on_npu])
