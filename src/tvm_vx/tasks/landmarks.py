"""Models that give the key points of one person, face or hand, scored by their likeness (OKS)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package.decoders.boxes import Points
from tvm_vx.package.decoders.landmarks import SEEN, Landmarks
from tvm_vx.package.decoders.results import MIN_SCORE
from tvm_vx.package.decoders.views import View
from tvm_vx.tasks.detect.candidates import Samples, are_scores, unit_of
from tvm_vx.tasks.detect.objects import LIKENESS_FLOOR, similarity
from tvm_vx.tasks.task import Score, Task

MOVENET = (1, 1, 17, 3)
"""Its output, with a y, an x and a score from 0 to 1 for each point."""
_XYZ = Points(3, None)
_MEDIAPIPE = {21 * 3: _XYZ, 468 * 3: _XYZ, 478 * 3: _XYZ, 39 * 5: Points(5, 3, has_logits=True)}
"""Those of a hand, two face meshes and a body, by the size of their output."""


@dataclass(frozen=True)
class OnePose(Task):
    reader: Landmarks
    name = "pose"

    @property
    def replaces(self) -> Sequence[int]:  # type: ignore[override]
        return [self.reader.values.output]

    def decoder(self, samples: Samples) -> Landmarks:
        return self.reader

    def result(self, outputs: Sequence[Array]) -> tuple[float, Array]:
        return self.reader.decoded(outputs)

    def scores(self, pairs: Sequence[tuple[tuple[float, Array], tuple[float, Array]]]) -> list[Score]:
        """Over the samples in which the source sees something, or else over every point of them all."""
        seen = [(theirs, ours) for (score, theirs), (_, ours) in pairs if score >= MIN_SCORE]
        likenesses = [
            similarity(np.array([*theirs[:, :2].min(0), *theirs[:, :2].max(0)]), theirs, ours, SEEN if seen else -1)
            for theirs, ours in seen or [(theirs, ours) for (_, theirs), (_, ours) in pairs]
        ]
        return [Score("OKS", float(np.mean(likenesses)), LIKENESS_FLOOR)]


def landmarks_in(samples: Samples, size: tuple[int, int]) -> OnePose | None:
    first = samples[0]
    if [each.shape for each in first] == [MOVENET] and (view := View.along(first, 0)):
        return OnePose(Landmarks(view, Points(y_first=True), size))
    flag = next((at for at, values in enumerate(first) if values.size == 1), None)
    for at, values in enumerate(first):
        if flag is not None and (points := _MEDIAPIPE.get(values.size)) and (view := View.along(first, at)):
            step = unit_of(values, size)
            has_logit = not are_scores(np.array([sample[flag] for sample in samples]))
            return OnePose(Landmarks(view, points, step, View.along(first, flag), has_logit))
    return None
