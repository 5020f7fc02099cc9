"""The ways in which a user can have formats chosen."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scripts.fuzz.intervals import exact_values
from tvm_vx.formats import FP16_PEAKS, Array
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.quantization.plan import PRECISIONS, LayerPlan, Plan, TensorPlan, names


@dataclass(frozen=True)
class Mode:
    share: int
    """How often it is drawn."""
    options: Mapping[str, Any] = field(default_factory=dict)
    calibrated: bool = False
    random_plan: bool = False


_UNCUT = {"calibration_method": "minmax"}
MODES = {
    "calibrated": Mode(2, calibrated=True),
    "demanding": Mode(1, {"min_sqnr": 50, **_UNCUT}, calibrated=True),
    "uint8": Mode(2, {"precision": "uint8", **_UNCUT}, calibrated=True),
    "int16": Mode(2, {"precision": "int16", **_UNCUT}, calibrated=True),
    "mixed": Mode(5, random_plan=True),
    "no-data": Mode(2),
    "fp16": Mode(1, {"precision": "fp16"}),
    "fp32": Mode(1, {"precision": "fp32"}),
}


def random_plan(graph: Graph, samples: list[dict[str, Array]], seed: int) -> Plan:
    """Any precision that holds its values for each tensor and layer, which meets mixes that the search seldom makes."""
    random, runs = np.random.default_rng([seed, 2]), [exact_values(graph, sample) for sample in samples]
    named: dict[str, list[Node]] = defaultdict(list)
    for node, name in names(graph).items():
        named[name] += [node] * node.is_real

    def planned(nodes: list[Node], precision: str) -> TensorPlan:
        values = np.concatenate([run[node].ravel() for run in runs for node in nodes])
        fits = precision != "fp16" or FP16_PEAKS[0] < np.abs(values).max() < FP16_PEAKS[1]
        return TensorPlan(precision if fits else "fp32", float(values.min()), float(values.max()))

    plan, usual = Plan(), random.choice(PRECISIONS)
    for name, nodes in named.items():
        if nodes:
            plan.tensors[name] = planned(nodes, str(usual if random.random() < 0.4 else random.choice(PRECISIONS)))
        if nodes and nodes[0].is_a(ops.Weighted):
            precision = str(random.choice(["uint8", "uint8", "int16", "int16", "fp32"]))
            plan.layers[name] = LayerPlan(planned([node.args[0] for node in nodes], precision))
    return plan
