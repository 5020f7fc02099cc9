"""What an importer returns, and the options that every importer takes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tvm_vx import limits
from tvm_vx.errors import InputError, UnsupportedError, choices_hint
from tvm_vx.formats import Array, Shape
from tvm_vx.frontend.cutting import WHOLE, Cuts, cut_flags
from tvm_vx.frontend.metadata import Metadata
from tvm_vx.ir.builders.rounding import tidy_rounding
from tvm_vx.ir.graph import Graph, Node, Origin
from tvm_vx.ir.relax.opaque import relax_op
from tvm_vx.ir.relax.passes import module_of
from tvm_vx.ir.relax.reader import read_function
from tvm_vx.package.ports import Port
from tvm_vx.package.state import feeds_of


def _made_if_empty(output: Node, port: Port) -> Node:
    """TVM cannot load a saved constant of no elements."""
    if output.size or not output.is_const:
        return output
    return relax_op(Origin(port.name, "Constant"), lambda: tvm.relax.op.zeros(output.shape, output.dtype))


def _own_name(name: str, ports: Sequence[Port]) -> str:
    return next((port.name for port in ports if port.alias == name), name)


@dataclass(frozen=True)
class Model:
    """An imported model. `module["main"]` takes `inputs` and returns a tuple of `outputs`."""

    path: Path
    model_format: str
    module: tvm.IRModule
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    state: Mapping[str, str] = field(default_factory=dict)
    """For each output that is the next value of an input, that input's name."""
    frozen: Mapping[str, Array] = field(default_factory=dict)
    written: tuple[Any, Graph] | None = field(default=None, repr=False, compare=False)
    """The function that the importer wrote, with its graph, which spares reading it back."""
    cuts: Cuts = WHOLE
    signature: str | None = None
    files: Sequence[Path] = ()
    """All that it was read from."""
    metadata: Metadata = field(default_factory=Metadata)

    @staticmethod
    def of(
        path: Path,
        model_format: str,
        graph: Graph,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        state: Mapping[str, str] | None = None,
        frozen: Mapping[str, Array] | None = None,
    ) -> "Model":
        if not outputs:
            raise InputError("it has no outputs")
        graph = tidy_rounding(Graph(graph.inputs, tuple(map(_made_if_empty, graph.outputs, outputs))))
        module = module_of(graph)
        ports = tuple(inputs), tuple(outputs)
        return Model(path, model_format, module, *ports, state or {}, frozen or {}, (module["main"], graph))

    @property
    def is_as_imported(self) -> bool:
        """A user's passes may have replaced its module."""
        return bool(self.written and self.module["main"].same_as(self.written[0]))

    @property
    def graph(self) -> Graph:
        return self.written[1] if self.written and self.is_as_imported else read_function(self.module["main"])

    @property
    def feeds(self) -> dict[str, int]:
        """For each state input, the position of the output that is its next value."""
        return feeds_of(self.state, self.outputs)

    @property
    def optional_inputs(self) -> list[str]:
        """State and noise, which a sample may leave out."""
        return [*self.state.values(), *(port.name for port in self.inputs if port.noise)]

    def with_state(self, state: Mapping[str, str]) -> "Model":
        inputs, outputs = ({port.name: port for port in ports} for ports in (self.inputs, self.outputs))
        pairs = dict(self.state)
        for output, given in state.items():
            output, given = _own_name(output, self.outputs), _own_name(given, self.inputs)
            for name, ports, kind in ((output, outputs, "output"), (given, inputs, "input")):
                if name not in ports:
                    hint = choices_hint(name, ports)
                    raise InputError(f"--state {output}={given}: the model has no {kind} '{name}'. {hint}")
            ends = [f"{port.dtype} {list(port.shape)}" for port in (outputs[output], inputs[given])]
            if ends[0] != ends[1]:
                raise InputError(f"--state {output}={given}: the output is {ends[0]} but the input is {ends[1]}.")
            if given in pairs.values() and pairs.get(output) != given:
                raise InputError(f"--state names the input '{given}' twice. Give each input one output.")
            pairs[output] = given
        return replace(self, state=pairs)


@dataclass(frozen=True)
class InputOptions:
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    freeze: Mapping[str, Any] = field(default_factory=dict)
    cuts: Cuts = WHOLE
    signature: str | None = None
    onnx_forms: Mapping[str, str] = field(default_factory=dict)
    import_version: int = 2
    """Both as a plan's `Structure` has them."""

    def check_names(self, names: Sequence[str]) -> None:
        for flag, given in (("--input-shapes", self.shapes), ("--freeze", self.freeze)):
            for name in given:
                if name not in names:
                    raise InputError(f"{flag} names '{name}', which is not an input. {choices_hint(name, names)}")

    def resolve(self, declared: Mapping[str, Sequence[int | str] | None]) -> dict[str, Shape]:
        """Fixed shapes for inputs whose open dimensions are given as text, or whose rank is unknown."""
        shapes, missing = {}, []
        for name, extents in declared.items():
            wanted = self.shapes.get(name, extents)
            if wanted is None or any(isinstance(extent, str) for extent in wanted):
                missing.append(name)
                continue
            shapes[name] = shape = tuple(int(extent) for extent in wanted)
            limits.check_shape(shape, f"the input '{name}'")
            if extents is not None and (
                len(extents) != len(shape) or any(a != b for a, b in zip(extents, shape) if isinstance(a, int) and a)
            ):
                raise InputError(f"--input-shapes gives '{name}' the shape {list(shape)}, but it is {list(extents)}")
        if missing:
            found = "; ".join(f"'{name}' is {list(declared[name] or ['?'])}" for name in missing)
            guesses = {name: [1 if isinstance(e, str) else e for e in declared[name] or [1]] for name in missing}
            flag = " ".join(f"{name}:{str(shape).replace(' ', '')}" for name, shape in guesses.items())
            raise InputError(f'the NPU needs fixed shapes, but {found}. Give the sizes, as in --input-shapes "{flag}"')
        return shapes

    def frozen_value(self, name: str, dtype: str, extents: Sequence[int | str] | None) -> Array:
        try:
            value = Port(name, (), dtype).accept(np.asarray(self.freeze[name]))
            shape = self.shapes.get(name) or [1 if isinstance(extent, str) else extent for extent in extents or ()]
            limits.check_shape(shape)
            fixed = extents is not None and all(isinstance(extent, int) for extent in extents)
            return np.broadcast_to(value, shape).copy() if fixed or value.ndim == 0 else value
        except ValueError as error:
            raise InputError(f"--freeze {name}: the value does not suit {dtype} {extents}: {error}") from error


class AlreadyRefused(Exception):
    """A subgraph holds a refused node, so the node that runs it has nothing to add."""


class InvalidNodeError(InputError):
    """Names the innermost node at fault, so the nodes whose bodies hold it add nothing."""


class Refusals:
    """Collects every node that cannot be imported, so that the user hears of them all at once."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[str, str], list[str]] = {}
        self._last_tensors: list[str] = []

    def stop_at(self, tensors: Iterable[str]) -> None:
        """These were imported, and are outputs or are read by something that was not."""
        self._last_tensors += tensors

    def add(self, op_type: str, node: str, reason: str = "this operator is not supported") -> None:
        self._nodes.setdefault((op_type, reason), []).append(node)

    def raise_if_any(self) -> None:
        if self._nodes:
            lines = [
                f"  {op_type} ({', '.join(repr(name) for name in dict.fromkeys(names))}): {reason}"
                for (op_type, reason), names in self._nodes.items()
            ]
            remedy = "Export the model without them; `vxc ops` lists what is supported"
            if flags := cut_flags(self._last_tensors):
                remedy = f"To compile what comes before them, add: {flags}\nOr e{remedy[1:]}"
            raise UnsupportedError("\n".join(["these nodes cannot be imported:", *lines, remedy]))
