"""What both formats' gathers and sorts by run-time values are built from."""

import math

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Node


def gather_rows(build: Builder, x: Node, indices: Node) -> Node:
    """GatherND: the last axis of `indices` runs over the first axes of `x`."""
    depth = indices.shape[-1]
    strides = np.array([math.prod(x.shape[axis + 1 : depth]) for axis in range(depth)], indices.dtype)
    flat = build.reduce(ops.ReduceSum, build.multiply(indices, strides), [-1], keep=False)
    return build.take(build.reshape(x, (-1, *x.shape[depth:])), flat, 0)


def largest(build: Builder, x: Node, count: int) -> tuple[Node, Node]:
    """The largest values along the last axis, and their int32 positions."""
    rows = build.reshape(x, (1, -1, x.shape[-1]))
    places = build.op(ops.Suppress(count), rows)
    flat = build.add(places, np.arange(rows.shape[1], dtype=np.int32)[:, None] * x.shape[-1])
    values, shape = build.take(build.reshape(rows, (-1,)), flat, 0), (*x.shape[:-1], count)
    return build.reshape(values, shape), build.reshape(places, shape)


def how_many(build: Builder, flags: Node) -> Node:
    """As an int32 scalar."""
    return build.reshape(build.reduce(ops.ReduceSum, build.astype(build.reshape(flags, (-1,)), "int32"), [0]), ())


def just_below(value: float) -> float:
    """What a float32 is above exactly if it is at least `value`."""
    return float(min(np.nextafter(np.float32(value), np.float32(-np.inf)), value - 1e-30))
