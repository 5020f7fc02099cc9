"""Making nodes: shapes are inferred, constants are folded, and no-ops are left out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from tvm_vx import limits
from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.formats import Array, Format, Shape
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node, Origin

Operand = Node | Array | float
PadMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


def parameter(name: str, shape: Shape, dtype: str) -> Node:
    return Node(ops.Input(name), (), tuple(shape), dtype, Origin(name, "Input"))


def const(value: Any, number_format: Format | None = None, dtype: str | None = None) -> Node:
    """A constant whose values already lie on the grid of `number_format`. Reals are float32 unless told."""
    array = np.asarray(value, dtype)
    if array.dtype == np.float64 and dtype is None:
        with np.errstate(over="ignore"):
            array = array.astype(np.float32)
    return Node(ops.Constant(), (), array.shape, array.dtype.name, format=number_format, data=array)


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} is out of range for {rank} axes")
    return int(axis) % rank


def _moved_format(node: Node) -> Format | None:
    """The format of a constant after a move, with a per-channel axis following its data."""
    move, args, shape, number_format = node.operator, node.args, node.shape, node.args[0].format
    if isinstance(move, ops.Concat) and any(arg.format != number_format for arg in args):
        return _joined_format(args) if move.axis == 0 else None
    if number_format is None or number_format.axis is None:
        return number_format
    axis, before = number_format.axis, args[0].shape
    match move:
        case ops.Transpose():
            return replace(number_format, axis=move.axes.index(axis))
        case ops.Reshape():
            leading = math.prod(before[:axis])
            found = [a for a in range(len(shape)) if (math.prod(shape[:a]), shape[a]) == (leading, before[axis])]
            return replace(number_format, axis=found[0]) if found else None
        case ops.Slice():
            kept = slice(move.begin[axis], move.end[axis], move.strides[axis])
            return Format.of(number_format.dtype, number_format.scales[kept], number_format.zero_points[kept], axis)
        case ops.Concat(axis=0) if axis == 0:
            return _joined_format(args)
        case ops.AlongAxis() if move.axis == axis:
            return None
    return number_format if len(shape) == len(before) and shape[axis] == before[axis] else None


def _joined_format(parts: Sequence[Node]) -> Format | None:
    formats = [part.format for part in parts if part.format and part.format.axis in (None, 0)]
    if len(formats) < len(parts) or len({each.dtype for each in formats}) > 1:
        return None
    pairs = [np.broadcast_to([f.scales, f.zero_points], (2, part.shape[0])) for f, part in zip(formats, parts)]
    scales, zero_points = np.concatenate(pairs, axis=1)
    return Format.of(formats[0].dtype, scales, zero_points, 0)


def _of_nothing(kind: type[ops.Reduction], x: Node) -> tuple[float, str]:
    """The value that a reduction of no elements has, and its type."""
    low, high = (-math.inf, math.inf) if x.is_real else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    neutral = {ops.ReduceSum: 0, ops.ReduceProd: 1, ops.ReduceMax: low, ops.ReduceMin: high}
    if kind not in neutral:
        raise UnsupportedError("it reduces an empty tensor, which has no such value")
    return neutral[kind], x.dtype


@dataclass(frozen=True)
class Builder:
    origin: Origin = field(default_factory=Origin)

    def role(self, role: str) -> "Builder":
        return Builder(replace(self.origin, role=role))

    def op(self, operator: ops.Operator, *operands: Operand) -> Node:
        args = self._operands(operator, operands)
        shape = operator.result_shape([arg.shape for arg in args])
        dtype = operator.result_dtype([arg.dtype for arg in args])
        limits.check_shape(shape, "its result")
        if 0 in shape:
            return const(np.zeros(shape, dtype))
        decoded = operator.format if isinstance(operator, ops.Dequantize) else None
        node = Node(operator, args, shape, dtype, self.origin, decoded)
        if operator.folds and all(arg.is_const for arg in args):
            with np.errstate(all="ignore"):
                value = operator.evaluate([arg.value for arg in args]).astype(dtype, copy=False)
            return const(value, _moved_format(node) if node.copies_values else decoded, dtype)
        if node.copies_values:
            formats = {arg.format for arg in node.data_args}
            if len(formats) == 1 and (shared := formats.pop()) and shared.axis is None:
                return replace(node, format=shared)
        return node

    def _operands(self, operator: ops.Operator, operands: Sequence[Operand]) -> tuple[Node, ...]:
        if not isinstance(operator, ops.Broadcasting):
            return tuple(item if isinstance(item, Node) else const(item) for item in operands)
        conditions = int(isinstance(operator, ops.Where))
        dtype = next((item.dtype for item in operands[conditions:] if isinstance(item, Node)), None)
        args = [
            item if isinstance(item, Node) else const(item, dtype="bool" if at < conditions else dtype)
            for at, item in enumerate(operands)
        ]
        rank = max(arg.rank for arg in args)
        return tuple(self.reshape(arg, (1,) * (rank - arg.rank) + arg.shape) for arg in args)

    def like(self, node: Node, *operands: Operand, operator: ops.Operator | None = None) -> Node:
        """`node`'s format, and its operator unless another is given, on other operands."""
        return self.rounded(self.op(operator or node.operator, *operands), node.format, fresh=True)

    def rounded(self, x: Node, number_format: Format | None, fresh: bool = False) -> Node:
        """`x` in a format. A `fresh` node has no other user, so it can take the format itself."""
        if number_format is None or x.format == number_format:
            return x
        if x.is_const or (fresh and x.format is None and not x.is_a(ops.Input) and not x.copies_values):
            return x.with_format(number_format)
        return self.op(ops.Convert(), x).with_format(number_format)

    def add(self, a: Operand, b: Operand) -> Node:
        return self.op(ops.Add(), a, b)

    def subtract(self, a: Operand, b: Operand) -> Node:
        return self.op(ops.Subtract(), a, b)

    def multiply(self, a: Operand, b: Operand) -> Node:
        return self.op(ops.Multiply(), a, b)

    def divide(self, a: Operand, b: Operand) -> Node:
        return self.op(ops.Divide(), a, b)

    def linear(self, x: Node, gain: float, offset: float = 0.0) -> Node:
        return x if (gain, offset) == (1, 0) else self.op(ops.Linear(gain=float(gain), offset=float(offset)), x)

    def clip(self, x: Node, low: float, high: float) -> Node:
        if not x.is_real:
            x = self.op(ops.Maximum(), x, low) if low > -math.inf else x
            return self.op(ops.Minimum(), x, high) if high < math.inf else x
        if (low, high) == (0, math.inf):
            return self.op(ops.Relu(), x)
        return self.op(ops.Clip(low=float(min(low, high)), high=float(high)), x)

    def astype(self, x: Node, dtype: str) -> Node:
        return x if x.dtype == dtype else self.op(ops.Cast(dtype), x)

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        sizes = [int(extent) for extent in shape]
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
            sizes[sizes.index(-1)] = x.size // known
        return x if tuple(sizes) == x.shape else self.op(ops.Reshape(sizes), x)

    def unsqueeze(self, x: Node, axis: int) -> Node:
        axis = normal_axis(axis, x.rank + 1)
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def squeeze(self, x: Node, axes: Sequence[int]) -> Node:
        dropped = {normal_axis(axis, x.rank) for axis in axes}
        return self.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])

    def transpose(self, x: Node, axes: Sequence[int]) -> Node:
        return x if list(axes) == [*range(x.rank)] else self.op(ops.Transpose(axes), x)

    def move_axis(self, x: Node, source: int, destination: int) -> Node:
        axes = [*range(x.rank)]
        axes.insert(normal_axis(destination, x.rank), axes.pop(normal_axis(source, x.rank)))
        return self.transpose(x, axes)

    def index(self, x: Node, ranges: Sequence[range]) -> Node:
        """The elements at these in-range positions of each axis."""
        forward = [each if each.step > 0 else each[::-1] for each in ranges]
        if any(len(each) != extent for each, extent in zip(forward, x.shape)):
            x = self.op(
                ops.Slice(
                    begin=[each[0] if each else 0 for each in forward],
                    end=[each[-1] + 1 if each else 0 for each in forward],
                    strides=[each.step if len(each) > 1 else 1 for each in forward],
                ),
                x,
            )
        for axis, each in enumerate(ranges):
            if each.step < 0 and len(each) > 1:
                x = self.op(ops.Flip(axis), x)
        return x

    def slice(self, x: Node, axis: int, begin: int | None, end: int | None, stride: int = 1) -> Node:
        ranges = [range(extent) for extent in x.shape]
        ranges[axis] = ranges[normal_axis(axis, x.rank)][begin:end:stride]
        return self.index(x, ranges)

    def split(self, x: Node, axis: int, lengths: int | Sequence[int]) -> list[Node]:
        extent = x.shape[normal_axis(axis, x.rank)]
        sizes = [extent // lengths] * lengths if isinstance(lengths, int) else [int(each) for each in lengths]
        if sum(sizes) != extent or min(sizes) < 0:
            raise InputError(f"parts of {sizes} do not add up to an axis of {extent}")
        ends = np.cumsum(sizes).tolist()
        return [self.slice(x, axis, end - size, end) for size, end in zip(sizes, ends)]

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        kept = [part for part in parts if part.size] or parts[:1]
        return kept[0] if len(kept) == 1 else self.op(ops.Concat(normal_axis(axis, kept[0].rank)), *kept)

    def stack(self, parts: Sequence[Node], axis: int = 0) -> Node:
        return self.concat([self.unsqueeze(part, axis) for part in parts], axis)

    def take(self, x: Node, indices: Node | Array, axis: int) -> Node:
        """Constant indices become slices where they can, which cost the NPU nothing."""
        axis = normal_axis(axis, x.rank)
        extent = x.shape[axis]
        if isinstance(indices, Node) and not indices.is_const:
            return self.op(ops.Take(axis), x, indices)
        wanted = np.asarray(indices.value if isinstance(indices, Node) else indices, np.int64)
        if wanted.size and not -extent <= wanted.min() <= wanted.max() < extent:
            raise InputError(f"the indices reach from {wanted.min()} to {wanted.max()} in an axis of {extent}")
        flat = wanted.ravel() % max(extent, 1)
        steps = set(np.diff(flat).tolist()) or {1}
        if flat.size and len(steps) == 1 and (step := steps.pop()) > 0:
            picked = self.slice(x, axis, int(flat[0]), int(flat[-1]) + 1, step)
        else:
            picked = self.op(ops.Take(axis), x, flat.astype(np.int32))
        return self.reshape(picked, (*x.shape[:axis], *wanted.shape, *x.shape[axis + 1 :]))

    def broadcast(self, x: Node, shape: Sequence[int]) -> Node:
        full = ops.broadcast_shape(x.shape, tuple(map(int, shape)))
        if 0 in full:
            return const(np.zeros(full, x.dtype))
        x = self.reshape(x, (1,) * (len(full) - x.rank) + x.shape)
        return x if x.shape == full else self.op(ops.Tile([a // b for a, b in zip(full, x.shape)]), x)

    def pad(
        self, x: Node, before: Sequence[int], after: Sequence[int], mode: PadMode = "constant", fill: float = 0.0
    ) -> Node:
        """Negative amounts crop. The modes are NumPy's."""
        limits.check_shape([size + max(a, 0) + max(b, 0) for size, a, b in zip(x.shape, before, after, strict=True)])
        sides = list(zip(x.shape, map(int, before), map(int, after)))
        x = self.index(x, [range(max(-a, 0), size - max(-b, 0)) for size, a, b in sides])
        # A crop that passes the far end takes the rest from the padding there.
        before = [max(a + min(size + b, 0), 0) for size, a, b in sides]
        after = [max(b + min(size + a, 0), 0) for size, a, b in sides]
        if mode == "constant":
            padded = any(before) or any(after)
            return self.op(ops.Pad(before, after, fill), x) if padded else x
        for axis, amounts in enumerate(zip(before, after)):
            if any(amounts):
                positions = np.pad(np.arange(x.shape[axis]), amounts, mode)
                x = self.take(x, positions, axis)
        return x

    def reduce(self, kind: type[ops.Reduction], x: Node, axes: Sequence[int], keep: bool = True) -> Node:
        wanted = sorted({normal_axis(axis, x.rank) for axis in axes})
        if x.size == 0:
            reduced = const(np.full([1 if at in wanted else n for at, n in enumerate(x.shape)], *_of_nothing(kind, x)))
            return reduced if keep else self.squeeze(reduced, wanted)
        moving = wanted if issubclass(kind, ops.ArgExtreme) else [axis for axis in wanted if x.shape[axis] > 1]
        result = self.op(kind(moving), x) if moving else x
        return result if keep else self.squeeze(result, wanted)

    def dense(self, x: Node, weights: Operand, bias: Operand | None = None) -> Node:
        """`x @ weights.T + bias` along the last axis."""
        weights = weights if isinstance(weights, Node) else const(weights)
        if not weights.is_const or not x.is_real:
            product = self.matmul(x, self.transpose(weights, (1, 0)))
            return product if bias is None else self.add(product, bias)
        if isinstance(bias, Node) and not bias.is_const:
            return self.add(self.dense(x, weights), bias)
        offsets = np.zeros(weights.shape[0], np.float32) if bias is None else bias
        rows = self.op(ops.Dense(), self.reshape(x, (-1, x.shape[-1])), weights, offsets)
        return self.reshape(rows, (*x.shape[:-1], weights.shape[0]))

    def matmul(self, a: Node, b: Node) -> Node:
        """NumPy's matmul. A constant matrix on either side makes it a dense layer."""
        if a.rank == 1:
            product = self.matmul(self.unsqueeze(a, 0), b)
            return self.squeeze(product, [-2 if b.rank > 1 else -1])
        if b.rank == 1:
            return self.squeeze(self.matmul(a, self.unsqueeze(b, 1)), [-1])
        shape = ops.Matmul().result_shape([a.shape, b.shape])
        if not a.size or not b.size:
            return const(np.zeros(shape, a.dtype))
        if a.is_real and b.is_const and b.size == math.prod(b.shape[-2:]):
            return self.reshape(self.dense(a, self.transpose(self.reshape(b, b.shape[-2:]), (1, 0))), shape)
        if a.is_real and a.is_const and a.size == math.prod(a.shape[-2:]):
            turned = self.dense(self.move_axis(b, -1, -2), self.reshape(a, a.shape[-2:]))
            return self.reshape(self.move_axis(turned, -1, -2), shape)
        a, b = (self.broadcast(x, (*shape[:-2], *x.shape[-2:])) for x in (a, b))
        return self.reshape(self.op(ops.Matmul(), *(self.reshape(x, (-1, *x.shape[-2:])) for x in (a, b))), shape)

    def normalize(self, x: Node, axes: Sequence[int], epsilon: float, centre: bool = True) -> Node:
        """Zero mean and unit variance over `axes`."""
        if centre:
            x = self.subtract(x, self.reduce(ops.ReduceMean, x, axes))
        variance = self.reduce(ops.ReduceMean, self.op(ops.Square(), x), axes)
        return self.divide(x, self.op(ops.Sqrt(), self.linear(variance, 1, epsilon)))
