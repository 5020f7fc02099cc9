"""Operators that choose elements by their values. Each result has a fixed length, and is padded to it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.formats import Array, Shape
from tvm_vx.ir.ops.base import Operator, require
from tvm_vx.package.decoders.boxes import overlaps


class Selection(Operator):
    """Only the CPU runs these."""

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return "int32"


@dataclass(frozen=True)
class Suppress(Selection, op="suppress", relax="vx.suppress"):
    """Non-maximum suppression. From scores [batch, classes, n] and boxes [batch, n, 4] to the positions of the best
    of each class, and then -1. Of equal scores the first wins. Without boxes it finds the largest scores.
    """

    count: int
    least_score: float | None = None
    """A score has to be above this."""
    most_overlap: float = 1.0
    softness: float = 0.0
    """An overlap that is allowed multiplies a score by exp(-softness * overlap**2)."""
    gives_scores: bool = False
    """The scores of the chosen, and then zeros, instead of their positions."""

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        scores, *boxes = shapes
        fits = len(scores) == 3 and all(each == (scores[0], scores[2], 4) for each in boxes)
        require(fits, f"its scores and boxes are {[list(each) for each in shapes]}, which do not belong together")
        return *scores[:2], self.count

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return "float32" if self.gives_scores else "int32"

    def evaluate(self, values: Sequence[Array]) -> Array:
        shape = self.result_shape([each.shape for each in values])
        result = np.zeros(shape, np.float32) if self.gives_scores else np.full(shape, -1, np.int32)
        for row in np.ndindex(shape[:2]):
            scores, left = values[0][row].copy(), np.arange(values[0].shape[2])
            for at in range(self.count):
                if not (left := left if self.least_score is None else left[scores[left] > self.least_score]).size:
                    break
                best = left[np.argmax(scores[left])]
                result[(*row, at)], left = scores[best] if self.gives_scores else best, left[left != best]
                for boxes in values[1:]:
                    shares = overlaps(boxes[row[0], best], boxes[row[0], left])
                    scores[left] *= np.exp(-self.softness * shares**2)
                    left = left[~(shares > self.most_overlap)]
        return result


class TruePlaces(Selection, op="true_places", relax="vx.true_places"):
    """The positions at which a row of booleans is true, and then zeros."""

    def evaluate(self, values: Sequence[Array]) -> Array:
        places = np.flatnonzero(values[0])
        return np.pad(places, (0, values[0].size - places.size)).astype(np.int32)
