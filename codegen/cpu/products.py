"""Dense layers, convolutions and pooling, as register tiles over packed weights.

A tile's vector lanes hold either neighbouring pixels of a row or neighbouring output channels.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from tvm_vx.codegen.cpu.images import Geometry, Reader, image_reader, rows_reader
from tvm_vx.codegen.cpu.loops import Buffer, Code, Expr, block_start, blocks, unravel
from tvm_vx.codegen.cpu.schedules import Schedule, is_pointwise
from tvm_vx.codegen.cpu.sums import Integers, sums_for
from tvm_vx.codegen.cpu.values import Values
from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node

_UNROLLED_TAPS = 9
_LITTLE_WASTE = 1.04


def _window_sizes(pool: Node) -> Array:
    return pool.as_(ops.AvgPool2d).window_sizes(pool.args[0].shape)


class _Cover:
    """Tiles of vectors over a plane. Where little is wasted they are rectangles, whose addresses share a base."""

    def __init__(self, code: Code, plane: Sequence[int], vectors: int) -> None:
        self._code, (self._height, self._width) = code, plane
        self._across = blocks(self._width, code.lanes)
        self.vectors = min(vectors, self._height * self._across)
        self.count = blocks(self._height * self._across, self.vectors)
        counts = {
            (down, along): blocks(self._height, down) * blocks(self._across, along)
            for along in range(1, self._across + 1)
            for down, rest in [divmod(self.vectors, along)]
            if not rest and down <= self._height
        }
        self._shape = min(counts, key=counts.__getitem__, default=None)
        if self._shape is None or counts[self._shape] > _LITTLE_WASTE * self.count:
            self._shape = None
        else:
            self.count = counts[self._shape]

    def places(self, tile: Expr) -> Callable[[Expr], Sequence[Expr]]:
        """Gives the row and the first column of each vector of a tile."""
        code, lanes, across, width = self._code, self._code.lanes, self._across, self._width
        if self._shape is None:
            first = code.let(block_start(tile, self.vectors, self._height * across))

            def in_turn(at: Expr) -> Sequence[Expr]:
                row, part = unravel(first + at, (self._height, across))
                return code.let(row), code.let(block_start(part, lanes, width))

            return in_turn
        down, along = self._shape
        row, part = unravel(tile, (blocks(self._height, down), blocks(across, along)))
        top = code.let(block_start(row, down, self._height))
        if along == across:
            return lambda at: (top + at // along, block_start(at % along, lanes, width))
        left = code.let(block_start(part, along * lanes, width))
        return lambda at: (top + at // along, left + at % along * lanes)


class _Product:
    def __init__(self, values: Values, node: Node, schedule: Schedule, integers: Integers | None) -> None:
        self._values, self._code, self._node, self._schedule = values, values.code, node, schedule
        self._sums, self._window = sums_for(values, node, integers), Geometry.of(node, values.group)
        self._groups = node.shape[1] if node.is_a(ops.Pool) else node.as_(ops.Windowed).groups
        self._inputs, self._outputs = node.args[0].shape[1] // self._groups, node.shape[1] // self._groups
        self._words = blocks(self._inputs, self._sums.run)
        self._left: Expr = 0
        """The first column of the strip that is being computed."""

    def _each_tap(self, body: Callable[[Expr, Expr, Expr, Expr], None]) -> None:
        """Calls `body` with the word of the channels, the row offset, the column offset and the tap's number."""
        (height, width), words, dilation = self._window.kernel, self._words, self._window.dilation
        unrolled = (
            math.gcd(words, self._schedule.unroll) if height * width == 1 else 1,
            height if height * width <= _UNROLLED_TAPS and (words == 1 or self._schedule.unroll > 2) else 1,
            width if width <= _UNROLLED_TAPS else 1,
        )
        with self._code.grid([extent // count for extent, count in zip((words, height, width), unrolled)]) as outer:
            for inner in np.ndindex(*unrolled):
                word, y, x = (at * count + offset for at, count, offset in zip(outer, unrolled, inner))
                body(word, y * dilation[0], x * dilation[1], (word * height + y) * width + x)

    def _started(self, rows: int, vectors: int, first: Callable[[int, Expr], Expr]) -> Buffer:
        """A tile, which is indexed by constants only and so stays in registers."""
        code = self._code
        sums = code.scratch([rows, vectors, code.lanes], self._sums.total)
        for row, at in np.ndindex(rows, vectors):
            with code.vector(code.lanes) as lane:
                code.store(sums, [row, at, lane], first(row, at * code.lanes + lane))
        return sums

    def _spilled(self, sums: Buffer) -> Buffer:
        """A copy that a loop can index."""
        code, (rows, vectors) = self._code, map(int, sums.shape[:2])
        tile = code.scratch([rows, vectors * code.lanes], self._sums.total)
        for row, at in np.ndindex(rows, vectors):
            with code.vector(code.lanes) as lane:
                code.store(tile, [row, at * code.lanes + lane], tirx.BufferLoad(sums, [row, at, lane]))
        return tile

    def _tiles(self, counts: tuple[int, int], parallel: bool, body: Callable[[Expr, Expr], None]) -> None:
        """Calls `body` with each block of pixels and block of channels."""
        step = -1 if self._schedule.channels_outside else 1
        with self._code.loop(math.prod(counts), parallel) as flat:
            body(*[self._code.let(each) for each in unravel(flat, counts[::step])][::step])

    def _pixel_lanes(self, read: Reader, batch: Expr, group: Expr, parallel: bool) -> None:
        values, code, node, arithmetic, outputs = self._values, self._code, self._node, self._sums, self._outputs
        lanes, width, stride = code.lanes, self._window.plane[1], self._window.strides[0]
        cover = _Cover(code, self._window.plane, self._schedule.vectors)
        rows, vectors = min(self._schedule.rows, outputs), cover.vectors
        weights = None if node.is_a(ops.Pool) else arithmetic.filters(rows)

        def tile(pixels: Expr, block: Expr) -> None:
            places = [*map(place := cover.places(pixels), range(vectors))]
            channel = code.let(group * outputs + block_start(block, rows, outputs))
            sums = self._started(rows + arithmetic.spare, vectors, lambda row, _: arithmetic.start(channel + row, 0))

            def tap(word: Expr, down: Expr, across: Expr, number: Expr) -> None:
                factors = [
                    None if weights is None else tirx.BufferLoad(weights, [group, block, number, row])
                    for row in range(rows)
                ]
                arithmetic.take_in(
                    sums,
                    [*factors, *arithmetic.ones()],
                    lambda lane: [read(word, y * stride + down, x + lane, across) for y, x in places],
                    of_weights=False,
                )

            self._each_tap(tap)
            done = self._spilled(sums)

            def finish(at: Expr, y: Expr, x: Expr) -> None:
                with code.loop(rows) as row, code.along(min(width, lanes)) as lane:
                    total, spare = (tirx.BufferLoad(done, [each, at * lanes + lane]) for each in (row, rows))
                    total = arithmetic.result(total, channel + row, spare)
                    if node.is_a(ops.AvgPool2d):
                        total = total / tirx.BufferLoad(values.table(node, _window_sizes), [y, x + lane])
                    values.write([batch, channel + row, y, self._left + x + lane], total)

            with code.loop(vectors) as at:
                finish(at, *place(at))

        self._tiles((cover.count, blocks(outputs, rows)), parallel, tile)

    def _channel_lanes(self, read: Reader, batch: Expr, group: Expr, parallel: bool) -> None:
        values, code, arithmetic, outputs = self._values, self._code, self._sums, self._outputs
        lanes, plane, stride = code.lanes, self._window.plane, self._window.strides[0]
        rows, vectors = min(self._schedule.rows, math.prod(plane)), min(self._schedule.vectors, blocks(outputs, lanes))
        weights = arithmetic.filters(width := vectors * lanes)

        def tile(pixels: Expr, block: Expr) -> None:
            first = code.let(block_start(pixels, rows, math.prod(plane)))
            places = [[code.let(each) for each in unravel(first + row, plane)] for row in range(rows)]
            channel = code.let(group * outputs + block_start(block, width, outputs))
            sums = self._started(rows, vectors + arithmetic.spare, lambda _, at: arithmetic.start(channel + at, width))

            def tap(word: Expr, down: Expr, across: Expr, number: Expr) -> None:
                def factors(lane: Expr) -> list[Expr]:
                    own = (tirx.BufferLoad(weights, [group, block, number, at * lanes + lane]) for at in range(vectors))
                    return [*own, *arithmetic.ones()]

                arithmetic.take_in(
                    sums,
                    [code.let(read(word, y * stride + down, x, across)) for y, x in places],
                    factors,
                    of_weights=True,
                )

            self._each_tap(tap)
            done = self._spilled(sums)
            with code.loop(rows) as row:
                y, x = (code.let(each) for each in unravel(first + row, plane))
                with code.along(min(width, outputs)) as at:
                    total, spare = (tirx.BufferLoad(done, [row, each]) for each in (at, width))
                    index = (
                        [y, channel + at] if self._node.is_a(ops.Dense) else [batch, channel + at, y, self._left + x]
                    )
                    values.write(index, arithmetic.result(total, channel + at, spare))

        self._tiles((blocks(math.prod(plane), rows), blocks(outputs, width)), parallel, tile)

    def write(self) -> None:
        code, schedule, window = self._code, self._schedule, self._window
        if self._node.is_a(ops.Dense):
            return self._channel_lanes(rows_reader(self._sums), 0, 0, schedule.parallel)
        by_channels, whole = schedule.lanes == "channels", window.plane[1]
        strip = schedule.strip * schedule.vectors * code.lanes
        is_cut = 0 < strip < whole and is_pointwise(self._node)
        if is_cut:
            window = self._window = Geometry(*[(window.plane[0], strip)] * 2)
        columns = window.plane[1] if by_channels else max(window.plane[1], code.lanes)
        together = min(schedule.planes, self._groups)
        counts = self._node.shape[0], blocks(self._groups, together), blocks(whole, window.plane[1])
        inside = schedule.parallel and math.prod(counts) == 1
        with code.loop(math.prod(counts), schedule.parallel) as flat:
            batch, block, part = (code.let(each) for each in unravel(flat, counts))
            first = code.let(block_start(block, together, self._groups))
            self._left = code.let(block_start(part, strip, whole)) if is_cut else 0
            channels, left = (together, self._inputs), self._left if is_cut else None
            read = image_reader(self._sums, window, batch, first * self._inputs, channels, columns, inside, left)
            with code.loop(together, inside) as at:
                (self._channel_lanes if by_channels else self._pixel_lanes)(
                    lambda word, *place: read(at * self._words + word, *place),
                    batch,
                    first + at,
                    inside and together == 1,
                )


def product(values: Values, node: Node, schedule: Schedule, integers: Integers | None) -> None:
    _Product(values, node, schedule, integers).write()
