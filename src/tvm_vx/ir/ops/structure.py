"""The nodes that hold a graph together and compute nothing themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm import relax

from tvm_vx.ir.ops.base import Expr, Operator, Several

if TYPE_CHECKING:
    from tvm_vx.ir.graph import Graph


@dataclass(frozen=True)
class Input(Operator, op="input"):
    name: str
    folds = False


@dataclass(frozen=True)
class Constant(Operator, op="const"):
    narrow: bool = False
    """The source model stores these integers in fewer than 8 bits."""
    folds = False


@dataclass(frozen=True)
class Item(Operator, op="item"):
    index: int
    folds = False

    def to_relax(self, args: Sequence[Expr]) -> Expr:
        return relax.TupleGetItem(args[0], self.index)


@dataclass(frozen=True)
class RegionCall(Several, op="call"):
    name: str
    graph: "Graph"


@dataclass(frozen=True)
class Opaque(Several, op="relax"):
    """A Relax call that passes carry along without understanding it. One that gives a tensor lists no results."""

    name: str
    call: Expr

    def to_relax(self, args: Sequence[Expr]) -> Expr:
        remaining = iter(args)

        def swap(arg: Expr) -> Expr:
            if isinstance(arg, relax.Tuple):
                return relax.Tuple([swap(field) for field in arg.fields])
            return next(remaining) if isinstance(arg.ty, relax.TensorType) else arg

        return relax.Call(self.call.op, [swap(arg) for arg in self.call.args], self.call.attrs, self.call.ty_args)
