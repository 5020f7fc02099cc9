"""Gathers and scatters. With constant indices they are plain data movement, which the NPU can do."""

import contextlib
from collections.abc import Iterator

import numpy as np
from tvm import relax

from tvm_vx.errors import InputError, first_line
from tvm_vx.formats import Array
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import const, normal_axis
from tvm_vx.ir.builders.rearranging import positions, rearrange, reversed_sequences
from tvm_vx.ir.graph import Node
from tvm_vx.ir.relax.opaque import relax_op

_REDUCTIONS = {"none": "update", "add": "add", "mul": "mul", "max": "max", "min": "min"}


def _wrapped(site: Site, indices: Node, extents: Array | int) -> Node:
    """Run-time indices counted from the start, and never outside the tensor."""
    return relax_op(site.build.origin, relax.op.floor_mod, indices, const(extents, dtype=indices.dtype))


@contextlib.contextmanager
def _fitting() -> Iterator[None]:
    """ONNX's checker does not look at the values of constant indices."""
    try:
        yield
    except (IndexError, ValueError) as error:
        raise InputError(f"its indices do not fit its data ({first_line(error)})") from error


def _along(indices: Array, axis: int) -> tuple[Array, ...]:
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return tuple(grid)


@converts("Gather")
def _gather(site: Site) -> Node:
    return site.build.take(site[0], site[1], site.attr("axis", 0))


@converts("GatherElements")
def _gather_elements(site: Site) -> Node:
    (x, indices), axis = site.operands, normal_axis(site.attr("axis", 0), site[0].rank)
    if indices.is_const:
        with _fitting():
            picks = positions(x)[_along(indices.value, axis)]
        return rearrange(site.build, [x], picks)
    return relax_op(site.build.origin, relax.op.gather_elements, x, _wrapped(site, indices, x.shape[axis]), axis=axis)


@converts("GatherND", "com.microsoft.GatherND")
def _gather_nd(site: Site) -> Node:
    (x, indices), batch = site.operands, site.attr("batch_dims", 0)
    if not indices.is_const:
        wrapped = _wrapped(site, indices, np.array(x.shape[batch : batch + indices.shape[-1]]))
        return relax_op(site.build.origin, relax.op.gather_nd, x, wrapped, batch_dims=batch)
    leading = np.indices(indices.shape[:-1], sparse=True)[:batch]
    with _fitting():
        picks = np.asarray(positions(x)[(*leading, *np.moveaxis(indices.value, -1, 0))])
    return rearrange(site.build, [x], picks)


@converts("ScatterND", "ScatterElements", "Scatter")
def _scatter(site: Site) -> Node:
    x, indices, updates = site.operands
    reduction, whole_rows = _REDUCTIONS[site.one_of("reduction", *_REDUCTIONS)], site.op_type == "ScatterND"
    if not updates.size:
        return x
    axis = 0 if whole_rows else normal_axis(site.attr("axis", 0), x.rank)
    if indices.is_const and reduction == "update":
        picks = positions(x)
        where = tuple(np.moveaxis(indices.value, -1, 0)) if whole_rows else _along(indices.value, axis)
        with _fitting():
            picks[where] = positions(updates, x.size)
        return rearrange(site.build, [x, updates], picks)
    wrapped = _wrapped(site, indices, np.array(x.shape[: indices.shape[-1]]) if whole_rows else x.shape[axis])
    make, options = (relax.op.scatter_nd, {}) if whole_rows else (relax.op.scatter_elements, {"axis": axis})
    return relax_op(site.build.origin, make, x, wrapped, updates, reduction=reduction, **options)


@converts("ReverseSequence")
def _reverse_sequence(site: Site) -> Node:
    axes = site.attr("batch_axis", 1), site.attr("time_axis", 0)
    return reversed_sequences(site.build, site[0], site.value(1, "sequence length"), *axes)


@converts("Compress")
def _compress(site: Site) -> Node:
    axis = site.attr("axis", None)
    x = site.build.reshape(site[0], (-1,)) if axis is None else site[0]
    return site.build.take(x, np.flatnonzero(site.value(1, "condition")), axis or 0)


@converts("OneHot")
def _one_hot(site: Site) -> Node:
    build, depth = site.build, int(site.value(1, "depth").item())
    axis = normal_axis(site.attr("axis", -1), site[0].rank + 1)
    indices = build.unsqueeze(build.astype(site[0], "int64"), axis)
    classes = positions(build.broadcast(const(0), [depth])).reshape(-1, *[1] * (site[0].rank - axis))
    hot = build.op(
        ops.LogicalOr(), build.op(ops.Equal(), indices, classes), build.op(ops.Equal(), indices, classes - depth)
    )
    off, on = build.split(site[2], 0, 2)
    return build.reshape(build.op(ops.Where(), hot, on, off), hot.shape)
