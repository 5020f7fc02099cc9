"""Round a quantized graph as TFLite's builtin operators do, so that calibration measures what the file will give.

    silu(x)[uint8]            becomes      x * sigmoid(x)[steps of 1/256]
    x[uint8] * constant       becomes      a depthwise convolution, or a product with a uint8 constant
    y[int16], y[fp16]         becomes      y in fp32

A file has uint8 and fp32. An operator with no kernel for its formats is computed in fp32 and then rounded.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tvm_vx.formats import Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders import spelling
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.decomposition import decomposed
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.quantization.rounding.weights import is_integer

_PROBABILITY = Format.of("uint8", 1 / 256)
FIXED_RESULTS: dict[type[ops.Operator], Format] = {
    ops.Sigmoid: _PROBABILITY,
    ops.Softmax: _PROBABILITY,
    ops.Tanh: Format.of("uint8", 1 / 128, 128),
}
"""The only formats that these kernels write."""
# A format may be this much coarser than the planned one.
_NEARLY_AS_FINE = 1.5
_LARGEST_BIAS = 2**31 - 1
# Outside these the NN engine's shift wraps round.
_LEAST_GAIN, _MOST_GAIN = 2.0**-46, 2.0**15


def _codes(node: Node) -> Format | None:
    stored = node.format
    return stored if stored and stored.dtype == "uint8" and stored.axis is None else None


def _unrounded(node: Node) -> Node:
    """It still saturates where its format did, which may be all that is left of a ReLU."""
    assert node.format is not None
    if node.is_const:
        return const(node.value)
    build, plain = Builder(node.origin), replace(node, format=None)
    if node.format.is_float or node.is_a(ops.Dequantize) or node.copies_values:
        return plain
    low, high = (node.format.round(np.full([1] * node.rank, end, np.float32)) for end in (-math.inf, math.inf))
    return build.op(ops.Minimum(), build.op(ops.Maximum(), plain, low), high)


def _has_a_kernel(layer: Node) -> bool:
    (_, weights, bias), given, made = layer.args, _codes(layer.args[0]), _codes(layer)
    if not (given and made and weights.format and (stored := weights.format.as_uint8()).dtype == "uint8"):
        return False
    if stored.axis is not None and (stored.axis or set(stored.zero_points) != {128}):
        return False
    steps = given.scale * np.array(stored.scales)
    gain = steps.max() / made.scale
    return bool((np.abs(bias.value) <= _LARGEST_BIAS * steps).all() and _LEAST_GAIN < gain < _MOST_GAIN)


def _layer(node: Node) -> Node:
    x, weights, bias = node.args
    return node if _has_a_kernel(node) else node.with_args(x, const(weights.value), const(bias.value))


def _in_8_bits(values: Array, tolerance: float) -> Node | None:
    if not np.isfinite(values).all():
        return None
    rounded = const(values).with_format(Format.uint8(float(values.min()), float(values.max())))
    return rounded if np.abs(rounded.value - values).max() <= tolerance else None


def _with_a_constant(node: Node) -> Node | None:
    """Its rounding may move the result by half a step."""
    at = next(at for at, arg in enumerate(node.args) if arg.is_const)
    build, x, values = Builder(node.origin), node.args[1 - at], node.args[at].value
    if not ((given := _codes(x)) and (made := _codes(node))):
        return None
    adds = node.is_a(ops.Add, ops.Subtract)
    tolerance = made.scale / 2 / (1 if adds else max(map(abs, given.limits)))
    is_per_channel = node.rank == 4 and values.shape == (1, x.shape[1], 1, 1) and x.shape == node.shape
    if adds and is_per_channel and not _codes(node.args[at]):
        signs = (1, -1) if node.is_a(ops.Subtract) else (1, 1)
        gain, offsets = signs[1 - at], signs[at] * values.ravel()
        weights = const(np.full((x.shape[1], 1, 1, 1), gain, np.float32), Format.uint8(gain, gain))
        return _layer(build.like(node, x, weights, const(offsets), operator=ops.Conv2d(groups=x.shape[1])))
    rounded = node.args[at] if _codes(node.args[at]) else _in_8_bits(values, tolerance)
    if rounded and is_per_channel and node.is_a(ops.Multiply):
        weights, offsets = build.reshape(rounded, (-1, 1, 1, 1)), np.zeros(x.shape[1], np.float32)
        return _layer(build.like(node, x, weights, const(offsets), operator=ops.Conv2d(groups=x.shape[1])))
    return rounded and node.with_args(*((rounded, x) if at == 0 else (x, rounded)))


def _average(node: Node) -> Node | None:
    """TFLite's pool cannot rescale, and a convolution can."""
    (x,), pool, build = node.args, node.as_(ops.AvgPool2d), Builder(node.origin)
    if tuple(pool.kernel) == x.shape[2:] and not any(pool.padding):
        return build.like(node, x, operator=ops.ReduceMean((2, 3)))
    if not (_codes(x) and _codes(node)) or x.format == node.format or (any(pool.padding) and not pool.count_pad):
        return None
    return as_convolution(node)


def as_convolution(average: Node) -> Node:
    """Of a pool that counts any padding."""
    (x,), pool = average.args, average.as_(ops.Pool)
    share = 1 / math.prod(pool.kernel)
    weights = const(np.full((x.shape[1], 1, *pool.kernel), share, np.float32)).with_format(Format.uint8(0, share))
    conv = ops.Conv2d(pool.strides, pool.padding, groups=x.shape[1])
    return Builder(average.origin).like(average, x, weights, const(np.zeros(x.shape[1])), operator=conv)


def _in(node: Node, wanted: Format | None) -> Node | None:
    """`node` in the only format that its kernel writes, unless that is much the coarser."""
    planned = _codes(node)
    fits = planned and wanted and _codes(node.args[0]) and wanted.scale <= _NEARLY_AS_FINE * planned.scale
    return replace(node, format=wanted) if fits else None


def _gated(node: Node) -> Node:
    (x,), build = node.args, Builder(node.origin)
    gate = build.role("gate").op(ops.Sigmoid(), x).with_format(_PROBABILITY if _codes(x) and _codes(node) else None)
    return build.multiply(x, gate).with_format(node.format)


def _is_dead(node: Node) -> bool:
    """Training leaves such branches. A product saturates at next to nothing, and the driver makes anything of it."""
    made, given = _codes(node), [stored.scale for arg in node.args if (stored := _codes(arg))]
    is_a_product = node.is_a(ops.Multiply) and len(given) == 2 and node.shape in (arg.shape for arg in node.args)
    return bool(made and is_a_product and made.scale * _MOST_GAIN**2 < math.prod(given))


def _fitted(node: Node, old: Node) -> Node | None:
    if node.is_a(ops.Weighted):
        return _layer(node)
    if _is_dead(node):
        x = next(arg for arg in node.args if arg.shape == node.shape)
        return Builder(node.origin).multiply(x, const(0.0, x.format)).with_format(x.format)
    if (
        node.copies_values
        and not node.is_a(ops.Concat)
        and old.format == old.args[0].format
        and not old.args[0].is_const
    ):
        return replace(node, format=node.args[0].format) if node.format != node.args[0].format else None
    if spelled := spelling.in_simpler_operators(node):
        return Builder(node.origin).rounded(spelled, node.format, fresh=True)
    if node.is_a(ops.Add, ops.Multiply, ops.PRelu, ops.Subtract) and any(arg.is_const for arg in node.args):
        return _with_a_constant(node)
    rules: dict[type[ops.Operator], Callable[[Node], Node | None]] = {ops.AvgPool2d: _average, ops.Silu: _gated}
    if rule := rules.get(type(node.operator)):
        return rule(node)
    return _in(node, _codes(node.args[0]) if node.is_a(ops.Resize2d) else FIXED_RESULTS.get(type(node.operator)))


def fit_builtins(graph: Graph) -> Graph:
    def in_uint8_or_fp32(node: Node, _: Node) -> Node | None:
        is_a_filter = (
            node.is_const and is_integer(node.format) and node.format and node.format.as_uint8().dtype == "uint8"
        )
        return _unrounded(node) if node.format and not _codes(node) and not is_a_filter else None

    plain = decomposed(graph).rewrite(in_uint8_or_fp32)
    return plain.rewrite(lambda node, old: _fitted(node, old) if node.args and node.is_real else None)


def FitBuiltins() -> GraphPass:
    return GraphPass("FitBuiltins", fit_builtins)
