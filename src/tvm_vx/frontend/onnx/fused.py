"""The operators into which onnxruntime's optimisers fuse several, as those several again."""

import math

import numpy as np

from tvm_vx.errors import UnsupportedError
from tvm_vx.frontend.onnx.dynamic import real_values
from tvm_vx.frontend.onnx.layers import convolve, general_product
from tvm_vx.frontend.onnx.quantized import spread, unpacked
from tvm_vx.frontend.onnx.reading import Narrow
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders.activations import Activation, elu
from tvm_vx.ir.builders.builder import const, normal_axis
from tvm_vx.ir.graph import Node


def _activated(site: Site, x: Node, *parameters: float | None) -> Node:
    build, (alpha, beta, *_) = site.build, (*parameters, None, None)
    match site.attr("activation", "Identity"):
        case "Clip":
            return build.clip(x, -math.inf if alpha is None else alpha, math.inf if beta is None else beta)
        case "HardSwish":
            return build.op(ops.HardSwish(), x)
        case "Selu":
            return build.linear(elu(build, x, alpha or 1.6732632), site.attr("activation_gamma", 1.050701))
        case "ParametricSoftplus":
            return build.linear(build.op(ops.Softplus(), build.linear(x, beta or 0)), alpha or 0)
        case name:
            return Activation(name.lower(), alpha, beta)(build, x)


@converts("com.microsoft.FusedConv")
def _convolution(site: Site) -> Node:
    made = convolve(site, site[0], site[1], site.optional(2))
    made = made if site.optional(3) is None else site.build.add(made, site[3])
    return _activated(site, made, *site.attr("activation_params", ()))


@converts("com.microsoft.FusedGemm")
def _general_product(site: Site) -> Node:
    made = general_product(site, site[0], site[1], site.optional(2), site.attr("beta", 1.0))
    return _activated(site, made, site.attr("activation_alpha", None), site.attr("activation_beta", None))


@converts("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def _product(site: Site) -> Node:
    def operand(x: Node, name: str) -> Node:
        x = build.move_axis(x, 0, -2) if site.attr(f"transBatch{name}", 0) else x
        return build.move_axis(x, -1, -2) if site.attr(f"trans{name}", 0) and x.rank > 1 else x

    build = site.build
    return build.linear(build.matmul(operand(site[0], "A"), operand(site[1], "B")), site.attr("alpha", 1.0))


@converts("com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def _gelu(site: Site) -> Node:
    x = site[0] if site.optional(1) is None else site.build.add(site[0], site[1])
    return site.build.op(ops.Gelu(site.op_type == "FastGelu"), x)


@converts("com.microsoft.QuickGelu")
def _gated(site: Site) -> Node:
    build, gain = site.build, site.attr("alpha", 1.702)
    return build.multiply(site[0], build.op(ops.Sigmoid(), build.linear(site[0], gain)))


def _normalised(site: Site, x: Node, centre: bool, gain: Node, offset: Node | None) -> Node:
    return site.build.op(
        ops.LayerNorm([x.rank - 1], site.attr("epsilon", 1e-12), centre), x, gain, *filter(None, [offset])
    )


@converts("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def _sum_and_norm(site: Site) -> list[Node]:
    build, centre = site.build, site.op_type == "SkipLayerNormalization"
    terms, offset = [site[0], site[1]], site.optional(3) if centre else None
    if bias := site.optional(3 + centre):
        # The bias is that of the layer which made one of them, and there it is free.
        at = int(not _is_a_product(terms[0]) and _is_a_product(terms[1]))
        terms[at] = build.role("bias").add(terms[at], bias)
    total = build.role("sum").add(*terms)
    made, mean = _normalised(site, total, centre, site[2], offset), build.reduce(ops.ReduceMean, total, [-1])
    variance = build.reduce(
        ops.ReduceMean, build.op(ops.Square(), build.subtract(total, mean) if centre else total), [-1]
    )
    return [made, mean, build.op(ops.Rsqrt(), build.linear(variance, 1, site.attr("epsilon", 1e-12))), total]


def _is_a_product(x: Node) -> bool:
    while x.is_a(ops.Reshape) or (x.is_a(ops.Multiply) and x.args[1].is_const):
        x = x.args[0]
    return x.is_a(ops.Dense)


@converts("com.microsoft.EmbedLayerNormalization", "com.microsoft.QEmbedLayerNormalization")
def _embeddings(site: Site) -> list[Node]:
    def operand(at: int) -> Node:
        return real_values(site, at, at + 6, at + 11) if is_quantized else site[at]

    site.attr("mask_index_type", 1)  # Either way it is each row's count of tokens.
    build, tokens, is_quantized = site.build, site[0], site.op_type.startswith("Q")
    positions = (None if is_quantized else site.optional(8)) or const(np.arange(tokens.shape[1])[None])
    total = build.add(
        build.role("words").take(operand(2), tokens, 0), build.role("places").take(operand(3), positions, 0)
    )
    if segments := site.optional(1):
        total = build.add(total, build.role("segments").take(operand(4), segments, 0))
    mask = site.optional(7) or const(np.zeros(tokens.shape, np.int32))
    counts = build.role("counts").reduce(ops.ReduceSum, build.astype(mask, "int32"), [1], keep=False)
    return [_normalised(site, total, True, operand(5), operand(6)), counts, total]


@converts("com.microsoft.GatherBlockQuantized")
def _quantized_table(site: Site) -> Node:
    codes, bits, block = site.value(0, "table"), site.one_of("bits", 4, 8, 2), site.attr("block_size", 128)
    axis, zeros = normal_axis(site.attr("quantize_axis", 1), codes.ndim), site.optional(3)
    if site[0].dtype == "uint8" and not isinstance(site[0].operator, Narrow):
        if axis != codes.ndim - 1:
            raise UnsupportedError("packed codes need their blocks along the last axis")
        codes = unpacked(codes.reshape(-1, codes.shape[-1]), bits).reshape(*codes.shape[:-1], -1)
        packed = zeros and unpacked(zeros.value.reshape(-1, zeros.shape[-1]), bits).reshape(*zeros.shape[:-1], -1)
        zeros = const(1 << bits - 1 if packed is None else packed)
    table, build = const(codes, dtype="float32"), site.build
    values = build.subtract(table, spread(site, zeros, table, axis, block))
    values = build.multiply(values, spread(site, site[2], table, axis, block))
    return build.take(values, site[1], site.attr("gather_axis", 0))


converts("com.microsoft.ExpandDims")(lambda site: site.build.unsqueeze(site[0], site.value(1, "axis").item()))
