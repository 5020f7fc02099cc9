"""Fourier transforms, and the complex tensors that they make, as pairs of real ones."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_vx.errors import UnsupportedError
from tvm_vx.frontend import spectra
from tvm_vx.frontend.site import Converters
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const, normal_axis
from tvm_vx.ir.graph import Node

CONVERTERS = Converters[Callable[..., Any]]()
"""Like those of `layers`, for operators that take or give a complex tensor."""
converts = CONVERTERS.add
MOVES = {"alias", "clone", "contiguous", "expand", "flatten", "permute", "reshape", "select", "slice", "squeeze"}
MOVES |= {"t", "transpose", "unsqueeze", "view", "_unsafe_view"}
"""These move each part of their first operand."""


@dataclass(frozen=True)
class Complex:
    real: Node
    imaginary: Node

    @property
    def is_const(self) -> bool:
        return self.real.is_const and self.imaginary.is_const


def _parts(value: Any) -> tuple[Any, Any]:
    """With None for the imaginary part of a real tensor."""
    if isinstance(value, Complex):
        return value.real, value.imaginary
    return (value, None) if isinstance(value, Node) else (float(value.real), float(value.imag) or None)


@converts("view_as_complex.default")
def _from_pairs(build: Builder, x: Node) -> Complex:
    return Complex(*(build.squeeze(part, [-1]) for part in build.split(x, -1, 2)))


@converts("view_as_real.default")
def _as_pairs(build: Builder, x: Node | Complex) -> Node:
    return build.stack([x.real, x.imaginary], -1) if isinstance(x, Complex) else build.unsqueeze(x, x.rank)


converts("complex.default")(
    lambda build, *parts: Complex(*(build.broadcast(x, np.broadcast_shapes(*(x.shape for x in parts))) for x in parts))
)


@converts("abs.default")
def _magnitude(build: Builder, x: Complex) -> Node:
    return build.op(ops.Sqrt(), build.add(build.op(ops.Square(), x.real), build.op(ops.Square(), x.imaginary)))


@converts("mul.Tensor")
def _product(build: Builder, x: Any, y: Any) -> Complex:
    (a, b), (c, d) = map(_parts, (x, y) if isinstance(x, Complex) else (y, x))
    if b is None:
        return Complex(build.multiply(a, c), build.multiply(a, d or 0.0))
    real, imaginary = build.multiply(a, c), build.multiply(b, c)
    if d is None:
        return Complex(real, imaginary)
    return Complex(build.subtract(real, build.multiply(b, d)), build.add(imaginary, build.multiply(a, d)))


def _sum(sign: int, build: Builder, x: Any, y: Any, alpha: complex) -> Complex:
    if not isinstance(x, Complex) or not isinstance(y, Complex) or alpha != 1:
        raise UnsupportedError("a complex tensor can only be added to another")
    combine = build.add if sign > 0 else build.subtract
    return Complex(combine(x.real, y.real), combine(x.imaginary, y.imaginary))


converts("add.Tensor")(functools.partial(_sum, 1))
converts("sub.Tensor")(functools.partial(_sum, -1))


def _transform(
    inverse: bool, onesided: bool, build: Builder, x: Node | Complex, length: int | None, axis: int, norm: str | None
) -> Node | Complex:
    pairs, is_real = _as_pairs(build, x), inverse and onesided
    axis = normal_axis(axis, pairs.rank - 1)
    length = length or (2 * (pairs.shape[axis] - 1) if is_real else pairs.shape[axis])
    power = {"ortho": 0.5, "forward": 1}.get(norm or "", 0)
    made = spectra.dft(build, pairs, axis, spectra.Transform(length, inverse, onesided))
    made = build.multiply(made, float(length ** (power if inverse else -power))) if power else made
    return build.squeeze(made, [-1]) if is_real else _from_pairs(build, made)


for _name in ("fft", "ifft", "rfft", "irfft"):
    converts(f"fft_{_name}.default")(functools.partial(_transform, _name[0] == "i", "r" in _name))


@converts("stft.default")
def _stft(build: Builder, x: Node | Complex, length: int, step: int | None, *settings: Any) -> Node | Complex:
    """PyTorch has padded the signal already, if its frames are centred."""
    width, window, is_normalised, onesided, is_complex, aligned = settings
    if isinstance(window, Complex) or aligned:
        raise UnsupportedError("its window is complex, or has align_to_window")
    window = window or const(np.ones(width or length, np.float32))
    before, pairs = (length - window.size) // 2, _as_pairs(build, x)
    window = build.pad(window, [before], [length - window.size - before])
    window = build.multiply(window, length**-0.5) if is_normalised else window
    signal, onesided = build.reshape(pairs, (-1, *pairs.shape[-2:])), isinstance(x, Node) and onesided is not False
    frames = build.move_axis(spectra.stft(build, signal, step or length // 4, window, onesided), 1, 2)
    frames = build.reshape(frames, (*pairs.shape[:-2], *frames.shape[1:]))
    return _from_pairs(build, frames) if is_complex or (is_complex is None and isinstance(x, Complex)) else frames
