"""The slopes of an elementwise operator, from its own formula."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_vx.formats import Array, Format
from tvm_vx.ir import ops

Slopes = dict[int, Any]
"""By the position of an operand."""


class _Dual:
    """A value with its slopes."""

    __array_ufunc__ = None
    __slots__ = ("slopes", "value")

    def __init__(self, value: Any, slopes: Slopes) -> None:
        self.value, self.slopes = value, slopes

    def __add__(self, other: Any) -> "_Dual":
        return _made(self.value + _value(other), (self, None), (other, None))

    def __sub__(self, other: Any) -> "_Dual":
        return _made(self.value - _value(other), (self, None), (other, -1.0))

    def __rsub__(self, other: Any) -> "_Dual":
        return _made(other - self.value, (self, -1.0))

    def __mul__(self, other: Any) -> "_Dual":
        return _made(self.value * _value(other), (self, _value(other)), (other, self.value))

    def __rtruediv__(self, other: Any) -> "_Dual":
        return _made(quotient := other / self.value, (self, -quotient / self.value))

    def __lt__(self, other: Any) -> Any:
        return self.value < _value(other)

    def __gt__(self, other: Any) -> Any:
        return self.value > _value(other)

    __radd__, __rmul__ = __add__, __mul__


def _value(x: Any) -> Any:
    return x.value if isinstance(x, _Dual) else x


def _made(value: Any, *sources: tuple[Any, Any]) -> _Dual:
    """The chain rule. Each source comes with the slope against it, where None stands for one."""
    slopes: Slopes = {}
    for source, factor in sources:
        for at, slope in source.slopes.items() if isinstance(source, _Dual) else ():
            term = slope if factor is None else factor if isinstance(slope, int) else slope * factor
            slopes[at] = slopes[at] + term if at in slopes else term
    return _Dual(value, slopes)


class _DualMath:
    """As much of `Math` as operators without steps use."""

    def constant(self, value: float, like: Any) -> Any:
        return np.float32(value)

    def encode(self, x: Any, stored: Format) -> Any:
        return x

    def decode(self, codes: Any, stored: Format) -> Any:
        return codes

    def abs(self, x: Any) -> _Dual:
        return _made(np.abs(_value(x)), (x, np.sign(_value(x))))

    def cos(self, x: Any) -> _Dual:
        return _made(np.cos(_value(x)), (x, -np.sin(_value(x))))

    def sin(self, x: Any) -> _Dual:
        return _made(np.sin(_value(x)), (x, np.cos(_value(x))))

    def erf(self, x: Any) -> _Dual:
        """NumPy has none. This is within 0.001."""
        return self.tanh(x * (x * x * 0.1009 + 2 / math.sqrt(math.pi)))

    def exp(self, x: Any) -> _Dual:
        return _made(power := np.exp(_value(x)), (x, power))

    def log(self, x: Any) -> _Dual:
        return _made(np.log(_value(x)), (x, 1 / _value(x)))

    def log1p(self, x: Any) -> _Dual:
        return self.log(x + 1.0)

    def sigmoid(self, x: Any) -> _Dual:
        return _made(gate := 1 / (1 + np.exp(-_value(x))), (x, gate * (1 - gate)))

    def sqrt(self, x: Any) -> _Dual:
        return _made(root := np.sqrt(_value(x)), (x, 0.5 / root))

    def tanh(self, x: Any) -> _Dual:
        return _made(curve := np.tanh(_value(x)), (x, 1 - curve * curve))

    def where(self, condition: Any, a: Any, b: Any) -> _Dual:
        share = np.asarray(condition, np.float32)
        return _made(np.where(condition, _value(a), _value(b)), (a, share), (b, 1 - share))

    def maximum(self, a: Any, b: Any) -> _Dual:
        return self.where(_value(a) > _value(b), a, b)

    def minimum(self, a: Any, b: Any) -> _Dual:
        return self.where(_value(a) < _value(b), a, b)

    def divide(self, a: Any, b: Any) -> _Dual:
        return _made(quotient := _value(a) / _value(b), (a, 1 / _value(b)), (b, -quotient / _value(b)))

    def power(self, a: Any, b: Any) -> _Dual:
        base, exponent = _value(a), _value(b)
        power = np.power(base, exponent)
        return _made(power, (a, exponent * np.power(base, exponent - 1)), (b, power * np.log(np.abs(base))))

    def clip(self, x: Any, low: float, high: float) -> _Dual:
        value = _value(x)
        return _made(np.clip(value, low, high), (x, ((value > low) & (value < high)).astype(np.float32)))


def slopes_of(operator: ops.Pointwise, operands: Sequence[Array], varying: Sequence[int]) -> Slopes:
    """Against the operands at these positions. Each is an array or a number that broadcasts to the result."""
    duals = [_Dual(each, {at: 1}) if at in varying else each for at, each in enumerate(operands)]
    return dict(operator.formula(_DualMath(), *duals).slopes)  # type: ignore[arg-type]
