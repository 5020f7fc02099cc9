"""A task as a package stores it: its name, its classes' names, and the decoder of its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Union

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package.decoders.boxes import Boxes
from tvm_vx.package.decoders.classes import Classes, ClassMap, Text
from tvm_vx.package.decoders.landmarks import Landmarks
from tvm_vx.package.decoders.results import Object, Scene, Thresholds
from tvm_vx.package.fitting import Placement
from tvm_vx.package.ports import Port
from tvm_vx.package.typed_json import as_json, from_json

Decoder = Union[Boxes, Landmarks, Classes, Text, ClassMap]
_DECODERS = {"boxes": Boxes, "landmarks": Landmarks, "classes": Classes, "text": Text, "class_map": ClassMap}


def as_decoded(ports: Sequence[Port], outputs: Mapping[str, Array]) -> list[Array]:
    """Real numbers for every port. An output whose length depends on the data is filled up, and has its length."""
    reals = {port.name: port.real(outputs[port.name]) for port in ports if port.name in outputs}
    for port in ports:
        if port.length:
            (axis, name), short = port.length, reals[port.name]
            reals[name] = np.array(short.shape[axis])
            reals[port.name] = np.pad(short, [(0, whole - own) for whole, own in zip(port.shape, short.shape)])
    return [reals.get(port.name, np.zeros(0)) for port in ports]


@dataclass(frozen=True)
class StoredTask:
    name: str
    names: Sequence[str]
    decoder: Decoder

    @property
    def kind(self) -> str:
        return next(kind for kind, known in _DECODERS.items() if isinstance(self.decoder, known))

    def objects(self, outputs: Sequence[Array], placed: Placement, thresholds: Thresholds) -> list[Object]:
        with np.errstate(all="ignore"):
            return self.decoder.objects(Scene(outputs, placed, self.names, thresholds))

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "names": list(self.names), self.kind: as_json(self.decoder)}

    @staticmethod
    def from_json(entry: dict[str, Any]) -> StoredTask:
        (kind,) = entry.keys() & _DECODERS.keys()
        names = from_json(list[str], entry["names"], "task.names")
        return StoredTask(str(entry["name"]), names, from_json(_DECODERS[kind], entry[kind], f"task.{kind}"))
