"""Operators that move data and compute nothing."""

import math
from collections.abc import Callable

import numpy as np

from tvm_vx.codegen.npu.ops.movement import around
from tvm_vx.codegen.tflite.builtins import CHANNELS_FIRST, Stored, constant, ints, kind, stored_as
from tvm_vx.codegen.tflite.writer import MOST_AXES, Laid, Writer, in_order, writes
from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node

_NEAREST = "RESIZE_NEAREST_NEIGHBOR"


def _unconverted(writer: Writer, node: Node) -> Stored:
    """How the first operand is stored, so that a conversion can wait for a reader that needs one."""
    x = node.args[0]
    is_a_copy = not x.is_const and x.is_real and x.format == node.format and x.format is not None
    return (
        stored_as(writer.values[x].stored)
        if is_a_copy or (not x.is_const and not x.is_real and writer.values[x].stored.format)
        else writer.stored(node)
    )


def _along(writer: Writer, x: Node, axis: int, move: Callable[[Node, int], Node]) -> Node:
    """With three axes where there are too many, or where the axis would be an image's batch."""
    if x.rank < MOST_AXES or (x.rank == MOST_AXES and axis > 0):
        return move(x, axis)
    moved = move(writer.emit.reshape(x, around(x.shape, axis)), 1)
    return writer.emit.reshape(moved, (*x.shape[:axis], moved.shape[1], *x.shape[axis + 1 :]))


@writes(ops.Reshape)
def reshape(writer: Writer, node: Node) -> Node:
    return writer.operand(node.args[0], stored=_unconverted(writer, node))


@writes(ops.Transpose)
def transpose(writer: Writer, node: Node) -> Laid:
    x, axes = writer.values[node.args[0]]
    return Laid(x, tuple(axes[axis] for axis in node.as_(ops.Transpose).axes))


@writes(ops.Slice)
def cut(writer: Writer, node: Node) -> Laid:
    x = writer.operand(node.args[0], axes := writer.layout(*node.args), _unconverted(writer, node))
    ranges = node.as_(ops.Slice).before_transpose(axes).ranges
    if x.rank < MOST_AXES or (x.rank == MOST_AXES and len(ranges[0]) == x.shape[0]):
        return Laid(writer.emit.slice(x, ranges), axes)

    def sliced(kept: range) -> Callable[[Node, int], Node]:
        return lambda x, at: writer.emit.slice(x, [kept if axis == at else range(n) for axis, n in enumerate(x.shape)])

    for axis, kept in enumerate(ranges):
        x = _along(writer, x, axis, sliced(kept)) if len(kept) < x.shape[axis] else x
    return Laid(x, axes)


def _joined(writer: Writer, parts: list[Node], axis: int) -> Node:
    first = parts[0]
    if first.rank < MOST_AXES or (first.rank == MOST_AXES and axis > 0):
        return writer.emit.concat(parts, axis)
    joined = writer.emit.concat([writer.emit.reshape(part, around(part.shape, axis)) for part in parts], 1)
    return writer.emit.reshape(joined, (*first.shape[:axis], joined.shape[1], *first.shape[axis + 1 :]))


@writes(ops.Concat)
def concat(writer: Writer, node: Node) -> Laid:
    axes = writer.layout(*node.args)
    parts = [writer.operand(arg, axes, writer.stored(node)) for arg in node.args]
    return Laid(_joined(writer, parts, axes[node.as_(ops.Concat).axis]), axes)


@writes(ops.Pad)
def pad(writer: Writer, node: Node) -> Laid:
    x = writer.operand(node.args[0], axes := writer.layout(*node.args), stored := writer.stored(node))
    padding = node.as_(ops.Pad).before_transpose(axes)
    pads_a_batch = x.rank == MOST_AXES and (padding.before[0] or padding.after[0])
    if not padding.fill and x.rank <= MOST_AXES and not pads_a_batch and x.dtype != "bool":
        return Laid(writer.emit.pad(x, padding.before, padding.after), axes)
    for axis, amounts in enumerate(zip(padding.before, padding.after)):
        head, tail = (np.full((*x.shape[:axis], n, *x.shape[axis + 1 :]), padding.fill) for n in amounts)
        parts = [constant(head, stored), x, constant(tail, stored)]
        x = _joined(writer, [part for part in parts if part.size], axis)
    return Laid(x, axes)


def _repeats_pixels(writer: Writer, node: Node, indices: Array) -> bool:
    (x, *_), axis = node.args, node.as_(ops.Take).axis
    if not x.is_real or writer.layout(x) != CHANNELS_FIRST or axis < 2 or indices.ndim > 1:
        return False
    return np.array_equal(indices, np.repeat(np.arange(x.shape[axis]), max(indices.size // x.shape[axis], 1)))


def _nearest(writer: Writer, node: Node) -> Laid:
    x = writer.operand(node.args[0], CHANNELS_FIRST)
    x = x.args[0] if kind(x) == _NEAREST else x
    shape = (x.shape[0], *node.shape[2:], x.shape[3])
    # From the pixels' centres, no rounding of the ratio can pick a neighbour.
    resized = writer.emit.op(_NEAREST, x, ints(node.shape[2:]), shape=shape, alignCorners=False, halfPixelCenters=True)
    return Laid(resized, CHANNELS_FIRST)


def _picked(writer: Writer, x: Node, indices: Array, axis: int) -> Node:
    return _along(writer, x, axis, lambda x, at: writer.emit.gather(x, ints(indices.ravel()), at))


@writes(ops.Take)
def take(writer: Writer, node: Node) -> Laid | Node:
    (source, indices), axis = node.args, node.as_(ops.Take).axis
    if indices.is_const and _repeats_pixels(writer, node, indices.value):
        return _nearest(writer, node)
    x = writer.operand(source, stored=_unconverted(writer, node))
    if indices.is_const:
        return _picked(writer, x, indices.value % source.shape[axis], axis)
    flat = writer.emit.reshape(writer.operand(indices), (indices.size,))
    return writer.emit.gather(x, writer.emit.binary("FLOOR_MOD", flat, source.shape[axis]), axis)


@writes(ops.Flip, ops.Tile)
def rearrange(writer: Writer, node: Node) -> Laid:
    x = writer.operand(node.args[0], stored=_unconverted(writer, node))
    for axis, (has, made) in enumerate(zip(node.args[0].shape, node.shape)):
        if node.operator == ops.Flip(axis):
            x = _picked(writer, x, np.arange(has)[::-1], axis)
        elif made > has:
            x = _picked(writer, x, np.arange(made) % has, axis)
    return Laid(x, in_order(node.rank))


@writes(ops.Item)
def item(writer: Writer, node: Node) -> Node:
    return writer.results[node.args[0]][node.as_(ops.Item).index]


@writes("relax.gather_elements")
def gather_elements(writer: Writer, node: Node) -> Node:
    """From the flat operand, at the element's own place with the index in place of one coordinate."""
    (source, indices), emit = node.args, writer.emit
    axis = int(node.as_(ops.Opaque).call.attrs.axis) % source.rank
    others = np.indices(indices.shape)
    others[axis] = 0
    starts = constant(np.ravel_multi_index(tuple(others), source.shape).ravel(), "int64")
    along = emit.binary("FLOOR_MOD", emit.reshape(writer.operand(indices), (indices.size,)), source.shape[axis])
    places = emit.binary("ADD", emit.binary("MUL", along, math.prod(source.shape[axis + 1 :])), starts)
    return emit.gather(emit.reshape(writer.operand(source), (source.size,)), places, 0)
