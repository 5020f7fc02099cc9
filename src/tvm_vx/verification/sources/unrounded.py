"""A dynamically quantized ONNX model without its rounding of activations, for onnxruntime to run.

That is what such a model is compiled from. The weights stay the file's.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvm_vx.formats import Array
from tvm_vx.frontend.onnx import dynamic, reading

ROUNDING = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
_MOST_OPERANDS = 12


class _RealLayers:
    def __init__(self) -> None:
        self._names = (f"unrounded:{number}" for number in itertools.count())
        self._unrounded: set[str] = set()
        self._nodes: list[onnx.NodeProto] = []

    def _add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(op_type, inputs, [name := next(self._names)], **attributes))
        return name

    def _constant(self, value: Array) -> str:
        return self._add("Constant", value=numpy_helper.from_array(value))

    def _weights(self, codes: str, scale: str, zero: str, shape: Sequence[int] = ()) -> str:
        """`shape` lines the scale and the zero point up with the codes."""
        real = self._add("Cast", codes, to=onnx.TensorProto.FLOAT)
        for op_type, operand in (("Sub", zero), ("Mul", scale)):
            if operand:
                term = self._add("Cast", operand, to=onnx.TensorProto.FLOAT)
                term = self._add("Reshape", term, self._constant(np.array(shape, np.int64))) if shape else term
                real = self._add(op_type, real, term)
        return real

    def _recurrent_weights(self, codes: str, scale: str, zero: str) -> str:
        return self._add("Transpose", self._weights(codes, scale, zero, (0, 1, -1)), perm=(0, 2, 1))

    def _product(self, x: str, weights: str, bias: str) -> tuple[str, list[str]]:
        return ("Add", [self._add("MatMul", x, weights), bias]) if bias else ("MatMul", [x, weights])

    def _real_form(self, node: onnx.NodeProto) -> tuple[str, list[str]] | None:
        """The operator and the operands that give the node's results."""
        x, codes, *rest = list(node.input) + [""] * _MOST_OPERANDS
        match node.op_type:
            case "DynamicQuantizeMatMul":
                return self._product(x, self._weights(codes, rest[0], rest[1]), rest[2])
            case "DynamicQuantizeLSTM":
                both = self._recurrent_weights(codes, *rest[6:8]), self._recurrent_weights(rest[0], *rest[8:10])
                return "LSTM", [x, *both, *rest[1:6]]
            case "ConvInteger" | "MatMulInteger" if x in self._unrounded:
                return node.op_type.removesuffix("Integer"), [x, self._weights(codes, "", rest[1])]
            case "MatMulIntegerToFloat" if x in self._unrounded:
                return self._product(x, self._weights(codes, rest[1], rest[3]), rest[4])
            case "QAttention" if x in self._unrounded:
                return "Attention", [x, self._weights(codes, rest[2], rest[5]), rest[0], rest[3], rest[6]]
        return None

    def _replace(self, node: onnx.NodeProto) -> None:
        if node.op_type == dynamic.UNROUNDED:
            values = node.input[0], self._constant(np.ones((), np.float32)), self._constant(np.zeros((), np.uint8))
            self._nodes += [helper.make_node("Identity", [x], [name]) for x, name in zip(values, node.output)]
            self._unrounded.add(node.output[0])
            return
        if form := self._real_form(node):
            node.op_type, node.input[:] = form
            node.domain = node.domain if node.op_type == "Attention" else ""
        self._nodes.append(node)

    def rewrite(self, graph: onnx.GraphProto) -> None:
        outer, self._nodes = self._nodes, []
        for node in graph.node:
            for inner in reading.subgraphs(node):
                self.rewrite(inner)
            self._replace(node)
        # Some of the types that it lists have changed.
        del graph.node[:], graph.value_info[:]
        graph.node.extend(self._nodes)
        self._nodes = outer


def take_rounding_out(model: onnx.ModelProto) -> None:
    dynamic.leave_unrounded(model.graph)
    _RealLayers().rewrite(model.graph)
