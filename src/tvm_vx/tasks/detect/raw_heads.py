"""YOLO heads that were left raw: an image for each stride, or several, with the decoding left to the user.

yolov8    the distance to each of a box's four sides, as it is or in 16 bins, and a score for each class
yolox     an offset and a log size, a score for any object, and one for each class
yolov5    the same for each of three anchors, all before their sigmoid
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.formats import Array
from tvm_vx.package.decoders.boxes import Level
from tvm_vx.package.decoders.views import numbered
from tvm_vx.tasks.detect.candidates import Candidates, Known, Samples, are_scores, grid_of, level_of

_STRIDES = (8, 16, 32, 64)
_BINS, _ANCHORS = 16, 3
_STOCK_ANCHORS = {
    8: (10, 13, 16, 30, 33, 23),
    16: (30, 61, 62, 45, 59, 119),
    32: (116, 90, 156, 198, 373, 326),
    64: (436, 615, 739, 380, 925, 792),
}
"""YOLOv5's, as widths and heights. Where a model's own are unknown, these serve to compare two sets of boxes."""
# Logits of scores are far below zero nearly everywhere.
_USUAL_LOGIT, _USUAL_SCORE = -3.0, 0.05
_CODINGS = {"yolov8": "distances", "yolox": "log size", "yolov5": "squared"}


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


def _levels(shapes: Sequence[Sequence[int]], size: tuple[int, int], skipped: int | None) -> list[_Level]:
    """All images have one layout: the one that fits the most. On its own, 80 x 80 x 80 fits both."""
    images = {at: shape for at, shape in enumerate(shapes) if len(shape) in (4, 5) and shape[0] == 1 and at != skipped}

    def level(stride: int, is_first: bool) -> _Level:
        grid, axes = grid_of(size, stride), slice(-2, None) if is_first else slice(-3, -1)
        return _Level(stride, grid, [_Part(at, is_first) for at, shape in images.items() if tuple(shape[axes]) == grid])

    layouts = [[level(stride, is_first) for stride in _STRIDES] for is_first in (True, False)]
    fitting = max(layouts, key=lambda levels: sum(len(each.parts) for each in levels))
    return [each for each in fitting if each.parts]


def _are_sparse(scores: Array) -> Array:
    """For each column, whether it holds scores or their logits."""
    usual = np.median(scores, 0)
    return np.asarray((usual < _USUAL_LOGIT) | ((scores.min(0) >= 0) & (usual < _USUAL_SCORE)))


def _in_order(level: _Level, outputs: Sequence[Array]) -> _Level:
    """Exporters list a stride's images in any order. Rockchip's adds the sum of the scores, which is left out."""
    tables = {part: part.by_cell(outputs, level.grid[0] * level.grid[1]) for part in level.parts}
    has_bins = any(table.shape[1] == 4 * _BINS for table in tables.values())

    def rank(part: _Part) -> tuple[int, int]:
        width = tables[part].shape[1]
        return (1, width) if _are_sparse(tables[part]).all() else (0, 0) if width in (4, 4 * _BINS) else (2, 0)

    parts = sorted(level.parts, key=rank)
    scores = [part for part in parts if rank(part)[0] == 1]
    if has_bins and len(scores) == 2 and rank(scores[0]) == (1, 1):
        parts.remove(scores[0])
    return level._replace(parts=parts)


def _has_distances(table: Array, coefficients: int, known: Known) -> bool:
    """Of a table with four values for a box. YOLOX's first two stay near their own cell."""
    if known.classes and table.shape[1] - coefficients - known.classes in (4, 5):
        return table.shape[1] - coefficients - known.classes == 4
    return bool(np.median(table[:, :2]) > 1 and np.mean(table[:, :4] > 0) > 0.9)


def _anchor_sizes(levels: Sequence[_Level], known: Known) -> Array:
    """[level, anchor, (width, height)]"""
    if known.anchors and len(known.anchors) != 2 * _ANCHORS * len(levels):
        raise InputError(
            f"--anchors has {len(known.anchors)} numbers. Give a width and a height in pixels for each of the "
            f"{_ANCHORS * len(levels)} anchors, from the finest grid on."
        )
    return np.reshape(known.anchors or [_STOCK_ANCHORS[level.stride] for level in levels], (-1, _ANCHORS, 2))


def _described(
    kind: str, levels: Sequence[_Level], outputs: Sequence[Array], ends: Sequence[int], known: Known
) -> Iterator[Level | None]:
    """`ends` are those of the box's columns and of the scores'."""
    places = numbered(outputs)
    for at, level in enumerate(levels):
        step = level.stride, level.stride
        sizes = _anchor_sizes(levels, known)[at].tolist() if kind == "yolov5" else [step]
        grid = {"grid_width": level.grid[1], "stride": level.stride, "origin": 0.5 * (kind == "yolov8"), "step": step}
        for size, own in zip(sizes, np.split(level.table(places), len(sizes), 1)):
            box, scores, extras = np.split(own, ends, 1)
            yield level_of(box, scores, extras, kind != "yolov8", size=tuple(size), **grid)


def raw_head(
    kind: str, samples: Samples, size: tuple[int, int], prototypes: int | None, coefficients: int, known: Known
) -> Candidates | None:
    """`kind` may be "auto". `prototypes` and `coefficients` say where a segmenter's prototypes are, and how many."""
    images = _levels([each.shape for each in samples[0]], size, prototypes)
    levels, depth = [_in_order(level, samples[0]) for level in images], known.point_depth
    tables = [level.table(sample) for sample in samples[:4] for level in levels]
    if len(levels) < 2 or len({table.shape[1] for table in tables}) > 1:
        return None
    whole = np.concatenate(tables)
    plain = "yolov8" if _has_distances(whole, coefficients, known) else "yolox"
    for name, box_width, anchors in (("yolov8", 4 * _BINS, 1), ("yolov5", 4, _ANCHORS), (plain, 4, 1)):
        if kind not in ("auto", name) or whole.shape[1] % anchors or whole.shape[1] // anchors <= box_width:
            continue
        table = whole.reshape(len(whole) * anchors, -1)
        sparse, width = _are_sparse(table), table.shape[1] - coefficients
        if name == "yolov8":
            width = box_width + int(np.argmin([*sparse[box_width:width], False]))
            fits = width > box_width and (table.shape[1] - width - coefficients) % depth == 0
        else:
            fits = width > 5 and sparse[4]
        if not fits or np.mean(sparse[:box_width]) >= 1 / 2:
            continue
        described = [*_described(name, levels, samples[0], (box_width, width), known)]
        outputs = [part.output for level in images for part in level.parts]
        has_logits = not are_scores(table[:, box_width:width])
        if (head := Candidates.of(name, outputs, described, coding=_CODINGS[name], has_logits=has_logits)) is None:
            continue
        if width < table.shape[1] and not coefficients:
            # With bins, a point is counted in half strides from its cell's corner.
            gain, offset = (2.0, -0.5) if box_width > 4 else (1.0, 0.0)
            head = head.decoding(points=replace(known.points, has_logits=True, gain=gain, offset=offset))
        return replace(head, assumes_anchors=name == "yolov5" and not known.anchors)
    return None
