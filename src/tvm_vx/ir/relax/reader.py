"""From Relax to the graph view. Calls that it does not know become opaque nodes."""

import json
import math
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tvm_vx.errors import UnsupportedError
from tvm_vx.formats import FP16, Format, Shape
from tvm_vx.ir import ops
from tvm_vx.ir.builders import windows
from tvm_vx.ir.builders.activations import batch_norm
from tvm_vx.ir.builders.builder import Builder, PadMode, const, normal_axis, parameter
from tvm_vx.ir.builders.filter_layout import relayout
from tvm_vx.ir.builders.rounding import tidy_rounding
from tvm_vx.ir.graph import Graph, Node, Origin, items
from tvm_vx.ir.relax import opaque, own_ops
from tvm_vx.ir.relax.spelled import largest, spelled

Value = Node | list[Node]
_RESHAPES = ("reshape", "squeeze", "expand_dims", "flatten", "batch_flatten")
_GENERATORS = ("arange", "full", "full_like", "ones", "ones_like", "tril", "triu", "zeros", "zeros_like")
_ON_INDICES: dict[str, Any] = {"mod": np.fmod, "floor_mod": np.mod, "clip": np.clip}
_PAD_MODES: dict[str, PadMode] = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_BY_NAME = {kind.relax_name.removeprefix("nn."): kind for kind in ops.OPERATORS.values()}
_REDUCTIONS = {name: kind for name, kind in _BY_NAME.items() if issubclass(kind, ops.Reduction)}
# Relax's softplus has attributes that ours lacks.
_PLAIN = {
    name: kind
    for name, kind in _BY_NAME.items()
    if issubclass(kind, ops.Elementwise) and not fields(kind) and kind is not ops.Softplus
}


def _ints(values: Any) -> list[int]:
    return [int(value) for value in getattr(values, "fields", values)]


def _origin(variable: Any, call: Any) -> Origin:
    span = variable.span
    if span is not None and str(span.source_name.name).startswith('["'):
        source, op_type, role = json.loads(str(span.source_name.name))
        return Origin(source, op_type, role, span.line - 1 if span.line else None)
    return Origin(str(variable.name), str(getattr(getattr(call, "op", None), "name", "")).split(".")[-1])


def window_of(attrs: Any, kernel: Any) -> windows.Window:
    pads = _ints(attrs.padding)
    rank = len(pads) // 2
    return windows.Window(_ints(kernel), _ints(attrs.strides), _ints(attrs.dilation), pads[:rank], pads[rank:])


def _in_channel_order(build: Builder, x: Node, layout: str, apply: Callable[[Node], Node]) -> Node:
    ours = "NCHW" if x.rank == 4 else "NCW"
    return relayout(build, apply(relayout(build, x, layout, ours)), ours, layout)


def _convolution(build: Builder, name: str, attrs: Any, x: Node, weights: Node) -> Node | None:
    if not weights.is_const or attrs.data_layout != attrs.out_layout or len(attrs.data_layout) != x.rank:
        return None
    spatial, groups = "HW" if x.rank == 4 else "W", int(attrs.groups)
    if not name.endswith("transpose"):
        filters = relayout(build, weights, attrs.kernel_layout, "OI" + spatial)
        window, apply = window_of(attrs, filters.shape[2:]), windows.convolution
    else:
        stored = relayout(build, weights, attrs.kernel_layout, "IO" + spatial)
        filters, plain = windows.swap_filter_channels(build, stored, groups), window_of(attrs, stored.shape[2:])
        after = np.subtract(plain.after, _ints(attrs.output_padding)).tolist()
        window = windows.Window(plain.kernel, plain.strides, plain.dilation, plain.before, after)
        apply = windows.transposed_convolution
    return _in_channel_order(build, x, attrs.data_layout, lambda x: apply(build, x, filters, None, window, groups))


def _rounding(build: Builder, name: str, attrs: Any, x: Node, scale: Node, zero_point: Node) -> Node | None:
    dtype = str(attrs.out_dtype) if name == "quantize" else x.dtype
    real = x.dtype if name == "quantize" else str(attrs.out_dtype)
    if not (scale.is_const and zero_point.is_const and real == "float32" and "int" in dtype):
        return None
    axis = normal_axis(attrs.axis, x.rank) if max(scale.size, zero_point.size) > 1 else None
    return build.op(
        (ops.Quantize if name == "quantize" else ops.Dequantize)(Format.of(dtype, scale.value, zero_point.value, axis)),
        x,
    )


def _slice(build: Builder, call: Any, x: Node) -> Node:
    axes, begin, end, *strides = (_ints(arg) for arg in call.args[1:])
    ranges = [range(extent) for extent in x.shape]
    for axis, *bounds in zip(axes, begin, end, *strides):
        ranges[axis] = ranges[axis][slice(*bounds)]
    return build.index(x, ranges)


def _movement(build: Builder, name: str, call: Any, args: list[Node], result_type: Any) -> Value | None:
    attrs, x = call.attrs, args[0]
    match name:
        case _ if name in _RESHAPES:
            return build.reshape(x, opaque.static_result(result_type, f"the result of {name}")[0])
        case "broadcast_to":
            return build.broadcast(x, opaque.static_result(result_type, f"the result of {name}")[0])
        case "permute_dims":
            axes = range(x.rank)[::-1] if attrs.axes is None else _ints(attrs.axes)
            return build.transpose(x, [axis % x.rank for axis in axes])
        case "concat" if attrs.axis is not None:
            return build.concat(args, int(attrs.axis))
        case "stack":
            return build.stack(args, int(attrs.axis or 0))
        case "split":
            shapes = [opaque.static_result(field, "a part")[0] for field in result_type.fields]
            return build.split(x, int(attrs.axis), [shape[int(attrs.axis)] for shape in shapes])
        case "strided_slice":
            return _slice(build, call, x)
        case "flip":
            return build.op(ops.Flip(normal_axis(int(attrs.axis), x.rank)), x)
        case "tile" if len(attrs.repeats) == x.rank:
            return build.op(ops.Tile(_ints(attrs.repeats)), x)
        case "take" if attrs.axis is not None and attrs.mode in ("fast", "wrap") and len(args) == 2:
            axis = int(attrs.axis)
            return build.take(x, args[1].value % x.shape[axis] if args[1].is_const else args[1], axis)
        case "pad" if attrs.pad_mode in _PAD_MODES:
            widths, mode = _ints(attrs.pad_width), _PAD_MODES[str(attrs.pad_mode)]
            return build.pad(x, widths[::2], widths[1::2], mode, float(attrs.pad_value))
    return None


def _arithmetic(build: Builder, name: str, call: Any, args: list[Node]) -> Node | None:
    attrs, x = call.attrs, args[0]
    match name:
        case _ if name in _PLAIN and len(args) == len(call.args):
            return build.op(_PLAIN[name](), *args)
        case "astype" if (x.dtype, str(attrs.dtype)) == ("float32", "float16"):
            return build.op(ops.Quantize(FP16), x)
        case "astype" if (x.dtype, str(attrs.dtype)) == ("float16", "float32"):
            return build.op(ops.Dequantize(FP16), x)
        case "astype":
            return build.astype(x, str(attrs.dtype))
        case "quantize" | "dequantize":
            return _rounding(build, name, attrs, *args)
        case _ if name in _REDUCTIONS and (attrs.axis is not None or not name.startswith("arg")):
            axes = range(x.rank) if attrs.axis is None else np.ravel(attrs.axis).tolist()
            return build.reduce(_REDUCTIONS[name], x, axes, bool(attrs.keepdims))
    if not x.is_real:
        return None
    match name:
        case "clip":
            bounds = [float(arg.value) for arg in call.args[1:]]
            return build.clip(x, *(bound * math.inf if abs(bound) >= ops.FLOAT32_MAX else bound for bound in bounds))
        case "relu6":
            return build.clip(x, 0, 6)
        case "leakyrelu":
            return build.op(ops.LeakyRelu(float(attrs.alpha)), x)
        case "prelu":
            slope = [-1 if axis == normal_axis(attrs.axis, x.rank) else 1 for axis in range(x.rank)]
            return build.op(ops.PRelu(), x, build.reshape(args[1], slope))
        case "softplus" if attrs.beta == 1 and attrs.threshold >= 20:
            return build.op(ops.Softplus(), x)
        case "gelu" | "gelu_tanh":
            return build.op(ops.Gelu(name == "gelu_tanh"), x)
        case "softmax":
            return build.op(ops.Softmax(normal_axis(attrs.axis, x.rank)), x)
        case "layer_norm" if attrs.center and attrs.scale and _ints(attrs.axes) in ([-1], [x.rank - 1]):
            return build.op(ops.LayerNorm([x.rank - 1], attrs.epsilon), *args)
    return None


def _layer(build: Builder, name: str, call: Any, args: list[Node], shape: Shape) -> Node | None:
    attrs, x = call.attrs, args[0]
    match name:
        case "matmul":
            return build.matmul(*args)
        case "conv1d" | "conv2d" | "conv1d_transpose" | "conv2d_transpose":
            return _convolution(build, name, attrs, *args)
        case "max_pool1d" | "max_pool2d" | "avg_pool1d" | "avg_pool2d" if attrs.layout == attrs.out_layout:
            options = (window_of(attrs, attrs.pool_size), bool(attrs.ceil_mode), bool(attrs.count_include_pad))
            return _in_channel_order(build, x, attrs.layout, lambda x: windows.pool(build, name[:3], x, *options))
        case "resize2d" if (attrs.layout, attrs.method) == ("NCHW", "linear"):
            coordinates = str(attrs.coordinate_transformation_mode)
            if coordinates in ("half_pixel", "align_corners", "asymmetric"):
                return build.op(ops.Resize2d(size=shape[2:], coordinates=coordinates), x)
    return spelled(build, name, attrs, args, shape) if all(each.is_real for each in args) else None


def _generated(call: Any, args: list[Node], result_type: Any) -> Node | None:
    """What Relax makes from no tensor, or from constants by an operator that we lack, as a constant."""
    name = str(call.op.name).removeprefix("relax.")
    if name not in (*_GENERATORS, *_ON_INDICES) or not isinstance(result_type, relax.TensorType):
        return None
    shape, dtype = opaque.static_result(result_type, f"the result of {name}")
    numbers = [arg.value for arg in call.args if isinstance(arg, tvm.tirx.IntImm | tvm.tirx.FloatImm)]
    match name.removesuffix("_like"):
        case "zeros" | "ones":
            return const(np.full(shape, name.startswith("ones"), dtype))
        case "full" if args[-1].is_const:
            return const(np.full(shape, args[-1].value, dtype))
        case "arange" if len(numbers) == 3:
            return const(numbers[0] + numbers[2] * np.arange(shape[0]), dtype=dtype)
        case "tril" | "triu" if args[0].is_const and len(numbers) == 1:
            return const(getattr(np, name)(args[0].value, numbers[0]))
        case _ if name in _ON_INDICES and all(each.is_const for each in args):
            return const(_ON_INDICES[name](*(each.value for each in args), *numbers), dtype=dtype)
    return None


class _Reader:
    def __init__(self, function: Any) -> None:
        self.inputs = tuple(
            parameter(str(each.name), *opaque.static_result(each.ty, f"the parameter '{each.name}'"))
            for each in function.params
        )
        self._values: dict[Any, Value] = dict(zip(function.params, self.inputs))

    def value(self, expr: Any) -> Value:
        if isinstance(expr, relax.Tuple):
            return [self.tensor(field) for field in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            whole = self.value(expr.tuple_value)
            return (whole if isinstance(whole, list) else items(whole))[expr.index]
        if expr not in self._values:
            if not isinstance(expr, tvm.ir.GenericConst):
                raise UnsupportedError(f"it holds a {type(expr).__name__}, and only tensor operations are read")
            array = expr.value.numpy()
            self._values[expr] = Node(ops.Constant(), (), array.shape, array.dtype.name, data=array)
        return self._values[expr]

    def tensor(self, expr: Any) -> Node:
        if not isinstance(node := self.value(expr), Node):
            raise UnsupportedError("it holds a nested tuple")
        return node

    def bind(self, binding: Any) -> None:
        if not isinstance(binding, relax.VarBinding):
            raise UnsupportedError("it has shapes that are known only at run time")
        variable, expr = binding.var, binding.value
        is_call = isinstance(expr, relax.Call)
        self._values[variable] = self._call(expr, variable) if is_call else self.value(expr)

    def _call(self, call: Any, variable: Any) -> Value:
        # A tuple that was bound to a name is spelled out, so that each tensor in it is an operand.
        given = [
            relax.Tuple([relax.TupleGetItem(arg, at) for at in range(len(arg.ty.fields))])
            if isinstance(arg, relax.Var) and isinstance(arg.ty, relax.TupleType)
            else arg
            for arg in call.args
        ]
        args = [self.tensor(operand) for operand in opaque.tensor_operands(given)]
        build = Builder(_origin(variable, call))
        if isinstance(call.op, tvm.ir.Op) and args and (known := self._known(build, call, args, variable.ty)):
            return known
        if isinstance(call.op, tvm.ir.Op) and (made := _generated(call, args, variable.ty)):
            return made
        template = relax.Call(call.op, given, call.attrs, call.ty_args)
        return opaque.from_call(template, variable.ty, args, build.origin)

    @staticmethod
    def _known(build: Builder, call: Any, args: list[Node], result_type: Any) -> Value | None:
        full_name = str(call.op.name)
        name = full_name.split(".")[-1]
        if full_name in own_ops.KINDS:
            operator = own_ops.operator_of(call)
            return build.op(operator, *args)
        if full_name.removesuffix(name) not in ("relax.", "relax.nn.", "relax.image."):
            return None
        if name == "batch_norm" and not call.attrs.training and call.attrs.center and call.attrs.scale:
            x, *statistics = args
            along = [-1 if axis == normal_axis(call.attrs.axis, x.rank) else 1 for axis in range(x.rank)]
            parts = (build.reshape(each, along) for each in statistics)
            return [batch_norm(build, x, *parts, epsilon=call.attrs.epsilon), *statistics[2:]]
        if found := _movement(build, name, call, args, result_type) or _arithmetic(build, name, call, args):
            return found
        if name == "topk" and args[0].is_real:
            return largest(build, call.attrs, args[0])
        if not isinstance(result_type, relax.TensorType) or not args[0].is_real:
            return None
        shape, dtype = opaque.static_result(result_type, f"the result of {name}")
        layer = _layer(build, name, call, args, shape)
        return layer if layer and (layer.shape, layer.dtype) == (shape, dtype) else None


def _join_biases(graph: Graph) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        if not node.is_a(ops.Add) or not (layer := node.args[0]).is_a(ops.Weighted) or not node.args[1].is_const:
            return None
        offsets = node.args[1]
        if offsets.shape != (1, layer.shape[1], *[1] * (layer.rank - 2)) or not graph.used_once(old.args[0]):
            return None
        return layer.with_args(*layer.args[:2], const(layer.args[2].value + offsets.value.ravel()))

    return graph.rewrite(rule)


def read_function(function: Any) -> Graph:
    if not function.is_pure:
        raise UnsupportedError("it has side effects")
    reader = _Reader(function)
    for block in function.body.blocks:
        for binding in block.bindings:
            reader.bind(binding)
    returned = reader.value(function.body.body)
    outputs = returned if isinstance(returned, list) else items(returned)
    return tidy_rounding(_join_biases(Graph(reader.inputs, tuple(outputs))))
