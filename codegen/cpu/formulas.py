"""The primitives of the operators' formulas, in TIR. exp, sigmoid and tanh are spelled out so that they vectorize."""

import math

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


class KernelMath:
    """The `Math` of one element inside a kernel."""

    abs, ceil, cos, floor, log, power, round, sin, sqrt = (
        staticmethod(getattr(tirx, name))
        for name in ("abs", "ceil", "cos", "floor", "log", "power", "round", "sin", "sqrt")
    )
    equal, logical_and, logical_not, logical_or = tirx.EQ, tirx.And, tirx.Not, tirx.Or
    maximum, minimum, where = tirx.Max, tirx.Min, tirx.Select
    clip, decode, encode = staticmethod(clip), staticmethod(decode), staticmethod(encode)

    def __init__(self, code: Code) -> None:
        self._code = code

    def constant(self, value: float, like: Expr) -> Expr:
        return _like(value, like)

    def is_real(self, x: Expr) -> bool:
        return "float" in str(x.ty)

    def cast(self, x: Expr, dtype: str) -> Expr:
        if dtype == "bool":
            return tirx.Not(tirx.EQ(x, _like(0, x)))
        return tirx.Select(x, number(1, dtype), number(0, dtype)) if str(x.ty) == "bool" else tirx.Cast(dtype, x)

    def divide(self, a: Expr, b: Expr) -> Expr:
        if self.is_real(a):
            return a / b
        return tirx.truncdiv(a, tirx.Select(tirx.EQ(b, _like(0, b)), _like(1, b), b))  # Zero would trap.

    def erf(self, x: Expr) -> Expr:
        return _erf(self._code, self._code.let(x))

    def exp(self, x: Expr) -> Expr:
        return exp(self._code, x)

    def log1p(self, x: Expr) -> Expr:
        return tirx.log(number(1) + x)

    def sigmoid(self, x: Expr) -> Expr:
        return _sigmoid(self._code, x)

    def tanh(self, x: Expr) -> Expr:
        return _tanh(self._code, self._code.let(x))
