"""Dense layers, convolutions and pooling, as register tiles over weights packed at compile time.

A tile's vector lanes hold either neighbouring pixels of a row or neighbouring output channels.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvm_vx.codegen.cpu.formulas import lowest, number
from tvm_vx.codegen.cpu.loops import Buffer, Expr, block_start, blocks, least, unravel
from tvm_vx.codegen.cpu.schedules import Schedule
from tvm_vx.codegen.cpu.values import Values
from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node

_UNROLLED_TAPS = 9
_UNROLLED_PHASES = 4
Reader = Callable[[Expr, Expr, Expr, int], Expr]
"""From a channel of the group, a padded row, an output column and a tap's offset to the input value."""


@dataclass(frozen=True)
class _Geometry:
    """A sliding window. A transposed convolution is one over an input with `spread - 1` zeros between pixels."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilation: Sequence[int]
    before: Sequence[int]
    spread: Sequence[int] = (1, 1)

    @staticmethod
    def of(node: Node) -> "_Geometry":
        window = node.as_(ops.Windowed)
        kernel = window.kernel if isinstance(window, ops.Pool) else node.args[1].shape[2:]
        dilation, before = window.dilation, window.padding[:2]
        if not node.is_a(ops.Conv2dTranspose):
            return _Geometry(kernel, window.strides, dilation, before)
        margins = [step * (size - 1) - amount for size, step, amount in zip(kernel, dilation, before)]
        return _Geometry(kernel, (1, 1), dilation, margins, window.strides)

    def reach(self, axis: int, outputs: int) -> int:
        return (outputs - 1) * self.strides[axis] + self.dilation[axis] * (self.kernel[axis] - 1) + 1


def _inside(before: int, spread: int, has: int, reach: int) -> range:
    """The input positions that land inside the padded image."""
    return range(max(blocks(-before, spread), 0), min(has, blocks(reach - before, spread)))


def _reader(
    values: Values, node: Node, batch: Expr, first: Expr, channels: int, columns: int, fill: Expr, parallel: bool
) -> Reader:
    """Copies channels into a padded image where that is needed. `columns` may exceed the output's width.

    The image keeps each column phase of the stride apart, so that a vector of outputs reads neighbours.
    """
    code, x, window = values.code, node.args[0], _Geometry.of(node)
    height, width, stride = window.reach(0, node.shape[2]), window.reach(1, columns), window.strides[1]
    fits = not any(window.before) and height <= x.shape[2] and width <= x.shape[3] and max(window.spread) == 1
    if fits and (stride == 1 or columns == 1):
        return lambda channel, row, column, offset: values.read(x, [batch, first + channel, row, column + offset])
    phases = min(stride, window.reach(1, 1))
    pitch = blocks(width, stride)
    plane = phases * height * pitch
    image = code.scratch([channels * plane], x.dtype)
    rows = _inside(window.before[0], window.spread[0], x.shape[2], height)
    sources = _inside(window.before[1], window.spread[1], x.shape[3], width)
    with code.loop(channels, parallel) as channel:
        with code.along(plane) as at:
            code.store(image, [channel * plane + at], fill)
        if rows and phases > _UNROLLED_PHASES:
            with code.grid([len(rows), phases, pitch]) as (row, phase, at):
                wanted = at * stride + phase - window.before[1]
                source = code.let(tirx.max(tirx.min(wanted, x.shape[3] - 1), 0))
                value = values.read(x, [batch, first + channel, rows.start + row, source])
                place = channel * plane + (phase * height + rows.start + row + window.before[0]) * pitch + at
                code.store(image, [place], tirx.Select(tirx.EQ(source, wanted), value, fill))
        for phase in range(phases if rows and phases <= _UNROLLED_PHASES else 0):
            if not (picked := sources[(phase - window.before[1] - sources.start) % stride :: stride]):
                continue
            start = (picked.start * window.spread[1] + window.before[1]) // stride
            with code.loop(len(rows)) as row, code.along(len(picked)) as at:
                y = (rows.start + row) * window.spread[0] + window.before[0]
                value = values.read(x, [batch, first + channel, rows.start + row, picked.start + at * stride])
                code.store(
                    image, [channel * plane + (phase * height + y) * pitch + start + at * window.spread[1]], value
                )

    def read(channel: Expr, row: Expr, column: Expr, offset: Expr) -> Expr:
        return tirx.BufferLoad(
            image, [channel * plane + (offset % stride * height + row) * pitch + column + offset // stride]
        )

    return read


def _packed(width: int, layer: Node) -> Array:
    """[group, block, input channel and tap, channel in the block], with the bias as one more tap."""
    _, weights, bias = layer.args
    filters = weights.value[:, :, ::-1, ::-1] if layer.is_a(ops.Conv2dTranspose) else weights.value
    rows = np.concatenate([filters.reshape(len(filters), -1), bias.value[:, None]], 1)
    grouped = rows.reshape(layer.as_(ops.Windowed).groups, -1, rows.shape[1])
    count = grouped.shape[1]
    starts = np.minimum(np.arange(blocks(count, width)) * width, max(count - width, 0))
    picks = np.minimum(starts[:, None] + np.arange(width), count - 1)
    return np.ascontiguousarray(grouped[:, picks].transpose(0, 1, 3, 2), np.float32)


def _each_tap(
    values: Values, node: Node, channels: int, body: Callable[[Expr, Expr, Expr, Expr], None], unroll: int
) -> None:
    """Calls `body` with the channel, the row offset, the column offset and the tap's number."""
    code, window = values.code, _Geometry.of(node) if node.rank == 4 else _Geometry((1, 1), (1, 1), (1, 1), (0, 0))
    height, width = window.kernel
    unrolled = (
        math.gcd(channels, unroll) if height * width == 1 else 1,
        height if height * width <= _UNROLLED_TAPS and channels == 1 else 1,
        width if width <= _UNROLLED_TAPS else 1,
    )
    with code.grid([extent // count for extent, count in zip((channels, height, width), unrolled)]) as outer:
        for inner in np.ndindex(*unrolled):
            channel, y, x = (at * count + offset for at, count, offset in zip(outer, unrolled, inner))
            body(channel, y * window.dilation[0], x * window.dilation[1], (channel * height + y) * width + x)


def _spill(values: Values, sums: Buffer, shape: Sequence[int], dtype: str = "float32") -> Buffer:
    """`sums` is indexed by constants only and so stays in registers; a loop can index this copy."""
    code = values.code
    tile = code.scratch([shape[0], shape[1] * code.lanes], dtype)
    for row, at in np.ndindex(*shape):
        with code.vector(code.lanes) as lane:
            code.store(tile, [row, at * code.lanes + lane], tirx.BufferLoad(sums, [row, at, lane]))
    return tile


def _tiles(
    values: Values, counts: tuple[int, int], schedule: Schedule, parallel: bool, body: Callable[[Expr, Expr], None]
) -> None:
    """Calls `body` with each block of pixels and block of channels."""
    order = counts[::-1] if schedule.channels_outside else counts
    with values.code.loop(math.prod(counts), parallel) as flat:
        pair = [values.code.let(each) for each in unravel(flat, order)]
        body(*(pair[::-1] if schedule.channels_outside else pair))


def _row_vector(values: Values, node: Node, number_in_plane: Expr) -> tuple[Expr, Expr]:
    """The row and the first column of one of the vectors that cover an output plane."""
    lanes, (height, width) = values.code.lanes, node.shape[2:]
    row, part = unravel(least(number_in_plane, height * blocks(width, lanes) - 1), (height, blocks(width, lanes)))
    return values.code.let(row), values.code.let(block_start(part, lanes, width))


def _pixel_lanes(values: Values, node: Node, schedule: Schedule, batch: Expr, group: Expr, parallel: bool) -> None:
    code, lanes, stride = (
        values.code,
        values.code.lanes,
        node.as_(ops.Windowed).strides[0] if not node.is_a(ops.Conv2dTranspose) else 1,
    )
    pooling, (height, width) = node.is_a(ops.Pool), node.shape[2:]
    inputs, outputs = (1, 1) if pooling else (node.args[1].shape[1], node.shape[1] // node.as_(ops.Windowed).groups)
    rows, vectors = min(schedule.rows, outputs), min(schedule.vectors, height * blocks(width, lanes))
    empty = lowest(node.dtype) if node.is_a(ops.MaxPool2d) else number(0)
    read = _reader(values, node, batch, group * inputs, inputs, max(width, lanes), empty, parallel)
    weights = None if pooling else values.table(node, functools.partial(_packed, rows))

    def tile(pixels: Expr, block: Expr) -> None:
        places = [_row_vector(values, node, pixels * vectors + at) for at in range(vectors)]
        sums = code.scratch([rows, vectors, lanes], node.dtype)
        for row, at in np.ndindex(rows, vectors):
            with code.vector(lanes) as lane:
                start = (
                    empty if weights is None else tirx.BufferLoad(weights, [group, block, weights.shape[2] - 1, row])
                )
                code.store(sums, [row, at, lane], start)

        def tap(channel: Expr, down: Expr, across: Expr, number_of_tap: Expr) -> None:
            with code.vector(lanes) as lane:
                pixel = [code.let(read(channel, y * stride + down, x + lane, across)) for y, x in places]
                for row, at in np.ndindex(rows, vectors):
                    total = tirx.BufferLoad(sums, [row, at, lane])
                    if weights is not None:
                        total = pixel[at] * tirx.BufferLoad(weights, [group, block, number_of_tap, row]) + total
                    else:
                        total = tirx.Max(total, pixel[at]) if node.is_a(ops.MaxPool2d) else total + pixel[at]
                    code.store(sums, [row, at, lane], total)

        _each_tap(values, node, inputs, tap, schedule.unroll)
        done = _spill(values, sums, (rows, vectors), node.dtype)
        with code.loop(vectors) as at:
            y, x = _row_vector(values, node, pixels * vectors + at)
            with code.loop(rows) as row, code.along(min(width, lanes)) as lane:
                total = tirx.BufferLoad(done, [row, at * lanes + lane])
                if node.is_a(ops.AvgPool2d):
                    total = total / tirx.BufferLoad(values.table(node, _window_sizes), [y, x + lane])
                values.write([batch, group * outputs + block_start(block, rows, outputs) + row, y, x + lane], total)

    _tiles(values, (blocks(height * blocks(width, lanes), vectors), blocks(outputs, rows)), schedule, parallel, tile)


def _window_sizes(pool: Node) -> Array:
    return pool.as_(ops.AvgPool2d).window_sizes(pool.args[0].shape)


def _channel_lanes(values: Values, node: Node, schedule: Schedule, batch: Expr, group: Expr, parallel: bool) -> None:
    code, lanes, dense = values.code, values.code.lanes, node.is_a(ops.Dense)
    inputs, outputs = node.args[1].shape[1], node.shape[1] // node.as_(ops.Windowed).groups
    plane = (node.shape[0], 1) if dense else node.shape[2:]
    rows, vectors = min(schedule.rows, math.prod(plane)), min(schedule.vectors, blocks(outputs, lanes))
    stride = node.as_(ops.Windowed).strides[0] if node.is_a(ops.Conv2d) else 1
    if dense:
        read: Reader = lambda channel, row, _column, _offset: values.read(node.args[0], [row, channel])  # noqa: E731
    else:
        read = _reader(values, node, batch, group * inputs, inputs, plane[1], number(0), parallel)
    weights = values.table(node, functools.partial(_packed, vectors * lanes))

    def tile(pixels: Expr, block: Expr) -> None:
        first = code.let(block_start(pixels, rows, math.prod(plane)))
        places = [[code.let(each) for each in unravel(first + row, plane)] for row in range(rows)]
        sums = code.scratch([rows, vectors, lanes])
        for row, at in np.ndindex(rows, vectors):
            with code.vector(lanes) as lane:
                code.store(
                    sums,
                    [row, at, lane],
                    tirx.BufferLoad(weights, [group, block, weights.shape[2] - 1, at * lanes + lane]),
                )

        def tap(channel: Expr, down: Expr, across: Expr, number_of_tap: Expr) -> None:
            pixel = [code.let(read(channel, y * stride + down, x, across)) for y, x in places]
            with code.vector(lanes) as lane:
                taps = [
                    code.let(tirx.BufferLoad(weights, [group, block, number_of_tap, at * lanes + lane]))
                    for at in range(vectors)
                ]
                for row, at in np.ndindex(rows, vectors):
                    code.store(sums, [row, at, lane], pixel[row] * taps[at] + tirx.BufferLoad(sums, [row, at, lane]))

        _each_tap(values, node, inputs, tap, schedule.unroll)
        done, channel = (
            _spill(values, sums, (rows, vectors)),
            group * outputs + block_start(block, vectors * lanes, outputs),
        )
        with code.loop(rows) as row:
            y, x = (code.let(each) for each in unravel(first + row, plane))
            with code.along(min(vectors * lanes, outputs)) as at:
                index = [y, channel + at] if dense else [batch, channel + at, y, x]
                values.write(index, tirx.BufferLoad(done, [row, at]))

    _tiles(values, (blocks(math.prod(plane), rows), blocks(outputs, vectors * lanes)), schedule, parallel, tile)


def product(values: Values, node: Node, schedule: Schedule) -> None:
    write = _channel_lanes if schedule.lanes == "channels" else _pixel_lanes
    batches = 1 if node.is_a(ops.Dense) else node.shape[0]
    groups = node.shape[1] if node.is_a(ops.Pool) else node.as_(ops.Windowed).groups
    with values.code.loop(batches * groups, schedule.parallel) as flat:
        batch, group = (values.code.let(each) for each in unravel(flat, (batches, groups)))
        write(values, node, schedule, batch, group, schedule.parallel and batches * groups == 1)
