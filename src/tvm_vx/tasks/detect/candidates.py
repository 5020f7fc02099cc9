"""A detector's candidates before suppression, as one table that a search or a comparison can work on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package.decoders.boxes import Boxes, Found, Level, Points, Rows, likeliest, suppressed
from tvm_vx.package.decoders.views import View

SAME_OBJECT = 0.45
USUAL_OVERLAPS = {"yolov5": 0.45, "yolov8": 0.7, "yolox": 0.45, "ssd": 0.5}
"""Where each family's own tools suppress."""
SMALL = 4.0
"""A coordinate below this is a share of the image, or an offset from a cell, and no number of pixels."""
Samples = Sequence[Sequence[Array]]
"""The source's real outputs for some samples."""


@dataclass(frozen=True)
class Known:
    """What a model's outputs do not show, and its metadata or the user may tell."""

    classes: int | None = None
    point_depth: int = 3
    """The values of each key point."""
    anchors: tuple[float, ...] = ()
    lists_objects: bool = False
    """Whether its first output has Ultralytics' rows: two corners, a score and a class."""

    @property
    def points(self) -> Points:
        return Points(self.point_depth, 2 if self.point_depth > 2 else None)


def are_scores(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1.01)


def unit_of(places: Array, size: tuple[int, int]) -> tuple[int, int]:
    """What takes these coordinates to pixels."""
    return size if np.abs(places).max() < SMALL else (1, 1)


def grid_of(size: tuple[int, int], stride: int) -> tuple[int, int]:
    """Its rows and columns."""
    return -(-size[1] // stride), -(-size[0] // stride)


def level_of(box: Array, scores: Array, extras: Array, has_objectness: bool = False, **anchors: Any) -> Level | None:
    """From three tables that were cut out of `numbered` outputs. None if one of them is scattered."""
    first = int(has_objectness)
    tables = box, scores[:, first:], scores[:, :first], extras
    of_box, of_scores, *others = views = [View.of(table) for table in tables]
    if of_box is None or of_scores is None or any(table.size and not view for table, view in zip(tables, views)):
        return None
    return Level(of_box, of_scores, *others, **anchors)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Candidates:
    """The table has a row for each candidate: its box, its scores, and whatever else."""

    kind: str
    outputs: Sequence[int]
    """Those that belong to the head."""
    decoder: Boxes
    assumes_anchors: bool = False

    @staticmethod
    def of(kind: str, outputs: Sequence[int], levels: Sequence[Level | None], **how: Any) -> "Candidates | None":
        found = [level for level in levels if level]
        how = {"overlap": USUAL_OVERLAPS.get(kind), **how}
        return Candidates(kind, outputs, Boxes(found, **how)) if len(found) == len(levels) else None

    @staticmethod
    def stored(decoder: Boxes) -> "Candidates":
        views = (view for x in decoder.levels for view in (x.box, x.scores, x.objectness, x.extras) if view)
        return Candidates("rows", [*dict.fromkeys(view.output for view in views)], decoder)

    def decoding(self, **how: Any) -> "Candidates":
        return replace(self, decoder=replace(self.decoder, **how))

    @property
    def width(self) -> int:
        """Of a candidate's box and scores."""
        level = self.decoder.levels[0]
        return level.box.columns + bool(level.objectness) + level.scores.columns

    def table(self, outputs: Sequence[Array]) -> Array:
        return self.decoder.table(outputs, "box", "objectness", "scores", "extras")

    def decoded(self, table: Array, rows: Rows = slice(None)) -> tuple[Array, Array]:
        """Boxes, and a score for each class. `table` has these rows of the whole."""
        box_width = self.decoder.levels[0].box.columns
        return self.decoder.corners(table[:, :box_width], rows), self.decoder.scores(table[:, box_width : self.width])

    def key_points(self, outputs: Sequence[Array], rows: Array) -> Array:
        """[row, point, (column, row, visibility)], in the input's pixels."""
        points = self.decoder.points
        assert points is not None
        return np.array([*map(points.decoded, self.extras(outputs, rows), self.decoder.anchors[rows])])

    def spread(self, table: Array, outputs: Sequence[Array]) -> dict[int, Array]:
        """A table's values, in the places of the outputs that it is read from."""
        ends = np.cumsum([each.size for each in outputs])
        places = [np.arange(end - each.size, end).reshape(each.shape) for end, each in zip(ends, outputs)]
        flat = np.zeros(ends[-1], table.dtype)
        flat[self.table(places)] = table
        return {at: flat[places[at]] for at in self.outputs}

    def extras(self, outputs: Sequence[Array], rows: Array) -> Array:
        """The key points or mask coefficients of these candidates."""
        return (
            self.decoder.table(outputs, "extras")[rows] if self.decoder.levels[0].extras else np.zeros((len(rows), 0))
        )

    def detections(self, outputs: Sequence[Array], least: float, overlap: float = SAME_OBJECT) -> Found:
        """Each candidate with its best class, unless a better one of that class overlaps it."""
        table = self.table(outputs)
        scores = self.decoder.scores(table[:, self.decoder.levels[0].box.columns : self.width])
        rows = likeliest(best := scores.max(1), least)
        classes = scores[rows].argmax(1) + self.decoder.first_class
        return suppressed(Found(self.decoded(table[rows], rows)[0], classes, best[rows], rows), overlap)
