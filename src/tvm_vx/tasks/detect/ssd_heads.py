"""Heads with the boxes in one output and the scores in another: SSDs, and MediaPipe's detectors of faces and hands."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.formats import Array
from tvm_vx.package.decoders.boxes import Points
from tvm_vx.package.decoders.views import numbered
from tvm_vx.tasks.detect.candidates import SMALL, Candidates, Known, Samples, are_scores, grid_of, level_of, unit_of

LEAST_CANDIDATES = 100
# Each stride, and the anchors in each of its cells.
_MEDIAPIPE_GRIDS = (((8, 2), (16, 6)), ((16, 2), (32, 6)), ((4, 1),), ((8, 2), (16, 2), (32, 6)))
_MEDIAPIPE_WIDTHS, _MEDIAPIPE_OVERLAP = (12, 16, 18), 0.3
# TensorFlow's SSDs divide offsets by the first, and the logarithms of sizes by the second.
_OFFSET_SCALE, _SIZE_SCALE = 10, 5


def are_corners(boxes: Array) -> bool:
    return bool(np.mean(boxes[..., 2:] >= boxes[..., :2]) > 0.99)


def has_y_first(boxes: Array) -> bool:
    """Of [candidate, 4]. Cells come row by row, so x is the coordinate that keeps starting again."""
    first, second = np.abs(np.diff(boxes[:, :2] + boxes[:, 2:], axis=0)).sum(0)
    return bool(second > first)


def _pairs(samples: Samples, among: Sequence[int]) -> Iterator[tuple[int, int, bool]]:
    """The outputs that may hold boxes and scores, and whether the scores have a row for each class."""
    first = samples[0]
    for boxes, scores in itertools.permutations(among, 2):
        count, long = first[boxes].size // 4, [extent for extent in first[scores].shape if extent > 1]
        if first[boxes].shape[-2:] == (count, 4) and count in long and len(long) <= 2:
            yield boxes, scores, long[0] != count


def _tables(outputs: Sequence[Array], boxes: int, scores: int, classes_first: bool) -> tuple[Array, Array]:
    count = outputs[boxes].size // 4
    by_row = outputs[scores].reshape(-1, count).T if classes_first else outputs[scores].reshape(count, -1)
    return outputs[boxes].reshape(count, 4), by_row


def boxes_and_scores(samples: Samples, among: Sequence[int]) -> Candidates | None:
    """The two tensors that go into a model's own suppression."""
    for pair in _pairs(samples, among):
        if all(are_scores(sample[pair[1]]) for sample in samples):
            boxes, scores = _tables(numbered(samples[0]), *pair)
            return Candidates.of(
                "rows", pair[:2], [level_of(boxes, scores, boxes[:, :0], size=(0, 0))], coding="corners"
            )
    return None


def _other_boxes(outputs: Sequence[Array], boxes: int) -> list[Array]:
    return [x.reshape(-1, 4) for at, x in enumerate(outputs) if at != boxes and x.shape == outputs[boxes].shape]


def _given_anchors(known: Known, count: int, size: tuple[int, int]) -> Array:
    if len(known.anchors) != 4 * count:
        raise InputError(
            f"--anchors has {len(known.anchors):,} numbers, and the model has {count:,} boxes. Give y, x, height and "
            "width for each, from 0 to 1."
        )
    return np.asarray(np.reshape(known.anchors, (-1, 4))[:, [1, 0, 3, 2]] * (size * 2))


def _of_pair(samples: Samples, pair: tuple[int, int, bool], size: tuple[int, int], known: Known) -> Candidates | None:
    values, scores = _tables(samples[0], *pair)
    has_logits, first = not are_scores(scores), int(scores.shape[1] > 1 and np.median(scores[:, 0]) > 1 / 2)
    boxes, places = _tables(numbered(samples[0]), *pair)

    def head(anchors: Array | None, step: Sequence[float], first: int, **how: object) -> Candidates | None:
        level = level_of(boxes, places[:, first:], boxes[:, :0], step=step, size=(0, 0))
        table = () if anchors is None else tuple(anchors.astype(np.float64).round(4).ravel().tolist())
        return Candidates.of("ssd", pair[:2], [level], first_class=first, anchor_table=table, **how)

    if known.anchors:
        how = {"coding": "log size", "growth": 1 / _SIZE_SCALE, "y_first": True, "has_logits": has_logits}
        return head(_given_anchors(known, len(boxes), size), (1 / _OFFSET_SCALE,) * 2, int(scores.shape[1] > 1), **how)
    if has_logits or (scores.shape[1] == 4 and are_corners(scores)):
        return None
    # ST's SSDs give their anchors' corners as a third output. Their boxes are offsets from those.
    if len(samples[0]) > 2 and (others := _other_boxes(samples[0], pair[0])):
        corners = others[0]
        if are_corners(values) or not are_corners(corners):
            return None
        low, high = np.split(corners * (size * 2 if corners.max() < SMALL else 1), 2, 1)
        return head(np.hstack([(low + high) / 2, high - low]), (1, 1), first, coding="corners")
    unit = unit_of(values, size)
    return head(None, unit, first, coding="corners", y_first=has_y_first(values)) if are_corners(values) else None


def _of_mediapipe(outputs: Sequence[Array], size: tuple[int, int]) -> Candidates | None:
    """Boxes and key points in pixels from their cells' centres, and logits. Each grid may have outputs of its own."""
    if not all(each.ndim == 3 and len(each) == 1 for each in outputs):
        return None
    in_order = sorted(numbered(outputs), key=lambda each: -each.shape[1])
    logits, values = ([each[0] for each in in_order if (each.shape[2] == 1) == wanted] for wanted in (True, False))
    if [*map(len, logits)] != [*map(len, values)] or {each.shape[1] for each in values} not in (
        {width} for width in _MEDIAPIPE_WIDTHS
    ):
        return None
    table, levels = np.hstack([np.concatenate(values), np.concatenate(logits)]), []
    for grids in _MEDIAPIPE_GRIDS:
        counts = [np.prod(grid_of(size, stride)) * anchors for stride, anchors in grids]
        if sum(counts) != len(table):
            continue
        for (stride, anchors), rows in zip(grids, np.split(table, np.cumsum(counts))):
            grid = {"grid_width": grid_of(size, stride)[1], "stride": stride, "origin": 0.5}
            for own in (rows[at::anchors] for at in range(anchors)):
                levels.append(level_of(own[:, :4], own[:, -1:], own[:, 4:-1], False, **grid))
        has_logits = not all(are_scores(each) for each in outputs if each.shape[2] == 1)
        how = {"overlap": _MEDIAPIPE_OVERLAP, "has_logits": has_logits, "points": Points(2, None)}
        return Candidates.of("ssd", range(len(outputs)), levels, coding="centre", **how)
    return None


def ssd_head(samples: Samples, size: tuple[int, int], known: Known) -> Candidates | None:
    for pair in _pairs(samples, range(len(samples[0]))):
        if samples[0][pair[0]].size >= 4 * LEAST_CANDIDATES and (head := _of_pair(samples, pair, size, known)):
            return head
    return _of_mediapipe(samples[0], size)
