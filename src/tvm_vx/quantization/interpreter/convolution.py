"""Convolution of any shape, by three kernels that are compiled once.

An image is first staged: padded, and parted by the remainders of its strides. Each tap then reads one unbroken run of
that copy, so the convolution is a matrix product whose rows start at listed offsets.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

from tvm_vx.codegen.cpu.formulas import number
from tvm_vx.codegen.cpu.loops import Buffer, Code, Expr, blocks
from tvm_vx.formats import Shape
from tvm_vx.ir import ops
from tvm_vx.quantization.interpreter.flat_kernels import any_length, compiled
from tvm_vx.quantization.interpreter.storage import Step, Storage, lanes

# A tile of sums is so many filters by so many vectors, which fits sixteen registers.
_WIDE_TILE, _ONE_FILTER_TILE = (6, 2), (1, 6)
_FILTERS_FOR_A_WIDE_TILE = 3


class _Sizes(NamedTuple):
    """What a kernel is told, in floats. All but the first two are of one group of one image."""

    images: Any
    groups: Any
    filters: Any
    depth: Any
    """The products in one sum."""
    columns: Any
    """The sums of one filter."""
    source: Any
    channels: Any = 0
    staged_rows: Any = 0
    staged_channel: Any = 0
    stride: Any = 0
    staged_width: Any = 0
    height: Any = 0
    width: Any = 0


class _Kernel:
    def __init__(self, tile: tuple[int, int]) -> None:
        self.code, (self._rows, self._vectors) = Code(lanes()), tile
        self._span = self._vectors * self.code.lanes
        self._table, self._offsets, self._copies = (
            any_length(name, "int32") for name in ("table", "offsets", "copies")
        )
        self._x, self._weights, self._bias, self._result, self._staged, self._sums, self._packed = (
            any_length(name) for name in ("x", "weights", "bias", "result", "staged", "sums", "packed")
        )
        self._size = _Sizes(*(self._load(self._table, at) for at in range(len(_Sizes._fields))))

    def _load(self, buffer: Buffer, at: Expr) -> Expr:
        return self.code.let(tirx.BufferLoad(buffer, [at]))

    @contextmanager
    def _lanes(self) -> Iterator[list[tuple[int, Expr]]]:
        """Each filter of a tile, with each of its vectors."""
        with self.code.vector(self.code.lanes) as lane:
            starts = range(0, self._span, self.code.lanes)
            yield [(row, start + lane) for row, start in itertools.product(range(self._rows), starts)]

    def _tile(
        self, read: Callable[[Expr], Expr], source: Buffer, filters: list[Expr], write: Callable[..., None]
    ) -> None:
        code, sums = self.code, self.code.scratch([self._rows, self._span])
        biases = [self._load(self._bias, each) for each in filters]
        starts = [code.let(each * self._size.depth) for each in filters]
        with self._lanes() as places:
            for row, at in places:
                code.store(sums, [row, at], biases[row])
        with code.loop(self._size.depth) as tap:
            first, factors = code.let(read(tap)), [self._load(self._weights, start + tap) for start in starts]
            with self._lanes() as places:
                for row, at in places:
                    product = tirx.BufferLoad(source, [first + at]) * factors[row]
                    code.store(sums, [row, at], product + tirx.BufferLoad(sums, [row, at]))
        with self._lanes() as places:
            for row, at in places:
                write(row, at, tirx.BufferLoad(sums, [row, at]))

    def _product(self, source: Buffer, start: Expr, group: Expr, result: Buffer, result_start: Expr) -> None:
        """The last tile overlaps the one before it."""
        code, size = self.code, self._size
        with code.loop((size.columns + self._span - 1) // self._span) as block:
            left = code.let(tirx.min(block * self._span, size.columns - self._span))

            def in_place(tap: Expr) -> Expr:
                return start + left + self._load(self._offsets, tap)

            if is_packed := self._rows > 1:  # Every filter reads these columns, so they are put side by side.
                with code.loop(size.depth) as tap:
                    first = code.let(in_place(tap))
                    with code.along(self._span) as at:
                        code.store(self._packed, [tap * self._span + at], tirx.BufferLoad(source, [first + at]))
            with code.loop((size.filters + self._rows - 1) // self._rows) as tile:
                rows = [code.let(tirx.min(tile * self._rows + row, size.filters - 1)) for row in range(self._rows)]
                places = [code.let(result_start + row * size.columns + left) for row in rows]
                self._tile(
                    (lambda tap: tap * self._span) if is_packed else in_place,
                    self._packed if is_packed else source,
                    [code.let(group * size.filters + row) for row in rows],
                    lambda row, at, value: code.store(result, [places[row] + at], value),
                )

    def _copy(self, source: Buffer, first: Expr, step: Expr, result: Buffer, place: Expr, count: Expr) -> None:
        code, (first, place) = self.code, map(self.code.let, (first, place))
        is_a_run = tirx.all(tirx.EQ(step, number(1, "int32")), count >= code.lanes)
        with code.when(is_a_run), code.loop((count + code.lanes - 1) // code.lanes) as block:
            left = code.let(tirx.min(block * code.lanes, count - code.lanes))
            with code.vector(code.lanes) as lane:
                code.store(result, [place + left + lane], tirx.BufferLoad(source, [first + left + lane]))
        with code.when(tirx.Not(is_a_run)), code.loop(count) as at:
            code.store(result, [place + at], tirx.BufferLoad(source, [first + at * step]))

    def _stage(self, start: Expr) -> None:
        code, size = self.code, self._size
        with code.loop(size.channels) as channel, code.loop(size.staged_rows) as row:
            place, first, count = (self._load(self._copies, 3 * row + at) for at in range(3))
            first += start + channel * (size.source // size.channels)
            self._copy(self._x, first, size.stride, self._staged, channel * size.staged_channel + place, count)

    def _crop(self, start: Expr) -> None:
        """Sums past the end of each row came from its padding."""
        code, size = self.code, self._size
        with code.loop(size.filters) as channel, code.loop(size.height) as row:
            first, place = channel * size.columns + row * size.staged_width, (channel * size.height + row) * size.width
            self._copy(self._sums, first, number(1, "int32"), self._result, start + place, size.width)

    def direct(self) -> Any:
        """For an image that is a matrix as it lies."""
        code, size = self.code, self._size
        with code.loop(size.images) as image:
            self._product(self._x, image * size.source, 0, self._result, image * size.filters * size.columns)
        return self._compiled()

    def staged(self) -> Any:
        code, size = self.code, self._size
        with code.loop(size.channels * size.staged_channel + self._span) as at:
            code.store(self._staged, [at], number(0))
        with code.loop(size.images * size.groups) as part:
            self._stage(code.let(part * size.source))
            self._product(self._staged, 0, code.let(part % size.groups), self._sums, 0)
            self._crop(code.let(part * size.filters * size.height * size.width))
        return self._compiled()

    def _compiled(self) -> Any:
        tables, scratch = [self._table, self._offsets, self._copies], [self._staged, self._sums, self._packed]
        return compiled(self.code.function([*tables, *scratch, self._x, self._weights, self._bias, self._result]))


@functools.cache
def _kernel(tile: tuple[int, int], is_direct: bool) -> Any:
    return _Kernel(tile).direct() if is_direct else _Kernel(tile).staged()


class _Call(NamedTuple):
    kernel: Any
    tables: tuple[Any, ...]
    scratch: tuple[int, ...]
    """The floats that it needs for the staged image, the sums and the packed columns."""


def _tables(*arrays: Any) -> tuple[Any, ...]:
    return tuple(Storage.holding(np.array([*np.ravel(each), 0], np.int32)).flat for each in arrays)


def _matrix_columns(conv: ops.Conv2d, x: Shape, kernel: Shape, result: Shape) -> int | None:
    """If each image is already a matrix with a row for each weight of a filter, its columns."""
    if conv.groups > 1 or any(conv.padding):
        return None
    is_pointwise = kernel == (1, 1) and x[2:] == result[2:]
    is_as_tall = kernel == (x[2], 1) and x[3] == result[3]
    return result[2] * result[3] if is_pointwise or is_as_tall or kernel == x[2:] else None


def _staged_call(conv: ops.Conv2d, x: Shape, weights: Shape, result: Shape) -> _Call:
    (down, across), (top, left) = conv.strides, conv.padding[:2]
    filters, (height, width) = weights[0] // conv.groups, result[2:]
    tile = _WIDE_TILE if filters >= _FILTERS_FOR_A_WIDE_TILE else _ONE_FILTER_TILE
    taps = [(row * conv.dilation[0], column * conv.dilation[1]) for row, column in np.ndindex(*weights[2:])]
    phases = list(dict.fromkeys((y % down, z % across) for y, z in taps))
    rows, columns = height + taps[-1][0] // down, width + taps[-1][1] // across
    copies = []
    for phase, (y, z) in enumerate(phases):
        inside = [at for at in range(columns) if 0 <= at * across + z - left < x[3]]
        for row in range(rows) if inside else ():
            if 0 <= (source_row := row * down + y - top) < x[2]:
                first = source_row * x[3] + inside[0] * across + z - left
                copies.append(((phase * rows + row) * columns + inside[0], first, len(inside)))
    channel, span = len(phases) * rows * columns, tile[1] * lanes()
    starts = [(phases.index((y % down, z % across)) * rows + y // down) * columns + z // across for y, z in taps]
    offsets = np.arange(weights[1])[:, None] * channel + starts
    sums = blocks((height - 1) * columns + width, span) * span
    sizes = _Sizes(
        *(x[0], conv.groups, filters, offsets.size, sums, weights[1] * x[2] * x[3]),
        *(weights[1], len(copies), channel, across, columns, height, width),
    )
    scratch = weights[1] * channel + span, filters * sums, offsets.size * span
    return _Call(_kernel(tile, is_direct=False), _tables(sizes, offsets, copies), scratch)


@functools.lru_cache(1024)
def _call(conv: ops.Conv2d, x: Shape, weights: Shape, result: Shape) -> _Call | None:
    """None for a matrix of so few columns that NumPy suits it better."""
    if (columns := _matrix_columns(conv, x, weights[2:], result)) is None:
        return _staged_call(conv, x, weights, result)
    depth, span = weights[1] * weights[2] * weights[3], _WIDE_TILE[1] * lanes()
    if columns < span:
        return None
    tables = _tables(_Sizes(x[0], 1, weights[0], depth, columns, depth * columns), np.arange(depth) * columns, [])
    return _Call(_kernel(_WIDE_TILE, is_direct=True), tables, (1, 1, depth * span))


def convolution_steps(
    conv: ops.Conv2d, operands: list[Storage], result: Storage, scratch: Callable[[int, int], Storage]
) -> list[Step]:
    """`scratch` gives a numbered block of at least so many floats, which is free again after the steps."""
    x, weights, bias = (each.array for each in operands)
    if call := _call(conv, x.shape, weights.shape, result.array.shape):
        blocks_of = [scratch(number, floats).flat for number, floats in enumerate(call.scratch)]
        return [(call.kernel, (*call.tables, *blocks_of, *(each.flat for each in operands), result.flat))]
    matrix, sums = weights.reshape(len(weights), -1), result.array.reshape(len(x), len(weights), -1)
    return [(np.matmul, (matrix, x.reshape(len(x), matrix.shape[1], -1), sums)), (np.add, (sums, bias[:, None], sums))]
