"""Give each real tensor the format that a plan names. Tensors that have one already keep it.

conv(x, w)      becomes      conv(x[uint8], w[uint8])[uint8]        a format is a quantize/dequantize pair
"""

import numpy as np
import tvm

from tvm_vx.formats import FP16, FP16_SMALLEST, Array, Format
from tvm_vx.ir import operators
from tvm_vx.ir.builder import Builder, const
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.plan import LayerPlan, Plan, TensorPlan, names
from tvm_vx.ir.relax.passes import graph_pass
from tvm_vx.ir.rounding import tidy_rounding
from tvm_vx.ir.shaped_rounding import shaped_rounding
from tvm_vx.ir.weights import response

# Half of what an int32 bias holds, which leaves room for its correction.
_LARGEST_BIAS = 2**30
_FP16_LARGEST = 2.0**15


def is_integer(number_format: Format | None) -> bool:
    return number_format is not None and not number_format.is_float


def weight_format(weights: Array, bias: Array, x: Format, levels: int) -> Format:
    """Coarse enough that the bias fits, whose step is the product of the input's and the weights'."""
    least_step = float(np.abs(bias).max()) / x.scale / _LARGEST_BIAS
    low, high = float(weights.min()), float(weights.max())
    if x.dtype == "int16":
        return Format.int16(low, max(high, least_step * 2**15))
    stretch = max(least_step * levels / max(max(high, 0) - min(low, 0), 1e-30), 1)
    return Format.uint8(low * stretch, max(high * stretch, low * stretch + least_step * levels), levels)


def _in_fp16(values: Array) -> Node:
    return const(np.where(np.abs(values) < FP16_SMALLEST, 0, values), dtype="float32").with_format(FP16)


def rounded_weights(layer: Node, x: Format | None, plan: LayerPlan) -> tuple[Node, Node]:
    """The layer's weights and bias, for an input in the format `x`."""
    _, weights, bias = layer.args
    if x is None:
        return const(weights.value), const(bias.value)
    if x.is_float:
        return _in_fp16(weights.value), const(x.round(bias.value))
    stored = weight_format(weights.value, bias.value, x, plan.levels)
    rounded, offsets = const(weights.value).with_format(stored), bias.value.astype(np.float64)
    if layer.op == "conv2d" and any(plan.correlation):
        rounded = const(shaped_rounding(weights.value, stored, plan.correlation), stored)
    if len(plan.input_means) == layer.args[0].shape[1]:
        offsets = offsets - response(rounded.value - weights.value, np.array(plan.input_means), layer)
    step = x.scale * stored.scale
    return rounded, const(np.rint(offsets / step) * step)


def keeps_its_numbers(layer: Node) -> bool:
    """Whether the source model quantized this layer itself."""
    return is_integer(layer.args[0].format) and is_integer(layer.args[1].format)


def _constant_operand(value: Node, user: Node, result: Format | None) -> Node:
    """In fp16 where the rest of the operator is narrow, and nothing that matters would vanish or overflow."""
    wide = result is None or any(arg.is_real and not arg.is_const and not arg.format for arg in user.args)
    if value.format or not value.is_real or wide:
        return value
    if (magnitudes := np.abs(value.value[value.value != 0])).size:
        least = magnitudes.min() if user.op == "divide" else max(magnitudes.min(), magnitudes.max() * 2.0**-11)
        if not FP16_SMALLEST <= least <= magnitudes.max() < _FP16_LARGEST:
            return value
    return _in_fp16(value.value)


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
        return node.op == "input" and {user.op for user in self._graph.users[node]} == {"convert"}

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
        moved = operators.data_args(node)
        if node.op == "concat" or moved[0].is_const:
            parts = [self._convert(part, wanted) for part in moved]
            return node.with_args(*parts, *node.args[len(moved) :]).with_format(wanted)
        own = moved[0].format
        return self._convert(node.with_format(own if own and own.axis is None else None), wanted)

    def rule(self, node: Node, old: Node) -> Node | None:
        if node.is_const or node.dtype == "tuple":
            return None
        planned = self._plan.tensors.get(self._names[old])
        wanted = old.format or (planned or self._fallback).format if node.is_real else None
        if node.op in operators.WEIGHTED:
            node = self._layer(node, old)
        elif node.op in operators.BROADCASTING or node.op == "matmul":
            for arg in node.args:
                if arg.is_const and (arg, node.op) not in self._constants:
                    self._constants[arg, node.op] = _constant_operand(arg, node, wanted)
            node = node.with_args(*(self._constants.get((arg, node.op), arg) for arg in node.args))
        if not node.is_real or self._is_rounded_by_the_model(old):
            return node
        if operators.copies_values(node):
            inherits = planned is None and not old.format and node.op != "concat" and not node.args[0].is_const
            return self._copy(node, node.args[0].format if inherits else wanted)
        return self._convert(node, wanted) if node.op in ("input", "item") else node.with_format(wanted)


def quantize(graph: Graph, plan: Plan, fallback: str = "fp16") -> Graph:
    """`fallback`, fp16 or fp32, is the precision of whatever the plan leaves out."""
    return tidy_rounding(graph.rewrite(Quantizer(graph, plan, fallback).rule))


def Quantize(plan: Plan, fallback: str = "fp16") -> tvm.transform.Pass:
    return graph_pass("Quantize", lambda graph: quantize(graph, plan, fallback))
