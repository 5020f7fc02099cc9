"""What defines an operator: its attributes, its shape rule, its arithmetic and its form in Relax."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, ClassVar, Self

import numpy as np
import tvm
from tvm import relax

from tvm_vx.errors import InputError
from tvm_vx.formats import Array, Shape

Expr = Any
Result = tuple[Shape, str]
"""A shape and a dtype."""
OPERATORS: dict[str, type["Operator"]] = {}
OWN_NAMESPACE = "vx."
"""Starts the Relax name of an operator that stock Relax lacks."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise InputError(f"the shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast") from None


def common_dtype(*dtypes: str) -> str:
    require(len(set(dtypes)) == 1, f"its operands have different types: {' and '.join(sorted(set(dtypes)))}")
    return dtypes[0]


def _plain(value: Any) -> Any:
    if type(value) is int:
        return value
    if isinstance(value, (list, tuple, range, np.ndarray)):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


@dataclass(frozen=True)
class Operator:
    """A subclass's fields are its attributes. `op` names it in plans, and `relax` is its name under `relax.`."""

    op: ClassVar[str]
    relax_name: ClassVar[str] = ""
    folds: ClassVar[bool] = True
    """Whether it is computed at compile time when every operand is constant."""
    stepped: ClassVar[bool] = False
    """Whether its result can jump when an operand moves by the least amount."""

    def __init_subclass__(cls, op: str = "", relax: str = "") -> None:
        if op:
            cls.op, cls.relax_name, OPERATORS[op] = op, relax, cls

    def __post_init__(self) -> None:
        # Equal attributes have to hash and print alike, whatever kind of sequence or number they came as.
        vars(self).update({name: _plain(value) for name, value in vars(self).items()})

    @property
    def attributes(self) -> dict[str, Any]:
        return dict(vars(self))

    @property
    def copies_values(self) -> bool:
        """Whether every result is one of the operands' values or zero, so that it needs no new rounding."""
        return False

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0]

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return dtypes[0]

    def products(self, shapes: Sequence[Shape], result: Shape) -> int:
        """How many multiply-accumulates it takes."""
        return 0

    def evaluate(self, values: Sequence[Array]) -> Array:
        raise NotImplementedError(f"{self.op} has no arithmetic of its own")

    def before_transpose(self, axes: Sequence[int]) -> Self | None:
        """The same operator in the layout that a transpose by `axes` starts from, unless it needs its own."""
        return None

    def to_relax(self, args: Sequence[Expr]) -> Expr:
        if self.relax_name.startswith(OWN_NAMESPACE):
            return relax.Call(tvm.ir.Op.get(f"relax.{self.relax_name}"), args, {"json": json.dumps(self.to_json())})
        return attrgetter(self.relax_name)(relax.op)(*args, **self.attributes)

    def in_stock_relax(self, args: Sequence[Expr]) -> Expr:
        """For an operator that stock Relax lacks, the same value from those that it has."""
        raise NotImplementedError(f"Relax has {self.op} itself")

    def to_json(self) -> dict[str, Any]:
        return self.attributes

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return cls(**content)


@dataclass(frozen=True)
class Several(Operator):
    """Its node is a tuple, of which an `Item` reads each result."""

    results: Sequence[Result]
    folds = False

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return ()

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return "tuple"
