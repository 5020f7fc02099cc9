"""Reductions, softmax and normalizations."""

import math
from collections.abc import Callable

import numpy as np

from tvm_vx.errors import UnsupportedError
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders.activations import batch_norm, group_norm, log_softmax
from tvm_vx.ir.builders.builder import Builder, const, normal_axis
from tvm_vx.ir.builders.formulas import cumulative, local_response_norm
from tvm_vx.ir.builders.windows import per_channel
from tvm_vx.ir.graph import Node

_NEGLIGIBLE_DEVIATION = 1e-9
# The operator before the reduction, the reduction, and the operator after it.
_REDUCE: dict[str, tuple[type[ops.Unary] | None, type[ops.Reduction], type[ops.Unary] | None]] = {
    "ReduceL1": (ops.Abs, ops.ReduceSum, None),
    "ReduceL2": (ops.Square, ops.ReduceSum, ops.Sqrt),
    "ReduceLogSum": (None, ops.ReduceSum, ops.Log),
    "ReduceLogSumExp": (ops.Exp, ops.ReduceSum, ops.Log),
    "ReduceMax": (None, ops.ReduceMax, None),
    "ReduceMean": (None, ops.ReduceMean, None),
    "ReduceMin": (None, ops.ReduceMin, None),
    "ReduceProd": (None, ops.ReduceProd, None),
    "ReduceSum": (None, ops.ReduceSum, None),
    "ReduceSumSquare": (ops.Square, ops.ReduceSum, None),
}


@converts(*_REDUCE)
def _reduce(site: Site) -> Node:
    build, (before, op, after) = site.build, _REDUCE[site.op_type]
    x = site.real(0) if after or site[0].dtype == "bool" else site[0]
    if site[0].dtype == "bool" and not x.size:
        raise UnsupportedError("it reduces an empty tensor of booleans")
    nothing = site.attr("noop_with_empty_axes", 0)
    axes = site.setting("axes", 1, None) or ([] if nothing else range(x.rank))
    peak = build.reduce(ops.ReduceMax, x, axes) if before is ops.Exp and x.size else None
    x = build.subtract(x, peak) if peak else x
    x = build.reduce(op, build.op(before(), x) if before else x, axes)
    x = build.op(after(), x) if after else x
    x = build.astype(build.add(x, peak) if peak else x, site[0].dtype)
    return x if site.attr("keepdims", 1) else build.squeeze(x, axes)


@converts("ArgMax", "ArgMin")
def _arg_extreme(site: Site) -> Node:
    build, axis, last = site.build, site.attr("axis", 0), site.attr("select_last_index", 0)
    x = build.slice(site[0], axis, None, None, -1) if last else site[0]
    index = build.reduce(ops.ArgMax if site.op_type == "ArgMax" else ops.ArgMin, x, [axis], site.attr("keepdims", 1))
    return build.subtract(x.shape[axis] - 1, index) if last else index


@converts("CumProd", "CumSum")
def _cumulative(site: Site) -> Node:
    combine = ops.Add() if site.op_type == "CumSum" else ops.Multiply()
    flags = (bool(site.attr(name, 0)) for name in ("exclusive", "reverse"))
    return cumulative(site.build, combine, site[0], int(site.value(1, "axis").item()), *flags)


def _hardmax(build: Builder, x: Node, axis: int) -> Node:
    classes = np.arange(x.shape[axis], dtype=np.float32).reshape(-1, *[1] * (x.rank - 1 - axis))
    winner = build.astype(build.reduce(ops.ArgMax, x, [axis]), "float32")
    return build.astype(build.op(ops.Equal(), winner, classes), "float32")


_SOFTMAXES: dict[str, Callable[[Builder, Node, int], Node]] = {
    "Hardmax": _hardmax,
    "LogSoftmax": log_softmax,
    "Softmax": lambda build, x, axis: build.op(ops.Softmax(axis), x),
}


def softmax(site: Site, x: Node | None = None, opset: int | None = None) -> Node:
    build, x, apply = site.build, x or site[0], _SOFTMAXES[site.op_type.removeprefix("QLinear")]
    flattens = (opset or site.opset) < 13
    axis = normal_axis(site.attr("axis", 1 if flattens and not opset else -1), x.rank)
    if flattens and axis < x.rank - 1:
        return build.reshape(apply(build, build.reshape(x, (math.prod(x.shape[:axis]), -1)), 1), x.shape)
    return apply(build, x, axis)


converts(*_SOFTMAXES)(softmax)


@converts("BatchNormalization")
def _batch_norm(site: Site) -> list[Node]:
    build, x, epsilon, momentum = site.build, site[0], site.attr("epsilon", 1e-5), site.attr("momentum", 0.9)
    site.one_of("spatial", 1)
    scale, offset, mean, variance = (per_channel(build, each, x.rank) for each in site.operands[1:])
    if not site.attr("training_mode", 0):
        return [batch_norm(build, x, scale, offset, mean, variance, epsilon=epsilon)]
    axes = [0, *range(2, x.rank)]
    seen_mean = build.reduce(ops.ReduceMean, x, axes)
    seen_variance = build.reduce(ops.ReduceMean, build.op(ops.Square(), build.subtract(x, seen_mean)), axes)
    running = [
        build.reshape(build.add(build.linear(old, momentum), build.linear(seen, 1 - momentum)), (-1,))
        for old, seen in ((mean, seen_mean), (variance, seen_variance))
    ]
    return [batch_norm(build, x, scale, offset, seen_mean, seen_variance, epsilon=epsilon), *running]


@converts("InstanceNormalization", "GroupNormalization")
def _group_norm(site: Site) -> Node:
    site.one_of("stash_type", 1)
    groups = site.attr("num_groups") if site.op_type == "GroupNormalization" else site[0].shape[1]
    return group_norm(site.build, site[0], groups, site[1], site[2], site.attr("epsilon", 1e-5))


@converts("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _layer_norm(site: Site) -> list[Node]:
    build, x, epsilon = site.build, site[0], site.attr("epsilon", 1e-5)
    site.one_of("stash_type", 1)
    axes = range(normal_axis(site.attr("axis", -1), x.rank), x.rank)
    y = build.op(
        ops.LayerNorm(axes, epsilon, site.op_type == "LayerNormalization"), x, site[1], *filter(None, site.inputs[2:3])
    )
    mean = build.reduce(ops.ReduceMean, x, axes)
    variance = build.reduce(ops.ReduceMean, build.op(ops.Square(), build.subtract(x, mean)), axes)
    inverse_deviation = build.op(ops.Rsqrt(), build.linear(variance, 1, epsilon))
    return [y, mean, inverse_deviation]


@converts("MeanVarianceNormalization")
def _mean_variance_norm(site: Site) -> Node:
    build, x, axes = site.build, site[0], site.attr("axes", (0, 2, 3)) or range(site[0].rank)
    if (epsilon := site.attr("epsilon", 0.0)) <= _NEGLIGIBLE_DEVIATION:
        return build.normalize(x, axes, _NEGLIGIBLE_DEVIATION**2)
    x = build.subtract(x, build.reduce(ops.ReduceMean, x, axes))
    deviation = build.op(ops.Sqrt(), build.reduce(ops.ReduceMean, build.op(ops.Square(), x), axes))
    return build.divide(x, build.linear(deviation, 1, epsilon))


@converts("LpNormalization")
def _lp_norm(site: Site) -> Node:
    build, x, squares = site.build, site[0], site.one_of("p", 2, 1) == 2
    total = build.reduce(ops.ReduceSum, build.op(ops.Square() if squares else ops.Abs(), x), [site.attr("axis", -1)])
    norm = build.op(ops.Sqrt(), total) if squares else total
    return build.divide(x, build.op(ops.Where(), build.op(ops.Greater(), norm, 0.0), norm, const(1.0)))


@converts("LRN")
def _local_response_norm(site: Site) -> Node:
    size = site.attr("size")
    settings = site.attr("alpha", 1e-4) / size, site.attr("bias", 1.0), site.attr("beta", 0.75)
    return local_response_norm(site.build, site[0], 1, size, *settings)
