"""Semantic masks: a class for each pixel, scored by the intersection over the union (IoU)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package.decoders.classes import ClassMap, Scores
from tvm_vx.package.decoders.views import View, numbered
from tvm_vx.tasks.detect.candidates import are_scores
from tvm_vx.tasks.task import Score, Task

METRIC, FLOOR = "IoU", 0.97
_SMALLEST_SIDE = 16
# In a mask, nearly all pixels are sure of their class. A depth map or a picture has many in between.
_SURE, _SHARE_OF_SURE_PIXELS = 0.9, 0.8


class _Overlap(Score):
    """A few photos hold most of a mask's wrong pixels, so other photos can lose twice as much."""

    room_db = 4.0


@dataclass(frozen=True)
class Mask(Task):
    output: int
    axis: int | None
    """Of the classes, of which the first is the background. None for one value at each pixel."""
    threshold: float = 0.5
    name = "mask"

    @property
    def replaces(self) -> Sequence[int]:  # type: ignore[override]
        return [self.output]

    def result(self, outputs: Sequence[Array]) -> Array:
        values = outputs[self.output]
        if self.axis is not None:
            return np.asarray(values.argmax(self.axis), np.uint16)
        return np.asarray(values if values.dtype.kind in "iu" else values > self.threshold, np.uint16)

    def decoder(self, samples: Sequence[Sequence[Array]]) -> ClassMap | None:
        values, places = np.stack([sample[self.output] for sample in samples]), numbered(samples[0])[self.output]
        places = places[..., None] if self.axis is None else np.moveaxis(places, self.axis, -1)
        if (view := View.of(places.reshape(-1, places.shape[-1]))) is None:
            return None
        width = [extent for extent in places.shape[:-1] if extent > 1][-1]
        return ClassMap(Scores(view, not are_scores(values)), width, self.axis is None and values.dtype.kind in "iu")

    @staticmethod
    def counts(theirs: Array, ours: Array) -> tuple[int, int]:
        """The pixels that differ, and those that are no background on either side."""
        return int(np.count_nonzero(theirs != ours)), int(np.count_nonzero(theirs | ours))

    def scores(self, pairs: Sequence[tuple[Array, Array]]) -> list[Score]:
        wrong, union = np.sum([self.counts(*pair) for pair in pairs], 0)
        return [_Overlap(METRIC, float(1 - wrong / max(union, 1)), FLOOR)]


def mask_in(output: int, values: Array) -> Mask | None:
    """`values` has a leading axis of samples, and holds probabilities, logits or class numbers."""
    sides = [(extent, axis) for axis, extent in enumerate(values.shape[1:]) if extent > 1]
    if len(sides) == 2 and min(sides)[0] >= _SMALLEST_SIDE:
        return Mask(output, None, 0.5 if values.min() >= 0 and values.max() <= 1 else 0.0)
    if len(sides) != 3:
        return None
    # Pixels are two neighbouring axes. The classes are the other end, which is the shorter if that is in doubt.
    is_last = sides[0][0] == sides[1][0] != sides[2][0] or (sides[1][0] != sides[2][0] and sides[2] < sides[0])
    return Mask(output, sides[2 * is_last][1])


def is_plainly_a_mask(mask: Mask, values: Array) -> bool:
    """For the result of a sigmoid or a softmax."""
    if mask.axis is not None and np.abs(values.sum(mask.axis + 1) - 1).max() > 1 - _SURE:
        return False
    best = np.maximum(values, 1 - values) if mask.axis is None else values.max(mask.axis + 1)
    return bool(np.mean(best > _SURE) >= _SHARE_OF_SURE_PIXELS)
