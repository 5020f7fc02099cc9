"""Constants, shapes, and operators that move data."""

import functools
import math

import numpy as np

from tvm_vx import limits
from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.frontend.onnx.reading import declared_dtype, working_dtype
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders import rearranging
from tvm_vx.ir.builders.builder import const, normal_axis
from tvm_vx.ir.builders.formulas import progression
from tvm_vx.ir.graph import Node


@converts("Constant")
def _constant(site: Site) -> Node:
    for name in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        if (value := site.attr(name, None)) is not None:
            return value if name == "value" else const(value, dtype="int64" if "int" in name else "float32")
    raise UnsupportedError("only numbers are supported as constants")


@converts("ConstantOfShape")
def _constant_of_shape(site: Site) -> Node:
    limits.check_shape(shape := site.value(0, "shape").tolist(), "its result")
    return const(np.broadcast_to(site.attr("value", const(0.0)).value.reshape(()), shape))


@converts("Range")
def _range(site: Site) -> Node:
    site.attr("stash_type", 1)  # Every real type is computed in float32.
    return progression(*(site.value(at, "range") for at in range(3)))


@converts("EyeLike")
def _eye(site: Site) -> Node:
    stated = site.attr("dtype", 0)
    rows, columns = site[0].shape
    dtype = working_dtype(declared_dtype(stated)) if stated else site[0].dtype
    return const(np.eye(rows, columns, site.attr("k", 0)), dtype=dtype)


def _extents(site: Site) -> list[Node]:
    extents = [const(extent, dtype="int64") for extent in site[0].shape]
    if length := site.lengths.of(site[0]):
        extents[length.axis] = site.build.astype(length.value, "int64")
    return extents


@converts("Shape")
def _shape(site: Site) -> Node:
    extents, kept = _extents(site), slice(site.attr("start", 0), site.attr("end", None))
    if not site.lengths.of(site[0]):
        return const(site[0].shape[kept], dtype="int64")
    return site.build.stack(extents[kept])


@converts("Size")
def _size(site: Site) -> Node:
    return functools.reduce(site.build.multiply, _extents(site), const(1, dtype="int64"))


@converts("Reshape")
def _reshape(site: Site) -> Node:
    x, shape = site[0], site.value(1, "shape").tolist()
    if not site.attr("allowzero", 0):
        shape = [extent or x.shape[axis] for axis, extent in enumerate(shape)]
    return site.build.reshape(x, shape)


@converts("Flatten")
def _flatten(site: Site) -> Node:
    shape, axis = site[0].shape, site.attr("axis", 1)
    return site.build.reshape(site[0], (math.prod(shape[:axis]), math.prod(shape[axis:])))


@converts("Squeeze")
def _squeeze(site: Site) -> Node:
    units = [axis for axis, extent in enumerate(site[0].shape) if extent == 1]
    return site.build.squeeze(site[0], site.setting("axes", 1, units))


@converts("Unsqueeze")
def _unsqueeze(site: Site) -> Node:
    shape, axes = list(site[0].shape), site.setting("axes", 1)
    for axis in sorted(normal_axis(axis, site[0].rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return site.build.reshape(site[0], shape)


@converts("Transpose")
def _transpose(site: Site) -> Node:
    return site.build.transpose(site[0], site.attr("perm", range(site[0].rank)[::-1]))


@converts("Concat")
def _concat(site: Site) -> Node:
    return site.build.concat(site.operands, site.attr("axis"))


@converts("Split")
def _split(site: Site) -> list[Node]:
    axis, count = site.attr("axis", 0), site.attr("num_outputs", len(site.output_names))
    if count != len(site.output_names):
        raise InputError(f"it has {len(site.output_names)} outputs but num_outputs is {count}")
    extent = site[0].shape[axis]
    edges = np.minimum(np.arange(count + 1) * math.ceil(extent / count), extent)
    return site.build.split(site[0], axis, site.setting("split", 1, np.diff(edges).tolist()))


@converts("Slice")
def _slice(site: Site) -> Node:
    x, starts = site[0], site.setting("starts", 1)
    axes, steps = site.setting("axes", 3, range(len(starts))), site.setting("steps", 4, [1] * len(starts))
    ranges = [range(extent) for extent in x.shape]
    for axis, start, end, step in zip(axes, starts, site.setting("ends", 2), steps, strict=True):
        # Unlike Python, ONNX moves a backward slice that starts before the first element onto it.
        ranges[axis] = ranges[normal_axis(axis, x.rank)][max(start, -x.shape[axis]) : end : step]
    return site.build.index(x, ranges)


@converts("Pad")
def _pad(site: Site) -> Node:
    x, pads = site[0], site.setting("pads", 1)
    axes = site.setting("axes", 3, range(x.rank))
    amounts = np.zeros((2, x.rank), np.int64)
    amounts[:, [normal_axis(axis, x.rank) for axis in axes]] = np.reshape(pads, (2, len(axes)))
    mode = site.one_of("mode", "constant", "reflect", "edge", "wrap")
    before, after = amounts.tolist()
    return site.build.pad(x, before, after, mode, np.ravel(site.setting("value", 2, 0.0))[0].item())


@converts("Tile")
def _tile(site: Site) -> Node:
    return site.build.op(ops.Tile(site.value(1, "repeat count").tolist()), site[0])


@converts("Expand")
def _expand(site: Site) -> Node:
    return site.build.broadcast(site[0], site.value(1, "shape").tolist())


@converts("DepthToSpace", "SpaceToDepth")
def _depth_and_space(site: Site) -> Node:
    move = rearranging.depth_to_space if site.op_type == "DepthToSpace" else rearranging.space_to_depth
    return move(site.build, site[0], site.attr("blocksize"), site.one_of("mode", "DCR", "CRD") == "CRD")


@converts("Trilu", "com.microsoft.Trilu")
def _triangle(site: Site) -> Node:
    x, diagonal = site[0], np.ravel(site.setting("k", 1, 0))[0]
    kept = (np.triu if site.attr("upper", 1) else np.tril)(np.ones(x.shape[-2:], bool), diagonal)
    return site.build.op(ops.Where(), kept, x, 0)
