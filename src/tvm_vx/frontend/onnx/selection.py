"""Operators that choose elements by their values."""

from typing import Any

import numpy as np
from tvm import relax

from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.frontend.onnx.lengths import Length
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.frontend.selecting import how_many, largest
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const, normal_axis
from tvm_vx.ir.graph import Node, items
from tvm_vx.ir.relax.opaque import relax_op

# Choosing one at a time takes this many comparisons at most, and past that sorting is quicker.
_MOST_COMPARISONS = 1 << 26


def _coordinates(build: Builder, flat: Node, shape: tuple[int, ...]) -> list[Node]:
    found = []
    for extent in shape[:0:-1]:
        outer = build.divide(flat, extent)
        found.append(build.subtract(flat, build.multiply(outer, extent)))
        flat = outer
    return [flat, *found[::-1]]


def _padded_to_bound(site: Site, columns: list[Node], flags: Node, axis: int) -> Node:
    stacked = site.build.astype(site.build.stack(columns, 1 - axis), "int64")
    return site.lengths.set(stacked, Length(axis, how_many(site.build, flags)))


@converts("NonMaxSuppression")
def _suppress(site: Site) -> Node:
    build, (boxes, scores) = site.build, (site[0], site[1])

    def setting(at: int, default: Any) -> Any:
        return site.value(at, "limit or threshold").item() if site.optional(at) and site[at].size else default

    count, overlap, least = setting(2, 0), setting(3, 0.0), setting(4, None)
    if (boxes.rank, scores.rank) != (3, 3):
        raise InputError(f"its boxes and scores need 3 axes each, but are {list(boxes.shape)} and {list(scores.shape)}")
    if count <= 0:
        return const(np.zeros((0, 3), np.int64))
    if length := site.lengths.of(scores):
        raise UnsupportedError(f"the number of its candidates, along axis {length.axis}, depends on the data")
    if site.one_of("center_point_box", 0, 1):
        middles, sizes = build.role("corners").split(boxes, 2, 2)
        half = build.linear(sizes, 0.5)
        boxes = build.concat([build.subtract(middles, half), build.add(middles, half)], 2)
    places = build.op(ops.Suppress(min(count, scores.shape[2]), least, overlap), scores, boxes)
    listed = build.reshape(places, (-1,))
    order = build.op(ops.TruePlaces(), is_found := build.op(ops.GreaterEqual(), listed, 0))
    image, kind, _ = _coordinates(build, order, places.shape)
    chosen = build.op(ops.Maximum(), build.take(listed, order, 0), 0)
    return _padded_to_bound(site, [image, kind, chosen], is_found, 0)


@converts("NonZero")
def _non_zero(site: Site) -> Node:
    build, x = site.build, site[0]
    if x.is_const:
        return const(np.array(np.nonzero(np.atleast_1d(x.value)), np.int64))
    if site.lengths.of(x) or not x.rank:
        raise UnsupportedError("its operand is a scalar, or has a length that depends on the data")
    flags = build.reshape(build.astype(x, "bool"), (-1,))
    return _padded_to_bound(site, _coordinates(build, build.op(ops.TruePlaces(), flags), x.shape), flags, 1)


@converts("TopK")
def _top_k(site: Site) -> list[Node]:
    site.attr("sorted", 1)  # Sorted results are right either way.
    build, x, wants_largest = site.build, site[0], bool(site.attr("largest", 1))
    count, axis = int(np.ravel(site.setting("k", 1))[0]), normal_axis(site.attr("axis", -1), x.rank)
    if not 0 < count <= x.shape[axis] or x.dtype not in ("float32", "int32", "int64"):
        raise UnsupportedError(f"it cannot take {count} of {x.shape[axis]} {x.dtype} values")
    if (length := site.lengths.of(x)) and length.axis == axis and x.is_real:
        positions = np.arange(x.shape[axis], dtype=np.int32).reshape(-1, *[1] * (x.rank - axis - 1))
        is_there = build.op(ops.Greater(), length.value, positions)
        x = site.lengths.set(build.op(ops.Where(), is_there, x, -np.inf if wants_largest else np.inf), None)
    # Elsewhere TVM's own operator serves, which sorts where ours would compare every pair.
    if site.in_a_detector and x.is_real and wants_largest and count * x.size <= _MOST_COMPARISONS:
        values, places = (
            build.move_axis(each, -1, axis) for each in largest(build, build.move_axis(x, axis, -1), count)
        )
        return [values, build.astype(places, "int64")]
    return items(relax_op(build.origin, relax.op.topk, x, k=count, axis=axis, largest=wants_largest, dtype="int64"))
