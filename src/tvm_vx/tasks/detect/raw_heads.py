"""YOLO heads that were left raw: an image for each stride, or several, with the decoding left to the user.

yolov8    16 bins for each of a box's four sides, and a score for each class
yolox     an offset and a log size, a score for any object, and one for each class
yolov5    the same for each of three anchors, all before their sigmoid
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.tasks.detect.candidates import Candidates, Rows, are_scores

_STRIDES = (8, 16, 32, 64)
_BINS, _ANCHORS = 16, 3
# A model's anchors are not in its raw outputs. Any of about the right size serve to compare two sets of boxes.
_ANCHOR_IN_STRIDES = 3
# Logits of scores are far below zero nearly everywhere.
_USUAL_LOGIT, _USUAL_SCORE = -3.0, 0.05


def _sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


class _Part(NamedTuple):
    output: int
    is_first: bool
    """Whether its channels come before its rows."""

    def by_cell(self, outputs: Sequence[Array], cells: int) -> Array:
        """[cell, channel]. Anchors that have an axis of their own come first among the channels."""
        values = outputs[self.output]
        if self.is_first:
            return values.reshape(-1, cells).T
        return values.reshape(-1, cells, values.shape[-1]).swapaxes(0, 1).reshape(cells, -1)


class _Level(NamedTuple):
    stride: int
    grid: tuple[int, int]
    parts: Sequence[_Part]

    def table(self, outputs: Sequence[Array]) -> Array:
        return np.hstack([part.by_cell(outputs, self.grid[0] * self.grid[1]) for part in self.parts])


@dataclass(frozen=True)
class RawHead(Candidates):
    kind: str
    levels: Sequence[_Level]
    box_width: int
    width: int
    has_logits: bool

    @property
    def outputs(self) -> list[int]:
        return [part.output for level in self.levels for part in level.parts]

    @property
    def _anchors(self) -> int:
        return _ANCHORS if self.kind == "yolov5" else 1

    @cached_property
    def _cells(self) -> Array:
        """The column, the row and the stride of each candidate."""
        grids = [(np.indices(level.grid)[::-1].reshape(2, -1).T, level.stride) for level in self.levels]
        return np.concatenate([np.c_[x, np.full(len(x), stride)] for x, stride in grids]).repeat(self._anchors, 0)

    def table(self, outputs: Sequence[Array]) -> Array:
        return np.concatenate([level.table(outputs) for level in self.levels]).reshape(len(self._cells), -1)

    def _corners(self, raw: Array) -> Array:
        """In strides, from the cell's own corner."""
        if self.kind == "yolov8":
            bins = raw.reshape(-1, 4, _BINS)
            powers = np.exp(bins - bins.max(2, keepdims=True))
            return np.asarray(0.5 + powers @ np.arange(_BINS) / powers.sum(2) * (-1, -1, 1, 1))
        if self.kind == "yolox":
            middles, sizes = raw[:, :2], np.exp(raw[:, 2:])
        else:
            doubled = 2 * (_sigmoid(raw) if self.has_logits else raw)
            middles, sizes = doubled[:, :2] - 0.5, _ANCHOR_IN_STRIDES * doubled[:, 2:] ** 2
        return np.hstack([middles - sizes / 2, middles + sizes / 2])

    def decoded(self, table: Array, rows: Rows = slice(None)) -> tuple[Array, Array]:
        cells, scores = self._cells[rows], table[:, self.box_width : self.width]
        boxes = (self._corners(table[:, : self.box_width]) + np.tile(cells[:, :2], 2)) * cells[:, 2:]
        scores = _sigmoid(scores) if self.has_logits else scores
        return boxes, scores if self.kind == "yolov8" else scores[:, :1] * scores[:, 1:]

    def key_points(self, outputs: Sequence[Array], rows: Array) -> Array:
        raw, cells = self.extras(outputs, rows), self._cells[rows, None]
        points = raw.reshape(len(rows), raw.shape[1] // 3, 3)
        return np.dstack([(2 * points[..., :2] + cells[..., :2]) * cells[..., 2:], _sigmoid(points[..., 2])])


def _levels(shapes: Sequence[Sequence[int]], size: tuple[int, int], skipped: int | None) -> list[_Level]:
    """All images have one layout: the one that fits the most. On its own, 80 x 80 x 80 fits both."""
    images = {at: shape for at, shape in enumerate(shapes) if len(shape) in (4, 5) and shape[0] == 1 and at != skipped}

    def level(stride: int, is_first: bool) -> _Level:
        grid, axes = (-(-size[1] // stride), -(-size[0] // stride)), slice(-2, None) if is_first else slice(-3, -1)
        return _Level(stride, grid, [_Part(at, is_first) for at, shape in images.items() if tuple(shape[axes]) == grid])

    layouts = [[level(stride, is_first) for stride in _STRIDES] for is_first in (True, False)]
    fitting = max(layouts, key=lambda levels: sum(len(each.parts) for each in levels))
    return [each for each in fitting if each.parts]


def _are_sparse(scores: Array) -> Array:
    """For each column, whether it holds scores or their logits."""
    usual = np.median(scores, 0)
    return np.asarray((usual < _USUAL_LOGIT) | ((scores.min(0) >= 0) & (usual < _USUAL_SCORE)))


def _boxes_first(level: _Level, outputs: Sequence[Array]) -> _Level:
    """Exporters list a stride's images in any order."""

    def rank(part: _Part) -> int:
        table = part.by_cell(outputs, level.grid[0] * level.grid[1])
        return 1 if _are_sparse(table).all() else 0 if table.shape[1] in (4, 4 * _BINS) else 2

    return level._replace(parts=sorted(level.parts, key=rank))


def raw_head(
    kind: str, samples: Sequence[Sequence[Array]], size: tuple[int, int], prototypes: int | None, coefficients: int
) -> RawHead | None:
    """`kind` may be "auto". The last two say where a segmenter's prototypes are, and how many."""
    levels = [_boxes_first(level, samples[0]) for level in _levels([x.shape for x in samples[0]], size, prototypes)]
    tables = [level.table(sample) for sample in samples[:4] for level in levels]
    if len(levels) < 2 or len({table.shape[1] for table in tables}) > 1:
        return None
    whole = np.concatenate(tables)
    for name, box_width, anchors in (("yolov8", 4 * _BINS, 1), ("yolov5", 4, _ANCHORS), ("yolox", 4, 1)):
        if kind not in ("auto", name) or whole.shape[1] % anchors or whole.shape[1] // anchors <= box_width:
            continue
        table = whole.reshape(len(whole) * anchors, -1)
        sparse, width = _are_sparse(table), table.shape[1] - coefficients
        if name == "yolov8":
            width = box_width + int(np.argmin([*sparse[box_width:width], False]))
            fits = width > box_width and (table.shape[1] - width - coefficients) % 3 == 0
        else:
            fits = width > 5 and sparse[4]
        if fits and not sparse[:box_width].all() and np.mean(sparse[:box_width]) < 1 / 2:
            return RawHead(name, levels, box_width, width, not are_scores(table[:, box_width:width]))
    return None
