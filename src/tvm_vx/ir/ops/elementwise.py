"""Operators whose result at one place depends only on the operands at that place."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from tvm import relax

from tvm_vx.formats import Array, Shape
from tvm_vx.ir.ops.arithmetic import ArrayMath, Math, Value
from tvm_vx.ir.ops.base import Expr, Operator, broadcast_shape, common_dtype

FLOAT32_MAX = float(np.finfo(np.float32).max)


class Pointwise(Operator):
    def formula(self, m: Math, *operands: Any, **_: Any) -> Value:
        """Constant folding, calibration and the twin all compute by this."""
        raise NotImplementedError

    def evaluate(self, values: Sequence[Array]) -> Array:
        return np.asarray(self.formula(ArrayMath(), *values))


class Elementwise(Pointwise):
    def before_transpose(self, axes: Sequence[int]) -> Self:
        return self


class Unary(Elementwise):
    pass


class Broadcasting(Elementwise):
    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return broadcast_shape(*shapes)

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return common_dtype(*dtypes)


class Comparison(Broadcasting):
    stepped = True

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        common_dtype(*dtypes)
        return "bool"


class Abs(Unary, op="abs", relax="abs"):
    def formula(self, m: Math, x: Value) -> Value:
        return m.abs(x)


class Cos(Unary, op="cos", relax="cos"):
    def formula(self, m: Math, x: Value) -> Value:
        return m.cos(x)


class Erf(Unary, op="erf", relax="erf"):
    def formula(self, m: Math, x: Value) -> Value:
        return m.erf(x)


class Exp(Unary, op="exp", relax="exp"):
    def formula(self, m: Math, x: Value) -> Value:
        return m.exp(x)


class Log(Unary, op="log", relax="log"):
    def formula(self, m: Math, x: Value) -> Value:
        return m.log(x)


class Sigmoid(Unary, op="sigmoid", relax="sigmoid"):
    def formula(self, m: Math, x: Value) -> Value:
        return m.sigmoid(x)


class Sin(Unary, op="sin", relax="sin"):
    def formula(self, m: Math, x: Value) -> Value:
        return m.sin(x)


class Sqrt(Unary, op="sqrt", relax="sqrt"):
    def formula(self, m: Math, x: Value) -> Value:
        return m.sqrt(x)


class Tanh(Unary, op="tanh", relax="tanh"):
    def formula(self, m: Math, x: Value) -> Value:
        return m.tanh(x)


class Ceil(Unary, op="ceil", relax="ceil"):
    stepped = True

    def formula(self, m: Math, x: Value) -> Value:
        return m.ceil(x)


class Floor(Unary, op="floor", relax="floor"):
    stepped = True

    def formula(self, m: Math, x: Value) -> Value:
        return m.floor(x)


class Round(Unary, op="round", relax="round"):
    stepped = True

    def formula(self, m: Math, x: Value) -> Value:
        return m.round(x)


class Sign(Unary, op="sign", relax="sign"):
    stepped = True

    def formula(self, m: Math, x: Value) -> Value:
        zero, one = m.constant(0, x), m.constant(1, x)
        return m.where(x > zero, one, m.where(x < zero, zero - one, x))


class Negative(Unary, op="negative", relax="negative"):
    def formula(self, m: Math, x: Value) -> Value:
        return x * m.constant(-1, x)


class Square(Unary, op="square", relax="square"):
    def formula(self, m: Math, x: Value) -> Value:
        return x * x


class Rsqrt(Unary, op="rsqrt", relax="rsqrt"):
    def formula(self, m: Math, x: Value) -> Value:
        return 1.0 / m.sqrt(x)


class LogicalNot(Unary, op="logical_not", relax="logical_not"):
    def formula(self, m: Math, x: Value) -> Value:
        return m.logical_not(x)


class Relu(Unary, op="relu", relax="nn.relu"):
    def formula(self, m: Math, x: Value) -> Value:
        return m.clip(x, 0, math.inf)


@dataclass(frozen=True)
class Clip(Unary, op="clip", relax="clip"):
    low: float
    high: float

    def formula(self, m: Math, x: Value) -> Value:
        return m.clip(x, self.low, self.high)

    def to_relax(self, args: Sequence[Expr]) -> Expr:
        return relax.op.clip(args[0], max(self.low, -FLOAT32_MAX), min(self.high, FLOAT32_MAX))


@dataclass(frozen=True)
class LeakyRelu(Unary, op="leakyrelu", relax="nn.leakyrelu"):
    alpha: float

    def formula(self, m: Math, x: Value) -> Value:
        return m.where(x < 0.0, x * self.alpha, x)


class Softplus(Unary, op="softplus", relax="nn.softplus"):
    def formula(self, m: Math, x: Value) -> Value:
        return m.clip(x, 0, math.inf) + m.log1p(m.exp(0.0 - m.abs(x)))


class Silu(Unary, op="silu", relax="nn.silu"):
    """Also called Swish."""

    def formula(self, m: Math, x: Value) -> Value:
        return x * m.sigmoid(x)


@dataclass(frozen=True)
class Linear(Unary, op="linear", relax="vx.linear"):
    gain: float
    offset: float

    def formula(self, m: Math, x: Value) -> Value:
        return x * float(self.gain) + float(self.offset)

    def in_stock_relax(self, args: Sequence[Expr]) -> Expr:
        return relax.op.add(
            relax.op.multiply(args[0], relax.const(self.gain, "float32")), relax.const(self.offset, "float32")
        )


@dataclass(frozen=True)
class HardSigmoid(Unary, op="hard_sigmoid", relax="vx.hard_sigmoid"):
    alpha: float
    beta: float

    def formula(self, m: Math, x: Value) -> Value:
        return m.clip(x * float(self.alpha) + float(self.beta), 0, 1)

    def in_stock_relax(self, args: Sequence[Expr]) -> Expr:
        return relax.op.clip(Linear(self.alpha, self.beta).in_stock_relax(args), 0.0, 1.0)


class HardSwish(Unary, op="hard_swish", relax="vx.hard_swish"):
    def formula(self, m: Math, x: Value) -> Value:
        return x * m.clip(x * (1 / 6) + 0.5, 0, 1)

    def in_stock_relax(self, args: Sequence[Expr]) -> Expr:
        return relax.op.multiply(args[0], HardSigmoid(1 / 6, 0.5).in_stock_relax(args))


class Mish(Unary, op="mish", relax="vx.mish"):
    def formula(self, m: Math, x: Value) -> Value:
        return x * m.tanh(Softplus().formula(m, x))

    def in_stock_relax(self, args: Sequence[Expr]) -> Expr:
        return relax.op.multiply(args[0], relax.op.tanh(Softplus().to_relax(args)))


@dataclass(frozen=True)
class Elu(Unary, op="elu", relax="vx.elu"):
    alpha: float

    def formula(self, m: Math, x: Value) -> Value:
        return m.clip(x, 0, math.inf) + (m.exp(m.clip(x, -math.inf, 0)) * float(self.alpha) + float(-self.alpha))

    def in_stock_relax(self, args: Sequence[Expr]) -> Expr:
        power = relax.op.exp(Clip(-math.inf, 0.0).to_relax(args))
        return relax.op.add(relax.op.nn.relu(args[0]), Linear(self.alpha, -self.alpha).in_stock_relax([power]))


class Add(Broadcasting, op="add", relax="add"):
    def formula(self, m: Math, a: Value, b: Value) -> Value:
        return a + b


class Subtract(Broadcasting, op="subtract", relax="subtract"):
    def formula(self, m: Math, a: Value, b: Value) -> Value:
        return a - b


class Multiply(Broadcasting, op="multiply", relax="multiply"):
    def formula(self, m: Math, a: Value, b: Value) -> Value:
        return a * b


class Divide(Broadcasting, op="divide", relax="divide"):
    def formula(self, m: Math, a: Value, b: Value) -> Value:
        return m.divide(a, b)


class FloorDivide(Broadcasting, op="floor_divide", relax="vx.floor_divide"):
    """The floor of the unrounded quotient: 1 // 0.1 is 9, where Relax's own operator gives 10."""

    stepped = True

    def formula(self, m: Math, a: Value, b: Value) -> Value:
        if m.is_real(a):
            return m.cast(m.floor(m.divide(m.cast(a, "float64"), m.cast(b, "float64"))), "float32")
        quotient, zero = m.divide(a, b), m.constant(0, a)
        rounded_up = m.where(b < zero, quotient * b < a, quotient * b > a)
        return m.where(rounded_up, quotient - m.constant(1, a), quotient)

    def in_stock_relax(self, args: Sequence[Expr]) -> Expr:
        wide = [relax.op.astype(x, "float64") if x.ty.dtype == "float32" else x for x in args]
        return relax.op.astype(relax.op.floor_divide(*wide), args[0].ty.dtype)


class Maximum(Broadcasting, op="maximum", relax="maximum"):
    def formula(self, m: Math, a: Value, b: Value) -> Value:
        return m.maximum(a, b)


class Minimum(Broadcasting, op="minimum", relax="minimum"):
    def formula(self, m: Math, a: Value, b: Value) -> Value:
        return m.minimum(a, b)


class Power(Broadcasting, op="power", relax="power"):
    def formula(self, m: Math, a: Value, b: Value) -> Value:
        return m.power(a, b)


class PRelu(Broadcasting, op="prelu", relax="vx.prelu"):
    def formula(self, m: Math, x: Value, slope: Value) -> Value:
        return m.where(x < m.constant(0, x), x * slope, x)

    def in_stock_relax(self, args: Sequence[Expr]) -> Expr:
        x, slope = args
        return relax.op.where(relax.op.less(x, relax.const(0, x.ty.dtype)), relax.op.multiply(x, slope), x)


class Where(Broadcasting, op="where", relax="where"):
    def formula(self, m: Math, condition: Value, a: Value, b: Value) -> Value:
        return m.where(condition, a, b)

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return common_dtype(*dtypes[1:])


class Equal(Comparison, op="equal", relax="equal"):
    def formula(self, m: Math, a: Value, b: Value) -> Value:
        return m.equal(a, b)


class NotEqual(Comparison, op="not_equal", relax="not_equal"):
    def formula(self, m: Math, a: Value, b: Value) -> Value:
        return m.logical_not(m.equal(a, b))


class Greater(Comparison, op="greater", relax="greater"):
    def formula(self, m: Math, a: Value, b: Value) -> Value:
        return a > b


class GreaterEqual(Comparison, op="greater_equal", relax="greater_equal"):
    def formula(self, m: Math, a: Value, b: Value) -> Value:
        return a >= b


class Less(Comparison, op="less", relax="less"):
    def formula(self, m: Math, a: Value, b: Value) -> Value:
        return a < b


class LessEqual(Comparison, op="less_equal", relax="less_equal"):
    def formula(self, m: Math, a: Value, b: Value) -> Value:
        return a <= b


class LogicalAnd(Comparison, op="logical_and", relax="logical_and"):
    def formula(self, m: Math, a: Value, b: Value) -> Value:
        return m.logical_and(a, b)


class LogicalOr(Comparison, op="logical_or", relax="logical_or"):
    def formula(self, m: Math, a: Value, b: Value) -> Value:
        return m.logical_or(a, b)
