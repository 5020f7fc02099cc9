"""MediaPipe's custom operators, as arithmetic. Its transposed convolution is with the other layers."""

import math
import struct
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from tvm_vx import limits
from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.frontend import sampling
from tvm_vx.frontend.tflite.movement import in_channel_order
from tvm_vx.frontend.tflite.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders import rearranging
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.graph import Node

# MediaPipe stores a place in a window as a real number, with this added so that truncating it is safe.
_PLACE_MARGIN = 0.1


def _options(site: Site) -> dict[str, Any]:
    """Of an operator on one face."""
    if site.version != 2:
        raise UnsupportedError(f"only version 2 of it is supported, and this is version {site.version}")
    if site[0].shape[0] != 1:
        raise UnsupportedError("it takes a batch of one")
    return dict(flexbuffers.Loads(site.custom_options)) if site.custom_options else {}


def _entries(build: Builder, matrix: Node, column: int) -> Node:
    """A column of the two rows of a 4x4 transform that give x and y."""
    return build.take(build.reshape(matrix, (16,)), np.array([column, column + 4]), 0)


def _transformed(build: Builder, matrix: Node, points: Node) -> Node:
    """The last axis of `points` is x and y."""
    across, down = (build.multiply(x, _entries(build, matrix, at)) for at, x in enumerate(build.split(points, -1, 2)))
    return build.add(build.add(across, down), _entries(build, matrix, 3))


@converts("TransformLandmarks")
def _transform_landmarks(site: Site) -> Node:
    _options(site)
    plane, depth = site.build.split(site[0], 2, [2, site[0].shape[2] - 2])
    return site.build.concat([_transformed(site.build, site[1], plane), depth], 2)


@converts("TransformTensorBilinear")
def _warp(site: Site) -> Node:
    build, image, options = site.build.role("places"), site[0], _options(site)
    limits.check_shape(sizes := (options["output_height"], options["output_width"]), "its result")
    centres = const(np.moveaxis(np.indices(sizes)[::-1], 0, -1) + 0.5)
    x, y = (build.squeeze(each, [2]) for each in build.split(_transformed(build, site[1], centres), 2, 2))
    taps = []
    for places, extent in zip((y, x), image.shape[1:3]):
        inside = build.op(ops.LessEqual(), build.op(ops.Abs(), build.linear(places, 1, -extent / 2)), (extent - 1) / 2)
        around = sampling.taps_around(build, build.linear(places, 1, -0.5), "linear")
        taps.append([(at, build.op(ops.Where(), inside, weight, 0.0)) for at, weight in around])
    return sampling.sample(site.build, image, 1, taps)


@converts("Landmarks2TransformMatrix")
def _crop_around_landmarks(site: Site) -> Node:
    """From the pixels of a crop to the image. The crop is the landmarks' box, turned along the line between two."""
    build, options = site.build, _options(site)
    points = build.linear(build.slice(build.reshape(site[0], (-1, 3)), 1, 0, 2), options.get("multiplier", 1.0))

    def turned_left(vector: Node) -> Node:
        return build.multiply(build.slice(vector, 0, None, None, -1), np.array([-1, 1]))

    left, right = (build.take(points, const(options[f"{side}_rotation_idx"]), 0) for side in ("left", "right"))
    # Two landmarks in one place give a crop that is not turned.
    line = build.add(build.subtract(right, left), np.array([1e-12, 0]))
    unit = build.multiply(line, build.op(ops.Rsqrt(), build.reduce(ops.ReduceSum, build.op(ops.Square(), line), [0])))
    angle = options.get("target_rotation_radians", 0.0)
    across = build.subtract(build.linear(unit, math.cos(angle)), build.linear(turned_left(unit), math.sin(angle)))
    chosen, columns, corner = build.take(points, np.array(options["subset_idxs"]), 0), [], const(np.zeros(2))
    for axis, scale, size in ((across, "scale_x", "output_width"), (turned_left(across), "scale_y", "output_height")):
        along = build.reduce(ops.ReduceSum, build.multiply(chosen, axis), [1], keep=False)
        low, high = (build.reduce(kind, along, [0]) for kind in (ops.ReduceMin, ops.ReduceMax))
        extent = build.linear(build.subtract(high, low), options[scale])
        columns.append(build.multiply(axis, build.linear(extent, 1 / options[size])))
        start = build.linear(build.subtract(build.add(low, high), extent), 0.5)
        corner = build.add(corner, build.multiply(axis, start))
    rows = build.stack([*columns, const(np.zeros(2)), corner], 1)
    return build.unsqueeze(build.concat([rows, const(np.eye(4)[2:])], 0), 0)


def _block(site: Site) -> int:
    if len(site.custom_options) < 24:
        raise InputError("its options are missing")
    _, *sizes, activation = struct.unpack_from("<6i", site.custom_options)
    if len(set(sizes)) > 1 or sizes[0] < 1 or activation:
        raise UnsupportedError("only square windows that tile the image, with no activation, are supported")
    return int(sizes[0])


@converts("MaxPoolingWithArgmax2D")
def _pool_with_places(site: Site) -> list[Node]:
    build, x, block = site.build, site[0], _block(site)
    if x.shape[1] % block or x.shape[2] % block:
        raise UnsupportedError(f"its windows of {block} do not tile an image of {list(x.shape[1:3])}")
    peak, *taps = (
        build.slice(build.slice(x, 1, row, None, block), 2, column, None, block)
        for row, column in np.ndindex(block, block)
    )
    place = const(np.full(peak.shape, _PLACE_MARGIN))
    for number, tap in enumerate(taps, 1):
        wins = build.op(ops.Greater(), tap, peak)
        place = build.role("places").op(ops.Where(), wins, number + _PLACE_MARGIN, place)
        peak = build.op(ops.Maximum(), peak, tap)
    return [peak, place]


@converts("MaxUnpooling2D")
def _unpool(site: Site) -> Node:
    build, block, planes = site.build, _block(site), []
    for number in range(block * block):
        distance = build.role("places").op(ops.Abs(), build.role("places").linear(site[1], 1, -number - _PLACE_MARGIN))
        planes.append(build.op(ops.Where(), build.op(ops.Less(), distance, 0.5), site[0], 0.0))
    return in_channel_order(site, build.concat(planes, 3), lambda x: rearranging.depth_to_space(build, x, block))
