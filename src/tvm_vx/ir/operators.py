"""The operators that passes understand: their kinds, result shapes, and values on constants.

Operands of an elementwise operator have equal ranks. Reductions keep their axes. Windows are NCHW with
padding as top, left, bottom, right. `dense`, `conv2d` and `conv2d_transpose` take constant weights with
the output channels first, and a constant bias.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.formats import Array, Shape
from tvm_vx.ir.graph import Node

Formula = Callable[..., Any]

UNARY: dict[str, Formula] = {
    **{
        name: getattr(np, name)
        for name in ["abs", "ceil", "cos", "exp", "floor", "log", "negative", "sign", "sin", "sqrt", "square", "tanh"]
    },
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "convert": lambda x: x,
    "erf": np.vectorize(math.erf, otypes=[np.float32]),
    "hard_sigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "leakyrelu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "linear": lambda x, gain, offset: gain * x + offset,
    "logical_not": np.logical_not,
    "relu": lambda x: np.maximum(x, 0),
    "round": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "astype": lambda x, dtype: x.astype(dtype),
}
COMPARISONS: dict[str, Formula] = {
    name: getattr(np, name)
    for name in ["equal", "greater", "greater_equal", "less", "less_equal", "not_equal", "logical_and", "logical_or"]
}
BROADCASTING: dict[str, Formula] = {
    **{
        name: getattr(np, name)
        for name in ["add", "divide", "maximum", "minimum", "multiply", "power", "subtract", "where"]
    },
    **COMPARISONS,
    "prelu": lambda x, slope: np.where(x < 0, slope * x, x),
}
MOVEMENT: dict[str, Formula] = {
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "flip": np.flip,
    "pad": lambda x, before, after, mode, fill: np.pad(
        x, list(zip(before, after)), mode, **({"constant_values": fill} if mode == "constant" else {})
    ),
    "reshape": lambda x, shape: x.reshape(shape),
    "slice": lambda x, begin, end, strides: x[tuple(map(slice, begin, end, strides))],
    "take": np.take,
    "tile": lambda x, repeats: np.tile(x, repeats),
    "transpose": np.transpose,
}


def _reduction(name: str) -> Formula:
    return lambda x, axes: getattr(np, name)(x, axes if not name.startswith("arg") else axes[0], keepdims=True)


REDUCTIONS = {name: _reduction(name) for name in ("argmax", "argmin", "max", "mean", "min", "prod", "sum")}
ELEMENTWISE = UNARY | BROADCASTING
VIEWS = ("reshape", "transpose")
WEIGHTED = ("dense", "conv2d", "conv2d_transpose")
POOLS = ("max_pool2d", "avg_pool2d")

FORMULAS: dict[str, Formula] = {
    **ELEMENTWISE,
    **MOVEMENT,
    **REDUCTIONS,
    "dense": lambda x, weights, bias: x @ weights.T + bias,
    "dequantize": lambda x, format: format.decode(x),
    "matmul": np.matmul,
    "quantize": lambda x, format: format.encode(x),
}


def data_args(node: Node) -> tuple[Node, ...]:
    """The operands whose values a movement operator copies."""
    return node.args[:1] if node.op == "take" else node.args


def copies_values(node: Node) -> bool:
    """Whether every result is one of the operands' values or zero, so that it needs no new rounding."""
    return node.op == "max_pool2d" or (node.op in MOVEMENT and not node.attrs.get("fill"))


def is_contiguous(whole: Shape, part: Shape) -> bool:
    """Whether a block of shape `part` lies in one piece inside a tensor of shape `whole`."""
    first = next((axis for axis, extent in enumerate(part) if extent > 1), len(part))
    return whole[first + 1 :] == part[first + 1 :]


def multiply_accumulates(node: Node) -> int:
    if node.op == "matmul":
        return node.size * node.args[0].shape[-1]
    if node.op not in WEIGHTED:
        return 0
    x, weights, _ = node.args
    pixels = x if node.op == "conv2d_transpose" else node
    return pixels.size // pixels.shape[1] * weights.size


def evaluate(op: str, values: Sequence[Array], attrs: Mapping[str, Any], dtype: str) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(FORMULAS[op](*values, **attrs)).astype(dtype, copy=False)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


def _window(x: Shape, kernel: Sequence[int], attrs: Mapping[str, Any]) -> Shape:
    pads, dilation = attrs["padding"], attrs.get("dilation", (1, 1))
    _require(min(*attrs["strides"], *dilation, *kernel) > 0, "strides, dilations and kernels must be positive")
    spans = [dilation[axis] * (kernel[axis] - 1) + 1 for axis in (0, 1)]
    padded = [x[2 + axis] + pads[axis] + pads[2 + axis] for axis in (0, 1)]
    _require(min(np.subtract(padded, spans)) >= 0, f"a window of {spans} does not fit an input of {padded}")
    return tuple((padded[axis] - spans[axis]) // attrs["strides"][axis] + 1 for axis in (0, 1))


def _weighted_shape(op: str, x: Shape, weights: Shape, bias: Shape, attrs: Mapping[str, Any]) -> Shape:
    groups = attrs.get("groups", 1)
    _require(len(x) == len(weights), f"the input is {list(x)} but the weights are {list(weights)}")
    _require(x[1] == weights[1] * groups, f"the input has {x[1]} channels but the weights take {weights[1] * groups}")
    _require(weights[0] % groups == 0, f"{weights[0]} outputs do not divide into {groups} groups")
    _require(bias == weights[:1], f"there are {weights[0]} outputs but the bias is {list(bias)}")
    if op == "dense":
        return x[0], weights[0]
    if op == "conv2d":
        return x[0], weights[0], *_window(x, weights[2:], attrs)
    _require(min(*attrs["strides"], *attrs["dilation"]) > 0, "strides and dilations must be positive")
    sizes = [
        (x[2 + axis] - 1) * attrs["strides"][axis]
        + attrs["dilation"][axis] * (weights[2 + axis] - 1)
        + 1
        - attrs["padding"][axis]
        - attrs["padding"][2 + axis]
        for axis in (0, 1)
    ]
    return x[0], weights[0], *sizes


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise InputError(f"the shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast") from None


def result_shape(op: str, shapes: Sequence[Shape], attrs: Mapping[str, Any]) -> Shape:
    x = shapes[0]
    if op in BROADCASTING:
        return _broadcast(shapes)
    if op in WEIGHTED:
        return _weighted_shape(op, x, shapes[1], shapes[2], attrs)
    if op in POOLS:
        return *x[:2], *_window(x, attrs["kernel"], attrs)
    if op in REDUCTIONS:
        return tuple(1 if axis in attrs["axes"] else extent for axis, extent in enumerate(x))
    match op:
        case "reshape":
            _require(math.prod(attrs["shape"]) == math.prod(x), f"cannot reshape {list(x)} to {list(attrs['shape'])}")
            return tuple(attrs["shape"])
        case "transpose":
            _require(sorted(attrs["axes"]) == [*range(len(x))], f"{attrs['axes']} does not permute {len(x)} axes")
            return tuple(x[axis] for axis in attrs["axes"])
        case "slice":
            return tuple(len(range(*bounds)) for bounds in zip(attrs["begin"], attrs["end"], attrs["strides"]))
        case "concat":
            axis = attrs["axis"]
            for other in shapes:
                fits = len(other) == len(x) and other[:axis] + other[axis + 1 :] == x[:axis] + x[axis + 1 :]
                _require(fits, f"cannot join {list(x)} and {list(other)} along axis {axis}")
            return *x[:axis], sum(shape[axis] for shape in shapes), *x[axis + 1 :]
        case "pad":
            return tuple(map(sum, zip(x, attrs["before"], attrs["after"], strict=True)))
        case "take":
            return *x[: attrs["axis"]], *shapes[1], *x[attrs["axis"] + 1 :]
        case "tile":
            return tuple(extent * count for extent, count in zip(x, attrs["repeats"], strict=True))
        case "matmul":
            _require(x[-1] == shapes[1][-2], f"cannot multiply {list(x)} by {list(shapes[1])}")
            return *_broadcast([x[:-2], shapes[1][:-2]]), x[-2], shapes[1][-1]
        case "resize2d":
            return *x[:2], *attrs["size"]
    return x


def result_dtype(op: str, dtypes: Sequence[str], attrs: Mapping[str, Any]) -> str:
    if op in BROADCASTING or op in ("concat", "matmul"):
        operands = set(dtypes[1:] if op == "where" else dtypes)
        _require(len(operands) == 1, f"its operands have different types: {' and '.join(sorted(operands))}")
    if op in COMPARISONS:
        return "bool"
    match op:
        case "astype":
            return str(attrs["dtype"])
        case "quantize":
            return str(attrs["format"].dtype)
        case "dequantize":
            return "float32"
        case "argmax" | "argmin":
            return "int64"
        case "where":
            return dtypes[1]
    return dtypes[0]
