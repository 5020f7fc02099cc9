"""Reading and writing at indices. At constant ones that is data movement, and at computed ones a cache's update."""

import math
from collections.abc import Sequence
from typing import Any

from tvm_vx.errors import UnsupportedError
from tvm_vx.frontend.pytorch.layers import converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, normal_axis
from tvm_vx.ir.builders.caches import written
from tvm_vx.ir.builders.rearranging import positions, rearrange
from tvm_vx.ir.graph import Node


def _like(build: Builder, values: Node, x: Node, shape: Sequence[int]) -> Node:
    extra = range(values.rank - len(shape))
    return build.broadcast(build.astype(build.squeeze(values, extra), x.dtype), shape)


def _assigned(build: Builder, x: Node, where: Any, values: Node) -> Node:
    picks = positions(x)
    values = _like(build, values, x, picks[where].shape)
    picks[where] = positions(values, x.size)
    return rearrange(build, [x, values], picks)


@converts("slice_scatter.default")
def _slice_scatter(
    build: Builder, x: Node, part: Node, axis: int, start: int | None, end: int | None, step: int
) -> Node:
    axis = normal_axis(axis, x.rank)
    if step > 1:
        return _assigned(build, x, (*[slice(None)] * axis, slice(start, end, step)), part)
    kept = range(x.shape[axis])[start:end]
    before, after = build.slice(x, axis, 0, kept.start), build.slice(x, axis, kept.start + len(kept), None)
    return build.concat([before, build.astype(part, x.dtype), after], axis)


@converts("select_scatter.default")
def _select_scatter(build: Builder, x: Node, part: Node, axis: int, at: int) -> Node:
    at %= x.shape[axis]
    return _slice_scatter(build, x, build.unsqueeze(part, normal_axis(axis, x.rank)), axis, at, at + 1, 1)


converts("copy.default")(lambda build, x, values, _: _like(build, values, x, x.shape))


def _flat_places(build: Builder, x: Node, indices: Sequence[Node | None]) -> tuple[int, int, Node]:
    """The run of axes that is indexed, and for each of the indices' elements its place in those as one."""
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    given = [each for each in indices if each is not None]
    if axes != [*range(axes[0], axes[-1] + 1)] or any(each.dtype == "bool" for each in given):
        raise UnsupportedError("its computed indices have to be integers, for axes that lie side by side")
    places = given[0]
    for axis, each in zip(axes[1:], given[1:]):
        extent = x.shape[axis]
        wrapped = build.op(ops.Where(), build.op(ops.Less(), each, 0), build.add(each, extent), each)
        places = build.add(build.multiply(build.astype(places, each.dtype), extent), wrapped)
    return axes[0], axes[-1] + 1, places


@converts("index_put.default", "_unsafe_index_put.default")
def _index_put(build: Builder, x: Node, indices: Sequence[Node | None], values: Node, accumulates: bool) -> Node:
    if accumulates:
        raise UnsupportedError("accumulate=True is not supported")
    if all(each is None or each.is_const for each in indices):
        return _assigned(build, x, tuple(slice(None) if each is None else each.value for each in indices), values)
    if len(indices) == 1 and (mask := indices[0]) and mask.dtype == "bool" and values.size == 1:
        mask = build.reshape(mask, (*mask.shape, *[1] * (x.rank - mask.rank)))
        return build.op(ops.Where(), mask, _like(build, values, x, ()), x)
    first, end, places = _flat_places(build, x, indices)
    before, after = x.shape[:first], x.shape[end:]
    rows = build.reshape(_like(build, values, x, (*before, *places.shape, *after)), (*before, -1, *after))
    cache = build.reshape(x, (*before, -1, *after))
    return build.reshape(written(build, cache, first, build.reshape(places, (-1,)), rows), x.shape)


@converts("index_copy.default")
def _index_copy(build: Builder, x: Node, axis: int, places: Node, rows: Node) -> Node:
    indices = [*[None] * normal_axis(axis, x.rank), build.reshape(places, (-1,))]
    return _index_put(build, x, indices, rows, False)


def at_computed_indices(build: Builder, x: Node, indices: Sequence[Node | None]) -> Node:
    first, end, places = _flat_places(build, x, indices)
    flat = build.reshape(x, (*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]))
    return build.take(flat, places, first)
