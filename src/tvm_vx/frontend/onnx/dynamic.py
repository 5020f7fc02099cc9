"""Dynamically quantized layers, as the real layers that they stand for.

Their activations are rounded only to suit a CPU, by a range that the NPU cannot change from run to run. So they stay
unrounded until calibration gives them formats.
"""

from collections import defaultdict

import onnx

from tvm_vx.frontend.onnx import reading
from tvm_vx.frontend.onnx.quantized import spread
from tvm_vx.frontend.onnx.recurrent import recurrent
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.ir.builders.builder import const
from tvm_vx.ir.graph import Node

UNROUNDED = "UnroundedDynamicQuantizeLinear"
# Where each takes its first operand's scale, and its zero point.
_OPERANDS = {"ConvInteger": (None, 2), "MatMulInteger": (None, 2), "MatMulIntegerToFloat": (2, 4), "QAttention": (3, 6)}


class _Uses:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._outputs, self._makers = (
            {value.name for value in graph.output},
            {x: n for n in graph.node for x in n.output},
        )
        self._readers = defaultdict[str, list[onnx.NodeProto]](list)
        for node in graph.node:
            for name in dict.fromkeys(reading.reads(node)):
                self._readers[name].append(node)

    def _only_reader(self, name: str, op_type: str) -> onnx.NodeProto | None:
        readers = [] if name in self._outputs else self._readers[name]
        return readers[0] if len(readers) == 1 and readers[0].op_type == op_type else None

    def _scaler(self, product: onnx.NodeProto, scale: str) -> onnx.NodeProto | None:
        """The node by which this product gets its first operand's scale."""
        if (at := _OPERANDS[product.op_type][0]) is not None:
            return product if product.input[at] == scale else None
        cast = self._only_reader(product.output[0], "Cast")
        if (scaled := cast and self._only_reader(cast.output[0], "Mul")) is None or scale in scaled.input:
            return scaled
        makers = (self._makers.get(name) for name in scaled.input)
        both = next((node for node in makers if node and node.op_type == "Mul" and scale in node.input), None)
        return both if both and all(each.op_type == "Mul" for each in self._readers[both.output[0]]) else None

    def only_feeds_layers(self, rounding: onnx.NodeProto) -> bool:
        codes, scale, zero = rounding.output
        products = self._readers[codes]
        for each in products:
            if each.op_type not in _OPERANDS or list(each.input).count(codes) != 1 or each.input[0] != codes:
                return False
            if zero not in each.input[_OPERANDS[each.op_type][1] :][:1]:
                return False
        scalers = [self._scaler(each, scale) for each in products]
        return (
            all(scalers)
            and self._outputs.isdisjoint(rounding.output)
            and all(each in scalers for each in self._readers[scale])
            and all(each in products for each in self._readers[zero])
        )


def leave_unrounded(graph: onnx.GraphProto) -> None:
    uses = _Uses(graph) if any(node.op_type == "DynamicQuantizeLinear" for node in graph.node) else None
    for node in graph.node:
        if uses and node.op_type == "DynamicQuantizeLinear" and len(node.output) == 3 and uses.only_feeds_layers(node):
            node.op_type = UNROUNDED
        for inner in reading.subgraphs(node):
            leave_unrounded(inner)


converts(UNROUNDED)(lambda site: [site[0], const(1.0), const(0, dtype="uint8")])


def real_values(site: Site, codes: int, scale: int, zero: int, axis: int = -1) -> Node:
    """Of the operands at these positions. They get no format, since they need not keep their codes."""
    x, build = site.real(codes), site.build
    centred = x if site[codes].is_real else build.subtract(x, spread(site, site.optional(zero), x, axis))
    gain = spread(site, site[scale], x, axis)
    return centred if gain.is_const and (gain.value == 1).all() else build.multiply(centred, gain)


def _biased(site: Site, product: Node, bias: int) -> Node:
    return product if site.optional(bias) is None else site.build.add(product, site[bias])


@converts("com.microsoft.DynamicQuantizeMatMul")
def _product(site: Site) -> Node:
    return _biased(site, site.build.matmul(site[0], real_values(site, 1, 2, 3)), 4)


@converts("com.microsoft.MatMulIntegerToFloat")
def _product_of_codes(site: Site) -> Node:
    return _biased(site, site.build.matmul(real_values(site, 0, 2, 4, -2), real_values(site, 1, 3, 5)), 6)


@converts("com.microsoft.DynamicQuantizeLSTM")
def _lstm(site: Site) -> list[Node]:
    def weights(at: int) -> Node:
        """The file has them transposed, with a scale for each direction, and perhaps for each row."""
        scale, zero = (build.reshape(site.real(6 + 2 * at + n), (site[at].shape[0], -1, 1)) for n in (0, 1))
        return build.multiply(build.subtract(build.move_axis(site.real(at), 1, 2), zero), scale)

    build = site.build
    return recurrent(site, "lstm", weights(1), weights(2), site.inputs[3:8])
