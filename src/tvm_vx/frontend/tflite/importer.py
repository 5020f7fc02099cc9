"""Walking a TFLite graph. State kept inside the model becomes internal inputs and outputs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from tvm_vx import limits
from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.formats import Array, Format
from tvm_vx.frontend.cutting import check_cuts
from tvm_vx.frontend.model import InputOptions, Model, Refusals
from tvm_vx.frontend.tflite import elementwise, layers, movement, recurrent, selection  # noqa: F401
from tvm_vx.frontend.tflite.site import CONVERTERS, Site, TensorInfo, enum_names
from tvm_vx.frontend.tflite.sparse import densified
from tvm_vx.ir import ops
from tvm_vx.ir.builder import Builder, const, parameter
from tvm_vx.ir.graph import Graph, Node, Origin
from tvm_vx.runtime.ports import Port

_DTYPES = [
    "bool",
    "float16",
    "float32",
    "float64",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "resource",
]
STATEFUL = ("ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE")


def _vector(table: Any, field: str) -> list[Any]:
    return getattr(table, f"{field}AsNumpy")().tolist() if getattr(table, f"{field}Length")() else []


def _format(tensor: Any, dtype: str, rank: int) -> Format | None:
    parameters = tensor.Quantization()
    if parameters is None or "int" not in dtype or not (scales := _vector(parameters, "Scale")):
        return None
    if not all(0 < scale < np.inf for scale in scales):
        if "int32" in dtype or "int64" in dtype:
            return None if not any(scales) else Format.of(dtype, scales, 0, 0)
        raise InputError(f"a tensor has the scale {min(scales)}")
    zero_points = _vector(parameters, "ZeroPoint") or [0]
    if not np.iinfo(dtype).min <= min(zero_points) <= max(zero_points) <= np.iinfo(dtype).max:
        raise InputError(f"a {dtype} tensor has the zero point {max(zero_points, key=abs)}")
    # Old converters give a per-channel bias its weights' axis.
    return Format.of(dtype, scales, zero_points, parameters.QuantizedDimension() if rank > 1 else 0)


def _info(tensor: Any) -> TensorInfo:
    name, shape = (tensor.Name() or b"").decode(errors="replace"), tuple(_vector(tensor, "Shape"))
    if (dtype := enum_names(tflite.TensorType).get(tensor.Type(), "unknown").lower()) not in _DTYPES:
        raise UnsupportedError(f"the tensor '{name}' has the type {dtype}, which is not supported")
    limits.check_shape(shape, f"the tensor '{name}'")
    number_format = _format(tensor, dtype, len(shape))
    if number_format and number_format.axis is not None and shape[number_format.axis] != len(number_format.scales):
        raise InputError(f"the tensor '{name}' of {list(shape)} has {len(number_format.scales)} scales")
    return TensorInfo(name, shape, dtype, number_format)


def _real(node: Node, info: TensorInfo) -> Node:
    build = Builder(node.origin)
    if info.format is None:
        return build.astype(node, "float32") if info.dtype.startswith("float") else node
    real = build.op(ops.Dequantize(info.format), node)
    return real.with_format(None) if info.dtype in ("int32", "int64") else real


def _stored(node: Node, info: TensorInfo) -> Node:
    build = Builder(node.origin)
    return build.op(ops.Quantize(info.format), node) if info.format else build.astype(node, info.dtype)


class _Importer:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self.model = tflite.Model.GetRootAsModel(content, 0)
        self.refusals = Refusals()
        self.variables: dict[str, tuple[Port, Node]] = {}
        """Each piece of internal state: its port, and the input that holds its present value."""
        self.assigned: dict[str, Node] = {}
        self._initial: dict[str, Node] = {}
        self._names: Counter[str] = Counter()

    def _constant(self, tensor: Any, info: TensorInfo) -> Array | None:
        if not 0 <= tensor.Buffer() < self.model.BuffersLength():
            raise InputError(f"the tensor '{info.name}' names a buffer that does not exist")
        buffer = self.model.Buffers(tensor.Buffer())
        if buffer.DataLength():
            values = np.asarray(buffer.DataAsNumpy()).view(info.dtype)
        elif buffer.Offset() > 1:
            values = np.frombuffer(self._content[buffer.Offset() :][: buffer.Size()], info.dtype)
        else:
            return np.zeros(info.shape, info.dtype) if 0 in info.shape else None
        sparsity = tensor.Sparsity()
        return values.reshape(info.shape) if sparsity is None else densified(values, sparsity, info)

    def _variable(self, name: str, info: TensorInfo) -> Node:
        if name in self.assigned:
            return _real(self.assigned[name], info)
        if name not in self.variables:
            port = Port(f"state:{name}", info.shape, info.dtype, info.format, internal=True)
            if name in self._initial and (start := port.real(self._initial[name].value)).any():
                port = replace(port, initial=tuple(start.reshape(info.shape).ravel().tolist()))
            self.variables[name] = port, parameter(port.name, info.shape, info.dtype)
        return _real(self.variables[name][1], info)

    def read(self, graph: Any, values: dict[int, Node | None], index: int) -> Node | None:
        if index not in values:
            tensor = _tensor(graph, index)
            info = _info(tensor)
            if tensor.IsVariable():
                return self._variable(f"{index}:{info.name}", info)
            if (data := self._constant(tensor, info)) is None:
                raise InputError(f"nothing in it makes the tensor '{info.name}'")
            values[index] = _real(const(data), info)
        return values[index]

    def op_type(self, operator: Any) -> str:
        if not 0 <= operator.OpcodeIndex() < self.model.OperatorCodesLength():
            raise InputError("an operator has a code that does not exist")
        code = self.model.OperatorCodes(operator.OpcodeIndex())
        name = enum_names(tflite.BuiltinOperator).get(code.BuiltinCode(), f"operator {code.BuiltinCode()}")
        return (code.CustomCode() or b"").decode(errors="replace") if name == "CUSTOM" else name

    def run(
        self, graph: Any, values: dict[int, Node | None], once: bool = False, only: Sequence[int] | None = None
    ) -> None:
        handles: dict[int, str] = {}
        for position in range(graph.OperatorsLength()) if only is None else only:
            operator = graph.Operators(position)
            op_type, outputs = self.op_type(operator), _vector(operator, "Outputs")
            name = _name(graph, outputs[0]) if outputs else ""
            self._names[name := name or op_type] += 1
            origin = Origin(name if self._names[name] == 1 else f"{name}#{self._names[name]}", op_type)
            results: list[Node] = []
            try:
                if op_type in STATEFUL:
                    results = self._stateful(graph, operator, op_type, values, handles, once)
                elif op_type not in CONVERTERS:
                    self.refusals.add(op_type, origin.source)
                else:
                    results = self._convert(graph, operator, origin, values)
            except UnsupportedError as error:
                self.refusals.add(op_type, origin.source, str(error))
            except InputError as error:
                raise InputError(f"the node '{origin.source}' ({op_type}) is not valid: {error}") from error
            if outputs and not results and op_type not in STATEFUL:
                self.refusals.stop_at(_computed(graph, values, _vector(operator, "Inputs")))
            values.update(zip(outputs, results, strict=True) if results else dict.fromkeys(outputs))

    def _stateful(
        self,
        graph: Any,
        operator: Any,
        op_type: str,
        values: dict[int, Node | None],
        handles: dict[int, str],
        once: bool,
    ) -> list[Node]:
        inputs, outputs, options = _vector(operator, "Inputs"), _vector(operator, "Outputs"), _options(operator)
        if op_type == "VAR_HANDLE":
            handles[outputs[0]] = f"{(options.Container() or b'').decode()}{(options.SharedName() or b'').decode()}"
        elif op_type == "CALL_ONCE":
            if once or not 0 < options.InitSubgraphIndex() < self.model.SubgraphsLength():
                raise InputError("it names no usable subgraph")
            self.run(self.model.Subgraphs(options.InitSubgraphIndex()), {}, once=True)
        elif op_type == "READ_VARIABLE":
            return [self._variable(handles[inputs[0]], _info(_tensor(graph, outputs[0])))]
        elif value := self.read(graph, values, inputs[1]):
            if once and not value.is_const:
                raise UnsupportedError("a variable's first value must be constant")
            target = self._initial if once else self.assigned
            target[handles[inputs[0]]] = _stored(value, _info(_tensor(graph, inputs[1])))
        return []

    def _convert(self, graph: Any, operator: Any, origin: Origin, values: dict[int, Node | None]) -> list[Node]:
        indices = _vector(operator, "Inputs")
        inputs = [None if index < 0 else self.read(graph, values, index) for index in indices]
        if any(index >= 0 and value is None for index, value in zip(indices, inputs)):
            return []
        infos = [None if index < 0 else _info(_tensor(graph, index)) for index in indices]
        outputs = [_info(_tensor(graph, index)) for index in _vector(operator, "Outputs")]
        if not any(info.format for info in outputs) and not any(x and x.format and not x.is_const for x in inputs):
            # Dynamic range: the weights' codes only made the file smaller.
            inputs = [each.with_format(None) if each and each.is_const else each for each in inputs]
        build = Builder(origin)

        def assign(position: int, value: Node) -> None:
            if (info := infos[position]) and _tensor(graph, indices[position]).IsVariable():
                self.assigned[f"{indices[position]}:{info.name}"] = _stored(build.reshape(value, info.shape), info)

        custom = bytes(_vector(operator, "CustomOptions"))
        made = CONVERTERS[origin.op_type](
            Site(origin.op_type, build, inputs, infos, outputs, _options(operator), custom, assign)
        )
        results = [made] if isinstance(made, Node) else made
        if len(results) != len(outputs):
            raise InputError(f"it has {len(outputs)} outputs, not {len(results)}")
        return [
            build.rounded(result, info.format if result.is_real else None) for result, info in zip(results, outputs)
        ]


def _name(graph: Any, index: int) -> str:
    return str((_tensor(graph, index).Name() or b"").decode(errors="replace"))


def _computed(graph: Any, values: dict[int, Node | None], indices: Sequence[int]) -> list[str]:
    given = _vector(graph, "Inputs")
    return [_name(graph, at) for at in indices if at not in given and (node := values.get(at)) and not node.is_const]


def cut(content: bytes, tensors: Sequence[str]) -> tuple[list[int], list[int]]:
    """The indices of these tensors in the main graph, and the positions of the operators that they need."""
    importer = _Importer(content)
    main = importer.model.Subgraphs(0)
    operators = [main.Operators(at) for at in range(main.OperatorsLength())]
    made = {_name(main, index): index for each in operators for index in _vector(each, "Outputs")}
    check_cuts(tensors, made)
    outputs, needed = [made[name] for name in tensors], set[int]()
    kinds, wanted = [*map(importer.op_type, operators)], set(outputs)
    # What is written to a variable is needed by the next inference, if this one reads variables.
    for keeps_state in (False, True):
        keeps_state &= any(kinds[at] == "READ_VARIABLE" for at in needed)
        for at, each in reversed([*enumerate(operators)]):
            if wanted.intersection(_vector(each, "Outputs")) or (keeps_state and kinds[at] in STATEFUL):
                needed.add(at)
                wanted.update(_vector(each, "Inputs"))
    return outputs, sorted(needed)


def _tensor(graph: Any, index: int) -> Any:
    if not 0 <= index < graph.TensorsLength():
        raise InputError(f"it names the tensor {index}, which does not exist")
    return graph.Tensors(index)


def _options(operator: Any) -> Any:
    if (table := operator.BuiltinOptions()) is None or not operator.BuiltinOptionsType():
        return None
    options = getattr(tflite, enum_names(tflite.BuiltinOptions)[operator.BuiltinOptionsType()])()
    options.Init(table.Bytes, table.Pos)
    return options


def _extents(tensor: Any, info: TensorInfo, options: InputOptions) -> list[int | str]:
    """An open dimension has a default in the file, which stands unless a shape is given."""
    signature = _vector(tensor, "ShapeSignature") if info.name in options.shapes else []
    return ["?" if extent < 0 else extent for extent in signature or info.shape]


def import_tflite(path: Path, content: bytes, options: InputOptions) -> Model:
    if content[4:8] != b"TFL3":
        raise InputError("it is not a TFLite model. Check the file, or name its format with --model-format")
    importer = _Importer(content)
    main = importer.model.Subgraphs(0)
    infos = {index: _info(_tensor(main, index)) for index in _vector(main, "Inputs")}
    by_name = {info.name: index for index, info in infos.items()}
    if len(by_name) < len(infos):
        raise InputError("two of its inputs have the same name")
    options.check_names(list(by_name))
    extents: dict[str, Any] = {name: _extents(main.Tensors(at), infos[at], options) for name, at in by_name.items()}
    frozen = {
        name: options.frozen_value(name, infos[by_name[name]].dtype, extents.pop(name)) for name in options.freeze
    }
    given = {
        name: parameter(name, shape, infos[by_name[name]].dtype) for name, shape in options.resolve(extents).items()
    }
    starts = given | {name: const(value) for name, value in frozen.items()}
    values: dict[int, Node | None] = {by_name[name]: _real(node, infos[by_name[name]]) for name, node in starts.items()}
    results, needed = cut(content, options.cut_after) if options.cut_after else (_vector(main, "Outputs"), None)
    importer.run(main, values, only=needed)
    importer.refusals.stop_at(_computed(main, values, results))
    importer.refusals.raise_if_any()
    inputs = [(Port(name, node.shape, node.dtype, infos[by_name[name]].format), node) for name, node in given.items()]
    outputs, state = [], {}
    for index in results:
        info, result = _info(_tensor(main, index)), importer.read(main, values, index)
        if result is None:
            raise InputError(f"nothing in it makes the output '{info.name}'")
        outputs.append((Port(info.name, result.shape, info.dtype, info.format), _stored(result, info)))
    for name, (port, present) in importer.variables.items():
        following = importer.assigned.get(name, present)
        if (following.shape, following.dtype) != (port.shape, port.dtype):
            raise InputError(f"the variable '{name}' is {list(port.shape)} but is assigned {list(following.shape)}")
        written = following.as_(ops.Coding).format if following.is_a(ops.Quantize) else port.format
        inputs.append((port, present))
        outputs.append((replace(port, name=f"next {port.name}", format=written, initial=()), following))
        state[f"next {port.name}"] = port.name
    graph = Graph(tuple(node for _, node in inputs), tuple(node for _, node in outputs))
    ports = [[port for port, _ in pairs] for pairs in (inputs, outputs)]
    return Model.of(path, "tflite", graph, ports[0], ports[1], state, frozen)
