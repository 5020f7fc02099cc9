"""How far rounding alone can move each output: from a plan's formats and the unrounded weights.

Nothing here reads the quantized graph, so a mistake in making it cannot widen its own bound.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from scripts.fuzz.intervals import Interval, exact_values, result_interval
from tvm_vx.formats import FP16_SMALLEST, Array
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.quantization.plan import LayerPlan, Plan, TensorPlan, names
from tvm_vx.target import Chip

_FP32_ROUNDING, _FP16_ROUNDING = 2.0**-24, 2.0**-11
_FP32_SMALLEST = 2.0**-126
_SMALLEST_RANGE = 1e-12
_LARGEST_BIAS = 2**30
_STEPS_TO_PEAK = {"uint8": 2**8, "int16": 2**15}
# Two signs, headroom and a power of two each double a range. A format that is coarser still earns no wider bound.
_MOST_SLACK = 8
# Flushing to zero is rounding only while it takes no more than this share of a tensor's peak.
_HARMLESS_FLUSH = 2.0**-5
# A uint8 operand of these may be cut off here, which moves the result by under half a step.
_SATURATED = {ops.Sigmoid: 6.25, ops.Tanh: 3.15, ops.Erf: 2.25}
_FADED = {ops.Silu: -8.0, ops.Mish: -8.0, ops.Gelu: -3.1}
_APPROXIMATED = (ops.Erf, ops.Exp, ops.Sigmoid, ops.Silu, ops.Sin, ops.Softmax, ops.Softplus, ops.Sqrt, ops.Tanh)
# What the driver computes without tables, and without going through fp16.
_ARITHMETIC = (ops.Add, ops.Linear, ops.Multiply, ops.Square, ops.Subtract, ops.Weighted)
_DRIVER_STEPS = {"uint8": 1, "int16": 3}
_DRIVER_TABLES = 2.0**-8
_DRIVER_MULTIPLIERS = 2.0**-14


@dataclass(frozen=True)
class Allowances:
    """The errors that count as rounding, beside that of the formats themselves."""

    cut_ranges: bool = False
    """Calibration was free to cut off outliers."""
    forced_fp16: bool = False
    """The user asked for fp16, whatever it flushes to zero."""
    driver: bool = False
    """The driver's own arithmetic, which truncates and uses tables."""
    onnxruntime: bool = False
    """Its plain RNN makes a tanh from a sigmoid, which rounds small results to multiples of 2**-23."""


def _peak(values: Array) -> float:
    return float(np.abs(values).max())


class Bound:
    """With no plan, it is the bound of computing in fp32."""

    def __init__(
        self,
        graph: Graph,
        samples: Sequence[Mapping[str, Array]],
        plan: Plan | None = None,
        fallback: str = "fp32",
        chip: Chip | None = None,
    ) -> None:
        self._chip = chip
        self._graph, self._names, self._plan = graph, names(graph), plan or Plan()
        self._runs = [exact_values(graph, sample) for sample in samples]
        self._fallback = TensorPlan(fallback)
        self._peaks = {node: max(_peak(run[node]) for run in self._runs) for node in graph.nodes}
        self._stored: dict[Node, TensorPlan] = {}
        for node, name in self._names.items():
            copied = self._stored.get(node.args[0]) if node.copies_values and not node.is_a(ops.Concat) else None
            self._stored[node] = self._plan.tensors.get(name, copied or self._fallback)
        # Tensors that share a range may all be as coarse as the largest of them needs.
        self._shared_peaks: dict[tuple[float, float], float] = defaultdict(float)
        for node, stored in self._stored.items():
            if stored.low or stored.high:
                key = stored.low, stored.high
                self._shared_peaks[key] = max(self._shared_peaks[key], self._peaks[node])
        self._allowed = Allowances()

    @property
    def exact(self) -> list[Array]:
        return [np.stack([run[node] for run in self._runs]) for node in self._graph.outputs]

    @property
    def largest(self) -> float:
        """Of all values in the graph."""
        return max(peak for node, peak in self._peaks.items() if node.is_real)

    def _reach(self, node: Node, stored: TensorPlan) -> float:
        return max(self._peaks[node], self._shared_peaks[stored.low, stored.high])

    def _step(self, node: Node, stored: TensorPlan) -> float:
        """Zero for a float."""
        if stored.format is None or stored.format.is_float:
            return 0
        reach = max(self._reach(node, stored) or 1, _SMALLEST_RANGE)
        return min(stored.format.scale, _MOST_SLACK * reach / _STEPS_TO_PEAK[stored.precision])

    def _in_fp16(self, value: Interval, peak: float) -> Interval:
        least = FP16_SMALLEST if self._allowed.forced_fp16 else min(FP16_SMALLEST, _HARMLESS_FLUSH * peak)
        rounding = _FP16_ROUNDING * (2 if self._allowed.driver else 1)
        # A number under the least is either flushed, or kept on the grid that the least has.
        return value.widened(rounding * least, rounding).or_flushed(least)

    def _rounded(self, value: Interval, node: Node, stored: TensorPlan) -> Interval:
        if stored.format is None:
            return value.widened(_FP32_SMALLEST, 4 * _FP32_ROUNDING)
        if stored.format.is_float:
            return self._in_fp16(value, self._reach(node, stored))
        # int16 gives up its top code.
        steps = (0.501 if stored.precision == "uint8" else 1) + self._allowed.driver * _DRIVER_STEPS[stored.precision]
        value = value.or_clipped(*stored.format.limits) if self._allowed.cut_ranges else value
        return value.widened(steps * self._step(node, stored))

    def _layer_operands(self, node: Node, x: Interval) -> list[Interval]:
        source, layer = node.args[0], self._plan.layers.get(self._names[node], LayerPlan(self._fallback))
        weights, bias = (Interval(*[arg.value.astype(np.float64)] * 2) for arg in node.args[1:])
        stored = self._stored.get(source)
        if stored is None or stored.precision != layer.input.precision:
            stored = layer.input
            x = self._rounded(x, source, stored)
        if stored.format is None:
            return [x, weights, bias]
        if stored.format.is_float:
            return [x, *(self._in_fp16(each, _peak(each.low)) for each in (weights, bias))]
        least_step = _peak(bias.low) / stored.format.scale / _LARGEST_BIAS
        if stored.precision == "uint8":
            span = max(weights.low.max(), 0) - min(weights.low.min(), 0)
            step = max(max(span or 1, _SMALLEST_RANGE) / layer.levels, least_step)
        else:
            step = 2 * max(max(_peak(weights.low) or 1, _SMALLEST_RANGE) / 2**15, least_step)
        # Shaped rounding moves a tap to make up for its neighbours, and the bias makes up for the input's mean.
        error = 0.501 * step * float(np.prod(np.add(layer.correlation, 1))) ** 2
        if layer.rounding_offsets:  # Learned rounding, which the plan spells out.
            steps = np.frombuffer(zlib.decompress(layer.rounding_offsets[4:]), np.int8).reshape(weights.low.shape)
            error = error + np.abs(steps) * step
        # No correction is larger than the weights' errors times the input's mean, which lies within its range.
        reach = max(abs(layer.input.low), abs(layer.input.high), self._peaks[source])
        correction = np.max(error) * weights.low[0].size * reach * bool(layer.corrections)
        return [x, weights.widened(error), bias.widened(correction + step * stored.format.scale)]

    def _operand(self, node: Node, arg: Node, value: Interval) -> Interval:
        kinds = {self._stored[each].precision for each in (node, *node.args) if not each.is_const}
        if not arg.is_real:
            return value
        if arg.is_const:
            narrow = node.is_a(ops.Broadcasting) and kinds != {"fp32"}
            return self._in_fp16(value, self._peaks[arg]) if narrow else value
        step = self._step(arg, self._stored[arg])
        if self._stored[arg].precision == "uint8" and (edge := _SATURATED.get(type(node.operator))):
            value = value.or_clipped(step - edge, edge - step)
        if self._stored[arg].precision == "uint8" and (edge := _FADED.get(type(node.operator))):
            value = value.or_clipped(edge + step, math.inf)
        if self._allowed.driver and kinds != {"fp32"} and not node.copies_values:
            if node.is_a(*_ARITHMETIC):
                return value.widened(0, _DRIVER_MULTIPLIERS)
            return self._in_fp16(value, self._reach(arg, self._stored[arg]))
        return value

    def _arithmetic_error(self, node: Node, operands: Sequence[Interval], result: Interval) -> Array | float:
        """Of computing in fp32, before the result is rounded."""
        if node.is_a(ops.Weighted, ops.ReduceSum, ops.ReduceMean, ops.AvgPool2d, ops.Resize2d):
            terms = node.args[1].size // node.shape[1] if node.is_a(ops.Weighted) else node.args[0].size // node.size
            total = node.operator.evaluate([each.magnitude for each in operands])
            # A resize finds its positions in fp32 too.
            drift = 4 * max(node.args[0].shape) * _peak(operands[0].magnitude) if node.is_a(ops.Resize2d) else 0
            return ((terms + 12) * total + drift) * _FP32_ROUNDING
        if node.is_a(ops.Tanh) and node.origin.op_type == "RNN" and self._allowed.onnxruntime:
            return 8 * _FP32_ROUNDING * (1 + 4 * result.magnitude)
        if node.is_a(ops.Linear):
            return 4 * _FP32_ROUNDING * abs(node.as_(ops.Linear).offset)
        if node.is_a(ops.LayerNorm):
            blurred = [operands[0].widened(0, (node.shape[-1] + 16) * _FP32_ROUNDING), *operands[1:]]
            return result_interval(node, blurred).radius - result.radius + 32 * _FP32_ROUNDING * result.magnitude
        if node.is_a(ops.Gelu, ops.HardSigmoid, ops.HardSwish, ops.Mish, ops.Sigmoid, ops.Silu, ops.Softplus):
            gated = operands[0].magnitude if node.is_a(ops.Gelu, ops.HardSwish, ops.Mish, ops.Silu) else 1
            return 8 * _FP32_ROUNDING * (gated + result.magnitude)
        if node.is_a(ops.Elu):
            return 8 * _FP32_ROUNDING * (abs(node.as_(ops.Elu).alpha) + result.magnitude)
        if node.is_a(ops.Gating):
            return 32 * _FP32_ROUNDING * sum(each.magnitude for each in (result, *operands))
        if node.is_a(ops.Softmax):
            return (node.shape[node.as_(ops.Softmax).axis] + 128) * _FP32_ROUNDING * result.magnitude
        return 32 * _FP32_ROUNDING * result.magnitude if node.is_a(*_APPROXIMATED) else 0

    def _partial_sums_error(self, node: Node, operands: Sequence[Interval]) -> Array | float:
        """A kernel that is too large for the engine is summed in pieces, and each piece is rounded to 16 bits."""
        layer = self._plan.layers.get(self._names[node])
        if self._chip is None or layer is None or layer.input.precision == self._stored[node].precision == "fp32":
            return 0
        pieces = math.prod(math.ceil(taps / self._chip.kernel_limit) for taps in node.args[1].shape[2:])
        x, weights, bias = (each.magnitude for each in operands)
        error = 2 * _FP16_ROUNDING * node.operator.evaluate([x, weights, bias])
        if not self._chip.writes_fp16:
            reach = max(map(abs, (layer.input.low, layer.input.high))) * 2
            error = error + (weights.reshape(bias.size, -1).sum(1) * reach + bias).max() / _STEPS_TO_PEAK["int16"]
        return pieces * error if pieces > 1 else 0

    def _by_the_driver(self, node: Node, result: Interval) -> Interval:
        stored, reach = self._stored[node], self._reach(node, self._stored[node])
        if node.is_a(ops.Weighted):
            layer = self._plan.layers.get(self._names[node], LayerPlan(self._fallback))
            # No engine writes fp32 from narrower operands, and some chips have no int16 convolution.
            in_fp32 = stored.precision == layer.input.precision == "fp32"
            return result if in_fp32 else result.widened(2 * _FP16_ROUNDING * reach)
        return result if node.copies_values or node.is_a(*_ARITHMETIC) else result.widened(_DRIVER_TABLES * reach)

    def _computed(self, node: Node, operands: Sequence[Interval]) -> Interval:
        stored = self._stored[node]
        if node.is_a(ops.Weighted):
            operands = self._layer_operands(node, operands[0])
        else:
            operands = [self._operand(node, arg, value) for arg, value in zip(node.args, operands)]
        result = result_interval(node, operands)
        keeps_values = node.copies_values or node.is_a(ops.Relu)
        if keeps_values and all(self._stored.get(arg) == stored for arg in node.data_args):
            return result
        result = result.widened(self._arithmetic_error(node, operands, result))
        if node.is_a(ops.Conv2d):
            result = result.widened(self._partial_sums_error(node, operands))
        if node.is_a(ops.Clip, ops.HardSigmoid, ops.HardSwish) and not node.args[0].is_const:
            # Its operand may saturate at the code nearest to the corner.
            result = result.widened(self._step(node.args[0], self._stored[node.args[0]]))
        return self._rounded(self._by_the_driver(node, result) if self._allowed.driver else result, node, stored)

    def _deviations(self, exact: Mapping[Node, Array]) -> list[Array]:
        values: dict[Node, Interval] = {}
        for node in self._graph.nodes:
            if node.args:
                values[node] = self._computed(node, [values[arg] for arg in node.args])
            else:
                given = Interval(exact[node], exact[node])
                values[node] = given if node.is_const else self._rounded(given, node, self._stored[node])
        return [np.subtract(values[node], exact[node]) for node in self._graph.outputs]

    def errors(self, allowed: Allowances | None = None) -> list[Interval]:
        """For each output, with a leading axis of samples, the least and the most that rounding can add to it."""
        self._allowed = allowed or Allowances()
        return [Interval(*np.stack(column, 1)) for column in zip(*map(self._deviations, self._runs))]
