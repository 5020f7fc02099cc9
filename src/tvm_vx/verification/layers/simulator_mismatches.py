"""Checking the simulator against the twin node by node, each on the simulator's own operands."""

import math
from collections.abc import Iterator

import numpy as np

from tvm_vx.codegen.npu.lower_region import lower_region
from tvm_vx.codegen.npu.worker import run_graph
from tvm_vx.codegen.partition.placement import place
from tvm_vx.codegen.partition.regions import outline
from tvm_vx.formats import Array, precision_name
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.interpreter.kernels import Kernels
from tvm_vx.quantization.interpreter.storage import execute
from tvm_vx.quantization.rounding.weights import is_integer
from tvm_vx.runtime.driver.process import Driver
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.target import Chip
from tvm_vx.verification.result import Mismatch

TOLERANCE = {"uint8": 1.0, "int16": 3.0, "fp16": 4.0, "fp32": 4.0}
"""In steps of the result. A float's step is 2**-11 of the tensor's largest value: the driver's tables hold no more."""
_FLOAT_STEP = 2.0**-11
# Of one step of a sum: its terms take 16 of fp32's 24 bits.
_SUM_PRECISION = 2.0**-8
# On the way to an int16 result the driver uses tables and fp16 for all but these.
_EXACT_IN_INT16 = (
    ops.Add,
    ops.Concat,
    ops.Conv2d,
    ops.Convert,
    ops.Dense,
    ops.Linear,
    ops.MaxPool2d,
    ops.Multiply,
    ops.Relu,
    ops.Subtract,
)


def _unavoidable(node: Node, x: Array) -> Array | float:
    """How far each value of the two may differ whatever the result's format, for this first operand."""
    if node.is_a(ops.HardSwish) and node.format:
        # The table joins points that are an eighth to a quarter apart, and none of them is a corner.
        return np.where(np.abs(np.abs(x) - 3) < 1 / 8, 1 / 32, np.minimum(x**2, 9) / 2048)
    if node.is_a(ops.Weighted) and all(is_integer(each.format) for each in node.args[:2]):
        # The twin adds in fp32 what the NPU adds exactly.
        return math.prod(max(each.format.scales) for each in node.args[:2] if each.format) * _SUM_PRECISION
    return 0.0


def _steps_apart(node: Node, x: Array, twin: Array, simulated: Array) -> float:
    """The largest difference between two values of a node, in steps of its format."""
    precision, finite = precision_name(node.format, node.dtype), np.isfinite(twin)
    if not node.is_real:
        return 0.0 if np.array_equal(twin, simulated) else np.inf
    gaps = np.abs(twin - simulated.astype(np.float64)) - _unavoidable(node, x)
    gap = np.nan_to_num(gaps[finite], nan=np.inf).max(initial=0)
    relative = np.abs(twin[finite]).max(initial=2.0**-10) * _FLOAT_STEP
    if node.format is None or node.format.is_float:
        return float(gap / relative)
    coarse = precision == "int16" and not node.is_a(*_EXACT_IN_INT16)
    return round(float(gap / max(node.format.scale, relative if coarse else 0)), 2)


def mismatches(graph: Graph, chip: Chip, sample: Sample, driver: Driver, kernels: Kernels) -> Iterator[Mismatch]:
    """In the order of execution. Every tensor is made an output, which can hide a fault between neighbours."""
    twin = Interpreter(graph, kernels)
    twin.run(sample)
    simulated: dict[Node, Array] = {}
    for group in place(graph, chip, {})[0]:
        if not (watched := [node for node in group if not node.is_a(ops.Reshape)]):
            continue
        entering, region = outline(group, watched)
        inputs = [node.format.as_uint8().encode(twin[node]) if node.format else twin[node] for node in entering]
        results = run_graph(driver, lower_region(region, chip), inputs, group[0].origin.source)
        for node, codes in zip(watched, results):
            simulated[node] = (node.format.as_uint8().decode(codes) if node.format else codes).reshape(node.shape)
        for node in sorted(group, key=graph.position):
            execute(twin.steps[node])
            if node in simulated:
                precision = precision_name(node.format, node.dtype)
                steps = _steps_apart(node, twin[node.args[0]], twin[node], simulated[node])
                if steps > TOLERANCE.get(precision, 0):
                    yield Mismatch(node.origin.source, node.op, precision, steps)
                twin[node][...] = simulated[node]
        twin.run(sample)
