"""The key points of the one person, face or hand that fills a picture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Optional

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package.decoders.boxes import Points
from tvm_vx.package.decoders.results import Object, Scene
from tvm_vx.package.decoders.views import View, sigmoid

SEEN = 0.2
"""A point that scores less is hidden, and says nothing of its object."""


@dataclass(frozen=True)
class Landmarks:
    values: View
    points: Points
    step: tuple[float, ...] = (1.0, 1.0)
    presence: Optional[View] = None
    """The object's score. Without it, that is the mean of the points that are seen."""
    has_logit: bool = False

    def decoded(self, outputs: Sequence[Array]) -> tuple[float, Array]:
        """The score and the points, in the input's pixels."""
        score = self.presence.reals(outputs)[0, 0] if self.presence else 0.0
        score = float(sigmoid(np.array(score)) if self.has_logit else score)
        points = self.points.decoded(self.values.reals(outputs), np.array([0, 0, *self.step]), score)
        seen = points[points[:, 2] >= SEEN, 2]
        return score if self.presence or not seen.size else float(seen.mean()), points

    def objects(self, scene: Scene) -> list[Object]:
        score, points = self.decoded(scene.outputs)
        if not score >= scene.thresholds.min_score:
            return []
        points = scene.points(points)
        seen = points[points[:, 2] >= SEEN] if points[:, 2].max() >= SEEN else points
        box = (*seen[:, :2].min(0).tolist(), *seen[:, :2].max(0).tolist())
        return [Object(score, 0, scene.label(0), box, points)]
