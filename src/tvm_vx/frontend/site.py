"""What a converter of either format sees of its node's operands, and a table of converters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.formats import Array
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Node

Converter = TypeVar("Converter", bound=Callable[..., Any])


@dataclass
class Operands:
    op_type: str
    build: Builder
    inputs: list[Node | None]

    def optional(self, index: int) -> Node | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def __getitem__(self, index: int) -> Node:
        if (node := Operands.optional(self, index)) is None:
            raise InputError(f"input {index} is missing")
        return node

    @property
    def operands(self) -> list[Node]:
        return [self[index] for index in range(len(self.inputs))]

    def value(self, index: int, what: str) -> Array:
        if not self[index].is_const:
            raise UnsupportedError(f"its {what} is known only at run time; make it constant, or use --freeze")
        return self[index].value


class Converters(dict[str, Converter]):
    def add(self, *op_types: str) -> Callable[[Converter], Converter]:
        def register(converter: Converter) -> Converter:
            self.update(dict.fromkeys(op_types, converter))
            return converter

        return register
