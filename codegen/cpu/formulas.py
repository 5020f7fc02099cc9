"""Elementwise operators as TIR expressions. exp, sigmoid and tanh are spelled out so that they vectorize."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from tvm_vx.codegen.cpu.loops import Code, Expr
from tvm_vx.formats import FP16_SMALLEST, Format

_EXP_LOWEST, _EXP_HIGHEST = -87.0, 88.7228
# ln 2 in two parts, the first with few enough bits that multiples of it are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH


def number(value: float, dtype: str = "float32") -> Expr:
    return tirx.const(value if "float" in dtype else int(value), dtype)


def lowest(dtype: str) -> Expr:
    return number(-math.inf if "float" in dtype else np.iinfo(dtype).min, dtype)


def highest(dtype: str) -> Expr:
    return number(math.inf if "float" in dtype else np.iinfo(dtype).max, dtype)


def _like(value: float, x: Expr) -> Expr:
    return number(value, str(x.ty))


def clip(x: Expr, low: float, high: float) -> Expr:
    """NaN passes through."""
    x = tirx.Select(x < _like(low, x), _like(low, x), x) if low > -math.inf else x
    return tirx.Select(x > _like(high, x), _like(high, x), x) if high < math.inf else x


def _polynomial(x: Expr, *coefficients: float) -> Expr:
    total = number(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + number(coefficient)
    return total


def _bounded_exp(code: Code, x: Expr) -> Expr:
    """2**n * exp(r) with |r| <= ln(2) / 2, for x within +-87."""
    n = code.let(tirx.round(x * number(1 / math.log(2))))
    r = code.let(code.let(n * number(-_LN2_HIGH) + x) + n * number(-_LN2_LOW))
    power = tirx.reinterpret("float32", (tirx.Cast("int32", n) + 127) << 23)
    return code.let(_polynomial(r, *(1 / math.factorial(k) for k in range(7))) * power)


def exp(code: Code, x: Expr) -> Expr:
    root = _bounded_exp(code, code.let(clip(x * number(0.5), _EXP_LOWEST, _EXP_HIGHEST / 2 + 1)))
    return root * root  # Squaring overflows and underflows where exp does.


def _sigmoid(code: Code, x: Expr) -> Expr:
    return number(1) / (number(1) + _bounded_exp(code, code.let(clip(number(0) - x, _EXP_LOWEST, -_EXP_LOWEST))))


def _tanh(code: Code, x: Expr) -> Expr:
    far = number(1) - number(2) / (_bounded_exp(code, code.let(clip(x + x, -40, 40))) + number(1))
    near = x * _polynomial(code.let(x * x), 1, -1 / 3, 2 / 15, -17 / 315)
    return tirx.Select(tirx.abs(x) < number(0.125), near, far)


def _erf(code: Code, x: Expr) -> Expr:
    """Abramowitz and Stegun's formula 7.1.26, and the power series where that has too few digits."""
    t, square = code.let(number(1) / (tirx.abs(x) * number(0.3275911) + number(1))), code.let(x * x)
    tail = _polynomial(t, 0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
    far = code.let(number(1) - tail * exp(code, number(0) - square))
    near = x * _polynomial(square, 1, -1 / 3, 1 / 10, -1 / 42) * number(2 / math.sqrt(math.pi))
    return tirx.Select(square < number(0.04), near, tirx.Select(x < number(0), number(0) - far, far))


def _divide(_: Code, a: Expr, b: Expr) -> Expr:
    if "float" in str(a.ty):
        return a / b
    return tirx.truncdiv(a, tirx.Select(tirx.EQ(b, _like(0, b)), _like(1, b), b))  # Zero would trap.


def _astype(_: Code, x: Expr, dtype: str) -> Expr:
    if dtype == "bool":
        return tirx.Not(tirx.EQ(x, _like(0, x)))
    return tirx.Select(x, number(1, dtype), number(0, dtype)) if str(x.ty) == "bool" else tirx.Cast(dtype, x)


def _plain(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda _, *args, **attrs: function(*args, **attrs)


_PLAIN: dict[str, Callable[..., Expr]] = {
    **{name: getattr(tirx, name) for name in ["abs", "ceil", "cos", "floor", "log", "power", "sin", "sqrt"]},
    "add": operator.add,
    "clip": clip,
    "convert": lambda x: x,
    "equal": tirx.EQ,
    "greater": tirx.GT,
    "greater_equal": tirx.GE,
    "hard_sigmoid": lambda x, alpha, beta: clip(x * number(alpha) + number(beta), 0, 1),
    "hard_swish": lambda x: x * clip(x * number(1 / 6) + number(0.5), 0, 1),
    "leakyrelu": lambda x, alpha: tirx.Select(x < number(0), x * number(alpha), x),
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "linear": lambda x, gain, offset: x * number(gain) + number(offset),
    "logical_and": tirx.And,
    "logical_not": tirx.Not,
    "logical_or": tirx.Or,
    "maximum": tirx.Max,
    "minimum": tirx.Min,
    "multiply": operator.mul,
    "negative": lambda x: x * _like(-1, x),
    "not_equal": lambda a, b: tirx.Not(tirx.EQ(a, b)),
    "prelu": lambda x, slope: tirx.Select(x < _like(0, x), x * slope, x),
    "relu": lambda x: clip(x, 0, math.inf),
    "round": tirx.round,
    "rsqrt": lambda x: number(1) / tirx.sqrt(x),
    "sign": lambda x: tirx.Select(
        x > _like(0, x), _like(1, x), tirx.Select(x < _like(0, x), _like(0, x) - _like(1, x), x)
    ),
    "square": lambda x: x * x,
    "subtract": operator.sub,
    "where": tirx.Select,
}


def steps(x: Expr, scale: Expr, low: Expr, high: Expr) -> Expr:
    """`x` as a whole number of steps from zero, ties to even, saturating."""
    return tirx.Min(tirx.Max(tirx.round(x / scale), low), high)


def _steps(x: Expr, stored: Format) -> Expr:
    codes = np.iinfo(stored.dtype)
    return steps(x, number(stored.scale), number(codes.min - stored.zero_point), number(codes.max - stored.zero_point))


def encode(x: Expr, stored: Format) -> Expr:
    if stored.is_float:
        return tirx.Cast(stored.dtype, x)
    return tirx.Cast(stored.dtype, tirx.Cast("int32", _steps(x, stored)) + stored.zero_point)


def decode(codes: Expr, stored: Format) -> Expr:
    if stored.is_float:
        return tirx.Cast("float32", codes)
    return tirx.Cast("float32", tirx.Cast("int32", codes) - stored.zero_point) * number(stored.scale)


def rounded(x: Expr, stored: Format) -> Expr:
    return decode(encode(x, stored), stored) if stored.is_float else _steps(x, stored) * number(stored.scale)


def flushed(x: Expr) -> Expr:
    """An fp16 value as the NPU takes it."""
    return tirx.Select(tirx.abs(x) < number(FP16_SMALLEST), number(0), x)


FORMULAS: dict[str, Callable[..., Any]] = {name: _plain(function) for name, function in _PLAIN.items()} | {
    "astype": _astype,
    "dequantize": lambda _, x, format: decode(x, format),
    "divide": _divide,
    "erf": _erf,
    "exp": exp,
    "quantize": lambda _, x, format: encode(x, format),
    "sigmoid": _sigmoid,
    "silu": lambda code, x: x * _sigmoid(code, x),
    "softplus": lambda code, x: clip(x, 0, math.inf) + tirx.log(number(1) + exp(code, number(0) - tirx.abs(x))),
    "tanh": _tanh,
}
