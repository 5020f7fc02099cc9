"""Fourier transforms and mel filters. The window operators are constants, which their own definitions give."""

import numpy as np

from tvm_vx import limits
from tvm_vx.errors import InputError
from tvm_vx.frontend import spectra
from tvm_vx.frontend.onnx.reading import declared_dtype, working_dtype
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.ir.builders.builder import const, normal_axis
from tvm_vx.ir.graph import Node


def _signal(site: Site) -> Node:
    if site[0].rank < 2 or site[0].shape[-1] not in (1, 2):
        raise InputError(f"its input is {list(site[0].shape)}, whose last axis must hold a value's 1 or 2 parts")
    return site[0]


def _count(site: Site, index: int, what: str, default: int | None = None) -> int:
    count = default if default is not None and site.optional(index) is None else int(site.value(index, what).item())
    if count < 1:
        raise InputError(f"its {what} is {count}")
    limits.check_shape([count], f"its {what}")
    return count


@converts("DFT")
def _dft(site: Site) -> Node:
    x, inverse, onesided = _signal(site), bool(site.attr("inverse", 0)), bool(site.attr("onesided", 0))
    axis = normal_axis(np.ravel(site.setting("axis", 2, 1 if site.opset < 20 else -2))[0], x.rank)
    if axis == x.rank - 1:
        raise InputError("its axis is the one that holds a value's parts")
    length = _count(site, 1, "length", 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis])
    return spectra.dft(site.build, x, axis, spectra.Transform(length, inverse, onesided))


@converts("STFT")
def _stft(site: Site) -> Node:
    # PyTorch's exporter leaves out the last axis of a real signal, and onnxruntime takes that.
    x = site.build.unsqueeze(site[0], 2) if site[0].rank == 2 else _signal(site)
    window = site.optional(2)
    length = _count(site, 3, "frame length", window.size if window else x.shape[1])
    if length > x.shape[1] or (window and window.shape != (length,)):
        raise InputError(f"frames of {length} samples do not fit its window, or its signal of {x.shape[1]}")
    onesided = bool(site.attr("onesided", 1))
    return spectra.stft(site.build, x, _count(site, 1, "frame step"), window or const(np.ones(length)), onesided)


@converts("MelWeightMatrix")
def _mel_filters(site: Site) -> Node:
    bands, length, rate = (_count(site, at, what) for at, what in enumerate(("band count", "length", "sample rate")))
    limits.check_shape((length // 2 + 1, bands), "its result")
    low, high = (np.log1p(site.value(at, "edge").item() / 700) for at in (3, 4))
    hertz = 700 * np.expm1(np.linspace(low, high, bands + 2, endpoint=False))
    corners, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    sides = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    triangles = np.where(bins == peak, 1, np.maximum(sides, 0))
    return const(triangles, dtype=working_dtype(declared_dtype(site.attr("output_datatype", 1))))
