"""Resizing one axis at a time: each output is a weighted sum of a few inputs."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Node


@dataclass(frozen=True)
class Taps:
    """Two arrays of [outputs, taps], and what is added to each output."""

    indices: Array
    weights: Array
    offsets: Array | float = 0.0


def source_positions(coordinates: str, before: int, after: int, scale: float | None = None) -> Array:
    """Where each output lies in the input, in float32 as the source runtimes compute it."""
    at, half = np.arange(after, dtype=np.float32), np.float32(0.5)
    factor = np.float32(after / before if scale is None else scale)
    if coordinates == "align_corners":
        return at * np.float32(before - 1) / np.float32(max(after - 1, 1))
    return at / factor if coordinates == "asymmetric" else (at + half) / factor - half


def nearest(indices: Array, size: int) -> Taps:
    return Taps(np.clip(indices, 0, size - 1).astype(np.int64)[:, None], np.ones((len(indices), 1)))


def triangle(distance: Array) -> Array:
    return np.maximum(1 - distance, 0)


def cubic(a: float, distance: Array) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def filtered(
    positions: Array,
    size: int,
    kernel: Callable[[Array], Array] = triangle,
    radius: int = 1,
    shrink: float = 1.0,
    exclude_outside: bool = False,
) -> Taps:
    """`shrink` below 1 widens the kernel, which is how antialiasing works."""
    reach = int(np.ceil(radius / shrink))
    indices = np.floor(positions).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    weights = kernel(np.abs(indices - positions[:, None].astype(np.float64)) * shrink)
    if exclude_outside:
        weights = weights * ((indices >= 0) & (indices < size))
    return Taps(np.clip(indices, 0, size - 1), weights / weights.sum(1, keepdims=True))


def _same(a: Taps, b: Taps) -> bool:
    """Two taps on neighbours are fixed by their centre of mass."""
    centres = [(taps.indices * taps.weights).sum(1) for taps in (a, b)]
    return a.indices.shape == b.indices.shape and not np.any(a.offsets) and np.allclose(centres[0], centres[1], 0, 1e-4)


def _native_coordinates(x: Node, axes: Mapping[int, Taps]) -> str | None:
    """The mode in which the NPU's own bilinear resize gives these taps."""
    if x.rank != 4 or not x.is_real or not axes or not set(axes) <= {2, 3}:
        return None
    for coordinates in ("half_pixel", "align_corners", "asymmetric"):
        if all(
            _same(taps, filtered(source_positions(coordinates, x.shape[axis], len(taps.indices)), x.shape[axis]))
            for axis, taps in axes.items()
        ):
            return coordinates
    return None


def resize(build: Builder, x: Node, axes: Mapping[int, Taps]) -> Node:
    if coordinates := _native_coordinates(x, axes):
        size = [len(axes[axis].indices) if axis in axes else x.shape[axis] for axis in (2, 3)]
        return build.op(ops.Resize2d(size=size, coordinates=coordinates), x)
    for axis, taps in sorted(axes.items(), reverse=True):
        along = [-1 if each == axis else 1 for each in range(x.rank)]
        terms = []
        for indices, weights in zip(taps.indices.T, taps.weights.T):
            if weights.any():
                term = build.take(x, indices, axis)
                terms.append(term if (weights == 1).all() else build.multiply(term, weights.reshape(along)))
        x = functools.reduce(build.add, terms or [build.multiply(build.take(x, taps.indices[:, 0], axis), 0)])
        if np.any(taps.offsets):
            x = build.add(x, np.reshape(taps.offsets, along))
    return x
