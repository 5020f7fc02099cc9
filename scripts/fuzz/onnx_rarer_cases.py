"""Small models of the ONNX operators that are folded, need the CPU, or suit only some formats."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from scripts.common.onnx_graphs import Net


def _image(net: Net) -> str:
    return net.input(1, 4, 5, 6)


def _bytes(net: Net, *shape: int) -> str:
    return net.input(*shape, dtype="uint8")


def _unary(op: str, offset: float = 0.0) -> Callable[[Net], Any]:
    return lambda net: net.node(op, net.Add(net.Tanh(_image(net)), offset))


def _bitwise(op: str) -> Callable[[Net], Any]:
    return lambda net: net.node(op, _bytes(net, 8), _bytes(net, 8))


def _added(constant: Callable[[Net, str], str]) -> Callable[[Net], Any]:
    def build(net: Net) -> Any:
        x = net.input(6, 6)
        return net.Add(x, net.Cast(constant(net, x), to=TensorProto.FLOAT))

    return build


def _dynamic(op: str, shape: tuple[int, ...]) -> Callable[[Net], Any]:
    def build(net: Net) -> Any:
        codes, scale, zero = net.DynamicQuantizeLinear(_image(net), outputs=3)
        weights = net.random.integers(0, 128, shape).astype(np.uint8)
        sums = net.Cast(net.node(op, codes, weights, zero, np.uint8(64)), to=TensorProto.FLOAT)
        return net.Mul(sums, net.Mul(scale, 0.01))

    return build


def _unpooled(net: Net) -> Any:
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    return net.MaxUnpool(*net.MaxPool(net.input(1, 4, 6, 6), outputs=2, **window), **window)


def _aligned(net: Net) -> Any:
    boxes = np.float32([[1, 1, 4, 3], [0, 2, 5, 4]])
    return net.RoiAlign(_image(net), boxes, [0, 0], output_height=2, output_width=2, sampling_ratio=2)


CASES: dict[str, Callable[[Net], Any]] = {
    **{op: _unary(op) for op in ("Acos", "Asin", "Asinh", "Atan", "Atanh", "IsInf", "IsNaN")},
    **{op: _bitwise(op) for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")},
    "Acosh": _unary("Acosh", 2.0),
    "BitShift": lambda n: n.BitShift(_bytes(n, 8), np.uint8(2), direction="RIGHT"),
    "BitwiseNot": lambda n: n.BitwiseNot(_bytes(n, 8)),
    "Constant": _added(lambda n, _: n.Constant(value=numpy_helper.from_array(n.weights(6)))),
    "ConstantOfShape": _added(lambda n, _: n.ConstantOfShape([6], value=numpy_helper.from_array(n.weights(1)))),
    "ConvInteger": _dynamic("ConvInteger", (3, 4, 3, 3)),
    "DeformConv": lambda n: n.DeformConv(_image(n), n.weights(3, 4, 2, 2), n.input(1, 8, 4, 5)),
    "EyeLike": _added(lambda n, x: n.EyeLike(x)),
    "MatMulInteger": _dynamic("MatMulInteger", (6, 3)),
    "MaxUnpool": _unpooled,
    "MelWeightMatrix": _added(lambda n, _: n.MelWeightMatrix(np.int64(6), np.int64(10), np.int64(8000), 0.0, 4000.0)),
    "Mod": lambda n: n.Mod(_image(n), 0.7, fmod=1),
    "NonMaxSuppression": lambda n: n.NonMaxSuppression(n.input(1, 20, 4), n.input(1, 1, 20), [5], np.float32([0.5])),
    "NonZero": lambda n: n.NonZero(n.Relu(n.input(12))),
    "OneHot": lambda n: n.OneHot(n.ArgMax(_image(n), axis=1), np.int64(4), np.float32([0, 1])),
    "Range": _added(lambda n, _: n.Range(0.0, 3.0, 0.5)),
    "RoiAlign": _aligned,
    "SequenceLength": _added(lambda n, x: n.SequenceLength(n.SequenceInsert(n.SequenceEmpty(), x))),
    "Shape": _added(lambda n, x: n.Shape(x, end=1)),
    "Size": _added(lambda n, x: n.Size(x)),
    "TopK": lambda n: n.Neg(n.TopK(n.input(1, 30), [5], outputs=2)[0]),
}
