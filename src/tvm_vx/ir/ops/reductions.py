"""Reductions, which keep their axes, and softmax."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from tvm import relax

from tvm_vx.formats import Array, Shape
from tvm_vx.ir.ops.base import Expr, Operator
from tvm_vx.ir.ops.movement import AlongAxis


@dataclass(frozen=True)
class Reduction(Operator):
    """NumPy and Relax each have a function of the operator's name."""

    axes: Sequence[int]

    @property
    def _axis_argument(self) -> int | Sequence[int]:
        return self.axes

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return tuple(1 if axis in self.axes else extent for axis, extent in enumerate(shapes[0]))

    def evaluate(self, values: Sequence[Array]) -> Array:
        return np.asarray(getattr(np, self.op)(values[0], self._axis_argument, keepdims=True))

    def before_transpose(self, axes: Sequence[int]) -> Self:
        return replace(self, axes=sorted(axes[axis] for axis in self.axes))

    def to_relax(self, args: Sequence[Expr]) -> Expr:
        return getattr(relax.op, self.relax_name)(args[0], self._axis_argument, keepdims=True)


class ReduceMax(Reduction, op="max", relax="max"):
    pass


class ReduceMean(Reduction, op="mean", relax="mean"):
    pass


class ReduceMin(Reduction, op="min", relax="min"):
    pass


class ReduceProd(Reduction, op="prod", relax="prod"):
    pass


class ReduceSum(Reduction, op="sum", relax="sum"):
    pass


class ArgExtreme(Reduction):
    """The first position of the extreme, along one axis."""

    stepped = True

    @property
    def _axis_argument(self) -> int:
        return self.axes[0]

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return "int64"


class ArgMax(ArgExtreme, op="argmax", relax="argmax"):
    pass


class ArgMin(ArgExtreme, op="argmin", relax="argmin"):
    pass


class Softmax(AlongAxis, op="softmax", relax="nn.softmax"):
    folds = False

    def evaluate(self, values: Sequence[Array]) -> Array:
        powers = np.exp(values[0] - values[0].max(self.axis, keepdims=True))
        return np.asarray(powers / powers.sum(self.axis, keepdims=True))
