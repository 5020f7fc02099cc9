"""Weights that a package stores once, as codes, and that its CPU code unpacks when it is opened."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tvm_vx.errors import InputError, first_line
from tvm_vx.formats import Array, Format, Shape

LIST_SUFFIX = "-weights.json"
"""After the folder of a twin or a host part. Without that file, the part holds its own weights."""
_LIST_VERSION = 1


@dataclass(frozen=True)
class Packing:
    """The order in which a kernel reads a layer's filters."""

    groups: int
    width: int
    """Output channels in a block. The last block overlaps the one before it instead of running short."""
    run: int = 1
    """Input channels in a word."""
    flipped: bool = False

    def apply(self, filters: Array) -> Array:
        """[group, block, word and tap, channel in the block]. Several small integers make one int32."""
        filters = filters[:, :, ::-1, ::-1] if self.flipped else filters
        count, inputs = len(filters) // self.groups, filters.shape[1]
        grouped = filters.reshape(self.groups, count, inputs, -1)
        if self.run > 1:
            whole = np.pad(grouped, [(0, 0), (0, 0), (0, -inputs % self.run), (0, 0)])
            runs = whole.reshape(self.groups, count, -1, self.run, grouped.shape[3]).swapaxes(3, 4)
            grouped = np.ascontiguousarray(runs).view(np.int32)
        starts = np.minimum(np.arange(0, count, self.width), max(count - self.width, 0))
        picks = np.minimum(starts[:, None] + np.arange(self.width), count - 1)
        return np.ascontiguousarray(grouped.reshape(self.groups, count, -1)[:, picks].transpose(0, 1, 3, 2))


@dataclass(frozen=True)
class Unpacking:
    """From a constant's codes to what a kernel takes."""

    reading: Format
    """Gives the number that the kernel wants for each code: its real value, or with a scale of 1 an integer."""
    dtype: str
    packing: Packing | None = None

    def apply(self, codes: Array) -> Array:
        numbers = self.reading.decode(codes).astype(self.dtype)
        return self.packing.apply(numbers) if self.packing else numbers


@dataclass(frozen=True)
class Stored:
    file: str
    offset: int
    shape: Shape
    unpacking: Unpacking

    def to_json(self) -> dict[str, Any]:
        packing = self.unpacking.packing
        place = {"file": self.file, "offset": self.offset, "shape": list(self.shape), "dtype": self.unpacking.dtype}
        return place | {"reading": self.unpacking.reading.to_json(), "packing": packing and asdict(packing)}


def list_text(stored: list[Stored]) -> bytes:
    return json.dumps({"format_version": _LIST_VERSION, "tables": [each.to_json() for each in stored]}).encode()


def _table(entry: Mapping[str, Any], files: Mapping[str, bytes]) -> Array:
    reading, shape = Format.from_json(entry["reading"]), entry["shape"]
    codes = np.frombuffer(files[entry["file"]], reading.dtype, int(np.prod(shape)), entry["offset"]).reshape(shape)
    return Unpacking(reading, entry["dtype"], entry["packing"] and Packing(**entry["packing"])).apply(codes)


def constant_at(files: Mapping[str, bytes], place: Mapping[str, Any]) -> Array:
    reading, shape = "reading" in place and Format.from_json(place["reading"]), place["shape"]
    content = files[place["file"]] if "file" in place else base64.b64decode(place["base64"])
    stored = np.frombuffer(
        content, reading.dtype if reading else place["dtype"], int(np.prod(shape)), place.get("offset", 0)
    )
    return reading.decode(stored.reshape(shape)) if reading else stored.reshape(shape)


def stored_arguments(files: Mapping[str, bytes], folder: str) -> list[Any]:
    """What the code in `folder` takes after the model's inputs."""
    import tvm
    import tvm_ffi

    if (text := files.get(f"{folder}{LIST_SUFFIX}")) is None:
        return []
    try:
        listed = json.loads(text)
        if (version := listed["format_version"]) != _LIST_VERSION:
            raise ValueError(f"their list has format version {version!r}, and this tvm-vx reads {_LIST_VERSION}")
        return [tvm_ffi.Array([tvm.runtime.tensor(_table(entry, files)) for entry in listed["tables"]])]
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot unpack the package's weights: {first_line(error)}. Compile the model again."
        ) from error
