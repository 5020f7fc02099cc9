"""A TIR function for a group of nodes."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tvm_vx.codegen.cpu import formulas, selection
from tvm_vx.codegen.cpu.formulas import number
from tvm_vx.codegen.cpu.fusion import Group
from tvm_vx.codegen.cpu.loops import Code, Expr
from tvm_vx.codegen.cpu.products import product
from tvm_vx.codegen.cpu.schedules import Schedule
from tvm_vx.codegen.cpu.sums import Integers
from tvm_vx.codegen.cpu.values import Operand, Values
from tvm_vx.formats import FP16, Shape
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


@dataclass(frozen=True)
class Kernel:
    function: Any
    """Takes the operands, then the output."""
    operands: Sequence[Operand]


def _inner_axis(shape: Shape) -> int:
    return max((axis for axis, extent in enumerate(shape) if extent > 1), default=-1)


def _with(index: Sequence[Expr], axis: int, at: Expr) -> list[Expr]:
    return [at if each == axis else old for each, old in enumerate(index)]


@contextmanager
def _elements(code: Code, shape: Shape, parallel: bool) -> Iterator[list[Expr]]:
    inner = _inner_axis(shape)
    with code.grid(_with(shape, inner, 1), parallel) as index, code.along(shape[inner] if shape else 1) as at:
        yield _with(index, inner, at)


def _fold(
    values: Values,
    kind: type[ops.Operator],
    x: Node,
    index: Sequence[Expr],
    axes: Sequence[int],
    term: Callable[[Expr], Expr] = lambda x: x,
) -> Expr:
    """One result of a reduction, a vector at a time along the last of `axes`."""
    code, (combine, start), extent = values.code, _FOLDS[kind], x.shape[axes[-1]]
    width = code.lanes if extent >= code.lanes else 1
    partial = code.scratch([width], x.dtype)
    with code.vector(width) as lane:
        code.store(partial, [lane], start(x.dtype))

    def take_in(lane: Expr, place: Sequence[Expr]) -> None:
        code.store(partial, [lane], combine(tirx.BufferLoad(partial, [lane]), term(values.read(x, place))))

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


def _reduce(values: Values, node: Node, parallel: bool) -> None:
    (x,) = node.args
    with values.code.grid(node.shape, parallel) as index:
        total = _fold(values, type(node.operator), x, index, node.as_(ops.Reduction).axes)
        count = number(x.size // node.size, x.dtype)
        values.write(
            index, formulas.KernelMath(values.code).divide(total, count) if node.is_a(ops.ReduceMean) else total
        )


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
        total = _fold(values, ops.ReduceSum, x, index, [axis], lambda value: formulas.exp(code, code.let(value - peak)))
        with code.along(node.shape[axis]) as at:
            place = _with(index, axis, at)
            values.write(place, formulas.exp(code, code.let(values.read(x, place) - peak)) / total)


def _matmul(values: Values, node: Node, parallel: bool) -> None:
    code, (a, b), columns = values.code, node.args, node.shape[2]
    with code.grid(node.shape[:2], parallel) as (batch, row):
        sums = [code.scratch([columns], node.dtype) for _ in range(2)]
        with code.along(columns) as column:
            code.store(sums[0], [column], number(0, node.dtype))

        # Two buffers take turns, because overlapping vectors must not add to a sum twice.
        def take_in(depth: Expr, source: int) -> None:
            factor = values.read(a, [batch, row, depth])
            with code.along(columns) as column:
                total = factor * values.read(b, [batch, depth, column]) + tirx.BufferLoad(sums[source], [column])
                code.store(sums[1 - source], [column], total)

        pairs, odd = divmod(a.shape[2], 2)
        if pairs:
            with code.loop(pairs) as pair:
                take_in(2 * pair, 0)
                take_in(2 * pair + 1, 1)
        if odd:
            take_in(2 * pairs, 0)
        with code.along(columns) as column:
            values.write([batch, row, column], tirx.BufferLoad(sums[odd], [column]))


def _resize(values: Values, node: Node, parallel: bool) -> None:
    """Each source row is stretched once, and the rows are then blended a vector at a time."""
    code, (x,), let = values.code, node.args, values.code.let

    def neighbours(at: Expr, axis: int) -> tuple[Expr, Expr, Expr]:
        step, shift = node.as_(ops.Resize2d).sampling(has := x.shape[axis], node.shape[axis])
        real = tirx.Cast("float32", at) if not isinstance(at, int) else number(at)
        position = let(formulas.clip(let(real * number(step) + number(shift)), 0, has - 1))
        low = let(tirx.Cast("int32", position))
        return low, let(tirx.min(low + 1, has - 1)), let(position - tirx.Cast("float32", low))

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
        with _elements(values.code, part.shape, parallel) as index:
            value = values.rounded(node, values.read(part, index))
            values.code.store(values.output, _with(index, axis, index[axis] + start), value)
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
        product(values, anchor, schedule, integers)
    elif anchor is not None:
        _LOOPS.get(type(anchor.operator), _reduce)(values, anchor, schedule.parallel)
    elif group.root.is_a(ops.Concat):
        _concat(values, group.root, schedule.parallel)
    else:
        with _elements(values.code, group.root.shape, schedule.parallel) as index:
            values.write(index)
    return Kernel(*values.finish())


def rounding_kernel(lanes: int, half: bool) -> Any:
    """Rounds a flat tensor, whose length is a multiple of the lanes, to fp16 or by (scale, low, high)."""
    code, count = Code(lanes), tirx.Var("count", "int32")
    source, result = (tirx.decl_buffer((count, lanes), "float32", name) for name in ("source", "result"))
    grid = tirx.decl_buffer((3,), "float32", "grid")
    scale, low, high = (code.let(tirx.BufferLoad(grid, [at])) for at in range(3))
    with code.loop(count) as block, code.vector(lanes) as lane:
        x = code.let(tirx.BufferLoad(source, [block, lane]))
        value = (
            formulas.flushed(code.let(formulas.rounded(x, FP16)))
            if half
            else formulas.steps(x, scale, low, high) * scale
        )
        code.store(result, [block, lane], value)
    return code.function([source, grid, result]).without_attr("tirx.noalias")
