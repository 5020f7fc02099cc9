"""Operators that move data and compute nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from tvm import relax

from tvm_vx.formats import Array, Shape
from tvm_vx.ir.ops.base import Expr, Operator, common_dtype, require


def _untransposed(per_axis: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [per_axis[axes.index(axis)] for axis in range(len(axes))]


@dataclass(frozen=True)
class AlongAxis(Operator):
    axis: int

    def before_transpose(self, axes: Sequence[int]) -> Self:
        return replace(self, axis=axes[self.axis])


class Movement(Operator):
    @property
    def copies_values(self) -> bool:
        return True


class Rearrangement(Movement):
    """Keeps every element, once."""


@dataclass(frozen=True)
class Reshape(Rearrangement, op="reshape", relax="reshape"):
    shape: Sequence[int]

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        (x,) = shapes
        require(math.prod(self.shape) == math.prod(x), f"cannot reshape {list(x)} to {list(self.shape)}")
        return tuple(self.shape)

    def evaluate(self, values: Sequence[Array]) -> Array:
        return values[0].reshape(self.shape)


@dataclass(frozen=True)
class Transpose(Rearrangement, op="transpose", relax="permute_dims"):
    axes: Sequence[int]

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        (x,) = shapes
        require(sorted(self.axes) == [*range(len(x))], f"{self.axes} does not permute {len(x)} axes")
        return tuple(x[axis] for axis in self.axes)

    def evaluate(self, values: Sequence[Array]) -> Array:
        return values[0].transpose(self.axes)

    @property
    def inverse(self) -> list[int]:
        return _untransposed(range(len(self.axes)), self.axes)


@dataclass(frozen=True)
class Slice(Movement, op="slice", relax="strided_slice"):
    """Each attribute has an entry for every axis, and strides are positive."""

    begin: Sequence[int]
    end: Sequence[int]
    strides: Sequence[int]

    @property
    def ranges(self) -> list[range]:
        return [*map(range, self.begin, self.end, self.strides)]

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return tuple(map(len, self.ranges))

    def evaluate(self, values: Sequence[Array]) -> Array:
        return np.asarray(values[0][tuple(map(slice, self.begin, self.end, self.strides))])

    def before_transpose(self, axes: Sequence[int]) -> Self:
        return type(self)(*(_untransposed(each, axes) for each in (self.begin, self.end, self.strides)))

    def to_relax(self, args: Sequence[Expr]) -> Expr:
        return relax.op.strided_slice(args[0], [*range(len(self.begin))], self.begin, self.end, self.strides)


class Concat(Movement, AlongAxis, op="concat", relax="concat"):
    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        x, axis = shapes[0], self.axis
        for other in shapes:
            fits = len(other) == len(x) and other[:axis] + other[axis + 1 :] == x[:axis] + x[axis + 1 :]
            require(fits, f"cannot join {list(x)} and {list(other)} along axis {axis}")
        return *x[:axis], sum(shape[axis] for shape in shapes), *x[axis + 1 :]

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return common_dtype(*dtypes)

    def evaluate(self, values: Sequence[Array]) -> Array:
        return np.concatenate(values, self.axis)

    def to_relax(self, args: Sequence[Expr]) -> Expr:
        return relax.op.concat(list(args), self.axis)


class Flip(Movement, AlongAxis, op="flip", relax="flip"):
    def evaluate(self, values: Sequence[Array]) -> Array:
        return np.flip(values[0], self.axis)


class Take(Movement, AlongAxis, op="take", relax="take"):
    """The second operand holds the indices, which wrap around."""

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        x, indices = shapes
        return *x[: self.axis], *indices, *x[self.axis + 1 :]

    def evaluate(self, values: Sequence[Array]) -> Array:
        return np.asarray(np.take(values[0], values[1], self.axis, mode="wrap"))

    def to_relax(self, args: Sequence[Expr]) -> Expr:
        return relax.op.take(*args, self.axis, mode="wrap")


@dataclass(frozen=True)
class Tile(Movement, op="tile", relax="tile"):
    repeats: Sequence[int]

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return tuple(extent * count for extent, count in zip(shapes[0], self.repeats, strict=True))

    def evaluate(self, values: Sequence[Array]) -> Array:
        return np.tile(values[0], self.repeats)

    def before_transpose(self, axes: Sequence[int]) -> Self:
        return replace(self, repeats=_untransposed(self.repeats, axes))


@dataclass(frozen=True)
class Pad(Movement, op="pad", relax="nn.pad"):
    before: Sequence[int]
    after: Sequence[int]
    fill: float = 0.0

    @property
    def copies_values(self) -> bool:
        return not self.fill

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return tuple(map(sum, zip(shapes[0], self.before, self.after, strict=True)))

    def evaluate(self, values: Sequence[Array]) -> Array:
        return np.pad(values[0], list(zip(self.before, self.after)), constant_values=self.fill)

    def before_transpose(self, axes: Sequence[int]) -> Self:
        return replace(self, before=_untransposed(self.before, axes), after=_untransposed(self.after, axes))

    def to_relax(self, args: Sequence[Expr]) -> Expr:
        widths = [amount for pair in zip(self.before, self.after) for amount in pair]
        return relax.op.nn.pad(args[0], widths, "constant", float(self.fill))
