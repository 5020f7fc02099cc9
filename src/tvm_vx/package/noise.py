"""The host's generator for a model's random operators. `vx_model.c` draws the same numbers."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package.ports import Port


def _bits(first: int, count: int) -> Array:
    """Steele, Lea and Flood's SplitMix64, whose numbers follow from their positions alone."""
    mixed = (np.arange(count, dtype=np.uint64) + np.uint64((first + 1) % 2**64)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed


class Noise:
    def __init__(self, seed: int = 0) -> None:
        self._drawn = seed << 40

    def draw(self, inputs: Iterable[Port]) -> dict[str, Array]:
        """For those that are noise."""
        made = {}
        for port in (port for port in inputs if port.noise):
            assert port.noise is not None
            (kind, offset, gain), bits = port.noise, _bits(self._drawn, math.prod(port.shape))
            self._drawn += len(bits)
            high, low = ((half + 0.5) / 2**32 for half in np.divmod(bits, np.uint64(2**32)))
            standard = np.sqrt(-2 * np.log(high)) * np.cos(2 * np.pi * low) if kind == "normal" else high
            made[port.name] = (offset + gain * standard).astype(port.dtype).reshape(port.shape)
        return made
