"""What a decoder is given, and what it gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.formats import Array
from tvm_vx.package.fitting import Placement

MIN_SCORE = 0.25
MOST_OBJECTS = 300


def label_of(names: Sequence[str], class_id: int) -> str:
    return names[int(class_id)] if 0 <= class_id < len(names) else str(class_id)


def _rounded(values: Any) -> Any:
    """To a hundredth of a pixel, from the float that C holds."""
    return np.asarray(values, np.float32).astype(np.float64).round(2).tolist()


def _digits(score: float) -> float:
    return float(f"{np.float32(score):.6g}")


@dataclass(frozen=True, eq=False)
class Mask:
    """The pixels of an object, in a window of its picture."""

    left: int
    top: int
    pixels: Array
    """Booleans of [height, width]."""
    picture: tuple[int, int]
    """Its width and height."""

    @property
    def whole(self) -> Array:
        """Booleans for the whole picture."""
        whole, (height, width) = np.zeros(self.picture[::-1], bool), self.pixels.shape
        whole[self.top : self.top + height, self.left : self.left + width] = self.pixels
        return whole

    def to_json(self) -> dict[str, Any]:
        """COCO's run lengths: down the columns, from a run that is outside the mask."""
        flat = self.whole.ravel("F")
        changes = np.flatnonzero(np.diff(flat, prepend=False))
        return {"size": list(self.picture[::-1]), "counts": np.diff([0, *changes, flat.size]).tolist()}


@dataclass(frozen=True, eq=False)
class Object:
    """Something that a model found. Positions are in the picture's own pixels."""

    score: float
    class_id: int
    label: str
    box: tuple[float, ...] | None = None
    """Left, top, right and bottom."""
    keypoints: Array | None = None
    """A row of x, y and a score for each."""
    mask: Mask | None = None

    def to_json(self) -> dict[str, Any]:
        entry: dict[str, Any] = {"score": _digits(self.score), "class": self.class_id, "label": self.label}
        if self.box is not None:
            entry["box"] = _rounded(self.box)
        if self.keypoints is not None:
            entry["keypoints"] = [[*_rounded(point[:2]), _digits(point[2])] for point in self.keypoints]
        if self.mask is not None:
            entry["mask"] = self.mask.to_json()
        return entry


@dataclass(frozen=True)
class Thresholds:
    min_score: float = MIN_SCORE
    max_overlap: float | None = None
    """The IoU from which the weaker of two boxes of a class is dropped. By default, the usual one for the model."""
    max_objects: int = MOST_OBJECTS

    def __post_init__(self) -> None:
        if not 0 <= self.min_score <= 1:
            raise InputError(f"--min-score is {self.min_score:g}. Give a number from 0 to 1.")
        if self.max_overlap is not None and not 0 < self.max_overlap <= 1:
            raise InputError(f"--max-overlap is {self.max_overlap:g}. Give a number above 0, and up to 1.")


@dataclass(frozen=True)
class Scene:
    """One picture's results, before they are decoded."""

    outputs: Sequence[Array]
    """As real numbers."""
    placed: Placement
    """Of the picture, in the model's own pixels."""
    names: Sequence[str]
    thresholds: Thresholds

    def label(self, class_id: int) -> str:
        return label_of(self.names, class_id)

    def box(self, corners: Array) -> tuple[float, ...] | None:
        """In the picture's pixels, and cut to what the model saw of it. None if nothing is left."""
        (left, right), (top, bottom) = (
            np.clip(span.to_picture(corners[axis::2]), *span.inside).tolist() for axis, span in enumerate(self.placed)
        )
        return (left, top, right, bottom) if left < right and top < bottom else None

    def points(self, points: Array) -> Array:
        places = (np.clip(span.to_picture(points[:, axis]), 0, span.picture) for axis, span in enumerate(self.placed))
        return np.column_stack([*places, points[:, 2]])

    def mask(self, plane: Array, box: Sequence[float]) -> Mask:
        """The pixels in `box` at which `plane`, which covers the model's input, is above zero."""
        starts = []
        for axis, span in enumerate(self.placed):
            start, end = np.ceil(np.subtract(box[axis::2], 0.5)).astype(int).tolist()
            extent = plane.shape[1]
            places = np.clip(span.to_canvas(np.arange(start, end) + 0.5) * extent / span.canvas - 0.5, 0, extent - 1)
            first, shares = places.astype(int), places % 1
            plane = (plane[:, first] * (1 - shares) + plane[:, np.minimum(first + 1, extent - 1)] * shares).T
            starts.append(start)
        return Mask(starts[0], starts[1], plane > 0, (self.placed[0].picture, self.placed[1].picture))
