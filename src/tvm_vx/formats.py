"""How a tensor of real numbers is stored: uint8, int8, int16 or fp16."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

# No scale is smaller than this allows, and a tensor that is always zero gets a range of 1.
_SMALLEST_RANGE = 1e-12
# Narrower codes are worked on in place as float32, since a wider copy of a large table sets the peak of memory.
_BITS_IN_FLOAT32 = 24


@dataclass(frozen=True)
class Format:
    """`real = scale * (code - zero_point)`, with one pair per index of `axis` when that is set."""

    dtype: str
    scales: tuple[float, ...] = (1.0,)
    zero_points: tuple[int, ...] = (0,)
    axis: int | None = None

    @staticmethod
    def of(dtype: str, scale: Any, zero_point: Any = 0, axis: int | None = None) -> Format:
        scales = np.asarray(scale, np.float32).ravel()
        zero_points = np.asarray(zero_point).ravel()
        scales, zero_points = np.broadcast_arrays(scales, zero_points)
        if (scales == scales[0]).all() and (zero_points == zero_points[0]).all():
            scales, zero_points, axis = scales[:1], zero_points[:1], None
        return Format(dtype, tuple(scales.tolist()), tuple(map(int, zero_points)), axis)

    @staticmethod
    def uint8(low: float, high: float, levels: int = 255) -> Format:
        """The finest uint8 format that holds `low`, `high` and an exact zero."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = max(high - low or 1, _SMALLEST_RANGE) / levels
        return Format.of("uint8", scale, round(-low / scale))

    @staticmethod
    def int16(low: float, high: float) -> Format:
        """Dynamic fixed point, the only 16-bit form that the convolution engine takes."""
        largest = max(max(abs(low), abs(high)) or 1, _SMALLEST_RANGE)
        # Giving up the top code lets a range that ends on a power of two, like tanh's, keep all its bits.
        return Format.of("int16", 2.0 ** (math.ceil(math.log2(largest)) - 15))

    @property
    def scale(self) -> float:
        (scale,) = self.scales
        return scale

    @property
    def zero_point(self) -> int:
        (zero_point,) = self.zero_points
        return zero_point

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def fraction_bits(self) -> int | None:
        """The position of the binary point, if this is dynamic fixed point."""
        if self.axis is not None or self.zero_point:
            return None
        mantissa, exponent = math.frexp(self.scale)
        return 1 - exponent if mantissa == 0.5 else None

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest real value."""
        if self.is_float:
            largest = float(np.finfo(self.dtype).max)
            return -largest, largest
        codes = np.iinfo(self.dtype)
        return self.scale * (codes.min - self.zero_point), self.scale * (codes.max - self.zero_point)

    @property
    def holds(self) -> tuple[float, float]:
        """The limits with a step to spare. Within these, cutting a value off is only rounding."""
        (low, high), step = self.limits, 0 if self.is_float else self.scale
        return low - step, high + step

    def as_uint8(self) -> Format:
        """The uint8 format with exactly the real values of an int8 one."""
        if self.dtype != "int8":
            return self
        return replace(self, dtype="uint8", zero_points=tuple(zero + 128 for zero in self.zero_points))

    def encode(self, values: Array) -> Array:
        """Round to the nearest code, ties to even, saturating."""
        if self.is_float:
            return np.asarray(np.where(np.isinf(values), values, np.clip(values, *self.limits)), self.dtype)
        scale, zero_point = self._broadcast(np.ndim(values))
        codes = np.iinfo(self.dtype)
        steps = np.asarray(values / scale, np.float64 if codes.bits > _BITS_IN_FLOAT32 else None)
        np.rint(steps, out=steps)
        steps += zero_point.astype(steps.dtype)
        return steps.clip(codes.min, codes.max, out=steps).astype(self.dtype)

    def decode(self, codes: Array) -> Array:
        if self.is_float:
            return np.asarray(codes, np.float32)
        scale, zero_point = self._broadcast(np.ndim(codes))
        exact = np.int64 if 8 * codes.itemsize > _BITS_IN_FLOAT32 else np.float32
        steps = np.asarray(np.subtract(codes, zero_point.astype(exact), dtype=exact, casting="unsafe"), np.float32)
        steps *= scale
        return steps

    def round(self, values: Array) -> Array:
        """The nearest real values that this format can hold."""
        return self.decode(self.encode(values))

    def _broadcast(self, rank: int) -> tuple[Array, Array]:
        shape = [-1 if axis == self.axis else 1 for axis in range(rank)]
        return np.array(self.scales, np.float32).reshape(shape), np.array(self.zero_points).reshape(shape)

    def to_json(self) -> dict[str, Any]:
        if self.is_float:
            return {"dtype": self.dtype}
        if self.axis is None:
            return {"dtype": self.dtype, "scale": self.scale, "zero_point": self.zero_point}
        scales, zero_points = list(self.scales), list(self.zero_points)
        return {"dtype": self.dtype, "scale": scales, "zero_point": zero_points, "axis": self.axis}

    @staticmethod
    def from_json(entry: dict[str, Any]) -> Format:
        dtype = np.dtype(entry["dtype"]).name
        return Format.of(dtype, entry.get("scale", 1.0), entry.get("zero_point", 0), entry.get("axis"))


FP16 = Format("float16")
FP32 = Format("float32")
FP16_SMALLEST = 2.0**-14
"""The NPU computes with anything smaller, which fp16 holds as a subnormal number, as zero."""
FP16_PEAKS = (2.0**-5, 2.0**15)
"""A tensor whose largest value lies between these keeps its detail in fp16, and has room to grow."""


def precision_name(number_format: Format | None, dtype: str = "float32") -> str:
    """The word that flags and reports use for a format."""
    stored = number_format.dtype if number_format else dtype
    return stored.replace("float", "fp")


FLOOR_DB = 20.0
"""Below this a result is wrong."""
PLENTY_DB = 40.0
"""Above this, nobody minds a few decibels."""


def sqnr_db(reference: Array, result: Array) -> float:
    """Signal to quantization noise ratio. An exact result counts as 200 dB, one with a stray NaN as -200."""
    expected, got = np.asarray(reference, np.float64), np.asarray(result, np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], got[~finite], equal_nan=True):
        return -200.0
    expected, got = expected[finite], got[finite]
    return decibels(float(np.sum(expected**2)), float(np.sum((expected - got) ** 2)))


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return 200.0
    if signal == 0 or not math.isfinite(noise):
        return -200.0
    return float(np.clip(10 * math.log10(signal / noise), -200, 200))
