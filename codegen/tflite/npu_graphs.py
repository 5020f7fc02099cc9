"""The TIM-VX calls that the VX delegate makes of a partition, so that the driver can price and run it without one.

Each builtin is one call. TIM-VX then gives images their channels first: it transposes a tensor where a call needs
another layout, and later readers get the transposed one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tvm_vx.codegen.npu.graph import NpuGraph, Operation, Tensor
from tvm_vx.codegen.tflite import builtins
from tvm_vx.codegen.tflite.builtins import CHANNELS_LAST, CONVOLUTIONS, kind, options
from tvm_vx.codegen.tflite.guards.operands import Reading
from tvm_vx.codegen.tflite.partitions import Partition
from tvm_vx.formats import Format, Shape
from tvm_vx.ir.graph import Node

_OF_THE_SAME_NAME = "Abs Add Div Exp Log Maximum Minimum Neg Pow Relu Rsqrt Sin Sqrt Sub Tanh"
IN_ANY_LAYOUT = {
    **{name.upper(): name for name in _OF_THE_SAME_NAME.split()},
    **dict.fromkeys(("DEQUANTIZE", "QUANTIZE"), "DataConvert"),
    **{"HARD_SWISH": "HardSwish", "LOGISTIC": "Sigmoid", "MUL": "Multiply"},
    **{"LOGICAL_AND": "LogicalAnd", "LOGICAL_NOT": "LogicalNot", "LOGICAL_OR": "LogicalOr"},
}
_IN_THE_FILES_LAYOUT = {
    **{name.upper(): name for name in ("Cast", "Equal", "Floor", "Greater", "Less")},
    **{"GREATER_EQUAL": "GreaterOrEqual", "LESS_EQUAL": "LessOrEqual", "NOT_EQUAL": "NotEqual"},
    **{"BATCH_MATMUL": "Matmul", "FLOOR_DIV": "FloorDiv", "SELECT_V2": "Select"},
}
_REDUCTIONS = {"MEAN": "Mean", "REDUCE_MAX": "Max", "REDUCE_MIN": "Min", "REDUCE_PROD": "Prod", "SUM": "Sum"}


class _Laid(NamedTuple):
    """The file's tensor is `tensor.transpose(axes)`."""

    tensor: Tensor
    axes: Shape


def _unlaid(values: Sequence[Any], axes: Shape) -> Shape:
    """Something for each of the file's axes, in the order of the NPU's."""
    return tuple(values[axis] for axis in np.argsort(axes))


def _tensor(node: Node, axes: Shape) -> Tensor:
    data = np.ascontiguousarray(node.value.transpose(np.argsort(axes))) if node.is_const else None
    coding = node.format
    if coding and coding.axis is not None:
        coding = Format(coding.dtype, coding.scales, coding.zero_points, axes[coding.axis])
    return Tensor(_unlaid(node.shape, axes), node.dtype, coding, data)


def _own(node: Node) -> Shape:
    return tuple(range(node.rank))


class Translation:
    def __init__(self, partition: Partition) -> None:
        self.graph = NpuGraph([_tensor(node, _own(node)) for node in partition.inputs])
        self.nodes: dict[Operation, Node] = {}
        """The builtin of each call that is no transpose of TIM-VX's own."""
        self._laid = {node: _Laid(x, _own(node)) for node, x in zip(partition.inputs, self.graph.inputs)}
        self.readings: dict[tuple[Operation, int], Reading] = {}
        """Whose operand each operand of a call is. An output is numbered among the partition's."""
        self.results: dict[Node, Tensor] = {}
        outputs = {node: at for at, node in enumerate(partition.outputs)}
        for node in partition.nodes:
            self._node, self._source = node, node.origin.source
            self._translate(node)
            if node in outputs:
                self.results[node] = self._operand(node, _own(node), (None, outputs[node]))
        self.graph.outputs = [self.results[node] for node in partition.outputs]

    def _emit(self, call: str, inputs: Sequence[Tensor], result: Tensor, **parameters: Any) -> Operation:
        self.graph.operations.append(operation := Operation(call, list(inputs), [result], parameters, self._source))
        return operation

    def _operand(self, node: Node, axes: Shape, reading: Reading | None = None) -> Tensor:
        if node.is_const:
            return _tensor(node, axes)
        x, own = self._laid[node]
        if own != axes:
            order = _unlaid(own, axes)
            moved = self._emit("Transpose", [x], x.like(tuple(x.shape[axis] for axis in order)), axes=order)
            self.readings[moved, 0] = reading or (self._node, self._node.args.index(node))
            self._laid[node] = _Laid(moved.outputs[0], axes)
        return self._laid[node].tensor

    def _call(self, node: Node, call: str, inputs: Sequence[Tensor], axes: Shape, /, **parameters: Any) -> None:
        result = _tensor(node, axes)
        self.nodes[made := self._emit(call, inputs, result, **parameters)] = node
        self.readings |= {(made, at): (node, at) for at in range(len(inputs))}
        if options(node).get("fusedActivationFunction"):
            result = self._emit("Relu", [result], result.like(result.shape)).outputs[0]
        self._laid[node] = _Laid(result, axes)

    def _layout(self, node: Node) -> Shape:
        return next((self._laid[arg].axes for arg in node.args if not arg.is_const), _own(node))

    def _convolution(self, node: Node) -> None:
        (x, weights, bias), given = node.args, options(node)
        operands = [self._operand(x, CHANNELS_LAST), _tensor(weights, CHANNELS_LAST), _tensor(bias, (0,))]
        window = {"padding": builtins.padding(node), "strides": builtins.strides(node)}
        dilation, multiplier = (given["dilationHFactor"], given["dilationWFactor"]), given.get("depthMultiplier", 0)
        self._call(node, "Conv2d", operands, CHANNELS_LAST, **window, dilation=dilation, multiplier=multiplier)

    def _pool(self, node: Node) -> None:
        window = {"padding": builtins.padding(node), "kernel": builtins.spans(node), "strides": builtins.strides(node)}
        x, method = self._operand(node.args[0], CHANNELS_LAST), "MAX" if kind(node) == "MAX_POOL_2D" else "AVG_ANDROID"
        self._call(node, "Pool2d", [x], CHANNELS_LAST, type=method, **window)

    def _resize(self, node: Node) -> None:
        flags = {"align_corners": options(node)["alignCorners"], "half_pixel": options(node)["halfPixelCenters"]}
        size = {"factor": 0, "height": node.shape[1], "width": node.shape[2]}
        x, method = self._operand(node.args[0], CHANNELS_LAST), "bilinear" if "BILINEAR" in kind(node) else "nearest"
        self._call(node, "Resize", [x], CHANNELS_LAST, type=method, **size, **flags)

    def _transpose(self, node: Node) -> None:
        x, own = self._laid[node.args[0]]
        order = tuple(own[axis] for axis in node.args[1].value)
        if order == _own(node):
            self._call(node, "Reshape", [x], order, shape=node.shape)
        else:
            self._call(node, "Transpose", [x], _own(node), axes=order)

    def _rearrangement(self, node: Node) -> None:
        x, indices = self._operand(node.args[0], _own(node.args[0])), node.args[1]
        if kind(node) == "RESHAPE":
            self._call(node, "Reshape", [x], _own(node), shape=node.shape)
        elif kind(node) == "GATHER":
            self._call(
                node, "Gather", [x, self._operand(indices, _own(indices))], _own(node), axis=options(node)["axis"]
            )
        else:
            self._call(node, kind(node).title().replace("_", ""), [x], _own(node), axis=int(indices.value[0]))

    def _along_axes(self, node: Node) -> None:
        name, axes, settings = kind(node), self._layout(node), [arg.value for arg in node.args[1:]]
        x = self._operand(node.args[0], axes)
        if name == "STRIDED_SLICE":
            bounds = {key: _unlaid(each.tolist(), axes) for key, each in zip(("begin", "end", "strides"), settings)}
            self._call(node, "StridedSlice", [x], axes, **bounds, begin_mask=0, end_mask=0, shrink_mask=0)
        elif name == "PAD":
            before, after = (_unlaid(side.tolist(), axes) for side in settings[0].T)
            self._call(node, "Pad", [x], axes, before=before, after=after, fill=0)
        elif name == "SOFTMAX":
            self._call(node, "Softmax", [x], axes, beta=1.0, axis=axes[-1])
        elif name == "LEAKY_RELU":
            self._call(node, "LeakyRelu", [x], axes, alpha=options(node)["alpha"])
        else:
            reduced = [axes[axis] for axis in settings[0]]
            self._call(node, f"Reduce{_REDUCTIONS[name]}", [x], axes, axes=reduced, keep_dims=True)

    def _translate(self, node: Node) -> None:
        name = kind(node)
        special: dict[str, Callable[[Node], None]] = {
            **dict.fromkeys(CONVOLUTIONS, self._convolution),
            **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), self._pool),
            **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), self._resize),
            **dict.fromkeys(("ARG_MAX", "ARG_MIN", "GATHER", "RESHAPE"), self._rearrangement),
            **dict.fromkeys(("LEAKY_RELU", "PAD", "SOFTMAX", "STRIDED_SLICE", *_REDUCTIONS), self._along_axes),
            "TRANSPOSE": self._transpose,
        }
        if name in special:
            return special[name](node)
        axes = _own(node) if name in _IN_THE_FILES_LAYOUT else self._layout(node)
        operands = [self._operand(arg, axes) for arg in node.args]
        if name == "CONCATENATION":
            return self._call(node, "Concat", operands, axes, axis=axes[options(node)["axis"]], count=len(operands))
        if name == "PRELU":
            return self._call(node, "Prelu", operands, axes, axis=axes[-1])
        return self._call(node, (IN_ANY_LAYOUT | _IN_THE_FILES_LAYOUT)[name], operands, axes)
