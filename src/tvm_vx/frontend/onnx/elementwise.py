"""Activations, arithmetic, comparisons and casts."""

import functools
import math
from collections.abc import Callable

import numpy as np
from tvm import relax

from tvm_vx.errors import UnsupportedError
from tvm_vx.formats import FP16
from tvm_vx.frontend.onnx.reading import declared_dtype, working_dtype
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders.activations import PARAMETERS, Activation, elu
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.formulas import expm1, log1p
from tvm_vx.ir.graph import Node, in_order
from tvm_vx.ir.relax.opaque import relax_op

_SAME_NAME = """
    Abs Add Ceil Cos Equal Erf Exp Floor Greater HardSwish Less Log PRelu Relu Round Sigmoid Sign Sin Softplus Sqrt
    Tanh Where
"""
_DIRECT: dict[str, ops.Operator] = {
    **{name: getattr(ops, name)() for name in _SAME_NAME.split()},
    "And": ops.LogicalAnd(),
    "GreaterOrEqual": ops.GreaterEqual(),
    "LessOrEqual": ops.LessEqual(),
    "Mul": ops.Multiply(),
    "Neg": ops.Negative(),
    "Not": ops.LogicalNot(),
    "Or": ops.LogicalOr(),
    "Sub": ops.Subtract(),
}
_ON_THE_CPU = {
    **{name: name.lower() for name in ["Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "IsNaN"]},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Not", "Or", "Xor")},
}


def _exponentials(build: Builder, x: Node, combine: ops.Operator) -> Node:
    return build.linear(
        build.op(combine, build.op(ops.Exp(), x), build.op(ops.Exp(), build.op(ops.Negative(), x))), 0.5
    )


_FORMULAS: dict[str, Callable[[Builder, Node], Node]] = {
    "Cosh": lambda build, x: _exponentials(build, x, ops.Add()),
    "Expm1": expm1,
    "Identity": lambda _, x: x,
    "Mish": lambda build, x: build.multiply(x, build.op(ops.Tanh(), build.op(ops.Softplus(), x))),
    "Reciprocal": lambda build, x: build.divide(1.0, x),
    "Sinh": lambda build, x: _exponentials(build, x, ops.Subtract()),
    "Tan": lambda build, x: build.divide(build.op(ops.Sin(), x), build.op(ops.Cos(), x)),
}

converts(*_DIRECT)(lambda site: site.build.op(_DIRECT[site.op_type], *site.operands))
converts(*_FORMULAS)(lambda site: _FORMULAS[site.op_type](site.build, site[0]))
converts(*_ON_THE_CPU)(
    lambda site: relax_op(site.build.origin, getattr(relax.op, _ON_THE_CPU[site.op_type]), *site.operands)
)


@converts("Elu", "HardSigmoid", "LeakyRelu", "Softsign", "ThresholdedRelu")
def _activation(site: Site) -> Node:
    name = site.op_type.lower()
    parameters = [site.attr(key, default) for key, default in zip(("alpha", "beta"), PARAMETERS.get(name, ()))]
    return Activation(name, *parameters)(site.build, site[0])


@converts("Log1p")
def _log1p(site: Site) -> Node:
    # Only next to -1 does it need more of its argument's digits than it gives, and a sum of exponentials is not there.
    before = in_order([site[0]])
    if any(node.dtype == "float64" for node in before) and not any(node.is_a(ops.Exp) for node in before):
        raise UnsupportedError(
            "float64 is computed in float32, which loses the digits that it keeps; export it as FLOAT"
        )
    return log1p(site.build, site[0])


@converts("Selu")
def _selu(site: Site) -> Node:
    curve = elu(site.build, site[0], site.attr("alpha", 1.67326319217681884765625))
    return site.build.linear(curve, site.attr("gamma", 1.05070102214813232421875))


@converts("Celu")
def _celu(site: Site) -> Node:
    build, alpha = site.build, site.attr("alpha", 1.0)
    negative = build.op(ops.Exp(), build.linear(build.clip(site[0], -math.inf, 0), 1 / alpha))
    return build.add(build.op(ops.Relu(), site[0]), build.linear(negative, alpha, -alpha))


@converts("Gelu", "com.microsoft.Gelu")
def _gelu(site: Site) -> Node:
    return site.build.op(ops.Gelu(site.one_of("approximate", "none", "tanh") == "tanh"), site[0])


@converts("Swish")
def _swish(site: Site) -> Node:
    build, x, alpha = site.build, site[0], site.attr("alpha", 1.0)
    return build.op(ops.Silu(), x) if alpha == 1 else build.multiply(x, build.op(ops.Sigmoid(), build.linear(x, alpha)))


@converts("Shrink")
def _shrink(site: Site) -> Node:
    build, x = site.build, site.real(0)
    moved = build.subtract(x, build.linear(build.op(ops.Sign(), x), site.attr("bias", 0.0)))
    outside = build.op(ops.Greater(), build.op(ops.Abs(), x), site.attr("lambd", 0.5))
    return build.astype(build.op(ops.Where(), outside, moved, 0.0), site[0].dtype)


@converts("Clip")
def _clip(site: Site) -> Node:
    x, bounds = site[0], [site.optional(1), site.optional(2)]
    if x.is_real and all(bound is None or bound.is_const for bound in bounds):
        low, high = np.ravel(site.setting("min", 1, -math.inf))[0], np.ravel(site.setting("max", 2, math.inf))[0]
        return site.build.clip(x, low, high)
    for op, bound in zip((ops.Maximum(), ops.Minimum()), bounds):
        x = x if bound is None else site.build.op(op, x, bound)
    return x


@converts("Div")
def _divide(site: Site) -> Node:
    a, b = site.operands
    if not a.is_real and b.is_const and not b.value.all():
        raise UnsupportedError("it divides integers by zero")
    if not a.is_real and a.is_const and b.is_const:
        exact = np.abs(a.value) // np.abs(b.value) * np.sign(a.value) * np.sign(b.value)
        return const(exact, dtype=a.dtype)
    return site.build.divide(a, b)


@converts("Mod")
def _modulo(site: Site) -> Node:
    build, (a, b), truncating = site.build, site.operands, site.attr("fmod", 0)
    if truncating or not a.is_real:
        return relax_op(build.origin, relax.op.mod if truncating else relax.op.floor_mod, a, b)
    # TVM's floor_mod rounds the quotient of real numbers, and its mod is exact.
    rest = relax_op(build.origin, relax.op.mod, a, b)
    has_the_other_sign = build.op(ops.Less(), build.multiply(build.op(ops.Sign(), rest), build.op(ops.Sign(), b)), 0.0)
    return build.op(ops.Where(), has_the_other_sign, build.add(rest, b), rest)


@converts("Pow")
def _power(site: Site) -> Node:
    build, x, exponent = site.build, site[0], site[1]
    shape = np.broadcast_shapes(x.shape, exponent.shape)
    if exponent.is_const and exponent.size == 1 and x.is_real:
        shortcuts: dict[float, Callable[[], Node]] = {
            -1: lambda: build.divide(1.0, x),
            -0.5: lambda: build.op(ops.Rsqrt(), x),
            0.5: lambda: build.op(ops.Sqrt(), x),
            1: lambda: x,
            2: lambda: build.op(ops.Square(), x),
            3: lambda: build.multiply(x, build.op(ops.Square(), x)),
        }
        if shortcut := shortcuts.get(exponent.value.item()):
            return build.reshape(shortcut(), shape)
    if x.is_real:
        return build.op(ops.Power(), x, site.real(1))
    wide = relax_op(build.origin, relax.op.power, *(_as_float64(build, each) for each in (x, exponent)))
    return build.astype(wide, x.dtype)


def _as_float64(build: Builder, x: Node) -> Node:
    return relax_op(build.origin, relax.op.astype, x, dtype="float64")


@converts("Max", "Min", "Sum", "Mean")
def _variadic(site: Site) -> Node:
    op = {"Max": ops.Maximum(), "Min": ops.Minimum()}.get(site.op_type, ops.Add())
    total = functools.reduce(functools.partial(site.build.op, op), site.operands)
    return site.build.linear(total, 1 / len(site.inputs)) if site.op_type == "Mean" else total


@converts("Xor")
def _exclusive_or(site: Site) -> Node:
    build, (a, b) = site.build, site.operands
    return build.op(
        ops.LogicalAnd(), build.op(ops.LogicalOr(), a, b), build.op(ops.LogicalNot(), build.op(ops.LogicalAnd(), a, b))
    )


@converts("IsInf")
def _is_infinite(site: Site) -> Node:
    signs = {"detect_negative": -math.inf, "detect_positive": math.inf}
    wanted = [value if site.attr(name, 1) else math.nan for name, value in signs.items()]
    tests = [site.build.op(ops.Equal(), site[0], value) for value in wanted]
    return site.build.op(ops.LogicalOr(), *tests)


@converts("Cast", "CastLike")
def _cast(site: Site) -> Node:
    site.attr("saturate", 1), site.attr("round_mode", "up")  # Both concern only the 8-bit float types.
    dtype = site[1].dtype if site.op_type == "CastLike" else declared_dtype(site.attr("to"))
    result = site.build.astype(site[0], working_dtype(dtype))
    return site.build.rounded(result, FP16) if dtype == "float16" else result


@converts("Dropout")
def _dropout(site: Site) -> list[Node]:
    site.attr("ratio", 0.5), site.attr("seed", 0)  # Both concern only training.
    if site.optional(2) is not None and site.value(2, "training mode").any():
        raise UnsupportedError("training mode is not supported")
    return [site[0], const(np.ones(site[0].shape, bool))]


@converts("BitShift")
def _shift(site: Site) -> Node:
    direction, amounts = site.one_of("direction", "LEFT", "RIGHT").lower(), site.value(1, "shift")
    x, width = site[0], 8 * amounts.itemsize
    fits = (amounts >= 0) & (amounts < width)
    shift = getattr(relax.op, f"{direction}_shift")
    shifted = relax_op(site.build.origin, shift, x, const(np.where(fits, amounts, width - 1).astype(amounts.dtype)))
    if fits.all() or (direction == "right" and amounts.dtype.kind == "i"):
        return shifted
    # Any other amount leaves only the sign that a right shift extends.
    return site.build.multiply(shifted, const(fits.astype(amounts.dtype)))
