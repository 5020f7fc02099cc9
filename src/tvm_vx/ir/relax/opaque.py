"""Nodes with several results, and Relax calls that passes carry along without understanding them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
from tvm import relax

from tvm_vx import limits
from tvm_vx.errors import UnsupportedError, first_line
from tvm_vx.formats import Shape
from tvm_vx.ir.graph import Node, Origin

Result = tuple[Shape, str]


def tuple_node(op: str, args: Sequence[Node], results: Sequence[Result], origin: Origin, **attrs: Any) -> Node:
    return Node(op, tuple(args), {**attrs, "results": tuple(results)}, (), "tuple", origin)


def items(node: Node) -> list[Node]:
    """Each result of a node."""
    if node.dtype != "tuple":
        return [node]
    return [
        Node("item", (node,), {"index": at}, shape, dtype, node.origin)
        for at, (shape, dtype) in enumerate(node["results"])
    ]


def relax_type(node: Node) -> Any:
    if node.dtype == "tuple":
        return relax.TupleType([relax.TensorType(*result) for result in node["results"]])
    return relax.TensorType(node.shape, node.dtype)


def static_result(tensor_type: Any, what: str) -> Result:
    extents = getattr(getattr(tensor_type, "shape", None), "values", None)
    if extents is None or not all(isinstance(extent, tvm.tirx.IntImm) for extent in extents):
        raise UnsupportedError(f"{what} is not a tensor of a fixed shape, and the NPU needs fixed shapes")
    shape = tuple(int(extent) for extent in extents)
    limits.check_shape(shape, what)
    return shape, str(tensor_type.dtype)


def tensor_operands(args: Sequence[Any]) -> Iterator[Any]:
    for arg in args:
        if isinstance(arg, relax.Tuple):
            yield from tensor_operands(arg.fields)
        elif isinstance(arg.ty, relax.TensorType):
            yield arg


def with_operands(call: Any, operands: Sequence[Any]) -> Any:
    """`call` on other tensors."""
    remaining = iter(operands)

    def swap(arg: Any) -> Any:
        if isinstance(arg, relax.Tuple):
            return relax.Tuple([swap(field) for field in arg.fields])
        return next(remaining) if isinstance(arg.ty, relax.TensorType) else arg

    return relax.Call(call.op, [swap(arg) for arg in call.args], call.attrs, call.ty_args)


def from_call(call: Any, result_type: Any, args: Sequence[Node], origin: Origin) -> Node:
    name = str(getattr(call.op, "name", "a function call"))
    if isinstance(result_type, relax.TupleType):
        results = [static_result(field, f"a result of {name}") for field in result_type.fields]
        return tuple_node("relax", args, results, origin, call=call, name=name)
    shape, dtype = static_result(result_type, f"the result of {name}")
    return Node("relax", tuple(args), {"call": call, "name": name}, shape, dtype, origin)


def relax_op(origin: Origin, make: Callable[..., Any], *args: Node, **options: Any) -> Node:
    """The node for `make(*args, **options)`, which must be one Relax call that takes `args` in order."""
    variables = [relax.Var(f"x{at}", relax_type(arg)) for at, arg in enumerate(args)]
    try:
        call = relax.BlockBuilder().normalize(make(*variables, **options))
    except (RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(f"TVM refuses it: {first_line(error)}") from error
    return from_call(call, call.ty, args, origin)
