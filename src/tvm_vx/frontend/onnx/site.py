"""One ONNX node as its converter sees it, and the table of converters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.frontend.onnx.lengths import Lengths
from tvm_vx.frontend.site import Converters, Operands
from tvm_vx.ir.graph import Node, Origin

_REQUIRED: Any = object()


@dataclass
class Site(Operands):
    opset: int
    output_names: Sequence[str]
    attributes: dict[str, Any]
    run_body: Callable[[Any, Sequence[Node], Origin | None], list[Node]]
    """Imports a subgraph on the given inputs; with an origin, as one step of this node."""
    lengths: Lengths
    in_a_detector: bool
    """Whether the model has a NonMaxSuppression."""
    import_version: int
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

    def setting(self, name: str, index: int, default: Any = _REQUIRED) -> Any:
        """A parameter that was an attribute in older opsets and is an input in newer ones."""
        if self.optional(index) is not None and (self[index].size or default is _REQUIRED):
            return self.value(index, name).ravel().tolist()
        return self.attr(name, default)

    def wants(self, output: int) -> bool:
        return output < len(self.output_names) and bool(self.output_names[output])

    def real(self, index: int) -> Node:
        return self.build.astype(self[index], "float32")


CONVERTERS = Converters[Callable[[Site], Node | Sequence[Node | None]]]()
"""By operator type, with the domain in front unless it is ONNX's own."""
converts = CONVERTERS.add
