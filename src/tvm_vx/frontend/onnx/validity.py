"""Asking ONNX's own checker whether a model that could not be imported is at fault."""

from collections.abc import Sequence

import onnx

from tvm_vx.errors import first_line
from tvm_vx.frontend.onnx.definitions import schema_of, type_of
from tvm_vx.frontend.onnx.reading import needed, subgraphs
from tvm_vx.ir.graph import Node

_COMPLAINTS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, UnicodeDecodeError)
# Shape inference reads the values of shapes and axes, but not those of weights.
_LARGEST_SETTING = 64


def node_complaint(node: onnx.NodeProto, inputs: Sequence[Node | None], opset: int) -> str | None:
    """With the shapes that its operands really have, which the file may leave open."""
    if (schema := schema_of(node, opset)) is None or subgraphs(node):
        return None
    given = {name: value for name, value in zip(node.input, inputs) if value is not None}
    types = {name: type_of(value) for name, value in given.items()}
    small = {name: x for name, x in given.items() if x.is_const and x.size <= _LARGEST_SETTING}
    values = {name: onnx.numpy_helper.from_array(x.value) for name, x in small.items()}
    try:
        onnx.shape_inference.infer_node_outputs(
            schema, node, types, values, None, [onnx.helper.make_opsetid("", opset)]
        )
    except _COMPLAINTS as error:
        return first_line(error)
    return None


def complaint(content: bytes) -> str | None:
    """Leaves out what runtimes do not mind: the order of nodes, outputs with no type, and where weights are stored."""
    model = onnx.ModelProto.FromString(content)
    graph = model.graph
    try:
        nodes = [each.SerializeToString() for each in needed(graph.node, [output.name for output in graph.output])]
        del graph.node[:], graph.output[:]
        graph.node.extend(map(onnx.NodeProto.FromString, nodes))
        for tensor in graph.initializer:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                for entry in tensor.external_data:
                    entry.value = "#" if entry.key == "location" else entry.value
        graph.name = graph.name or "model"
        onnx.checker.check_model(model, full_check=True)
    except _COMPLAINTS as error:
        return first_line(error)
    return None
