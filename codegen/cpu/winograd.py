"""A convolution with fewer products, by Winograd's minimal filtering down the columns.

A band of m output rows under a kernel of r rows reads n = m + r - 1 input rows. Those and the kernel's rows are each
mixed into n rows, which meet in pairs, and the n sums are mixed into the band. That takes n products in place of m * r.
Sums of larger terms round more coarsely, and the gain depends on the caches, so only tuning chooses this.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from tvm import tirx

from tvm_vx.codegen.cpu.formulas import number
from tvm_vx.codegen.cpu.images import Reader, inside
from tvm_vx.codegen.cpu.loops import Buffer, Expr, block_start, blocks, unravel
from tvm_vx.codegen.cpu.products import Finish, First, Product, Tap
from tvm_vx.formats import Array
from tvm_vx.ir.graph import Node
from tvm_vx.package.weights import Packing

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)


@functools.cache
def _mixings(band: int, taps: int) -> tuple[Array, Array, Array]:
    """For the input's rows, the kernel's rows and the sums. The last of the n points is infinity."""
    points = np.array(_POINTS[: band + taps - 2], float)
    others = [np.delete(points, at) for at in range(len(points))]
    inputs = [*(np.append(np.atleast_1d(np.poly(each))[::-1], 0) for each in others), np.poly(points)[::-1]]
    kernel, sums = (np.vstack([np.vander(points, size, True), np.eye(size)[-1]]) for size in (taps, band))
    gains = [*(np.prod(point - each) for point, each in zip(points, others)), 1]
    return np.array(inputs), kernel / np.c_[gains], sums.T


def _mixed(factors: Array, terms: Sequence[Expr]) -> Expr:
    """The rows for opposite points differ in the sign of every other term, so LLVM can share these two halves."""
    total = None
    for half in (0, 1):
        pairs = [(factor, term) for factor, term in zip(factors[half::2], terms[half::2]) if factor]
        if pairs:
            sign = np.sign(pairs[-1][0])
            scaled = [term if factor == sign else term * number(factor * sign) for factor, term in reversed(pairs)]
            part = functools.reduce(operator.add, scaled)
            total = part * number(sign) if total is None else total + part * number(sign)
    return total


@dataclass(frozen=True)
class _Filters:
    packing: Packing
    band: int

    def __call__(self, layer: Node) -> Array:
        weights = layer.args[1].value
        mixed = np.einsum("kr,oirx->okix", _mixings(self.band, weights.shape[2])[1], weights)
        return self.packing.apply(mixed.reshape(len(weights), -1, 1, weights.shape[3]).astype(np.float32))


class Banded(Product):
    """To the tiles, each band is one output row, under a kernel of one row."""

    _top: Expr = 0
    """The first band of the strip that is being computed."""

    @property
    def _matrices(self) -> tuple[Array, Array, Array]:
        return _mixings(self._schedule.band, self._node.args[1].shape[2])

    def _filters(self, width: int) -> Buffer:
        return self._values.table(self._node, _Filters(Packing(self._groups, width), self._schedule.band))

    def _sum(self, rows: int, vectors: int, first: First, tap: Tap, finish: Finish) -> None:
        code, mixing, width = self._code, self._matrices[2], vectors * self._code.lanes
        (band, count), taps = mixing.shape, self._words * self._window.kernel[1]
        parts, done = code.scratch([count, rows, width]), code.scratch([band, rows, width])
        with code.loop(count) as part:
            sums = self._started(rows, vectors, lambda *_: number(0))
            self._each_tap(lambda word, _, across, at: tap(sums, word, part, across, part * taps + at))
            self._spill(sums, parts, part)
        with code.loop(rows) as row, code.along(width) as at:
            terms, bias = [code.let(tirx.BufferLoad(parts, [k, row, at])) for k in range(count)], first(row, at)
            for down, factors in enumerate(mixing):
                code.store(done, [down, row, at], _mixed(factors, terms) + bias)
        with code.loop(band) as down:
            finish(done, down)

    @contextmanager
    def _output_row(self, y: Expr, down: Expr) -> Iterator[Expr]:
        band, height = self._schedule.band, self._node.shape[2]
        row = self._code.let((self._top + y) * band + down)
        with self._code.when(*[row < height] if height % band else ()):
            yield row

    def _image(self, batch: Expr, first: Expr, columns: int) -> Reader:
        values, code, window, x, mixing = self._values, self._code, self._window, self._node.args[0], self._matrices[0]
        count, width, (top, left) = len(mixing), window.reach(1, columns), window.before
        sources, extents = inside(left, 1, x.shape[3], width), (self._inputs, window.plane[0] * count, width)
        by_channels = self._schedule.lanes == "channels" and values.group.reads_channels_last(x)
        order = (1, 2, 0) if by_channels else (0, 1, 2)
        image = code.scratch([extents[axis] for axis in order])

        @contextmanager
        def places(count: int) -> Iterator[tuple[Expr, Expr]]:
            outer, inner = (count, self._inputs) if by_channels else (self._inputs, count)
            with code.loop(outer) as a, code.along(inner) as b:
                yield (b, a) if by_channels else (a, b)

        def at(*index: Expr) -> list[Expr]:
            return [index[axis] for axis in order]

        for margin in (range(min(left, width)), range(sources.stop + left, width)):
            if margin:
                with code.loop(extents[1]) as row, places(len(margin)) as (channel, column):
                    code.store(image, at(channel, row, margin.start + column), number(0))
        if sources:
            with code.loop(window.plane[0]) as band:
                wanted = [(self._top + band) * self._schedule.band + down - top for down in range(count)]
                wanted = [tirx.const(each, "int32") if isinstance(each, int) else each for each in wanted]
                rows = [code.let(tirx.max(tirx.min(each, x.shape[2] - 1), 0)) for each in wanted]
                with places(len(sources)) as (channel, column):
                    found = [values.read(x, [batch, first + channel, row, sources.start + column]) for row in rows]
                    terms = [code.let(tirx.Select(tirx.EQ(*y), v, number(0))) for *y, v in zip(rows, wanted, found)]
                    for part, factors in enumerate(mixing):
                        place = at(channel, band * count + part, sources.start + column + left)
                        code.store(image, place, _mixed(factors, terms))
        return lambda word, row, column, offset: tirx.BufferLoad(image, at(word, row, column + offset))

    def write(self) -> None:
        code, schedule, window = self._code, self._schedule, self._window
        bands, width = blocks(window.plane[0], schedule.band), window.plane[1]
        strip = min(schedule.strip or bands, bands)
        self._window = replace(
            window, plane=(strip, width), kernel=(1, window.kernel[1]), strides=(len(self._matrices[0]), 1)
        )
        counts, by_channels = (self._node.shape[0], self._groups, blocks(bands, strip)), schedule.lanes == "channels"
        with code.loop(int(np.prod(counts)), schedule.parallel) as flat:
            batch, group, part = (code.let(each) for each in unravel(flat, counts))
            self._top = code.let(block_start(part, strip, bands))
            read = self._image(batch, group * self._inputs, width if by_channels else max(width, code.lanes))
            tiles = self._channel_lanes if by_channels else self._pixel_lanes
            tiles(read, batch, group, schedule.parallel and max(counts) == 1)
