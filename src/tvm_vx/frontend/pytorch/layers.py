"""The operators that arrive as one node of ours, which TVM's importer would spell out or copy."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_vx.errors import UnsupportedError
from tvm_vx.frontend import sampling
from tvm_vx.frontend.site import Converters
from tvm_vx.ir import ops
from tvm_vx.ir.builders import windows
from tvm_vx.ir.builders.activations import SIGMOID, TANH, Activation, batch_norm, group_norm
from tvm_vx.ir.builders.attention import attention
from tvm_vx.ir.builders.builder import Builder, const, normal_axis
from tvm_vx.ir.builders.cells import Cell
from tvm_vx.ir.builders.recurrent import Weights, recurrent_layer, reorder_gates
from tvm_vx.ir.graph import Node

CONVERTERS = Converters[Callable[..., Any]]()
"""By ATen's name. Each takes a builder, and then every argument of the operator in order."""
converts = CONVERTERS.add

_CELLS = {
    "lstm": ("ifco", Cell("ifoc", (SIGMOID, TANH, TANH))),
    "gru": ("rzh", Cell("zrh", (SIGMOID, TANH), linear_before_reset=True)),
    "rnn_tanh": ("h", Cell("h", (TANH,))),
    "rnn_relu": ("h", Cell("h", (Activation("relu"),))),
}
_MASKED = -1e30

converts("linear.default")(lambda build, x, weights, bias: build.dense(x, weights, bias))
converts("embedding.default")(lambda build, table, indices, *_: build.take(table, indices, 0))
converts("amax.default")(lambda build, x, axes, keep: build.reduce(ops.ReduceMax, x, axes or range(x.rank), keep))
converts("amin.default")(lambda build, x, axes, keep: build.reduce(ops.ReduceMin, x, axes or range(x.rank), keep))


@converts("cat.default")
def _concat(build: Builder, parts: Sequence[Node], axis: int) -> Node:
    """An empty part may have any shape, as the start of a growing cache does."""
    dtype = "float32" if any(x.is_real for x in parts) else np.result_type(*(x.dtype for x in parts)).name
    return build.concat([build.astype(x, dtype) for x in parts], axis)


@converts("min.dim")
def _least(build: Builder, x: Node, axis: int, keep: bool) -> list[Node]:
    values, places = (build.reduce(kind, x, [axis], keep) for kind in (ops.ReduceMin, ops.ArgMin))
    return [values, build.astype(places, "int64")]


@converts("unfold.default")
def _frames(build: Builder, x: Node, axis: int, size: int, step: int) -> Node:
    axis = normal_axis(axis, x.rank)
    places = np.add.outer(np.arange(0, x.shape[axis] - size + 1, step), np.arange(size))
    return build.move_axis(build.take(x, places, axis), axis + 1, -1)


@converts("adaptive_max_pool1d.default", "adaptive_max_pool2d.default")
def _adaptive_max(build: Builder, x: Node, counts: Sequence[int]) -> list[Node]:
    if x.rank != len(counts) + 2 or not (window := windows.tiling(x.shape[2:], tuple(counts))):
        raise UnsupportedError("it needs a batch axis, and windows of one size")
    return [windows.pool(build, "max", x, window)]


@converts("adaptive_avg_pool3d.default", "_adaptive_avg_pool3d.default")
def _adaptive_average(build: Builder, x: Node, counts: Sequence[int]) -> Node:
    """One axis at a time, since its windows may differ in size."""
    if x.rank == 5 and (window := windows.tiling(x.shape[2:], tuple(counts))):
        return windows.pool_in_planes(build, "avg", x, window)
    for axis, count in enumerate(counts, x.rank - 3):
        ends = [(at * x.shape[axis] // count, -(-(at + 1) * x.shape[axis] // count)) for at in range(count)]
        x = build.concat([build.reduce(ops.ReduceMean, build.slice(x, axis, *each), [axis]) for each in ends], axis)
    return x


@converts("grid_sampler.default", "grid_sampler_2d.default")
def _grid_sample(build: Builder, x: Node, grid: Node, mode: int, outside: int, aligns_corners: bool) -> Node:
    how = sampling.Grid(("linear", "nearest", "cubic")[mode], sampling.OUTSIDES[outside], aligns_corners)
    return how.sampled(build, x, grid)


@converts("conv1d.default", "conv2d.default", "conv3d.default")
def _convolution(build: Builder, x: Node, weights: Node, bias: Node | None, *settings: Any) -> Node:
    *sizes, groups = settings
    strides, padding, dilation = (np.broadcast_to(each, weights.rank - 2).tolist() for each in sizes)
    window = windows.Window(weights.shape[2:], strides, dilation, padding, padding)
    result = windows.convolution(
        build, x if x.rank == weights.rank else build.unsqueeze(x, 0), weights, bias, window, groups
    )
    return result if x.rank == weights.rank else build.squeeze(result, [0])


@converts("conv_transpose3d.input")
def _transposed_volume_convolution(build: Builder, x: Node, weights: Node, bias: Node | None, *settings: Any) -> Node:
    strides, padding, extra, dilation = (np.broadcast_to(settings[at], 3) for at in (0, 1, 2, 4))
    window = windows.Window(
        weights.shape[2:], *(each.tolist() for each in (strides, dilation, padding, padding - extra))
    )
    filters, batch = windows.swap_filter_channels(build, weights, settings[3]), build.reshape(x, (-1, *x.shape[-4:]))
    made = windows.transposed_convolution(build, batch, filters, bias, window, settings[3])
    return made if x.rank == 5 else build.squeeze(made, [0])


def _normalised(
    centre: bool, build: Builder, x: Node, shape: Sequence[int], gain: Node | None, offset: Node | None, epsilon: float
) -> Node:
    operator = ops.LayerNorm(range(x.rank - len(shape), x.rank), epsilon, centre)
    return build.op(operator, x, gain or const(np.ones(shape, np.float32)), *filter(None, [offset]))


converts("layer_norm.default")(lambda build, *arguments: _normalised(True, build, *arguments[:5]))


@converts("rms_norm.default")
def _rms_norm(build: Builder, x: Node, shape: Sequence[int], gain: Node | None, epsilon: float | None) -> Node:
    return _normalised(
        False, build, x, shape, gain, None, float(np.finfo(np.float32).eps) if epsilon is None else epsilon
    )


@converts("group_norm.default")
def _group_norm(build: Builder, x: Node, groups: int, gain: Node | None, offset: Node | None, *settings: Any) -> Node:
    ones = np.ones(x.shape[1], np.float32)
    return group_norm(build, x, groups, gain or const(ones), offset or const(0 * ones), settings[0])


@converts("instance_norm.default")
def _instance_norm(build: Builder, x: Node, gain: Node | None, offset: Node | None, *settings: Any) -> Node:
    mean, variance, from_the_input, _, epsilon, _ = settings
    if from_the_input:
        return _group_norm(build, x, x.shape[1], gain, offset, epsilon)
    statistics = gain or const(1.0), offset or const(0.0), mean, variance
    return batch_norm(build, x, *(windows.per_channel(build, each, x.rank) for each in statistics), epsilon=epsilon)


@converts("scaled_dot_product_attention.default")
def _attention(build: Builder, q: Node, k: Node, v: Node, mask: Node | None, *settings: Any) -> Node:
    dropout, is_causal, scale, _ = settings
    if dropout:
        raise UnsupportedError("it drops weights at random; call eval() on the module before exporting it")
    if is_causal:
        mask = const(np.tri(q.shape[-2], k.shape[-2], dtype=bool))
    if k.rank > 2 and 1 < k.shape[-3] < q.shape[-3]:  # Groups of queries share a key and a value.
        heads = np.arange(q.shape[-3]) // (q.shape[-3] // k.shape[-3])
        k, v = (build.role(role).take(each, heads, -3) for role, each in (("keys", k), ("values", v)))
    allowed = mask if mask and mask.dtype == "bool" else None
    mask = build.role("mask").op(ops.Where(), allowed, const(0.0), const(_MASKED)) if allowed else mask
    result = attention(
        build, q, build.move_axis(k, -1, -2), v, mask, 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    )
    if allowed is None:
        return result
    # PyTorch gives zeros to a query that may see nothing.
    sees = build.role("sees").reduce(ops.ReduceMax, build.role("sees").astype(allowed, "float32"), [-1])
    return result if sees.is_const and sees.value.all() else build.multiply(result, sees)


def _recurrent(
    kind: str, build: Builder, x: Node, first: Any, parameters: Sequence[Node], *settings: Any
) -> list[Node]:
    has_biases, layers, dropout, is_training, both_ways, batch_first = settings
    if dropout and is_training:
        raise UnsupportedError("it drops values at random; call eval() on the module before exporting it")
    (stored, cell), count = _CELLS[kind], 1 + both_ways
    x, each, lasts = build.move_axis(x, 0, 1) if batch_first else x, len(parameters) // (layers * count), []
    for layer in range(layers):
        own, directions = build.role(f"layer {layer}" * (layers > 1)), []
        for at in range(layer * count, layer * count + count):
            given = parameters[at * each : at * each + each]
            rows = [reorder_gates(own, one, stored, cell.gates) for one in given[: 2 + 2 * has_biases]]
            states = [
                own.role(f"first {at} {n}").take(one, np.array(at), 0)
                for n, one in enumerate(first if kind == "lstm" else [first])
            ]
            extras = dict(zip(("initial_hidden", "initial_cell"), states)) | dict(
                zip(["projection"], given[len(rows) :])
            )
            directions.append((replace(cell, reverse=at % count == 1), Weights(*rows, **extras)))
        y, *last = recurrent_layer(own, x, directions)
        x = own.reshape(own.move_axis(y, 1, 2), (*x.shape[:2], -1))
        lasts.append(last)
    return [build.move_axis(x, 0, 1) if batch_first else x, *(build.concat(states, 0) for states in zip(*lasts))]


for _kind in _CELLS:
    converts(f"{_kind}.input")(functools.partial(_recurrent, _kind))
