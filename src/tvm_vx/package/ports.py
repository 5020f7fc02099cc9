"""A model's inputs and outputs, and the conversions between the user's arrays and the compiled code's."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_vx import limits
from tvm_vx.errors import InputError
from tvm_vx.formats import Array, Format, Shape
from tvm_vx.package.input_limits import is_ruined_by_cutting

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Port:
    name: str
    shape: Shape
    dtype: str
    format: Format | None = None
    """What the codes mean, where the source model takes or gives integers for real numbers."""
    stored: Format | None = None
    """The NPU's format for it, where the host converts."""
    internal: bool = False
    """State that the source model keeps inside itself, and users never see."""
    initial: tuple[float, ...] = ()
    """The first value of internal state, where it is not zero."""
    length: tuple[int, str] | None = None
    """For an output whose length depends on the data: the axis, and the internal output that has the true length."""
    alias: str | None = None
    """Its name in a TFLite file's signature, which is accepted in place of its own."""
    noise: tuple[str, float, float] | None = None
    """For a random operator's result: "normal" or "uniform", and the offset and the gain of such standard noise."""

    @property
    def stored_dtype(self) -> str:
        return self.stored.dtype if self.stored else self.dtype

    def real(self, array: Array) -> Array:
        return self.format.decode(array) if self.format else array

    def to_stored(self, array: Array) -> Array:
        if self.stored is None:
            return array
        with np.errstate(all="ignore"):
            return self.stored.encode(self.real(array))

    def from_stored(self, array: Array) -> Array:
        if self.stored is None:
            return array
        with np.errstate(all="ignore"):
            real = self.stored.decode(array)
            return self.format.encode(real) if self.format else real.astype(self.dtype, copy=False)

    def stores_like(self, other: Port) -> bool:
        return (self.stored, self.format) == (other.stored, other.format)

    def carried_from(self, output: Port, stored: Array) -> Array:
        """This input's next value, from what the compiled code gave for that output."""
        return stored if self.stores_like(output) else self.to_stored(output.from_stored(stored))

    def start(self) -> Array:
        """The value that state has before the first sample."""
        real = np.reshape(self.initial, self.shape) if self.initial else np.zeros(self.shape)
        return self.format.encode(real) if self.format else real.astype(self.dtype)

    def accept(self, array: Array) -> Array:
        """`array` in this port's dtype, unless that would change its values."""
        if array.dtype == self.dtype:
            return array
        if array.dtype.kind not in "fiub":
            raise InputError(f"The input '{self.name}' needs numbers ({self.dtype}), not {array.dtype}.")
        if self.format and array.dtype.kind == "f":
            if np.isnan(array).any():
                raise InputError(f"The input '{self.name}' holds NaN, which {self.dtype} cannot. Clean the data.")
            if self.format.axis is None and array.size and is_ruined_by_cutting(array, *self.format.holds):
                low, high = self.format.limits
                raise InputError(
                    f"The input '{self.name}' is {self.dtype} for real numbers from {low:.4g} to {high:.4g}, and those "
                    f"given reach from {array.min():.4g} to {array.max():.4g}. If they are codes or pixels, save them "
                    f"as {self.dtype}."
                )
            log.warning("The input '%s' is %s, so the real numbers given for it are quantized.", self.name, self.dtype)
            return self.format.encode(array)
        with np.errstate(invalid="ignore", over="ignore"):
            converted = array.astype(self.dtype)
        if converted.dtype.kind != "f" and not np.array_equal(converted, array):
            raise InputError(
                f"The input '{self.name}' is {self.dtype}, which cannot hold the {array.dtype} values given. "
                "Convert them first."
            )
        return converted

    def to_json(self) -> dict[str, Any]:
        entry: dict[str, Any] = {"name": self.name, "shape": list(self.shape), "dtype": self.dtype}
        optional = {
            "quantization": self.format and self.format.to_json(),
            "npu_format": self.stored and self.stored.to_json(),
            "internal": self.internal,
            "initial": list(self.initial),
            "alias": self.alias,
            "noise": self.noise and list(self.noise),
            "length": self.length and {"axis": self.length[0], "output": self.length[1]},
        }
        return entry | {key: value for key, value in optional.items() if value}

    @staticmethod
    def from_json(entry: dict[str, Any]) -> Port:
        shape = tuple(int(extent) for extent in entry["shape"])
        limits.check_shape(shape, "an input or output")
        model, stored = (entry.get(key) and Format.from_json(entry[key]) for key in ("quantization", "npu_format"))
        initial = tuple(float(value) for value in entry.get("initial", ()))
        dtype = np.dtype(entry["dtype"]).name
        length = (int(entry["length"]["axis"]), str(entry["length"]["output"])) if "length" in entry else None
        internal, alias = bool(entry.get("internal")), str(entry["alias"]) if "alias" in entry else None
        noise = (str(kind[0]), float(kind[1]), float(kind[2])) if (kind := entry.get("noise")) else None
        return Port(str(entry["name"]), shape, dtype, model, stored, internal, initial, length, alias, noise)
