"""A plan with made-up ranges. It computes nothing of use, but costs what a calibrated one does."""

from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph
from tvm_vx.quantization.plan import LayerPlan, Plan, TensorPlan, names


def nominal_plan(graph: Graph, precision: str = "uint8") -> Plan:
    """Its ranges start at zero, so that a ReLU is free, as it is after calibration."""
    tensor, named = TensorPlan(precision, 0, 6), names(graph)
    return Plan(
        tensors={name: tensor for node, name in named.items() if node.is_real},
        layers={name: LayerPlan(tensor) for node, name in named.items() if node.is_a(ops.Weighted)},
    )
