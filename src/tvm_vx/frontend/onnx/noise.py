"""Random operators. Each one's result is a further input, which the host draws unless it is given."""

from collections.abc import Sequence

import onnx

from tvm_vx import limits
from tvm_vx.frontend.onnx import reading
from tvm_vx.ir.builders.builder import parameter
from tvm_vx.ir.graph import Node
from tvm_vx.package.ports import Port

KINDS = {
    "RandomNormal": "normal",
    "RandomNormalLike": "normal",
    "RandomUniform": "uniform",
    "RandomUniformLike": "uniform",
}


def as_an_input(node: onnx.NodeProto, inputs: Sequence[Node | None]) -> tuple[Node, Port]:
    given = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    like, kind = next(iter(inputs), None), KINDS[node.op_type]
    shape = like.shape if like else tuple(given["shape"])
    limits.check_shape(shape, "its result")
    dtype = reading.declared_dtype(given["dtype"]) if "dtype" in given else "float32"
    offset = given.get("mean" if kind == "normal" else "low", 0.0)
    gain = given.get("scale", 1.0) if kind == "normal" else given.get("high", 1.0) - offset
    return parameter(node.output[0], shape, dtype), Port(node.output[0], shape, dtype, noise=(kind, offset, gain))
