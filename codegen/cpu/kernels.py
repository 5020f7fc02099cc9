"""A TIR function for a group of nodes."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from tvm_vx.codegen.cpu import formulas, selection
from tvm_vx.codegen.cpu.formulas import number
from tvm_vx.codegen.cpu.fusion import Group, Layout
from tvm_vx.codegen.cpu.loops import Expr, block_start, blocks
from tvm_vx.codegen.cpu.products import Product
from tvm_vx.codegen.cpu.schedules import Schedule
from tvm_vx.codegen.cpu.sums import Integers
from tvm_vx.codegen.cpu.values import Operand, Values
from tvm_vx.codegen.cpu.winograd import Banded
from tvm_vx.formats import Shape
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node

_Fold = tuple[Callable[[Expr, Expr], Expr], Callable[[str], Expr]]
_FOLDS: dict[type[ops.Operator], _Fold] = {
    ops.ReduceMax: (tirx.Max, formulas.lowest),
    ops.ReduceMean: (operator.add, lambda dtype: number(0, dtype)),
    ops.ReduceMin: (tirx.Min, formulas.highest),
    ops.ReduceProd: (operator.mul, lambda dtype: number(1, dtype)),
    ops.ReduceSum: (operator.add, lambda dtype: number(0, dtype)),
}
_MATMUL_TILE = 4, 2


@dataclass(frozen=True)
class Kernel:
    function: Any
    """Takes the operands, then the output."""
    operands: Sequence[Operand]


def _with(index: Sequence[Expr], axis: int, at: Expr) -> list[Expr]:
    return [at if each == axis else old for each, old in enumerate(index)]


@contextmanager
def _elements(values: Values, shape: Shape, parallel: bool) -> Iterator[list[Expr]]:
    code, order = values.code, Layout(values.group.lanes == "channels").ordered(range(len(shape)))
    extents = [shape[axis] for axis in order]
    inner = max((at for at, extent in enumerate(extents) if extent > 1), default=-1)
    with code.grid(_with(extents, inner, 1), parallel) as index, code.along(extents[inner] if shape else 1) as at:
        yield [_with(index, inner, at)[order.index(axis)] for axis in range(len(shape))]


def _fold(
    values: Values,
    kind: type[ops.Operator],
    x: Node,
    index: Sequence[Expr],
    axes: Sequence[int],
    term: Callable[[Sequence[Expr]], Expr] | None = None,
) -> Expr:
    """One result of a reduction, a vector at a time along the last of `axes`. `term` stands in for the elements."""
    code, (combine, start), extent = values.code, _FOLDS[kind], x.shape[axes[-1]]
    width = code.lanes if extent >= code.lanes else 1
    partial = code.scratch([width], x.dtype)
    with code.vector(width) as lane:
        code.store(partial, [lane], start(x.dtype))

    def take_in(lane: Expr, place: Sequence[Expr]) -> None:
        code.store(
            partial, [lane], combine(tirx.BufferLoad(partial, [lane]), term(place) if term else values.read(x, place))
        )

    with code.grid([x.shape[axis] for axis in axes[:-1]]) as outer:
        for axis, at in zip(axes, outer):
            index = _with(index, axis, at)
        with code.loop(extent // width) as block, code.vector(width) as lane:
            take_in(lane, _with(index, axes[-1], block * width + lane))
        if rest := extent % width:
            with code.loop(rest) as at:
                take_in(at, _with(index, axes[-1], extent - rest + at))
    total = tirx.BufferLoad(partial, [0])
    for lane in range(1, width):
        total = combine(total, tirx.BufferLoad(partial, [lane]))
    return code.let(total)


def _write_total(values: Values, node: Node, index: Sequence[Expr], total: Expr) -> None:
    count = number(node.args[0].size // node.size, node.args[0].dtype)
    values.write(index, formulas.KernelMath(values.code).divide(total, count) if node.is_a(ops.ReduceMean) else total)


def _reduce_by_channels(values: Values, node: Node, parallel: bool) -> None:
    code, (x,), (combine, start) = values.code, node.args, _FOLDS[type(node.operator)]
    axes, channels = node.as_(ops.Reduction).axes, node.shape[1]
    width = min(4 * code.lanes, 1 << (channels.bit_length() - 1))
    with code.grid(_with(node.shape, 1, blocks(channels, width)), parallel) as index:
        first, totals = code.let(block_start(index[1], width, channels)), code.scratch([width], x.dtype)
        with code.along(width) as at:
            code.store(totals, [at], start(x.dtype))
        with code.grid([x.shape[axis] for axis in axes]) as inner, code.along(width) as at:
            place = (dict(enumerate(index)) | dict(zip(axes, inner)) | {1: first + at}).values()
            code.store(totals, [at], combine(tirx.BufferLoad(totals, [at]), values.read(x, list(place))))
        with code.along(width) as at:
            _write_total(values, node, _with(index, 1, first + at), tirx.BufferLoad(totals, [at]))


def _reduce(values: Values, node: Node, parallel: bool) -> None:
    if values.group.lanes == "channels":
        return _reduce_by_channels(values, node, parallel)
    with values.code.grid(node.shape, parallel) as index:
        total = _fold(values, type(node.operator), node.args[0], index, node.as_(ops.Reduction).axes)
        _write_total(values, node, index, total)


def _arg_extreme(values: Values, node: Node, parallel: bool) -> None:
    code, (x,), (axis,) = values.code, node.args, node.as_(ops.Reduction).axes
    with code.grid(node.shape, parallel) as index:
        best, where = code.scratch([1], x.dtype), code.scratch([1], "int32")
        code.store(best, [0], values.read(x, index))
        code.store(where, [0], number(0, "int32"))
        with code.loop(x.shape[axis]) as at:
            value, peak = values.read(x, _with(index, axis, at)), tirx.BufferLoad(best, [0])
            better = code.let(value > peak if node.is_a(ops.ArgMax) else value < peak)
            code.store(where, [0], tirx.Select(better, at, tirx.BufferLoad(where, [0])))
            code.store(best, [0], tirx.Select(better, value, peak))
        values.write(index, tirx.Cast("int64", tirx.BufferLoad(where, [0])))


def _softmax(values: Values, node: Node, parallel: bool) -> None:
    code, (x,), axis = values.code, node.args, node.as_(ops.AlongAxis).axis
    with code.grid(_with(node.shape, axis, 1), parallel) as index:
        peak = _fold(values, ops.ReduceMax, x, index, [axis])
        extent, powers = node.shape[axis], code.scratch([node.shape[axis]])
        with code.along(extent) as at:
            code.store(powers, [at], formulas.exp(code, code.let(values.read(x, _with(index, axis, at)) - peak)))
        total = _fold(values, ops.ReduceSum, x, index, [axis], lambda place: tirx.BufferLoad(powers, [place[axis]]))
        with code.along(extent) as at:
            values.write(_with(index, axis, at), tirx.BufferLoad(powers, [at]) / total)


def _matmul(values: Values, node: Node, parallel: bool) -> None:
    code, (a, b), (batches, height, width) = values.code, node.args, node.shape
    lanes = min(code.lanes, 1 << (width.bit_length() - 1))
    rows, vectors = min(height, _MATMUL_TILE[0]), min(width // lanes, _MATMUL_TILE[1])
    counts = batches, blocks(height, rows), blocks(width, vectors * lanes)
    with code.grid(counts, parallel) as (batch, down, across):
        top, left = code.let(block_start(down, rows, height)), code.let(block_start(across, vectors * lanes, width))
        sums, done = (code.scratch([rows, vectors * lanes], node.dtype) for _ in range(2))
        tile = [(row, at * lanes) for row, at in np.ndindex(rows, vectors)]
        with code.vector(lanes) as lane:
            for row, at in tile:
                code.store(sums, [row, at + lane], number(0, node.dtype))
        with code.loop(a.shape[2]) as depth:
            factors = [values.read(a, [batch, top + row, depth]) for row in range(rows)]
            with code.vector(lanes) as lane:
                met = {at: values.read(b, [batch, depth, left + at + lane]) for _, at in tile[:vectors]}
                for row, at in tile:
                    code.store(sums, [row, at + lane], met[at] * factors[row] + tirx.BufferLoad(sums, [row, at + lane]))
        with code.vector(lanes) as lane:  # Only a tile with constant indices stays in registers.
            for row, at in tile:
                code.store(done, [row, at + lane], tirx.BufferLoad(sums, [row, at + lane]))
        with code.loop(rows) as row, code.along(vectors * lanes) as at:
            values.write([batch, top + row, left + at], tirx.BufferLoad(done, [row, at]))


def _resize(values: Values, node: Node, parallel: bool) -> None:
    code, (x,), let = values.code, node.args, values.code.let

    def neighbours(at: Expr, axis: int) -> tuple[Expr, Expr, Expr]:
        step, shift = node.as_(ops.Resize2d).sampling(has := x.shape[axis], node.shape[axis])
        real = tirx.Cast("float32", at) if not isinstance(at, int) else number(at)
        position = let(formulas.clip(let(real * number(step) + number(shift)), 0, has - 1))
        low = let(tirx.Cast("int32", position))
        return low, let(tirx.min(low + 1, has - 1)), let(position - tirx.Cast("float32", low))

    if values.group.lanes == "channels":
        with code.grid(_with(node.shape, 1, 1), parallel) as (batch, _, row, column):
            (*ys, down), (*xs, across) = neighbours(row, 2), neighbours(column, 3)
            with code.along(node.shape[1]) as channel:
                corners = [[values.read(x, [batch, channel, y, side]) for side in xs] for y in ys]
                upper, lower = (let(left + (right - left) * across) for left, right in corners)
                values.write([batch, channel, row, column], upper + (lower - upper) * down)
        return
    # Each source row is stretched once, and the rows are then blended a vector at a time.
    with code.grid(node.shape[:2], parallel) as plane:
        wide = code.scratch([x.shape[2], node.shape[3]])
        with code.loop(x.shape[2]) as row, code.along(node.shape[3]) as column:
            *sides, across = neighbours(column, 3)
            left, right = (values.read(x, [*plane, row, side]) for side in sides)
            code.store(wide, [row, column], left + (right - left) * across)
        with code.loop(node.shape[2]) as row:
            *sides, down = neighbours(row, 2)
            with code.along(node.shape[3]) as column:
                upper, lower = (tirx.BufferLoad(wide, [side, column]) for side in sides)
                values.write([*plane, row, column], upper + (lower - upper) * down)


def _concat(values: Values, node: Node, parallel: bool) -> None:
    start, axis = 0, node.as_(ops.AlongAxis).axis
    for part in node.args:
        with _elements(values, part.shape, parallel) as index:
            value = values.rounded(node, values.read(part, index))
            values.store(_with(index, axis, index[axis] + start), value)
        start += part.shape[axis]


_LOOPS: dict[type[ops.Operator], Callable[[Values, Node, bool], None]] = {
    ops.ArgMax: _arg_extreme,
    ops.ArgMin: _arg_extreme,
    ops.Matmul: _matmul,
    ops.Resize2d: _resize,
    ops.Softmax: _softmax,
    ops.Suppress: selection.suppress,
    ops.TruePlaces: selection.true_places,
}


def make_kernel(group: Group, schedule: Schedule, lanes: int, integers: Integers | None = None) -> Kernel:
    values, anchor = Values(group, lanes), group.anchor
    if anchor is not None and anchor.is_a(ops.Weighted, ops.Pool):
        (Banded if schedule.band > 1 and not integers else Product)(values, anchor, schedule, integers).write()
    elif anchor is not None:
        _LOOPS.get(type(anchor.operator), _reduce)(values, anchor, schedule.parallel)
    elif group.root.is_a(ops.Concat):
        _concat(values, group.root, schedule.parallel)
    else:
        with _elements(values, group.root.shape, schedule.parallel) as index:
            values.write(index)
    return Kernel(*values.finish())
