"""From a detector's candidates to its objects: boxes, suppression, and any key points or masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Optional, Union

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package.decoders.results import MOST_OBJECTS, Object, Scene
from tvm_vx.package.decoders.views import View, sigmoid, softmax

CODINGS = ("corners", "centre", "log size", "squared", "distances")
"""How a candidate's values v give its box, with its anchor's place, step and size:

corners      place -+ size / 2 + step * v
centre       the centre is place + step * v, and the size is size * v
log size     the same, and size * exp(growth * v)
squared      place + step * (2v - 1/2), and size * (2v) ** 2
distances    place -+ step * v, where v may be the mean of several bins
"""
MOST_CANDIDATES = 3_000
Rows = Union[Array, slice]


def overlaps(box: Array, boxes: Array) -> Array:
    """The intersection over the union, for rows of two opposite corners."""
    (low, high), (lows, highs) = (
        (np.minimum(x[..., :2], x[..., 2:]), np.maximum(x[..., :2], x[..., 2:])) for x in (box, boxes)
    )
    shared = np.prod(np.maximum(np.minimum(high, highs) - np.maximum(low, lows), 0), -1)
    union = np.prod(high - low, -1) + np.prod(highs - lows, -1) - shared
    return np.asarray(shared / np.where(shared > 0, union, 1))


class Found(NamedTuple):
    boxes: Array
    """Left, top, right and bottom, in the input's pixels."""
    classes: Array
    scores: Array
    rows: Array
    """Which of the output's candidates or rows each is."""

    def picked(self, which: Array | list[int]) -> Found:
        return Found(*(each[which] for each in self))


def likeliest(scores: Array, least: float) -> Array:
    """The rows that reach `least`, best first."""
    return np.argsort(-scores, kind="stable")[: min((scores >= least).sum(), MOST_CANDIDATES)]


def suppressed(found: Found, overlap: float) -> Found:
    """Those that no better one of their class overlaps. `found` is best first."""
    left, kept = np.arange(len(found.rows)), list[int]()
    while left.size and len(kept) < MOST_OBJECTS:
        kept.append(first := left[0])
        is_apart = overlaps(found.boxes[first], found.boxes[left[1:]]) < overlap
        left = left[1:][is_apart | (found.classes[left[1:]] != found.classes[first])]
    return found.picked(kept)


@dataclass(frozen=True)
class Level:
    """Candidates whose anchors are alike. They lie on a grid, row by row, or with no stride all at zero."""

    box: View
    scores: View
    objectness: Optional[View] = None
    """A score for any object, by which that of each class is multiplied."""
    extras: Optional[View] = None
    """Key points, or a mask's coefficients."""
    grid_width: int = 1
    stride: float = 0.0
    origin: float = 0.0
    """Of an anchor in its cell, in strides."""
    step: tuple[float, ...] = (1.0, 1.0)
    size: tuple[float, ...] = (1.0, 1.0)

    @property
    def anchors(self) -> Array:
        """A row of place, step and size for each candidate."""
        cells = np.column_stack(np.divmod(np.arange(self.box.rows), self.grid_width)[::-1])
        return np.hstack([(cells + self.origin) * self.stride, np.tile([*self.step, *self.size], (len(cells), 1))])


@dataclass(frozen=True)
class Points:
    """A key point lies at its anchor's place + step * (gain * v + offset)."""

    depth: int = 3
    """Its values. The first two are its place."""
    score: Optional[int] = 2
    """Which of them is its score. Without one, it gets its object's."""
    has_logits: bool = False
    y_first: bool = False
    gain: float = 1.0
    offset: float = 0.0

    def decoded(self, values: Array, anchor: Array, otherwise: float = 1.0) -> Array:
        """A row of x, y and a score for each of one object's."""
        rows = values.reshape(-1, self.depth)
        places = anchor[:2] + anchor[2:4] * (self.gain * rows[:, [1, 0] if self.y_first else [0, 1]] + self.offset)
        if self.score is None:
            return np.column_stack([places, np.full(len(rows), otherwise)])
        return np.column_stack([places, sigmoid(rows[:, self.score]) if self.has_logits else rows[:, self.score]])


@dataclass(frozen=True)
class Boxes:
    levels: list[Level]
    coding: str
    overlap: Optional[float] = None
    """The usual IoU for suppression. None where the model has done that."""
    has_logits: bool = False
    y_first: bool = False
    growth: float = 1.0
    anchor_table: tuple[float, ...] = ()
    """In place of grids, a centre and a size for each candidate. Steps are then shares of those sizes."""
    first_class: int = 0
    classes: Optional[View] = None
    """For a model that lists each candidate's class beside one score."""
    count: Optional[View] = None
    """Of the rows that hold anything."""
    points: Optional[Points] = None
    prototypes: Optional[View] = None
    """A row for each cell of the images of which every mask is a weighted sum."""
    prototype_width: int = 0

    @cached_property
    def anchors(self) -> Array:
        if not self.anchor_table:
            return np.concatenate([level.anchors for level in self.levels])
        places, sizes = np.split(np.reshape(self.anchor_table, (-1, 4)), 2, 1)
        return np.hstack([places, sizes * self.levels[0].step, sizes])

    def table(self, outputs: Sequence[Array], *parts: str) -> Array:
        """A row for each candidate, with these of its views side by side. It only moves values."""
        views = ([view for part in parts if (view := getattr(level, part))] for level in self.levels)
        return np.concatenate([np.hstack([view.table(outputs) for view in each]) for each in views])

    def corners(self, values: Array, rows: Rows) -> Array:
        """From the `box` values of these candidates."""
        place, step, size = np.split(self.anchors[rows], 3, 1)
        if (bins := values.shape[1] // 4) > 1:
            values = softmax(values.reshape(-1, 4, bins)) @ np.arange(bins)
        first, second = np.split(values[:, [1, 0, 3, 2]] if self.y_first else values, 2, 1)
        if self.coding == "corners":
            return np.hstack([place - size / 2 + step * first, place + size / 2 + step * second])
        if self.coding == "distances":
            return np.hstack([place - step * first, place + step * second])
        if self.coding == "squared":
            first, second = (2 * (sigmoid(each) if self.has_logits else each) for each in (first, second))
            first, second = first - 0.5, second * second
        half = size * (np.exp(self.growth * second) if self.coding == "log size" else second) / 2
        return np.hstack([place + step * first - half, place + step * first + half])

    def scores(self, values: Array) -> Array:
        """From the `objectness`, if there is one, and the `scores` of some candidates."""
        values = sigmoid(values) if self.has_logits else values
        return values[:, :1] * values[:, 1:] if self.levels[0].objectness else values

    def _best(self, outputs: Sequence[Array]) -> tuple[Array, Array]:
        """Each candidate's class and its score."""
        table = self.table(outputs, "scores")
        columns = table.argmax(1)
        values = table[np.arange(len(table)), columns][:, None]
        if self.levels[0].objectness:
            values = np.hstack([self.table(outputs, "objectness"), values])
        scores = self.scores(values.astype(np.float64))[:, 0]
        listed = self.classes.table(outputs)[:, 0].astype(int) if self.classes else columns
        return listed + self.first_class, scores[: int(self.count.table(outputs)[0, 0]) if self.count else None]

    def _with_extras(self, scene: Scene, plain: Object, extras: Array, row: int) -> Object:
        keypoints = mask = None
        if self.points:
            keypoints = scene.points(self.points.decoded(extras, self.anchors[row], plain.score))
        if self.prototypes and plain.box:
            mask = scene.mask(
                (self.prototypes.table(scene.outputs) @ extras).reshape(-1, self.prototype_width), plain.box
            )
        return Object(plain.score, plain.class_id, plain.label, plain.box, keypoints, mask)

    def objects(self, scene: Scene) -> list[Object]:
        (classes, scores), wanted = self._best(scene.outputs), scene.thresholds
        rows = likeliest(scores, wanted.min_score)
        corners = self.corners(self.table(scene.outputs, "box")[rows].astype(np.float64), rows)
        overlap = wanted.max_overlap or self.overlap or np.inf
        found = suppressed(Found(corners, classes[rows], scores[rows], rows), overlap)
        extras = self.table(scene.outputs, "extras") if self.points or self.prototypes else None
        objects: list[Object] = []
        for corners, class_id, score, row in zip(*found):
            if len(objects) < wanted.max_objects and (box := scene.box(corners)):
                plain = Object(float(score), int(class_id), scene.label(class_id), box)
                objects.append(
                    plain if extras is None else self._with_extras(scene, plain, extras[row].astype(np.float64), row)
                )
        return objects
