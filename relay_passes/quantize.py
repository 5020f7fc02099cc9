"""Give each real tensor the format that a plan names. Tensors that have one already keep it.

conv(x, w)      becomes      conv(x[uint8], w[uint8])[uint8]        a format is a quantize/dequantize pair
"""

import numpy as np

from tvm_vx.formats import FP16_SMALLEST, Format
from tvm_vx.ir import ops
from tvm_vx.ir.builder import Builder
from tvm_vx.ir.formats import in_fp16, keeps_its_numbers, rounded_weights
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.plan import LayerPlan, Plan, TensorPlan, names
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.ir.rounding import tidy_rounding

_FP16_LARGEST = 2.0**15


def _constant_operand(value: Node, user: Node, result: Format | None) -> Node:
    """In fp16 where the rest of the operator is narrow, and nothing that matters would vanish or overflow."""
    wide = result is None or any(arg.is_real and not arg.is_const and not arg.format for arg in user.args)
    if value.format or not value.is_real or wide:
        return value
    if (magnitudes := np.abs(value.value[value.value != 0])).size:
        least = magnitudes.min() if user.is_a(ops.Divide) else max(magnitudes.min(), magnitudes.max() * 2.0**-11)
        if not FP16_SMALLEST <= least <= magnitudes.max() < _FP16_LARGEST:
            return value
    return in_fp16(value.value)


class Quantizer:
    def __init__(self, graph: Graph, plan: Plan, fallback: str) -> None:
        self._graph, self._plan, self._names, self._fallback = graph, plan, names(graph), TensorPlan(fallback)
        self._weights: dict[tuple[Node, Node, Format | None, LayerPlan], tuple[Node, Node]] = {}
        self._constants: dict[tuple[Node, str], Node] = {}
        self._converted: dict[tuple[Node, Format | None], Node] = {}

    def _convert(self, x: Node, wanted: Format | None) -> Node:
        """With no format wanted, a rounded value is already an exact float32."""
        if (x, wanted) not in self._converted:
            self._converted[x, wanted] = Builder(x.origin).rounded(x, wanted)
        return self._converted[x, wanted]

    def _is_rounded_by_the_model(self, node: Node) -> bool:
        """Whether this is an input that the source model quantizes, which a format of ours would round twice."""
        return node.is_a(ops.Input) and {user.operator for user in self._graph.users[node]} == {ops.Convert()}

    def _layer(self, node: Node, old: Node) -> Node:
        if keeps_its_numbers(old):
            return node
        x = node.args[0]
        plan = self._plan.layers.get(self._names[old], LayerPlan(self._fallback))
        wanted = plan.input.format
        usable = (
            x.format and x.format.axis is None and (x.format.dtype != "int16" or x.format.fraction_bits is not None)
        )
        if x.format and wanted and usable and x.format.as_uint8().dtype == wanted.dtype:
            wanted = x.format
        if (key := (old.args[1], old.args[2], wanted, plan)) not in self._weights:
            self._weights[key] = rounded_weights(old, wanted, plan)
        return node.with_args(self._convert(x, wanted), *self._weights[key])

    def _copy(self, node: Node, wanted: Format | None) -> Node:
        moved = node.data_args
        if node.is_a(ops.Concat) or moved[0].is_const:
            parts = [self._convert(part, wanted) for part in moved]
            return node.with_args(*parts, *node.args[len(moved) :]).with_format(wanted)
        own = moved[0].format
        return self._convert(node.with_format(own if own and own.axis is None else None), wanted)

    def rule(self, node: Node, old: Node) -> Node | None:
        if node.is_const or node.dtype == "tuple":
            return None
        planned = self._plan.tensors.get(self._names[old])
        wanted = old.format or (planned or self._fallback).format if node.is_real else None
        if node.is_a(ops.Weighted):
            node = self._layer(node, old)
        elif node.is_a(ops.Broadcasting, ops.Matmul):
            for arg in node.args:
                if arg.is_const and (arg, node.op) not in self._constants:
                    self._constants[arg, node.op] = _constant_operand(arg, node, wanted)
            node = node.with_args(*(self._constants.get((arg, node.op), arg) for arg in node.args))
        if not node.is_real or self._is_rounded_by_the_model(old):
            return node
        if node.copies_values:
            inherits = planned is None and not old.format and not node.is_a(ops.Concat) and not node.args[0].is_const
            return self._copy(node, node.args[0].format if inherits else wanted)
        return self._convert(node, wanted) if node.is_a(ops.Input, ops.Item) else node.with_format(wanted)


def quantize(graph: Graph, plan: Plan, fallback: str = "fp16") -> Graph:
    """`fallback`, fp16 or fp32, is the precision of whatever the plan leaves out."""
    return tidy_rounding(graph.rewrite(Quantizer(graph, plan, fallback).rule))


def Quantize(plan: Plan, fallback: str = "fp16") -> GraphPass:
    return GraphPass("Quantize", lambda graph: quantize(graph, plan, fallback))
