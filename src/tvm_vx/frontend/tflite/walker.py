"""Converting the operators of a TFLite file's subgraphs in order, and following its variables."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tvm_vx import limits
from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.frontend import bundles
from tvm_vx.frontend.model import AlreadyRefused, InvalidNodeError, Refusals
from tvm_vx.frontend.tflite import (  # noqa: F401  Importing a family registers its converters.
    control,
    elementwise,
    indexing,
    layers,
    lists,
    mediapipe,
    movement,
    reading,
    recurrent,
    selection,
    spectra,
    validity,
)
from tvm_vx.frontend.tflite.reading import tensor_at, text, vector
from tvm_vx.frontend.tflite.site import CONVERTERS, Site, TensorInfo
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const, parameter
from tvm_vx.ir.graph import Node, Origin
from tvm_vx.package.ports import Port

STATEFUL = ("ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE")
_TAKE_BUNDLES = (*control.HAVE_BODIES, *lists.TAKE_LISTS, *spectra.TAKE_COMPLEX)

Values = dict[int, Node | None]
"""By a tensor's index. None stands for a value that a refused node would have made."""


def real(node: Node, info: TensorInfo) -> Node:
    build = Builder(node.origin)
    if info.format is None:
        return build.astype(node, "float32") if info.dtype.startswith("float") else node
    decoded = build.op(ops.Dequantize(info.format), node)
    return decoded.with_format(None) if info.dtype in ("int32", "int64") else decoded


def stored(node: Node, info: TensorInfo) -> Node:
    build = Builder(node.origin)
    return build.op(ops.Quantize(info.format), node) if info.format else build.astype(node, info.dtype)


class _Operator(NamedTuple):
    op_type: str
    version: int
    name: str
    inputs: list[int]
    outputs: list[int]
    table: Any


@dataclass(eq=False)
class Subgraph:
    """Read once, since a loop runs its body many times."""

    model: Any
    table: Any

    def __post_init__(self) -> None:
        self.inputs, self.outputs = vector(self.table, "Inputs"), vector(self.table, "Outputs")
        self.constants: dict[int, Node] = {}
        self.info = functools.cache(lambda index: reading.info_of(tensor_at(self.table, index)))
        self.operator = functools.cache(self._operator)

    def _operator(self, position: int) -> _Operator:
        table = self.table.Operators(position)
        (op_type, version), outputs = reading.operator_type(self.model, table), vector(table, "Outputs")
        name = reading.tensor_name(self.table, outputs[0]) if outputs else ""
        return _Operator(op_type, version, name or op_type, vector(table, "Inputs"), outputs, table)

    def computed(self, values: Values, indices: Sequence[int]) -> list[str]:
        found = {at: node for at in indices if at not in self.inputs and (node := values.get(at))}
        return [self.info(at).name for at, node in found.items() if not (node.is_const or bundles.is_bundle(node))]


class Walker:
    def __init__(self, model: Any, content: bytes) -> None:
        self._model, self._content = model, content
        self.subgraph = functools.cache(lambda index: Subgraph(model, reading.subgraph_at(model, index)))
        self.refusals = Refusals()
        self.variables: dict[str, tuple[Port, Node]] = {}
        """Each piece of internal state: its port, and the input that holds its present value."""
        self.assigned: dict[str, Node] = {}
        self._initial: dict[str, Node] = {}
        self._names: Counter[str] = Counter()
        self._depth = self._count = 0
        self._initializing = False
        self._complaint = functools.cache(lambda: validity.complaint(content))
        # These two keep a loop from making a copy of its weights at each step.
        self._folded: dict[tuple[int, tuple[Node | None, ...]], list[Node]] = {}
        self._unrounded = functools.cache(lambda weights: weights.with_format(None))

    def _variable(self, name: str, info: TensorInfo) -> Node:
        if name in self.assigned:
            return real(self.assigned[name], info)
        if name not in self.variables:
            port = Port(f"state:{name}", info.shape, info.dtype, info.format, internal=True)
            if name in self._initial:
                port = replace(port, shape=info.shape or self._initial[name].shape)
                if (start := port.real(self._initial[name].value)).any():
                    port = replace(port, initial=tuple(start.reshape(port.shape).ravel().tolist()))
            self.variables[name] = port, parameter(port.name, port.shape, info.dtype)
        return real(self.variables[name][1], info)

    def read(self, graph: Subgraph, values: Values, index: int) -> Node | None:
        if index in values:
            return values[index]
        if index not in graph.constants:
            tensor, info = tensor_at(graph.table, index), graph.info(index)
            if tensor.IsVariable():
                return self._variable(self._own_name(graph, index), info)
            if (data := reading.constant_of(self._model, self._content, tensor, info)) is None:
                raise InputError(f"nothing in it makes the tensor '{info.name}'")
            graph.constants[index] = real(const(data), info)
        return graph.constants[index]

    def _own_name(self, graph: Subgraph, index: int) -> str:
        """Of a variable tensor."""
        if self._depth:
            raise UnsupportedError("a fused recurrent layer inside a loop or a branch is not supported")
        return f"{index}:{graph.info(index).name}"

    def _origin(self, operator: _Operator, within: Origin | None) -> Origin:
        if within is not None:
            return replace(within, role=f"{within.role} {operator.name}".strip())
        self._names[name := operator.name] += 1
        return Origin(name if self._names[name] == 1 else f"{name}#{self._names[name]}", operator.op_type)

    def run(
        self, graph: Subgraph, values: Values, within: Origin | None = None, only: Sequence[int] | None = None
    ) -> None:
        for position in range(graph.table.OperatorsLength()) if only is None else only:
            self._count += 1
            if self._count > limits.NODES:
                raise InvalidNodeError(f"it unrolls to more than {limits.NODES:,} nodes")
            operator = graph.operator(position)
            origin = self._origin(operator, within)
            if not (results := self._results(graph, operator, origin, values)) and operator.outputs and not within:
                self.refusals.stop_at(graph.computed(values, operator.inputs))
            values.update(zip(operator.outputs, results, strict=True) if results else dict.fromkeys(operator.outputs))

    def _results(self, graph: Subgraph, operator: _Operator, origin: Origin, values: Values) -> list[Node]:
        """Empty if the operator is refused."""
        op_type = operator.op_type
        try:
            if op_type not in CONVERTERS and op_type not in STATEFUL:
                raise UnsupportedError("this operator is not supported")
            inputs = [None if index < 0 else self.read(graph, values, index) for index in operator.inputs]
            if any(index >= 0 and value is None for index, value in zip(operator.inputs, inputs)):
                return []
            if op_type in STATEFUL:
                return self._stateful(graph, operator, [*filter(None, inputs)])
            if origin.step is None or not all(each is None or each.is_const for each in inputs):
                return self._convert(graph, operator, origin, inputs)
            if (key := (id(operator), tuple(inputs))) not in self._folded or op_type in control.HAVE_BODIES:
                self._folded[key] = self._convert(graph, operator, origin, inputs)
            return self._folded[key]
        except AlreadyRefused:
            pass
        except InvalidNodeError:
            raise
        except InputError as error:
            if not isinstance(error, UnsupportedError) and self._complaint():
                raise InvalidNodeError(f"the node '{origin.source}' ({op_type}) is not valid: {error}") from error
            self.refusals.add(op_type, origin.source, str(error))
        except Exception as error:
            error.add_note(f"while importing the node '{origin.source}' ({op_type})")
            raise
        return []

    def _body(self, index: int, given: Sequence[Node], within: Origin) -> list[Node]:
        graph = self.subgraph(index)
        if len(given) != len(graph.inputs):
            raise InputError(f"it gives {len(given)} values to a subgraph that takes {len(graph.inputs)}")
        if self._depth > limits.NESTING:
            raise InvalidNodeError(f"its graphs nest more than {limits.NESTING} deep")
        self._depth += 1
        try:
            values: Values = dict(zip(graph.inputs, given))
            self.run(graph, values, within)
            results = [self.read(graph, values, at) for at in graph.outputs]
        finally:
            self._depth -= 1
        if None in results:
            raise AlreadyRefused
        return [*filter(None, results)]

    def _stateful(self, graph: Subgraph, operator: _Operator, inputs: Sequence[Node]) -> list[Node]:
        options = reading.options_of(operator.table)
        if operator.op_type == "VAR_HANDLE":
            return [bundles.handle(text(options.Container()) + text(options.SharedName()))]
        if operator.op_type == "CALL_ONCE":
            if self._initializing:
                raise InputError("it names no usable subgraph")
            self._initializing = True
            self.run(self.subgraph(options.InitSubgraphIndex()), {})
            self._initializing = False
            return []
        name = bundles.variable_of(inputs[0])
        if operator.op_type == "READ_VARIABLE":
            return [self._variable(name, graph.info(operator.outputs[0]))]
        bundles.refuse_bundles(inputs[1:])
        if self._initializing and not inputs[1].is_const:
            raise UnsupportedError("a variable's first value must be constant")
        target = self._initial if self._initializing else self.assigned
        target[name] = stored(inputs[1], graph.info(operator.inputs[1]))
        return []

    def _convert(self, graph: Subgraph, operator: _Operator, origin: Origin, inputs: list[Node | None]) -> list[Node]:
        op_type, indices, build = operator.op_type, operator.inputs, Builder(origin)
        if op_type in spectra.MOVE_COMPLEX and inputs[0] and inputs[0].dtype == bundles.COMPLEX:
            parts = [self._convert(graph, operator, origin, [part, *inputs[1:]])[0] for part in inputs[0].args]
            return [bundles.bundle(bundles.COMPLEX, parts, parts[0].shape)]
        if op_type not in _TAKE_BUNDLES:
            bundles.refuse_bundles(inputs)
        infos = [None if index < 0 else graph.info(index) for index in indices]
        outputs = [*map(graph.info, operator.outputs)]
        if any(reading.is_narrow(tensor_at(graph.table, index)) for index in operator.outputs):
            raise UnsupportedError("4-bit codes are supported only for constants")
        is_real = not any(info.format for info in outputs) and not any(
            x and x.format and not x.is_const for x in inputs
        )
        if is_real and op_type not in control.HAVE_BODIES:
            # Dynamic range: the weights' codes only made the file smaller.
            unrounded = self._unrounded if self._depth else self._unrounded.__wrapped__
            inputs = [unrounded(each) if each and each.is_const and each.format else each for each in inputs]

        if op_type in movement.WORK_ON_CODES:
            inputs = [x and movement.as_codes_of(build, x, outputs[0]) for x in inputs]

        def assign(position: int, value: Node) -> None:
            if (info := infos[position]) and tensor_at(graph.table, indices[position]).IsVariable():
                self.assigned[self._own_name(graph, indices[position])] = stored(build.reshape(value, info.shape), info)

        options, custom = reading.options_of(operator.table), bytes(vector(operator.table, "CustomOptions"))
        context = operator.version, assign, self.assigned, self._body
        made = CONVERTERS[op_type](Site(op_type, build, inputs, infos, outputs, options, custom, *context))
        results = [made] if isinstance(made, Node) else made
        if len(results) != len(outputs):
            raise InputError(f"it has {len(outputs)} outputs, not {len(results)}")
        if op_type in movement.COPY_CODES:
            results = [movement.as_codes_of(build, x, info) for x, info in zip(results, outputs)]
        return [
            build.rounded(result, info.format if result.is_real else None) for result, info in zip(results, outputs)
        ]
