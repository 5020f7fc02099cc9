"""One TFLite operator as its converter sees it, and the table of converters."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm_vx.errors import UnsupportedError
from tvm_vx.formats import Format, Shape
from tvm_vx.frontend.site import Converters, Operands
from tvm_vx.ir.builders.activations import Activation
from tvm_vx.ir.graph import Node, Origin

_ACTIVATIONS = ("identity", "relu", "relu1", "relu6", "tanh")


@functools.cache
def enum_names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if isinstance(value, int)}


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: Shape
    dtype: str
    format: Format | None


@dataclass
class Site(Operands):
    """Quantized operands arrive as real numbers, and the importer rounds each result to its format."""

    input_infos: list[TensorInfo | None]
    outputs: list[TensorInfo]
    options: Any
    custom_options: bytes
    version: int
    assign: Callable[[int, Node], None]
    """Gives the variable tensor at an input position its next value."""
    assigned: Mapping[str, Node]
    """The next value of each variable that has been written so far."""
    run_body: Callable[[int, Sequence[Node], Origin], list[Node]]
    """Imports the subgraph of this index on the given inputs, as a part of this operator."""

    def option(self, name: str, default: Any = 0) -> Any:
        return default if self.options is None else getattr(self.options, name)()

    def optional(self, index: int) -> Node | None:
        node = super().optional(index)
        return node if node is not None and node.size else None

    def ints(self, index: int, what: str) -> list[int]:
        return [int(each) for each in self.value(index, what).ravel()]

    @property
    def activation(self) -> Activation:
        if not 0 <= (code := self.option("FusedActivationFunction")) < len(_ACTIVATIONS):
            raise UnsupportedError(f"the fused activation {code} is not supported")
        return Activation(_ACTIVATIONS[code])

    def activated(self, x: Node) -> Node:
        """Outside its recurrent layers LiteRT takes a fused activation for a range, and so ignores a tanh."""
        return x if self.activation.name == "tanh" else self.activation(self.build, x)


CONVERTERS = Converters[Callable[[Site], Node | Sequence[Node]]]()
converts = CONVERTERS.add
