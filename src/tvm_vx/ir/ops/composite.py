"""Operators that the NPU has as one call, and that can also be spelled out in simpler ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_vx.formats import Array, Shape
from tvm_vx.ir.ops.arithmetic import Math, Value
from tvm_vx.ir.ops.base import Operator, broadcast_shape, common_dtype
from tvm_vx.ir.ops.elementwise import Erf, Square, Tanh, Unary
from tvm_vx.ir.ops.layers import Matmul
from tvm_vx.ir.ops.reductions import Softmax

if TYPE_CHECKING:
    from tvm_vx.ir.builders.builder import Builder
    from tvm_vx.ir.graph import Node

_GELU_GAIN, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


class Composite(Operator):
    """Its decomposition is also its form in stock Relax, and its arithmetic where it states no other."""

    def decompose(self, build: "Builder", args: Sequence["Node"]) -> list["Node"]:
        """Each result."""
        raise NotImplementedError


@dataclass(frozen=True)
class Gelu(Composite, Unary, op="gelu", relax="vx.gelu"):
    approximate: bool = False

    def formula(self, m: Math, x: Value) -> Value:
        inner = x * (x * x * (_GELU_CUBIC * _GELU_GAIN) + _GELU_GAIN)
        return x * ((m.tanh(inner) if self.approximate else m.erf(x * math.sqrt(0.5))) * 0.5 + 0.5)

    def decompose(self, build: "Builder", args: Sequence["Node"]) -> list["Node"]:
        (x,) = args
        if self.approximate:
            slope = build.linear(build.op(Square(), x), _GELU_CUBIC * _GELU_GAIN, _GELU_GAIN)
            curve = build.op(Tanh(), build.multiply(x, slope))
        else:
            curve = build.op(Erf(), build.linear(x, math.sqrt(0.5)))
        return [build.multiply(x, build.linear(curve, 0.5, 0.5))]


@dataclass(frozen=True)
class LayerNorm(Composite, op="layer_norm", relax="vx.layer_norm"):
    """Takes an input, a gain and perhaps an offset. With `centre` off it is RMSNorm."""

    axes: Sequence[int]
    epsilon: float
    centre: bool = True

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return broadcast_shape(*shapes)

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return common_dtype(*dtypes)

    def evaluate(self, values: Sequence[Array]) -> Array:
        (x, gain, *offset), axes = values, tuple(self.axes)
        x = x - x.mean(axes, keepdims=True) if self.centre else x
        return np.asarray(x / np.sqrt((x * x).mean(axes, keepdims=True) + self.epsilon) * gain + sum(offset))

    def decompose(self, build: "Builder", args: Sequence["Node"]) -> list["Node"]:
        x, gain, *offset = args
        scaled = build.multiply(build.normalize(x, self.axes, self.epsilon, self.centre), gain)
        return [build.add(scaled, offset[0]) if offset else scaled]


@dataclass(frozen=True)
class Attention(Composite, op="attention", relax="vx.attention"):
    """Of queries [heads, m, d], keys [heads, d, n], values [heads, n, e], and perhaps a mask that is added."""

    scale: float

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        scores = broadcast_shape(Matmul().result_shape(shapes[:2]), *shapes[3:])
        return Matmul().result_shape([scores, shapes[2]])

    def products(self, shapes: Sequence[Shape], result: Shape) -> int:
        return math.prod(shapes[0][:2]) * shapes[1][2] * (shapes[1][1] + result[2])

    def evaluate(self, values: Sequence[Array]) -> Array:
        queries, keys, given, *mask = values
        return np.asarray(Softmax(2).evaluate([queries @ keys * self.scale + sum(mask)]) @ given)

    def decompose(self, build: "Builder", args: Sequence["Node"]) -> list["Node"]:
        queries, keys, values, *mask = args
        scores = build.role("scores").op(Matmul(), build.linear(queries, self.scale), keys)
        return [build.op(Matmul(), build.op(Softmax(2), build.add(scores, *mask) if mask else scores), values)]
