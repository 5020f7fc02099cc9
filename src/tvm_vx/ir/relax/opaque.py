"""The types of nodes in Relax, and nodes for the Relax calls that the graph has no operator for."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
from tvm import relax

from tvm_vx import limits
from tvm_vx.errors import UnsupportedError, first_line
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node, Origin, tuple_node


def relax_type(node: Node) -> Any:
    if node.dtype == "tuple":
        return relax.TupleType([relax.TensorType(*result) for result in node.results])
    return relax.TensorType(node.shape, node.dtype)


def static_result(tensor_type: Any, what: str) -> ops.Result:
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


def from_call(call: Any, result_type: Any, args: Sequence[Node], origin: Origin) -> Node:
    name = str(getattr(call.op, "name", "a function call"))
    if isinstance(result_type, relax.TupleType):
        results = [static_result(field, f"a result of {name}") for field in result_type.fields]
        return tuple_node(ops.Opaque(results, name, call), args, origin)
    shape, dtype = static_result(result_type, f"the result of {name}")
    return Node(ops.Opaque((), name, call), tuple(args), shape, dtype, origin)


def relax_op(origin: Origin, make: Callable[..., Any], *args: Node, **options: Any) -> Node:
    """The node for `make(*args, **options)`, which must be one Relax call that takes `args` in order."""
    variables = [relax.Var(f"x{at}", relax_type(arg)) for at, arg in enumerate(args)]
    try:
        call = relax.BlockBuilder().normalize(make(*variables, **options))
    except (RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(f"TVM refuses it: {first_line(error)}") from error
    return from_call(call, call.ty, args, origin)
