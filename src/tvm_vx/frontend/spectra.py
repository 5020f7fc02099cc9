"""Fourier transforms as layers with constant weights, which run on the NN engine."""

import math
from typing import NamedTuple

import numpy as np

from tvm_vx import limits
from tvm_vx.formats import Array
from tvm_vx.ir.builders import windows
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.graph import Node


class Transform(NamedTuple):
    length: int
    inverse: bool = False
    onesided: bool = False
    """Forward, only half of the spectrum is given. Inverse, half is taken and the result is real."""

    def weights(self, count: int, parts: int) -> Array:
        """As [result's parts, results, `parts`, `count`], where a value's parts are the real and the imaginary."""
        half = self.length // 2 + 1
        results = half if self.onesided and not self.inverse else self.length
        limits.check_shape((2, results, parts, count), "the matrix of its transform")
        places = np.arange(count)
        angles = 2 * np.pi / self.length * (np.outer(np.arange(results), places) % self.length)
        turns = np.exp(1j * angles) / self.length if self.inverse else np.exp(-1j * angles)
        is_real = self.inverse and self.onesided
        if is_real:  # A bin stands for its mirror image too, unless it is its own.
            turns = turns * np.where(2 * places % self.length, 2, 1)
        turns = np.stack([turns, 1j * turns][:parts], 1).round(15)
        return np.stack([turns.real, turns.imag][: 2 - is_real]).astype(np.float32)


def dft(build: Builder, x: Node, axis: int, transform: Transform) -> Node:
    """The last axis of `x`, and of the result, holds each value's one or two parts."""
    used = transform.length // 2 + 1 if transform.inverse and transform.onesided else transform.length
    x = build.move_axis(build.slice(x, axis, 0, used), axis, -1)
    *outer, parts, count = x.shape
    weights = transform.weights(count, parts)
    rows = build.dense(build.reshape(x, (-1, parts * count)), weights.reshape(-1, parts * count))
    return build.move_axis(build.reshape(rows, (*outer, *weights.shape[:2])), -1, axis)


def _hops(build: Builder, signal: Node, step: int, count: int) -> Node:
    """[batch, samples, parts] as [batch, `count`, step * parts], cropped or padded to that."""
    batch, samples, _ = signal.shape
    # Seen as rows, a long signal has no axis that is too long for the NPU.
    row = math.gcd(samples, step)
    rows = build.reshape(signal, (batch, samples // row, -1))
    return build.reshape(build.pad(rows, (0, 0, 0), (0, (count * step - samples) // row, 0)), (batch, count, -1))


def stft(build: Builder, signal: Node, step: int, window: Node, onesided: bool) -> Node:
    """From [batch, samples, parts] to [batch, frames, bins, 2].

    The samples of one hop are the channels of a convolution, whose kernel covers the hops of one frame.
    """
    (batch, samples, parts), length = signal.shape, window.size
    frames, taps = (samples - length) // step + 1, math.ceil(length / step)
    transform = Transform(length, onesided=onesided)
    if not window.is_const:
        places = np.add.outer(np.arange(frames) * step, np.arange(length))
        return dft(build, build.multiply(build.take(signal, places, 1), build.unsqueeze(window, 1)), 2, transform)
    weights = (transform.weights(length, parts) * window.value).reshape(-1, parts, length)
    spread = np.pad(weights, [(0, 0), (0, 0), (0, taps * step - length)]).reshape(-1, parts, taps, step)
    filters = const(spread.transpose(0, 3, 1, 2).reshape(-1, step * parts, taps))
    hops = build.move_axis(_hops(build.role("hops"), signal, step, frames + taps - 1), 2, 1)
    bins = windows.convolution(build, hops, filters, None, windows.Window([taps], [1], [1], [0], [0]), 1)
    return build.transpose(build.reshape(bins, (batch, 2, -1, frames)), (0, 3, 2, 1))
