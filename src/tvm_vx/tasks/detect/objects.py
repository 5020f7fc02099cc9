"""The tasks that find objects: with a box alone, with a mask, or with key points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package.decoders.boxes import Boxes, Found
from tvm_vx.package.decoders.views import View
from tvm_vx.tasks.detect import average_precision
from tvm_vx.tasks.detect.average_precision import LABEL_SCORE, LEAST_SCORE, SUPPRESSION
from tvm_vx.tasks.detect.candidates import Candidates
from tvm_vx.tasks.detect.detections import partners
from tvm_vx.tasks.task import Score, Task

LIKENESS_FLOOR = 0.95
# COCO's spread of each of a person's 17 key points. Any other skeleton gets their mean.
SPREADS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
_VISIBLE = 0.5


def similarity(box: Array, theirs: Array, ours: Array, visible: float = _VISIBLE) -> float:
    """COCO's OKS, for rows of a column, a row and a visibility."""
    spreads = SPREADS if len(theirs) == len(SPREADS) else SPREADS.mean()
    area = max(float(np.prod(box[2:] - box[:2])), 1.0)
    near = np.exp(-np.square(theirs - ours)[:, :2].sum(1) / (8 * area * spreads**2))
    return float(near[is_seen].mean()) if (is_seen := theirs[:, 2] > visible).any() else 1.0


def _axis_of_prototypes(shape: Sequence[int], count: int) -> int:
    return 2 if shape[0] != count or shape[0] == shape[1] != shape[2] else 0


def with_prototypes(decoder: Boxes, outputs: Sequence[Array], at: int) -> Boxes:
    coefficients, shape = decoder.levels[0].extras, outputs[at].shape[1:]
    assert coefficients is not None
    axis = _axis_of_prototypes(shape, coefficients.columns)
    return replace(decoder, prototypes=View.along(outputs, at, axis + 1), prototype_width=shape[1 if axis else 2])


@dataclass(frozen=True)
class Detect(Task):
    head: Candidates
    name = "detect"

    @property
    def replaces(self) -> Sequence[int]:  # type: ignore[override]
        return self.head.outputs

    def decoder(self, samples: Sequence[Sequence[Array]]) -> Boxes:
        return self.head.decoder

    def _details(self, outputs: Sequence[Array], found: Found) -> Any:
        return None

    def result(self, outputs: Sequence[Array]) -> tuple[Found, Any]:
        found = self.head.detections(outputs, LEAST_SCORE, SUPPRESSION)
        return found, self._details(outputs, found.picked(found.scores >= LABEL_SCORE / 2))

    def scores(self, pairs: Sequence[tuple[Any, Any]]) -> list[Score]:
        return [average_precision.score_of([(theirs[0], ours[0]) for theirs, ours in pairs])]


class _WithDetails(Detect):
    """Detections come best first, so those that have details are the first ones."""

    metric: str

    def _likeness(self, box: Array, theirs: Array, ours: Array) -> float:
        raise NotImplementedError

    def scores(self, pairs: Sequence[tuple[Any, Any]]) -> list[Score]:
        likenesses = [
            self._likeness(labels.boxes[at], theirs[at], ours[partner])
            for (labels, theirs), (found, ours) in pairs
            for at, partner, _ in partners(labels, found, LABEL_SCORE)
            if partner is not None
        ]
        return [*super().scores(pairs), Score(self.metric, float(np.mean(likenesses or 1)), LIKENESS_FLOOR)]


@dataclass(frozen=True)
class Segment(_WithDetails):
    prototypes: int
    """The output that holds the images of which each mask is a weighted sum."""
    size: tuple[int, int]
    name, metric = "segment", "mask IoU"

    @property
    def replaces(self) -> Sequence[int]:  # type: ignore[override]
        return [*self.head.outputs, self.prototypes]

    def decoder(self, samples: Sequence[Sequence[Array]]) -> Boxes:
        return with_prototypes(self.head.decoder, samples[0], self.prototypes)

    def _details(self, outputs: Sequence[Array], found: Found) -> Array:
        weights, images = self.head.extras(outputs, found.rows), outputs[self.prototypes][0]
        images = np.moveaxis(images, _axis_of_prototypes(images.shape, weights.shape[1]), 0)
        height, width = images.shape[1:]
        left, top, right, bottom = (found.boxes * np.tile(np.divide((width, height), self.size), 2)).T[..., None, None]
        rows, columns = np.indices((height, width)) + 0.5
        inside = (left <= columns) & (columns < right) & (top <= rows) & (rows < bottom)
        return np.packbits((np.tensordot(weights, images, 1) > 0) & inside, -1)

    def _likeness(self, box: Array, theirs: Array, ours: Array) -> float:
        both, either = (int(np.unpackbits(each.view(np.uint8)).sum()) for each in (theirs & ours, theirs | ours))
        return both / either if either else 1.0


class Pose(_WithDetails):
    """Each key point has a column, a row and a visibility."""

    name, metric = "pose", "OKS"

    def _details(self, outputs: Sequence[Array], found: Found) -> Array:
        return self.head.key_points(outputs, found.rows)

    def _likeness(self, box: Array, theirs: Array, ours: Array) -> float:
        return similarity(box, theirs, ours)
