"""Operators that place values by their indices."""

import numpy as np

from tvm_vx import limits
from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.frontend.tflite.movement import sliced
from tvm_vx.frontend.tflite.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import const, normal_axis
from tvm_vx.ir.builders.rearranging import positions, rearrange, reversed_sequences
from tvm_vx.ir.graph import Node

converts("EMBEDDING_LOOKUP")(lambda site: site.build.take(site[1], site[0], 0))


@converts("REVERSE_SEQUENCE")
def _reverse_sequence(site: Site) -> Node:
    axes = site.option("BatchDim"), site.option("SeqDim")
    return reversed_sequences(site.build, site[0], site.value(1, "sequence length"), *axes)


@converts("ONE_HOT")
def _one_hot(site: Site) -> Node:
    build, axis = site.build, normal_axis(site.option("Axis"), site[0].rank + 1)
    limits.check_shape(depth := site.ints(1, "depth"), "its result")
    classes = np.arange(depth[0]).reshape(-1, *[1] * (site[0].rank - axis))
    return build.op(ops.Where(), build.op(ops.Equal(), build.unsqueeze(site[0], axis), classes), site[2], site[3])


@converts("SCATTER_ND")
def _scatter(site: Site) -> Node:
    indices, updates, shape = site.value(0, "list of indices"), site[1], site.ints(2, "shape")
    limits.check_shape(shape, "its result")
    picks = np.full(shape, updates.size)
    picks[tuple(np.moveaxis(indices, -1, 0))] = positions(updates)
    if (picks < updates.size).sum() < updates.size:
        raise UnsupportedError("it adds several updates in one place, which is not supported")
    return rearrange(site.build, [updates, const([0], dtype=updates.dtype)], picks)


@converts("DYNAMIC_UPDATE_SLICE")
def _update_slice(site: Site) -> Node:
    build, (x, update, starts) = site.build, site.operands
    if not x.rank == update.rank == starts.size or np.greater(update.shape, x.shape).any():
        raise InputError(f"an update of {list(update.shape)} does not fit into {list(x.shape)}")
    room = np.subtract(x.shape, update.shape)
    axes, inside = np.flatnonzero(room).tolist(), const(True)
    if starts.is_const and len(axes) == 1:
        start = int(starts.value.clip(0, room)[axis := axes[0]])
        kept = [range(start), range(start + update.shape[axis], x.shape[axis])]
        head, tail = (
            sliced(build, x, [part if at == axis else range(n) for at, n in enumerate(x.shape)]) for part in kept
        )
        return build.concat([head, update, tail], axis)
    for axis in axes:
        count, first = update.shape[axis], build.astype(build.slice(starts, 0, axis, axis + 1), "float32")
        rows = build.subtract(np.arange(x.shape[axis]), build.clip(first, 0, room[axis]))
        hit = build.op(ops.Less(), build.op(ops.Abs(), build.linear(rows, 1, (1 - count) / 2)), count / 2)
        inside = build.op(ops.LogicalAnd(), inside, build.reshape(hit, (-1, *[1] * (x.rank - 1 - axis))))
        update = (
            build.take(update, build.astype(build.clip(rows, 0, count - 1), "int32"), axis) if count > 1 else update
        )
    return build.op(ops.Where(), inside, update, x)
