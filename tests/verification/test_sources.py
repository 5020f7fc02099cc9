"""The source runtime's settings depend on the operators that a model uses, and not on its names."""

from onnx import helper

from scripts.common.onnx_graphs import Net
from scripts.common.tflite_graphs import Flat
from tvm_vx.verification.sources.model_operators import onnx_operators, tflite_custom_operators


def test_onnx_operators_are_found_in_subgraphs_and_functions(net):
    branch = Net()
    body = branch.graph(branch.MatMulInteger("x", "x"))
    model = net.model(net.If(net.input(dtype="bool"), then_branch=body, else_branch=body, name="QLinearConv"))
    model.functions.append(
        helper.make_function("own", "F", ["a"], ["b"], [helper.make_node("QGemm", ["a"], ["b"])], [])
    )
    assert onnx_operators(model.SerializeToString()) == {"If", "MatMulInteger", "QGemm"}


def test_a_tflite_tensor_name_is_not_taken_for_an_operator():
    flat = Flat()
    y = flat.op("CUSTOM", [flat.op("ABS", [flat.input([2])], flat.tensor([2]))], flat.tensor([2]))
    flat.graph.tensors[y].name, flat.model.operatorCodes[1].customCode = "Convolution2DTransposeBias", "Mine"
    assert tflite_custom_operators(flat.content(y)) == {"Mine"}
