"""Recognising a detector's head from its outputs. Here are those that YOLOs have in one output."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tvm_vx.errors import InputError, choices_hint
from tvm_vx.formats import Array
from tvm_vx.package.decoders.boxes import Level, Points
from tvm_vx.package.decoders.views import numbered
from tvm_vx.tasks.detect.candidates import SMALL, Candidates, Known, Samples, are_scores, grid_of, level_of, unit_of
from tvm_vx.tasks.detect.listings import Listing, listing
from tvm_vx.tasks.detect.raw_heads import raw_head
from tvm_vx.tasks.detect.ssd_heads import are_corners, ssd_head

KINDS = ("yolov5", "yolov8", "yolox", "ssd")
_ALIASES = {
    "yolov3": "yolov5",
    "yolov7": "yolov5",
    **dict.fromkeys(("yolov9", "yolov10", "yolo11", "yolo26"), "yolov8"),
}
CHOICES = ("auto", "none", *KINDS, *_ALIASES)
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (16, 32), (4, 8, 16, 32))
_ANCHORS = 3
# Most candidates score next to nothing for a class, while a key point lies anywhere.
_USUAL_SCORE = 0.1
_EMPTY_CELL, _OBJECT = 0.005, 0.25
_NOTHING_KNOWN = Known()


def _strides(size: tuple[int, int], count: int) -> Sequence[int]:
    """Those of the usual grids, if they have `count` cells in all."""
    return next((each for each in _STRIDES if sum(np.prod(grid_of(size, step)) for step in each) == count), ())


def fits_a_grid(shape: Sequence[int], size: tuple[int, int]) -> bool:
    counts = [extent // each for extent in shape[1:] for each in (1, _ANCHORS) if extent % each == 0]
    return len(shape) == 3 and any(_strides(size, count) for count in counts)


def _scored_width(rows: Array, kind: str, coefficients: int) -> int:
    """Of the columns that hold the box and the scores."""

    def is_a_class(column: Array) -> bool:
        return are_scores(column) and not (may_have_points and np.median(column) > _USUAL_SCORE)

    # Where boxes go from 0 to 1, so do key points.
    may_have_points = kind == "yolov8" and np.abs(rows[..., :4]).max() < SMALL and not coefficients
    classes = [is_a_class(rows[..., column]) for column in range(4, rows.shape[2] - coefficients)]
    width = 4 + int(np.argmin([*classes, False]))
    has_points = width > 4 and (rows.shape[2] - width) % 3 == 0
    return width if has_points or not may_have_points else _scored_width(rows, "", coefficients)


def _width(rows: Array, kind: str, coefficients: int, known: Known) -> int:
    stated = 4 + (kind != "yolov8") + (known.classes or 0)
    left = rows.shape[2] - stated
    explains = left == coefficients or (left > 0 and kind == "yolov8" and left % known.point_depth == 0)
    if known.classes and explains and are_scores(rows[..., 4:stated]):
        return stated
    return _scored_width(rows, kind, coefficients)


def _are_offsets(rows: Array) -> bool:
    return bool(rows[..., :4].min() < 0 and np.abs(rows[..., :2]).mean() < SMALL / 2)


def _lacks_objectness(rows: Array, known: Known) -> bool:
    """For a YOLOv8 whose output was transposed. YOLOX scores some class for every cell, even an empty one."""
    classes = np.abs(rows[..., 5:]).max(-1, initial=0)
    shows_objects = (is_object := rows[..., 4] > _OBJECT).any() and np.median(classes[is_object]) > _OBJECT
    return bool(
        known.classes or (0 < np.median(classes) < _EMPTY_CELL and not shows_objects and not _are_offsets(rows))
    )


def _points(rows: Array, width: int, known: Known, size: tuple[int, int]) -> Points | None:
    """Some exports have their boxes from 0 to 1 and their key points in pixels, or the other way round."""
    box, point = (
        1 if np.abs(each).max() < SMALL else size[0] for each in (rows[..., :4], rows[..., width :: known.point_depth])
    )
    return replace(known.points, gain=box / point) if box == point or size[0] == size[1] else None


def _level(places: Array, kind: str, width: int, **anchors: object) -> Level | None:
    return level_of(places[:, :4], places[:, 4:width], places[:, width:], kind != "yolov8", **anchors)


def _on_grids(at: int, places: Array, width: int, size: tuple[int, int]) -> Candidates | None:
    """YOLOX's boxes, as offsets from their cells."""
    levels, strides = [], _strides(size, len(places))
    for stride in strides:
        height, columns = grid_of(size, stride)
        own, places = np.split(places, [height * columns])
        steps = stride, stride
        levels.append(_level(own, "yolox", width, grid_width=columns, stride=stride, step=steps, size=steps))
    return Candidates.of("yolox", [at], levels, coding="log size")


def _decoded(kind: str, at: int, places: Array, width: int, boxes: Array, size: tuple[int, int]) -> Candidates | None:
    unit = unit_of(boxes, size)
    if _strides(size, len(places)) and are_corners(boxes):
        return Candidates.of(kind, [at], [_level(places, kind, width, step=unit, size=(0, 0))], coding="corners")
    return Candidates.of(kind, [at], [_level(places, kind, width, step=unit, size=unit)], coding="centre")


def _head(
    kind: str, at: int, samples: Samples, size: tuple[int, int], coefficients: int, known: Known
) -> Candidates | None:
    """With "auto", the size of the grids has to fit too."""
    values = np.stack([sample[at] for sample in samples])
    if values.ndim not in (3, 4) or values[0].size != np.prod(values.shape[-2:]) or min(values.shape[-2:]) < 5:
        return None
    tables, depth = values.reshape(-1, *values.shape[-2:]), known.point_depth
    for by_column, rows in ((False, tables), (True, tables.swapaxes(1, 2))):
        count, has_cells = rows.shape[1], bool(_strides(size, rows.shape[1]))
        guess = "yolov5" if count % _ANCHORS == 0 and _strides(size, count // _ANCHORS) else None
        guess = guess if not has_cells else "yolov8" if by_column or _lacks_objectness(rows, known) else "yolox"
        if (named := guess if kind == "auto" else kind) is None:
            continue
        width = _width(rows, named, coefficients, known)
        left = rows.shape[2] - width
        has_points = named == "yolov8" and left > 0 and left % depth == 0 and not coefficients
        is_explained = left in (0, coefficients) or has_points
        if width < (5 if named == "yolov8" else 6) or (kind == "auto" and not is_explained):
            continue
        if kind != "auto" and guess is None and count < rows.shape[2]:
            continue
        places = numbered(samples[0])[at].reshape(tables.shape[1:])
        places = places.T if by_column else places
        if named == "yolox" and has_cells and _are_offsets(rows):
            return _on_grids(at, places, width, size)
        head = _decoded(named, at, places, width, rows[..., :4], size)
        return head.decoding(points=_points(rows, width, known, size)) if head and has_points else head
    return None


def prototypes_in(shapes: Sequence[Sequence[int]], size: tuple[int, int]) -> tuple[int, int] | None:
    """The output that holds a segmenter's prototypes, at a quarter of the input's size, and their number."""
    plane = size[1] // 4, size[0] // 4
    for at, shape in enumerate(shapes):
        if len(shape) == 4 and plane in (tuple(shape[2:]), tuple(shape[1:3])):
            return at, shape[1] if tuple(shape[2:]) == plane else shape[3]
    return None


Detector = Candidates | Listing


def check_kind(kind: str) -> str:
    if str(kind).lower() not in CHOICES:
        raise InputError(f"--detections '{kind}' is unknown. {choices_hint(str(kind), CHOICES)}")
    return _ALIASES.get(kind.lower(), kind.lower())


def recognise(kind: str, samples: Samples, size: tuple[int, int], known: Known = _NOTHING_KNOWN) -> Detector | None:
    """`size` is the width and height of the model's input."""
    if (kind := check_kind(kind)) == "none":
        return None
    shapes = [each.shape for each in samples[0]]
    if kind == "yolov8" and [shape[2:] for shape in shapes] == [(6,)] and not _strides(size, shapes[0][1]):
        return listing(samples, {0: 1}, size)
    prototypes, coefficients = prototypes_in(shapes, size) or (None, 0)
    for at in range(len(shapes)) if kind != "ssd" else ():
        if found := _head(kind, at, samples, size, coefficients, known) or _head(kind, at, samples, size, 0, known):
            return found
    if kind != "ssd" and (raw := raw_head(kind, samples, size, prototypes, coefficients, known)):
        return raw
    if kind in ("auto", "ssd") and (ssd := ssd_head(samples, size, known)):
        return ssd
    if kind != "auto":
        wanted = "boxes and scores, and --anchors for raw ones" if kind == "ssd" else "a box and scores for each cell"
        raise InputError(
            f"--detections {kind} needs {wanted}, and the model's outputs are {[*map(list, shapes)]}. Check the kind, "
            "and compile without --cut-after."
        )
    return None
