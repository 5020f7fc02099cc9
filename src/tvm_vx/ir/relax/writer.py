"""From the graph view to Relax. Each format becomes a quantize and dequantize pair."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tvm_vx.formats import Array, Format, Shape
from tvm_vx.ir import operators
from tvm_vx.ir.builder import Builder
from tvm_vx.ir.graph import Graph, Node, Origin
from tvm_vx.ir.relax import own_ops
from tvm_vx.ir.relax.opaque import relax_type, with_operands
from tvm_vx.ir.windows import swap_filter_channels

_NN = ("leakyrelu", "relu", "silu", "softmax", "softplus")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def relax_const(value: Array) -> Any:
    return relax.const(np.array(value, order="C"), value.dtype.name)


def _span(origin: Origin) -> Any:
    name = tvm.ir.SourceName(json.dumps([origin.source, origin.op_type, origin.role]))
    return tvm.ir.Span(name, 0 if origin.step is None else origin.step + 1, 0, 0, 0)


def _parameters(number_format: Format) -> dict[str, Any]:
    shape = () if number_format.axis is None else (-1,)
    return {
        "scale": relax_const(np.array(number_format.scales, np.float32).reshape(shape)),
        "zero_point": relax_const(np.array(number_format.zero_points, number_format.dtype).reshape(shape)),
        "axis": number_format.axis or 0,
    }


def _quantize(x: Any, number_format: Format) -> Any:
    if number_format.is_float:
        return relax.op.astype(x, number_format.dtype)
    return relax.op.quantize(x, out_dtype=number_format.dtype, **_parameters(number_format))


def _dequantize(x: Any, number_format: Format) -> Any:
    if number_format.is_float:
        return relax.op.astype(x, "float32")
    return relax.op.dequantize(x, **_parameters(number_format))


def relax_call(node: Node, args: list[Any]) -> Any:
    """One Relax call for a node. A layer's bias is left to the caller."""
    op, attrs = node.op, dict(node.attrs)
    if op in own_ops.NAMES:
        return own_ops.make(op, args, attrs)
    if op in operators.REDUCTIONS:
        axes = node["axes"]
        return getattr(relax.op, op)(args[0], axes[0] if op.startswith("arg") else axes, keepdims=True)
    match op:
        case "relax":
            return with_operands(node["call"], args)
        case "item":
            return relax.TupleGetItem(args[0], node["index"])
        case "quantize":
            return _quantize(args[0], node["format"])
        case "dequantize":
            return _dequantize(args[0], node["format"])
        case "clip":
            return relax.op.clip(args[0], max(node["low"], -_FLOAT32_MAX), min(node["high"], _FLOAT32_MAX))
        case "concat":
            return relax.op.concat(args, node["axis"])
        case "transpose":
            return relax.op.permute_dims(args[0], node["axes"])
        case "slice":
            return relax.op.strided_slice(args[0], [*range(node.rank)], node["begin"], node["end"], node["strides"])
        case "pad":
            widths = [amount for pair in zip(node["before"], node["after"]) for amount in pair]
            return relax.op.nn.pad(args[0], widths, "constant", float(node["fill"]))
        case "take":
            return relax.op.take(*args, node["axis"], mode="wrap")
        case "dense":
            return relax.op.matmul(args[0], args[1])
        case "conv2d":
            return relax.op.nn.conv2d(args[0], args[1], **attrs)
        case "conv2d_transpose":
            padding = attrs.pop("padding")
            extra, kept = [max(-amount, 0) for amount in padding[2:]], [max(amount, 0) for amount in padding]
            return relax.op.nn.conv2d_transpose(args[0], args[1], padding=kept, output_padding=extra, **attrs)
        case "max_pool2d" | "avg_pool2d":
            counting = {"count_include_pad": node["count_pad"]} if op == "avg_pool2d" else {}
            return getattr(relax.op.nn, op)(args[0], node["kernel"], node["strides"], node["padding"], **counting)
        case "resize2d":
            return relax.op.image.resize2d(args[0], node["size"], coordinate_transformation_mode=node["coordinates"])
    return getattr(relax.op.nn if op in _NN else relax.op, op)(*args, **attrs)


class FunctionWriter:
    """Collects the bindings of one dataflow block, or with `builder` emits them into its current block."""

    def __init__(self, graph: Graph, callees: Mapping[str, Any] | None = None, builder: Any = None) -> None:
        self._builder = builder
        self._callees = {} if callees is None else callees
        self._bindings: list[Any] = []
        self._types: dict[tuple[Shape, str], Any] = {}
        self._filters: dict[tuple[Node, str, int], Any] = {}
        self._parameters = [relax.Var(node["name"], relax_type(node)) for node in graph.inputs]
        self.values: dict[Node, Any] = dict(zip(graph.inputs, self._parameters))

    def bind(self, expr: Any, node: Node, dtype: str | None = None) -> Any:
        if node.dtype == "tuple":
            result_type = relax_type(node)
        elif (result_type := self._types.get(key := (node.shape, dtype or node.dtype))) is None:
            result_type = self._types[key] = relax.TensorType(*key)
        if isinstance(expr, relax.Call):
            expr = relax.Call(expr.op, expr.args, expr.attrs, expr.ty_args, ret_ty=result_type)
        kind = relax.Var if self._builder and not self._builder.current_block_is_dataflow() else relax.DataflowVar
        variable = kind(f"v{len(self._bindings)}", result_type, _span(node.origin))
        self._bindings.append(relax.VarBinding(variable, expr))
        if self._builder:
            self._builder.emit_normalized(self._bindings[-1])
        return variable

    def value(self, node: Node) -> Any:
        if node not in self.values:
            self.values[node] = self._constant(node)
        return self.values[node]

    def _constant(self, node: Node) -> Any:
        if node.format is None:
            return relax_const(node.value)
        return self.bind(_dequantize(relax_const(node.format.encode(node.value)), node.format), node)

    def _layer(self, node: Node) -> Any:
        x, weights, bias = node.args
        key = (weights, node.op, node.attrs.get("groups", 1))
        if key not in self._filters:
            stored = weights if node.op == "conv2d" else swap_filter_channels(Builder(), weights, key[2])
            self._filters[key] = self.value(stored)
        product = self.bind(relax_call(node, [self.value(x), self._filters[key]]), node)
        if not bias.value.any():
            return product
        offsets = relax_const(bias.value.reshape(1, -1, *[1] * (node.rank - 2)))
        return self.bind(relax.op.add(product, offsets), node)

    def write(self, node: Node) -> None:
        if node.op in ("input", "const"):
            return
        if node.op in operators.WEIGHTED:
            result = self._layer(node)
        elif node.op == "convert":
            result = self.value(node.args[0])
        elif node.op == "call":
            result = self.bind(relax.Call(self._callees[node["name"]], [*map(self.value, node.args)]), node)
        else:
            result = self.bind(relax_call(node, [*map(self.value, node.args)]), node)
        self.values[node] = result if node.op == "dequantize" else self.rounded(result, node)

    def rounded(self, value: Any, node: Node) -> Any:
        if node.format is None:
            return value
        codes = self.bind(_quantize(value, node.format), node, node.format.dtype)
        return self.bind(_dequantize(codes, node.format), node)

    def finish(self, outputs: tuple[Node, ...], as_tuple: bool) -> Any:
        values = [self.value(node) for node in outputs]
        returned = relax.Tuple(values) if as_tuple or len(values) != 1 else values[0]
        output = relax.Var("output", returned.ty)
        block = relax.DataflowBlock([*self._bindings, relax.VarBinding(output, returned)])
        body = relax.SeqExpr([block], output)
        return relax.BlockBuilder().normalize(relax.Function(self._parameters, body, returned.ty))


def write_function(graph: Graph, as_tuple: bool = False, callees: Mapping[str, Any] | None = None) -> Any:
    """`callees` gives the module's variable for each function that a `call` node names."""
    writer = FunctionWriter(graph, callees)
    for node in graph.nodes:
        writer.write(node)
    return writer.finish(graph.outputs, as_tuple)
