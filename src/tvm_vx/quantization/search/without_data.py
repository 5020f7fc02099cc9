"""The precisions of a model for which there are no samples.

Bounds can rule out overflow, but never that the signal is tiny, or a small change around a large offset. So fp32 is
the rule, and fp16 is kept for where a quantized model's own rounding is the coarser.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from tvm_vx.formats import FP16, FP16_PEAKS, FP16_SMALLEST, precision_name
from tvm_vx.ir import ops
from tvm_vx.ir.builders.cells import CELL_ROLE
from tvm_vx.ir.graph import Graph, Node, in_order
from tvm_vx.quantization.plan import LayerPlan, Plan, TensorPlan, names
from tvm_vx.quantization.rounding.weights import is_integer, keeps_its_numbers
from tvm_vx.quantization.statistics.bounds import Bounds, bounds_of, channel_bounds

_FP16, _FP32 = TensorPlan("fp16"), TensorPlan("fp32")
_FP16_ROUNDING = 2.0**-11
_FP16_WHOLE = 2048
"""fp16 holds every whole number up to this."""
_SINGULAR = (ops.Log, ops.Power, ops.Rsqrt, ops.Sqrt)


def _is_unrounded(node: Node) -> bool:
    return node.is_real and not node.is_const and node.format is None


def _needing_every_digit(graph: Graph, carried: Mapping[Node, Node]) -> set[Node]:
    """What reaches a step, which magnifies any error, or state, which adds errors up, with no rounding between."""
    steps = [node for node in graph.nodes if node.operator.stepped and not node.is_a(ops.ArgExtreme)]
    ends = [*(arg for step in steps for arg in step.args), *carried.values()]
    return set(filter(_is_unrounded, in_order(ends, stop=lambda node: not _is_unrounded(node))))


def _has_8_bit_input(layer: Node) -> bool:
    return precision_name(layer.args[0].format) in ("int8", "uint8")


def _drowns_fp16(layer: Node, x: Bounds) -> bool:
    """Whether, in every channel, the rounding of a quantized layer's input can move the sum further than fp16 does."""
    source, weights, bias = layer.args
    assert source.format is not None
    peaks = np.abs(channel_bounds(layer, x)).max(0)
    blur = np.abs(weights.value).reshape(bias.size, -1).sum(1, dtype=np.float64) * min(source.format.scales) / 2
    return bool(peaks.max() < FP16_PEAKS[1] and (peaks * _FP16_ROUNDING + FP16_SMALLEST <= blur).all())


def _in_fixed_point_cells(graph: Graph, bounds: Mapping[Node, Bounds]) -> dict[Node, TensorPlan]:
    """The insides of recurrent layers that the source computes in 16-bit fixed point, where fp16 holds them."""
    layers: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.is_real and not node.is_const:
            layers[node.origin.source].append(node)
    planned: dict[Node, TensorPlan] = {}
    for nodes in layers.values():
        state = next((node.format for node in nodes if CELL_ROLE in node.origin.role and is_integer(node.format)), None)
        if state and all(bounds[node].peak < FP16_PEAKS[1] and not node.is_a(*_SINGULAR) for node in nodes):
            # The state stays on the source's own grid from step to step. In fp16 it would stall.
            on_grid = TensorPlan("int16", *state.limits)
            planned |= {node: on_grid if node.origin.role in ("kept", CELL_ROLE) else _FP16 for node in nodes}
    return planned


def plan_without_data(graph: Graph, carried: Mapping[Node, Node]) -> Plan:
    """`carried` gives the output that feeds each state input."""
    plan, named, bounds = Plan(), names(graph), bounds_of(graph)
    exact, in_cells = _needing_every_digit(graph, carried), _in_fixed_point_cells(graph, bounds)
    wide = set()
    for node in graph.nodes:
        quantized_layer = node.is_a(ops.Weighted) and keeps_its_numbers(node)
        if node.is_a(ops.Weighted) and not quantized_layer:
            plan.layers[named[node]] = LayerPlan(_FP32)
        # A copy with no entry has the format of what it copies.
        if not _is_unrounded(node) or (node.copies_values and not node.is_a(ops.Concat) and not node.args[0].is_const):
            continue
        narrow = node in in_cells or (quantized_layer and _drowns_fp16(node, bounds[node.args[0]]))
        if node in exact or not narrow:
            wide.add(named[node])
        plan.tensors[named[node]] = _FP32 if named[node] in wide else in_cells.get(node, _FP16)
        # The NN engine's sums come out with 11 bits, which is finer than its input only if that has 8.
        if quantized_layer and (node in exact or not (narrow or _has_8_bit_input(node))):
            plan.layers[named[node]] = LayerPlan(_FP32)
    return plan


def _guards_a_pole(graph: Graph, node: Node) -> bool:
    return any(user.is_a(*_SINGULAR) or (user.is_a(ops.Divide) and user.args[1] is node) for user in graph.users[node])


def fp16_risks(graph: Graph, carried: Mapping[Node, Node]) -> list[str]:
    """For each way in which fp16 fails, a phrase that names the first tensor for which nothing rules it out."""
    bounds, risks = bounds_of(graph), dict[str, str]()
    for node in filter(_is_unrounded, graph.nodes):
        reach = bounds[node]
        nears_zero = reach.low < FP16_SMALLEST and reach.high > -FP16_SMALLEST
        shrinks = node.is_a(ops.Linear) and abs(node.as_(ops.Linear).gain) < FP16_SMALLEST
        applies = {
            "may pass 65,504": reach.peak > FP16.limits[1],
            "may fall under 0.00006, which counts as zero": reach.peak < FP16_PEAKS[0]
            or shrinks
            or (node.is_a(ops.Softmax) and node.shape[node.as_(ops.AlongAxis).axis] > _FP16_WHOLE)
            or (nears_zero and _guards_a_pole(graph, node)),
            "may hold whole numbers over 2,048, which are rounded": node.is_a(ops.Cast) and reach.peak > _FP16_WHOLE,
            "is state, which stalls when it changes by under 0.05% a step": node in carried,
        }
        for risk in filter(applies.__getitem__, applies):
            risks.setdefault(risk, node.origin.source)
    return [f"'{source}' {risk}" for risk, source in risks.items()]
