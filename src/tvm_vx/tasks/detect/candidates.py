"""A detector's candidates before suppression, and the detections that suppression leaves."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir.ops import overlaps

_SAME_OBJECT = 0.45
_MOST_CANDIDATES, _MOST_DETECTIONS = 3_000, 300
Rows = Array | slice


class Found(NamedTuple):
    boxes: Array
    """Left, top, right and bottom, in the input's pixels."""
    classes: Array
    scores: Array
    rows: Array
    """Which of the output's candidates or rows each is."""

    def picked(self, which: Array | list[int]) -> "Found":
        return Found(*(each[which] for each in self))


def are_scores(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1.01)


def suppressed(boxes: Array, scores: Array, least: float, overlap: float = _SAME_OBJECT) -> Found:
    """Each candidate with its best class, unless a better one of that class overlaps it."""
    best = scores.max(1)
    likely = np.argsort(-best, kind="stable")[: min((best >= least).sum(), _MOST_CANDIDATES)]
    found = Found(boxes[likely], scores[likely].argmax(1), best[likely], likely)
    left, kept = np.arange(len(likely)), list[int]()
    while left.size and len(kept) < _MOST_DETECTIONS:
        kept.append(first := left[0])
        is_apart = overlaps(found.boxes[first], found.boxes[left[1:]]) < overlap
        left = left[1:][is_apart | (found.classes[left[1:]] != found.classes[first])]
    return found.picked(kept)


class Candidates:
    """Its outputs are read as one table, with a row for each candidate: its box, its scores, and whatever else."""

    kind: str
    width: int
    """Of a candidate's box and scores."""

    @property
    def outputs(self) -> Sequence[int]:
        raise NotImplementedError

    def table(self, outputs: Sequence[Array]) -> Array:
        """It only moves values."""
        raise NotImplementedError

    def decoded(self, table: Array, rows: Rows = slice(None)) -> tuple[Array, Array]:
        """Boxes, and a score for each class. `table` has these rows of the whole."""
        raise NotImplementedError

    def key_points(self, outputs: Sequence[Array], rows: Array) -> Array:
        """[row, point, (column, row, visibility)], in the input's pixels."""
        raise NotImplementedError

    def spread(self, table: Array, outputs: Sequence[Array]) -> dict[int, Array]:
        """A table's values, in the places of the outputs that it is read from."""
        ends = np.cumsum([each.size for each in outputs])
        places = [np.arange(end - each.size, end).reshape(each.shape) for end, each in zip(ends, outputs)]
        flat = np.zeros(ends[-1], table.dtype)
        flat[self.table(places)] = table
        return {at: flat[places[at]] for at in self.outputs}

    def extras(self, outputs: Sequence[Array], rows: Array) -> Array:
        """The key points or mask coefficients of these candidates."""
        return self.table(outputs)[rows, self.width :]

    def detections(self, outputs: Sequence[Array], least: float, overlap: float = _SAME_OBJECT) -> Found:
        return suppressed(*self.decoded(self.table(outputs)), least, overlap)
