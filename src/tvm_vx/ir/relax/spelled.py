"""Relax operators that are no operator of ours, in terms of those that are."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_vx.formats import Array, Shape
from tvm_vx.ir import ops
from tvm_vx.ir.builders import resizing, windows
from tvm_vx.ir.builders.activations import group_norm, log_softmax
from tvm_vx.ir.builders.builder import Builder, normal_axis
from tvm_vx.ir.builders.einsum import einsum
from tvm_vx.ir.builders.formulas import cumulative
from tvm_vx.ir.graph import Node

# With TVM's margins for the rounding of float32.
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": lambda at: np.floor(at + 1e-5),
    "ceil": lambda at: np.ceil(at - 1e-5),
    **dict.fromkeys(("round", "round_prefer_floor", "round_prefer_ceil"), np.rint),
}
_MOST_TAPS = 8


def _axes(given: Any, x: Node) -> list[int]:
    return sorted(normal_axis(int(axis), x.rank) for axis in (range(x.rank) if given is None else given))


def _taps(attrs: Any, before: int, after: int) -> resizing.Taps | None:
    coordinates = str(attrs.coordinate_transformation_mode)
    if coordinates not in ("half_pixel", "align_corners", "asymmetric"):
        return None
    at = resizing.source_positions(coordinates, before, after)
    if attrs.method == "cubic":
        kernel = functools.partial(resizing.cubic, float(attrs.cubic_alpha))
        return resizing.filtered(at, before, kernel, 2, exclude_outside=bool(attrs.cubic_exclude))
    rounding = str(attrs.rounding_method) or ("round" if coordinates == "align_corners" else "floor")
    # Which way a tie goes depends on the instructions that TVM happens to emit.
    has_tie = rounding.startswith("round") and np.isclose(at % 1, 0.5, 0, 1e-3).any()
    if attrs.method != "nearest_neighbor" or rounding not in _ROUNDINGS or has_tie:
        return None
    return resizing.nearest(_ROUNDINGS[rounding](at), before)


def _resized(build: Builder, attrs: Any, x: Node, shape: Shape) -> Node | None:
    found = {axis: _taps(attrs, x.shape[axis], shape[axis]) for axis in (2, 3) if x.shape[axis] != shape[axis]}
    taps = {axis: each for axis, each in found.items() if each}
    return resizing.resize(build, x, taps) if len(taps) == len(found) else None


def _uneven_means(before: int, after: int) -> resizing.Taps:
    starts, ends = np.arange(after) * before // after, -(-np.arange(1, after + 1) * before // after)
    indices = starts[:, None] + np.arange((ends - starts).max())
    return resizing.Taps(indices.clip(0, before - 1), (indices < ends[:, None]) / (ends - starts)[:, None])


def _adaptive_mean(build: Builder, x: Node, shape: Shape) -> Node | None:
    if window := windows.tiling(x.shape[2:], shape[2:]):
        return windows.pool(build, "avg", x, window)
    taps = {axis: _uneven_means(x.shape[axis], shape[axis]) for axis in range(2, x.rank)}
    is_short = all(each.indices.shape[1] <= _MOST_TAPS for each in taps.values())
    return resizing.resize(build, x, taps) if is_short else None


def largest(build: Builder, attrs: Any, x: Node) -> Node | list[Node] | None:
    """A `topk` of one."""
    if attrs.k != 1 or not attrs.largest:
        return None
    values, places = (build.reduce(kind, x, [int(attrs.axis)]) for kind in (ops.ReduceMax, ops.ArgMax))
    indices = build.astype(places, str(attrs.dtype))
    return [values, indices] if attrs.ret_type == "both" else values if attrs.ret_type == "values" else indices


def spelled(build: Builder, name: str, attrs: Any, args: list[Node], shape: Shape) -> Node | None:
    """For real operands. `shape` is the result's."""
    x = args[0]
    match name:
        case "log_softmax":
            return log_softmax(build, x, int(attrs.axis))
        case "variance" | "std":
            axes = _axes(attrs.axis, x)
            squares = build.op(ops.Square(), build.subtract(x, build.reduce(ops.ReduceMean, x, axes)))
            variance = build.reduce(ops.ReduceMean, squares, axes, bool(attrs.keepdims))
            return variance if name == "variance" else build.op(ops.Sqrt(), variance)
        case "rms_norm" if len(args) == 2 and _axes(attrs.axes, x) == [x.rank - 1]:
            return build.op(ops.LayerNorm([x.rank - 1], attrs.epsilon, False), *args)
        case "group_norm" | "instance_norm" if attrs.center and attrs.scale and attrs.channel_axis == 1:
            planes = [*range(2, x.rank)]
            if _axes(attrs.axes, x) in (planes, [0, *planes] if x.shape[0] == 1 else planes):
                groups = int(attrs.num_groups) if name == "group_norm" else x.shape[1]
                return group_norm(build, x, groups, args[1], args[2], attrs.epsilon)
        case "einsum":
            return einsum(build, str(attrs.subscripts), args)
        case "cumsum" | "cumprod" if attrs.axis is not None:
            combine = ops.Add() if name == "cumsum" else ops.Multiply()
            return cumulative(build, combine, x, int(attrs.axis), bool(attrs.exclusive), reverse=False)
        case "adaptive_avg_pool1d" | "adaptive_avg_pool2d" if attrs.layout == attrs.out_layout in ("NCW", "NCHW"):
            return _adaptive_mean(build, x, shape)
        case "resize2d" if attrs.layout == "NCHW":
            return _resized(build, attrs, x, shape)
    return None
