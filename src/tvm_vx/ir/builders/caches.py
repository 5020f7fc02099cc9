"""Writing rows into a cache at computed places. The NPU has no scatter, but it can select."""

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.analysis.indices import PLACE
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Node

# Past so many rows, one product puts them all in their places sooner than a selection for each.
_MOST_SELECTIONS = 4


def written(build: Builder, cache: Node, axis: int, places: Node, rows: Node) -> Node:
    """`places` has one axis, with a position along `axis` for each of `rows`. A negative one counts from the end."""
    size, where = cache.shape[axis], build.role(PLACE)
    given = where.reshape(where.astype(places, "float32"), (1, -1))
    # A place is half the size away from the middle between its two spellings.
    middles = np.arange(size, dtype=np.float32)[:, None] - size / 2
    distance = where.linear(where.op(ops.Abs(), where.subtract(given, middles)), 1, -size / 2)
    hits, along = where.op(ops.Less(), where.op(ops.Abs(), distance), 0.25), (size, *[1] * (cache.rank - 1 - axis))
    if places.size <= _MOST_SELECTIONS or not cache.is_real:
        for hit, row in zip(where.split(hits, 1, places.size), build.split(rows, axis, places.size)):
            cache = build.op(ops.Where(), where.reshape(hit, along), row, cache)
        return cache
    picks = where.astype(hits, "float32")
    spread = build.move_axis(build.matmul(build.move_axis(rows, axis, -1), where.transpose(picks, (1, 0))), -1, axis)
    is_hit = where.op(ops.Greater(), where.reduce(ops.ReduceMax, picks, [1]), 0.5)
    return build.op(ops.Where(), where.reshape(is_hit, along), spread, cache)
