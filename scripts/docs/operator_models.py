"""A model for each source operator, in which any constant operand can become an input."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from scripts.common.onnx_graphs import Net
from scripts.common.tflite_graphs import Flat
from scripts.common.trial import Samples
from scripts.fuzz import onnx_rarer_cases, onnxruntime_cases, operator_cases, tflite_cases
from scripts.fuzz.tflite_recurrent_cases import RECURRENT

_CHANNELS, _SIDE = 16, 24
_TFLITE_OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TFLITE_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}


@dataclass(frozen=True)
class Subject:
    op: str
    constants: dict[int, str]
    """The names of its constant operands, by their position."""
    save: Callable[[Path, int, int | None], tuple[Path, Samples, Samples]]
    """From a folder, a count of samples and an operand, to the file, its samples and that operand's value."""


def _convolved(net: Net) -> str:
    return str(net.Conv(net.input(1, _CHANNELS, _SIDE, _SIDE), net.weights(_CHANNELS, _CHANNELS, 1, 1)))


def _convolved_tflite(flat: Flat, x: int) -> Any:
    shape = flat.graph.tensors[x].shape
    operands: list[int | None] = [x, flat.weights(shape[3], 1, 1, shape[3]), flat.weights(shape[3])]
    return flat.op("CONV_2D", operands, flat.tensor(shape), "Conv2D", strideH=1, strideW=1)


def _in_a_network(
    op: str, count: int = 1, side: int = _SIDE, channels: int = _CHANNELS, options: str | None = None, **fields: Any
) -> Callable[[Flat], Any]:
    def build(flat: Flat) -> Any:
        operands = [_convolved_tflite(flat, flat.input((1, _SIDE, _SIDE, _CHANNELS))) for _ in range(count)]
        return _convolved_tflite(flat, flat.op(op, operands, flat.tensor((1, side, side, channels)), options, **fields))

    return build


# The engine of these depends on their size and their neighbours, so they stand after a convolution, as in a network.
_ONNX: dict[str, operator_cases.Case] = {
    "Add": lambda net, x: net.Add(x, _convolved(net)),
    "AveragePool": lambda net, x: net.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]),
    "BatchNormalization": lambda net, x: net.BatchNormalization(x, *(np.abs(net.weights(4, _CHANNELS)) + 0.5)),
    "Clip": lambda net, x: net.Clip(x, 0.0, 6.0),
    "Concat": lambda net, x: net.Concat(x, _convolved(net), axis=1),
    "Expm1": lambda net, x: net.Expm1(x),
    "Flatten": lambda net, x: net.Flatten(x),
    "Log1p": lambda net, x: net.Log1p(net.Abs(x)),
    "MatMul": lambda net, x: net.MatMul(x, net.weights(_SIDE, _SIDE)),
    "MaxPool": lambda net, x: net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2]),
    "PRelu": lambda net, x: net.PRelu(x, net.weights(_CHANNELS, 1, 1)),
    "Relu": lambda net, x: net.Relu(x),
    "Reshape": lambda net, x: net.Reshape(x, [_CHANNELS, -1]),
    "Squeeze": lambda net, x: net.Squeeze(x),
    "Unsqueeze": lambda net, x: net.Unsqueeze(x, [2]),
}
_HALVING: dict[str, Any] = dict.fromkeys(("strideH", "strideW", "filterHeight", "filterWidth"), 2)
_TFLITE = {
    **{op: _in_a_network(op) for op in ("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1")},
    "ADD": _in_a_network("ADD", 2, options="Add"),
    "ADD_N": _in_a_network("ADD_N", 2),
    "AVERAGE_POOL_2D": _in_a_network("AVERAGE_POOL_2D", side=_SIDE // 2, options="Pool2D", **_HALVING),
    "MAX_POOL_2D": _in_a_network("MAX_POOL_2D", side=_SIDE // 2, options="Pool2D", **_HALVING),
    "CONCATENATION": _in_a_network("CONCATENATION", 2, channels=2 * _CHANNELS, options="Concatenation", axis=3),
}


def _operand_names(node: onnx.NodeProto, opset: int) -> list[str]:
    if not node.domain and onnx.defs.has(node.op_type, opset):
        return [each.name for each in onnx.defs.get_schema(node.op_type, opset).inputs]
    schemas = {(each.domain, each.name): each.inputs for each in get_all_operator_schema()}
    return [each.name for each in schemas.get((node.domain, node.op_type), ())]


def _onnx_subject(op: str, net: Net, outputs: Any, index: int) -> Subject:
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in net.constants}

    def save(folder: Path, count: int, computed: int | None) -> tuple[Path, Samples, Samples]:
        changed, given = copy.deepcopy(net), {}
        samples = changed.samples(count)
        if computed is not None:
            operands = changed.nodes[index].input
            given["computed"] = value = constants[operands[computed]]
            operands[computed] = changed.input(*value.shape, dtype=value.dtype.name, name="computed")
        return changed.save(outputs, folder / "model.onnx"), samples, given

    node = net.nodes[index]
    operands = enumerate(zip(node.input, _operand_names(node, net.opset)))
    return Subject(op, {at: name for at, (operand, name) in operands if operand in constants}, save)


def _onnx_models() -> Iterator[tuple[str, Net, Any]]:
    for op, case in (operator_cases.CASES | _ONNX).items():
        yield (op, net := Net(), case(net, _convolved(net))) if op in _ONNX else (op, *operator_cases.case_net(op))
    for cases in (onnx_rarer_cases.CASES, onnxruntime_cases.CASES, onnxruntime_cases.ROUNDING_CASES):
        for name, make in cases.items():
            yield name, (net := Net()), make(net)


def _onnx_subjects() -> Iterator[tuple[str, Subject]]:
    for name, net, outputs in _onnx_models():
        for index, node in enumerate(net.nodes):
            yield name, _onnx_subject(f"{node.domain}.{node.op_type}".lstrip("."), net, outputs, index)


def _tflite_subject(flat: Flat, outputs: Any, operator: Any) -> Subject:
    def constant(index: int) -> Any:
        tensor = flat.graph.tensors[index]
        data = flat.model.buffers[tensor.buffer].data
        if index < 0 or data is None or tensor.sparsity:
            return None
        return data.view(_TFLITE_TYPES[tensor.type]).reshape(tensor.shape)

    def save(folder: Path, count: int, computed: int | None) -> tuple[Path, Samples, Samples]:
        changed, given = copy.deepcopy(flat), {}
        samples = changed.samples(count)
        if computed is not None:
            tensor = changed.graph.tensors[index := operator.inputs[computed]]
            given[tensor.name], tensor.buffer = constant(index), 0
            changed.graph.inputs.append(index)
        (path := folder / "model.tflite").write_bytes(changed.content(outputs))
        return path, samples, given

    code = flat.model.operatorCodes[operator.opcodeIndex]
    constants = {at: f"input {at}" for at, index in enumerate(operator.inputs) if constant(index) is not None}
    return Subject(code.customCode or _TFLITE_OPERATORS[code.builtinCode], constants, save)


def _tflite_subjects() -> Iterator[tuple[str, Subject]]:
    models = [(name, flat := Flat(), make(flat)) for name, make in (_TFLITE | RECURRENT).items()]
    for cases in (
        tflite_cases.COMMON,
        tflite_cases.ON_THE_NPU,
        tflite_cases.ON_THE_CPU,
        tflite_cases.WITHOUT_A_RUNTIME,
    ):
        models += [(name, flat := Flat(), make(flat, flat.input(tflite_cases.SHAPE))) for name, make in cases.items()]
    for name, flat, outputs in models:
        for operator in flat.graph.operators:
            yield name, _tflite_subject(flat, outputs, operator)


def subjects(source: str) -> dict[str, Subject]:
    """For each operator the first model that is named after it, or else the first that holds it."""
    found = list(_onnx_subjects() if source == "ONNX" else _tflite_subjects())
    named = [subject for name, subject in found if name == subject.op]
    return {subject.op: subject for subject in reversed([*named, *(subject for _, subject in found)])}
