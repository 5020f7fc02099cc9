"""Classes, characters and tokens: the best class of each row of an output.

The score is the share of the source's margins that lies on rows where the package chooses the same. A row that the
source nearly ties says little, since any rounding may flip it. The values keep their floor of 20 dB as well.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package.decoders.classes import Classes, Scores, Text
from tvm_vx.package.decoders.views import View
from tvm_vx.tasks.detect.candidates import are_scores
from tvm_vx.tasks.task import Score, Task

NAMES = ("classify", "text", "tokens")
METRIC, FLOOR = "agreement", 0.98
"""One typical choice in fifty may differ, which is about what 8 bits cost a classifier in its published accuracy."""


@dataclass(frozen=True)
class BestClass(Task):
    name: str
    output: int
    axis: int

    def result(self, outputs: Sequence[Array]) -> tuple[Array, Array]:
        """Each row's best class, and its lead over the next."""
        rows = np.moveaxis(outputs[self.output], self.axis, -1)
        second, best = np.moveaxis(np.partition(rows, -2, -1)[..., -2:].astype(np.float64), -1, 0)
        return rows.argmax(-1).ravel(), np.nan_to_num(best - second, posinf=0).ravel()

    def decoder(self, samples: Sequence[Sequence[Array]]) -> Classes | Text | None:
        values = np.stack([sample[self.output] for sample in samples])
        if (view := View.along(samples[0], self.output, self.axis)) is None:
            return None
        scores = Scores(view, has_logits=not are_scores(values))
        if self.name == "text":
            # Most steps hold no character.
            return Text(scores, blank=int(np.bincount(values.argmax(self.axis + 1).ravel()).argmax()))
        return Classes(scores) if self.name == "classify" and view.rows == 1 else None

    def scores(self, pairs: Sequence[tuple[tuple[Array, Array], tuple[Array, Array]]]) -> list[Score]:
        lost = sum(float(margins[theirs != ours].sum()) for (theirs, margins), (ours, _) in pairs)
        return [Score(METRIC, 1 - lost / (sum(float(margins.sum()) for (_, margins), _ in pairs) or 1), FLOOR)]


def best_class_in(name: str, output: int, values: Array) -> BestClass | None:
    """`values` has a leading axis of samples. The classes are on the last axis that has several."""
    long = [axis for axis, extent in enumerate(values.shape[1:]) if extent > 1]
    return BestClass(name, output, long[-1]) if long and values.dtype.kind == "f" else None
