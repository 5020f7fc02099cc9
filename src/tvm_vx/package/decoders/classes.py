"""Scores for each class: of a whole picture, of each step along a line of text, or of each pixel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package.decoders.boxes import likeliest
from tvm_vx.package.decoders.results import Object, Scene
from tvm_vx.package.decoders.views import View, sigmoid, softmax


@dataclass(frozen=True)
class Scores:
    """A column for each class. A single column is the score of class 1 against class 0."""

    values: View
    has_logits: bool

    def probabilities(self, scene: Scene) -> Array:
        values = self.values.reals(scene.outputs)
        if self.values.columns > 1:
            return softmax(values) if self.has_logits else values
        second = sigmoid(values) if self.has_logits else values
        return np.hstack([1 - second, second])

    def best(self, scene: Scene) -> tuple[Array, Array]:
        """Each row's class and its probability."""
        probabilities = self.probabilities(scene)
        return probabilities.argmax(1), probabilities.max(1)


@dataclass(frozen=True)
class Classes:
    scores: Scores

    def objects(self, scene: Scene) -> list[Object]:
        (scores,), wanted = self.scores.probabilities(scene), scene.thresholds
        best = likeliest(scores, wanted.min_score)[: wanted.max_objects].tolist()
        return [Object(float(scores[at]), at, scene.label(at)) for at in best]


@dataclass(frozen=True)
class Text:
    """CTC: the best class of each step, without repeats and blanks. The label is the text."""

    scores: Scores
    blank: int

    def objects(self, scene: Scene) -> list[Object]:
        classes, scores = self.scores.best(scene)
        is_kept = (np.diff(classes, prepend=-1) != 0) & (classes != self.blank)
        if not is_kept.any() or not (score := float(scores[is_kept].mean())) >= scene.thresholds.min_score:
            return []
        return [Object(score, 0, ("" if scene.names else " ").join(map(scene.label, classes[is_kept])))]


@dataclass(frozen=True)
class ClassMap:
    """An object for each class but the first, which is the background. Its score is the mean over its cells."""

    scores: Scores
    width: int
    holds_classes: bool = False
    """Whether the one column is a class's number."""

    def _cells(self, scene: Scene) -> tuple[Array, Array]:
        if self.holds_classes:
            classes = self.scores.values.table(scene.outputs).astype(int).reshape(-1, self.width)
            return classes, np.ones(classes.shape)
        classes, scores = self.scores.best(scene)
        return classes.reshape(-1, self.width), scores.reshape(-1, self.width)

    def _plane(self, scene: Scene, is_own: Array) -> Array:
        """Above zero in the mask. A single score says where the edge lies between two cells."""
        if self.holds_classes or self.scores.values.columns > 1:
            return 2.0 * is_own - 1
        return self.scores.values.reals(scene.outputs).reshape(is_own.shape) - 0.5 * (not self.scores.has_logits)

    def objects(self, scene: Scene) -> list[Object]:
        (classes, scores), objects = self._cells(scene), []
        cell = np.divide([span.canvas for span in scene.placed], classes.shape[::-1])
        for class_id in np.unique(classes[classes > 0]).tolist():
            rows, columns = np.nonzero(is_own := classes == class_id)
            # A mask may reach to the centres of the next cells.
            ends = np.array([columns.min() - 0.5, rows.min() - 0.5, columns.max() + 1.5, rows.max() + 1.5])
            score, window = float(scores[is_own].mean()), scene.box(ends * np.tile(cell, 2))
            if not window or not score >= scene.thresholds.min_score:
                continue
            mask = scene.mask(self._plane(scene, is_own), window)
            if mask.pixels.any():
                down, across = (np.flatnonzero(mask.pixels.any(axis)) for axis in (1, 0))
                box = np.add([across[0], down[0], across[-1] + 1, down[-1] + 1], [mask.left, mask.top] * 2)
                objects.append(Object(score, class_id, scene.label(class_id), tuple(map(float, box)), mask=mask))
        return sorted(objects, key=lambda each: -each.score)[: scene.thresholds.max_objects]
