"""One ONNX node as its converter sees it, and the table of converters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.formats import Array
from tvm_vx.relay_passes.builder import Builder
from tvm_vx.relay_passes.graph import Node, Origin

_REQUIRED: Any = object()


@dataclass
class Site:
    op_type: str
    opset: int
    build: Builder
    inputs: list[Node | None]
    output_names: Sequence[str]
    attributes: dict[str, Any]
    run_body: Callable[[Any, Sequence[Node], Origin | None], list[Node]]
    """Imports a subgraph on the given inputs; with an origin, as one step of this node."""
    read: set[str] = field(default_factory=set)
    """The attributes that the converter has looked at. Any other would be ignored, and so is an error."""

    def attr(self, name: str, default: Any = _REQUIRED) -> Any:
        self.read.add(name)
        if name not in self.attributes and default is _REQUIRED:
            raise InputError(f"the attribute '{name}' is missing")
        return self.attributes.get(name, default)

    def one_of(self, name: str, *honoured: Any) -> Any:
        """An attribute whose default is the first of the values that are honoured."""
        if (value := self.attr(name, honoured[0])) not in honoured:
            raise UnsupportedError(f"{name}={value!r} is not supported")
        return value

    def optional(self, index: int) -> Node | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def __getitem__(self, index: int) -> Node:
        if (node := self.optional(index)) is None:
            raise InputError(f"input {index} is missing")
        return node

    @property
    def operands(self) -> list[Node]:
        return [self[index] for index in range(len(self.inputs))]

    def value(self, index: int, what: str) -> Array:
        if not self[index].is_const:
            raise UnsupportedError(f"its {what} is known only at run time; make it constant, or use --freeze")
        return self[index].value

    def setting(self, name: str, index: int, default: Any = _REQUIRED) -> Any:
        """A parameter that was an attribute in older opsets and is an input in newer ones."""
        if self.optional(index) is not None and (self[index].size or default is _REQUIRED):
            return self.value(index, name).ravel().tolist()
        return self.attr(name, default)

    def wants(self, output: int) -> bool:
        return output < len(self.output_names) and bool(self.output_names[output])

    def real(self, index: int) -> Node:
        return self.build.astype(self[index], "float32")


Converter = Callable[[Site], Node | Sequence[Node | None]]
CONVERTERS: dict[str, Converter] = {}
"""By operator type, with the domain in front unless it is ONNX's own."""


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register
