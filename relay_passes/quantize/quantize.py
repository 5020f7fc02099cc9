"""Give each real tensor the format that a plan names. Tensors that have one already keep it.

conv(x, w)      becomes      conv(x[uint8], w[uint8])[uint8]        a format is a quantize/dequantize pair
"""

import math
from collections.abc import Hashable

import numpy as np

from tvm_vx.formats import FP16, FP16_SMALLEST, Array, Format, sqnr_db
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.postprocessing import postprocessing
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.digits import in_8_bit_rows, in_digits
from tvm_vx.ir.builders.rounding import tidy_rounding
from tvm_vx.ir.builders.weights import amplified
from tvm_vx.ir.graph import Graph, Node, weights_key
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.quantization.plan import FULL_LEVELS, LayerPlan, Plan, TensorPlan, names
from tvm_vx.quantization.rounding.weights import in_fp16, keeps_its_numbers, rounded_weights

_FP16_LARGEST = 2.0**15
# Rounding alone leaves over 60 dB; weights that fall under this have lost values to zero.
_FP16_WEIGHTS_DB = 40
_LARGE_TABLE = 1 << 16


def _survives_fp16(values: Array) -> bool:
    return bool(np.abs(values).max() < _FP16_LARGEST) and sqnr_db(values, in_fp16(values).value) >= _FP16_WEIGHTS_DB


def _suits_fp16(value: Node, user: Node, result: Format | None) -> bool:
    """Whether the rest of the operator is narrow, and nothing that matters in this constant would be lost."""
    wide = result is None or any(arg.is_real and not arg.is_const and not arg.format for arg in user.args)
    if value.format or not value.is_real or wide:
        return False
    if (magnitudes := np.abs(value.value[value.value != 0])).size:
        least = magnitudes.min() if user.is_a(ops.Divide) else max(magnitudes.min(), magnitudes.max() * 2.0**-11)
        if not FP16_SMALLEST <= least <= magnitudes.max() < _FP16_LARGEST:
            return False
    if result and not result.is_float and result.axis is None and user.is_a(ops.Add, ops.Subtract):
        # An offset that cancels the other operand's can be far larger than the result.
        lowest, highest = result.limits
        return bool(np.abs(in_fp16(value.value).value - value.value).max() <= (highest - lowest) / 2 / FULL_LEVELS)
    return True


def _is_rescalable(layer: Node) -> bool:
    stored = layer.args[0].format
    return keeps_its_numbers(layer) and stored is not None and stored.axis is None


def _with_fp32_result(layer: Node) -> Node:
    """The NN engine's sums come out in 16 bits. So they are scaled to fill those, and get their bias afterwards."""
    build, (x, weights, bias) = Builder(layer.origin), layer.args
    assert x.format is not None
    largest = float(np.abs(weights.value).reshape(bias.size, -1).sum(1).max()) * max(map(abs, x.format.limits))
    gain = 2.0 ** math.floor(math.log2(_FP16_LARGEST / (largest or 1)))
    sums = layer.with_args(x, amplified(weights, gain), const(np.zeros_like(bias.value))).with_format(FP16)
    offsets = const(bias.value.reshape(1, -1, *[1] * (layer.rank - 2)))
    return build.add(build.linear(sums, 1 / gain), offsets)


def _from_8_bit_rows(node: Node, wanted: Format | None) -> Node:
    """An embedding, from a table with a scale for each row."""
    build, (table, indices) = Builder(node.origin), node.args
    rows, scales = (build.op(node.operator, each, indices) for each in in_8_bit_rows(table))
    return build.multiply(rows, scales).with_format(wanted)


def _is_an_embedding(node: Node) -> bool:
    table = node.args[0] if node.is_a(ops.Take) and node.operator == ops.Take(0) else None
    is_large = table is not None and table.is_const and table.rank == 2 and table.size >= _LARGE_TABLE
    return bool(table and is_large and not table.format and np.isfinite(table.value).all())


class Quantizer:
    def __init__(self, graph: Graph, plan: Plan, fallback: str) -> None:
        self._graph, self._plan, self._names, self._fallback = graph, plan, names(graph), TensorPlan(fallback)
        self._weights: dict[tuple[Hashable, Format | None, LayerPlan], tuple[Node, Node]] = {}
        self._exact = postprocessing(graph)
        self._constants: dict[Node, Node] = {}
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
        x, planned = node.args[0], self._plan.layers.get(self._names[old])
        if keeps_its_numbers(old) and planned != LayerPlan(TensorPlan("fp32")):
            return node
        plan = planned or LayerPlan(self._fallback)
        wanted = plan.input.format
        usable = (
            x.format and x.format.axis is None and (x.format.dtype != "int16" or x.format.fraction_bits is not None)
        )
        if x.format and wanted and usable and x.format.as_uint8().dtype == wanted.dtype:
            wanted = x.format
        if (key := (weights_key(old), wanted, plan)) not in self._weights:
            _, weights, bias = old.args
            lost = wanted == FP16 and not (_survives_fp16(weights.value) and np.abs(bias.value).max() < _FP16_LARGEST)
            self._weights[key] = rounded_weights(old, None if lost else wanted, plan)
        return node.with_args(self._convert(x, wanted), *self._weights[key])

    def _peak_in_digits(self, node: Node) -> float | None:
        planned = self._plan.layers.get(self._names[node]) if self._plan.structure.is_a_decoder else None
        is_wide = planned and planned.input.precision == "fp32" and node.is_a(ops.Dense)
        return max(-planned.input.low, planned.input.high) if planned and is_wide else None

    def _operand(self, arg: Node, user: Node, result: Format | None) -> Node:
        if not arg.is_const or not _suits_fp16(arg, user, result):
            return arg
        if arg not in self._constants:
            self._constants[arg] = in_fp16(arg.value)
        return self._constants[arg]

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
        unplanned = TensorPlan("fp32") if old in self._exact else self._fallback
        wanted = old.format or (planned or unplanned).format if node.is_real else None
        if peak := self._peak_in_digits(old):
            return Builder(node.origin).rounded(in_digits(node, peak), wanted)
        if node.is_a(ops.Weighted):
            node = self._layer(node, old)
            if planned and wanted is None and keeps_its_numbers(old) and _is_rescalable(node):
                return _with_fp32_result(node)
        elif node.is_a(ops.Broadcasting, ops.Matmul):
            node = node.with_args(*(self._operand(arg, node, wanted) for arg in node.args))
        if not node.is_real or self._is_rounded_by_the_model(old):
            return node
        structure = self._plan.structure
        if (
            planned
            and (wanted or structure.is_a_decoder)
            and structure.compresses_embeddings
            and _is_an_embedding(node)
        ):
            return _from_8_bit_rows(node, wanted)
        if node.copies_values:
            inherits = planned is None and not old.format and not node.is_a(ops.Concat) and not node.args[0].is_const
            return self._copy(node, node.args[0].format if inherits else wanted)
        return self._convert(node, wanted) if node.is_a(ops.Input, ops.Item) else node.with_format(wanted)


def quantize(graph: Graph, plan: Plan, fallback: str = "fp16") -> Graph:
    """`fallback`, fp16 or fp32, is the precision of whatever the plan leaves out."""
    return tidy_rounding(graph.rewrite(Quantizer(graph, plan, fallback).rule))


def Quantize(plan: Plan, fallback: str = "fp16") -> GraphPass:
    return GraphPass("Quantize", lambda graph: quantize(graph, plan, fallback))
