"""Operators that move data."""

from collections.abc import Callable, Sequence

import numpy as np

from tvm_vx import limits
from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.frontend.tflite.site import Site, TensorInfo, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders import rearranging, resizing
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.filter_layout import relayout
from tvm_vx.ir.builders.formulas import progression
from tvm_vx.ir.graph import Node

WORK_ON_CODES = (
    *("AVERAGE_POOL_2D", "DEPTH_TO_SPACE", "GATHER_ND", "MAXIMUM", "MAX_POOL_2D", "MINIMUM", "PAD", "PADV2"),
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SELECT", "SELECT_V2", "SPACE_TO_DEPTH"),
)
"""LiteRT reads their operands' codes as if they had the result's scale."""
COPY_CODES = (
    *("BROADCAST_TO", "EXPAND_DIMS", "GATHER", "RESHAPE", "REVERSE_V2", "SLICE"),
    *("SPLIT", "SPLIT_V", "SQUEEZE", "STRIDED_SLICE", "TILE", "TRANSPOSE"),
)
"""LiteRT copies their codes even where the result has another scale, which the converter writes for a reversal."""


def as_codes_of(build: Builder, x: Node, result: TensorInfo) -> Node:
    if not (x.format and result.format) or x.format == result.format or x.format.dtype != result.dtype:
        return x
    if x.format.axis is not None or result.format.axis is not None:
        return x
    return build.op(ops.Dequantize(result.format), build.op(ops.Quantize(x.format), x))


def in_channel_order(site: Site, x: Node, apply: Callable[[Node], Node]) -> Node:
    return relayout(site.build, apply(relayout(site.build, x, "NHWC", "NCHW")), "NCHW", "NHWC")


def sliced(build: Builder, x: Node, ranges: Sequence[range]) -> Node:
    """A loop cuts its result apart and joins it again at each step, so there the pieces are taken as they were."""
    if build.origin.step is None or not isinstance(x.operator, ops.Concat) or not all(ranges):
        return build.index(x, ranges)
    axis, start, pieces = x.operator.axis, 0, []
    for part in x.args:
        kept = range(max(ranges[axis].start - start, 0), min(ranges[axis].stop - start, part.shape[axis]))
        pieces += [build.index(part, [*ranges[:axis], kept, *ranges[axis + 1 :]])] if kept else []
        start += part.shape[axis]
    return build.rounded(build.concat(pieces, axis), x.format)


converts("BROADCAST_ARGS")(
    lambda site: const(ops.broadcast_shape(*(tuple(site.ints(at, "shape")) for at in (0, 1))), dtype=site[0].dtype)
)
converts("BROADCAST_TO")(lambda site: site.build.broadcast(site[0], site.ints(1, "shape")))
converts("CONCATENATION")(lambda site: site.activated(site.build.concat(site.operands, site.option("Axis"))))
converts("EXPAND_DIMS")(lambda site: site.build.unsqueeze(site[0], site.ints(1, "axis")[0]))
converts("FILL")(lambda site: site.build.broadcast(site[1], site.ints(0, "shape")))
converts("PACK")(lambda site: site.build.stack(site.operands, site.option("Axis")))
converts("RANK")(lambda site: const(site[0].rank, dtype="int32"))
converts("SHAPE")(lambda site: const(site[0].shape, dtype=site.outputs[0].dtype))
converts("SPLIT")(lambda site: site.build.split(site[1], site.ints(0, "axis")[0], len(site.outputs)))
converts("TILE")(lambda site: site.build.op(ops.Tile(site.ints(1, "repeat count")), site[0]))
converts("TRANSPOSE")(lambda site: site.build.transpose(site[0], np.mod(site.ints(1, "order"), site[0].rank).tolist()))
converts("ZEROS_LIKE")(lambda site: const(np.zeros(site[0].shape, site[0].dtype)))


@converts("RANGE")
def _range(site: Site) -> Node:
    return progression(*(site.value(at, "range") for at in range(3)))


@converts("RESHAPE")
def _reshape(site: Site) -> Node:
    if site.optional(1) is not None and site[1].rank == 1:
        return site.build.reshape(site[0], site.ints(1, "shape"))
    stated = site.options is not None and site.options.NewShapeLength()
    return site.build.reshape(site[0], site.options.NewShapeAsNumpy() if stated else site.outputs[0].shape)


@converts("SQUEEZE")
def _squeeze(site: Site) -> Node:
    units = [axis for axis, extent in enumerate(site[0].shape) if extent == 1]
    return site.build.squeeze(site[0], site.options.SqueezeDimsAsNumpy() if site.option("SqueezeDimsLength") else units)


@converts("UNPACK")
def _unpack(site: Site) -> list[Node]:
    axis = site.option("Axis")
    return [site.build.squeeze(part, [axis]) for part in site.build.split(site[0], axis, len(site.outputs))]


@converts("SPLIT_V")
def _split_unevenly(site: Site) -> list[Node]:
    lengths, axis = site.ints(1, "split"), site.ints(2, "axis")[0]
    rest = site[0].shape[axis] - sum(lengths) - 1
    return site.build.split(site[0], axis, [rest if length < 0 else length for length in lengths])


@converts("SLICE")
def _slice(site: Site) -> Node:
    bounds = zip(site[0].shape, site.ints(1, "start"), site.ints(2, "size"), strict=True)
    return sliced(
        site.build, site[0], [range(extent)[begin:][: size if size >= 0 else None] for extent, begin, size in bounds]
    )


@converts("STRIDED_SLICE")
def _strided_slice(site: Site) -> Node:
    x, entries = site[0], list(zip(*(site.ints(at, "range") for at in (1, 2, 3)), strict=True))

    def flagged(mask: str, at: int) -> bool:
        return bool(site.option(mask) >> at & 1)

    consuming = sum(not (flagged("NewAxisMask", at) or flagged("EllipsisMask", at)) for at in range(len(entries)))
    ranges: list[range] = []
    shape: list[int] = []
    for at, (begin, end, stride) in enumerate(entries):
        if flagged("EllipsisMask", at):
            whole = x.shape[len(ranges) :][: x.rank - consuming]
            ranges, shape = [*ranges, *map(range, whole)], [*shape, *whole]
        elif flagged("NewAxisMask", at):
            shape.append(1)
        elif flagged("ShrinkAxisMask", at):
            only = range(x.shape[len(ranges)])[0 if flagged("BeginMask", at) else begin]
            ranges.append(range(only, only + 1))
        else:
            end = begin + end if site.option("Offset") else end
            first, last = (
                None if flagged(mask, at) else bound for mask, bound in (("BeginMask", begin), ("EndMask", end))
            )
            ranges.append(range(x.shape[len(ranges)])[first:last:stride])
            shape.append(len(ranges[-1]))
    rest = x.shape[len(ranges) :]
    return site.build.reshape(site.build.index(x, [*ranges, *map(range, rest)]), (*shape, *rest))


@converts("REVERSE_V2")
def _reverse(site: Site) -> Node:
    x = site[0]
    for axis in site.ints(1, "axis"):
        x = site.build.slice(x, axis, None, None, -1)
    return x


@converts("GATHER")
def _gather(site: Site) -> Node:
    if site.option("BatchDims"):
        raise UnsupportedError("batch_dims is not supported")
    return site.build.take(site[0], site[1], site.option("Axis"))


@converts("PAD", "PADV2", "MIRROR_PAD")
def _pad(site: Site) -> Node:
    before, after = site.value(1, "padding").T.tolist()
    if site.op_type == "MIRROR_PAD":
        return site.build.pad(site[0], before, after, "symmetric" if site.option("Mode") else "reflect")
    return site.build.pad(site[0], before, after, fill=site.value(2, "fill").item() if site.optional(2) else 0.0)


@converts("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _depth_and_space(site: Site) -> Node:
    move = getattr(rearranging, site.op_type.lower())
    return in_channel_order(site, site[0], lambda x: move(site.build, x, site.option("BlockSize")))


def _blocks(site: Site) -> tuple[list[int], list[list[int]]]:
    """The block's sizes, and what is padded or cropped before and after each axis of the input."""
    block, edges = site.ints(1, "block"), site.value(2, "padding or crop")
    if min(block) < 1 or edges.shape != (len(block), 2):
        raise InputError(f"its block is {block} and its edges are {edges.tolist()}")
    return block, np.pad(edges, [(1, site[0].rank - 1 - len(block)), (0, 0)]).T.tolist()


@converts("SPACE_TO_BATCH_ND")
def _space_to_batch(site: Site) -> Node:
    build, (block, (before, after)) = site.build, _blocks(site)
    x, end = build.pad(site[0], before, after), 2 * len(block) + 1
    coarse, rest = np.floor_divide(x.shape[1 : len(block) + 1], block), x.shape[len(block) + 1 :]
    tiles = build.reshape(x, (x.shape[0], *np.stack([coarse, block], 1).ravel(), *rest))
    order = [*range(2, end, 2), 0, *range(1, end, 2), *range(end, tiles.rank)]
    return build.reshape(build.transpose(tiles, order), (-1, *coarse, *rest))


@converts("BATCH_TO_SPACE_ND")
def _batch_to_space(site: Site) -> Node:
    build, x, (block, edges) = site.build, site[0], _blocks(site)
    tiles, count = build.reshape(x, (*block, -1, *x.shape[1:])), len(block)
    order = [
        count,
        *(at for axis in range(count) for at in (count + 1 + axis, axis)),
        *range(2 * count + 1, tiles.rank),
    ]
    whole = (-1, *np.multiply(x.shape[1 : count + 1], block), *x.shape[count + 1 :])
    before, after = np.negative(edges).tolist()
    return build.pad(build.reshape(build.transpose(tiles, order), whole), before, after)


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(site: Site) -> Node:
    corners, centres, sizes = site.option("AlignCorners"), site.option("HalfPixelCenters"), site.ints(1, "size")
    limits.check_shape(sizes, "its result")
    if corners and centres:
        raise UnsupportedError("align_corners and half_pixel_centers exclude each other")

    def taps(before: int, after: int) -> resizing.Taps:
        scale = np.float32((before - 1) / (after - 1) if corners and after > 1 else before / after)
        at = (np.arange(after, dtype=np.float32) + np.float32(centres / 2)) * scale
        if site.op_type == "RESIZE_BILINEAR":
            return resizing.filtered(at - np.float32(centres / 2), before)
        return resizing.nearest(np.floor(at + corners / 2), before)

    def apply(x: Node) -> Node:
        changed = {axis: size for axis, size in zip((2, 3), sizes, strict=True) if size != x.shape[axis]}
        return resizing.resize(site.build, x, {axis: taps(x.shape[axis], size) for axis, size in changed.items()})

    return in_channel_order(site, site[0], apply)
