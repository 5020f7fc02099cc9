"""Values that are several tensors while a model is imported: lists and complex tensors. Also handles.

None reaches a graph.
"""

from collections.abc import Iterable, Sequence

from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.formats import Shape
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node, Origin

LIST, COMPLEX, HANDLE = "a list of tensors", "complex numbers", "a variable's handle"


class _Bundle(ops.Operator):
    op, folds = "bundle", False


def bundle(kind: str, parts: Iterable[Node], shape: Shape = ()) -> Node:
    return Node(_Bundle(), tuple(parts), shape, kind)


def handle(variable: str) -> Node:
    return Node(_Bundle(), (), (), HANDLE, Origin(variable))


def variable_of(x: Node) -> str:
    parts_of(x, HANDLE)
    return x.origin.source


def is_bundle(x: Node | None) -> bool:
    return x is not None and x.is_a(_Bundle)


def parts_of(x: Node, kind: str) -> list[Node]:
    if x.dtype != kind:
        raise InputError(f"it needs {kind}, not {x.dtype}")
    return list(x.args)


def refuse_bundles(values: Sequence[Node | None]) -> None:
    for value in filter(None, values):
        if is_bundle(value):
            raise UnsupportedError(f"it is not supported on {value.dtype}")


def check_output(name: str, value: Node) -> None:
    if is_bundle(value):
        remedy = "its real and imaginary parts" if value.dtype == COMPLEX else "plain tensors in its place"
        raise UnsupportedError(f"its output '{name}' is {value.dtype}, which a package cannot give. Export {remedy}")
