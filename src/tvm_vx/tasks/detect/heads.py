"""Reading boxes and scores out of a detector's outputs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tvm_vx.errors import InputError, choices_hint
from tvm_vx.formats import Array
from tvm_vx.tasks.detect.candidates import Candidates, Found, Rows, are_scores
from tvm_vx.tasks.detect.raw_heads import raw_head

KINDS = ("yolov5", "yolov8", "yolox", "ssd")
_ALIASES = {
    "yolov3": "yolov5",
    "yolov7": "yolov5",
    **dict.fromkeys(("yolov9", "yolov10", "yolo11", "yolo26"), "yolov8"),
}
CHOICES = ("auto", "none", *KINDS, *_ALIASES)
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (16, 32), (4, 8, 16, 32))
_ANCHORS = 3
_MOST_CLASSES = 2_000
# Most candidates score next to nothing for a class, while a key point lies anywhere.
_USUAL_SCORE = 0.1
# A coordinate below this is a share of the image, or an offset from a cell, and no number of pixels.
_SMALL = 4.0


def _cells(size: tuple[int, int], count: int) -> Array | None:
    """The column, the row and the stride of each cell of the usual grids, if they have `count` in all."""
    for strides in _STRIDES:
        grids = [np.indices((-(-size[1] // step), -(-size[0] // step)))[::-1].reshape(2, -1).T for step in strides]
        if sum(map(len, grids)) == count:
            return np.concatenate([np.c_[grid, np.full(len(grid), step)] for grid, step in zip(grids, strides)])
    return None


def fits_a_grid(shape: Sequence[int], size: tuple[int, int]) -> bool:
    counts = [extent // each for extent in shape[1:] for each in (1, _ANCHORS) if extent % each == 0]
    return len(shape) == 3 and any(_cells(size, count) is not None for count in counts)


@dataclass(frozen=True)
class BoxesAndScores(Candidates):
    """The two tensors that go into a model's own suppression."""

    pair: Sequence[int]
    classes_first: bool
    width: int
    kind: str = "rows"

    @property
    def outputs(self) -> Sequence[int]:
        return self.pair

    def table(self, outputs: Sequence[Array]) -> Array:
        boxes, scores = (outputs[at] for at in self.outputs)
        count = boxes.size // 4
        by_row = scores.reshape(-1, count).T if self.classes_first else scores.reshape(count, -1)
        return np.hstack([boxes.reshape(-1, 4), by_row])

    def decoded(self, table: Array, rows: Rows = slice(None)) -> tuple[Array, Array]:
        return table[:, :4], table[:, 4:]


def boxes_and_scores(samples: Sequence[Sequence[Array]], among: Sequence[int]) -> BoxesAndScores | None:
    first = samples[0]
    for boxes, scores in itertools.permutations(among, 2):
        count, long = first[boxes].size // 4, [extent for extent in first[scores].shape if extent > 1]
        fits = first[boxes].shape[-2:] == (count, 4) and count in long and len(long) <= 2
        if fits and all(are_scores(sample[scores]) for sample in samples):
            return BoxesAndScores((boxes, scores), long[0] != count, 4 + first[scores].size // count)
    return None


@dataclass(frozen=True)
class Head(Candidates):
    """One output with a box and scores for every candidate, before suppression."""

    kind: str
    output: int
    by_column: bool
    """Whether each candidate is a column of it, and not a row."""
    width: int
    """Of a candidate's box and scores. Masks and key points may follow."""
    cells: Array | None = None
    """For boxes that are offsets from the cells of a grid."""
    unit: tuple[int, int] = (1, 1)

    @property
    def outputs(self) -> list[int]:
        return [self.output]

    def table(self, outputs: Sequence[Array]) -> Array:
        table = outputs[self.output].reshape(outputs[self.output].shape[-2:])
        return table.T if self.by_column else table

    def decoded(self, table: Array, rows: Rows = slice(None)) -> tuple[Array, Array]:
        middles, sizes = table[:, :2] * self.unit, table[:, 2:4] * self.unit
        if self.cells is not None:
            cells = self.cells[rows]
            middles, sizes = (middles + cells[:, :2]) * cells[:, 2:], np.exp(sizes) * cells[:, 2:]
        scores = table[:, 4 : self.width] if self.kind == "yolov8" else table[:, 4:5] * table[:, 5 : self.width]
        return np.hstack([middles - sizes / 2, middles + sizes / 2]), scores

    def key_points(self, outputs: Sequence[Array], rows: Array) -> Array:
        points = self.extras(outputs, rows)
        return np.asarray(points.reshape(len(rows), points.shape[1] // 3, 3) * (*self.unit, 1))


def _scored_width(rows: Array, kind: str, coefficients: int) -> int:
    """Of the columns that hold the box and the scores."""

    def is_a_class(column: Array) -> bool:
        return are_scores(column) and not (may_have_points and np.median(column) > _USUAL_SCORE)

    # Where boxes go from 0 to 1, so do key points.
    may_have_points = kind == "yolov8" and np.abs(rows[..., :4]).max() < _SMALL and not coefficients
    classes = [is_a_class(rows[..., column]) for column in range(4, rows.shape[2] - coefficients)]
    width = 4 + int(np.argmin([*classes, False]))
    has_points = width > 4 and (rows.shape[2] - width) % 3 == 0
    return width if has_points or not may_have_points else _scored_width(rows, "", coefficients)


def _head(kind: str, at: int, values: Array, size: tuple[int, int], coefficients: int) -> Head | None:
    """`values` has a leading axis of samples. With "auto", the size of the grids has to fit too."""
    if values.ndim not in (3, 4) or values[0].size != np.prod(values.shape[-2:]) or min(values.shape[-2:]) < 5:
        return None
    tables = values.reshape(-1, *values.shape[-2:])
    for by_column, rows in ((False, tables), (True, tables.swapaxes(1, 2))):
        count, cells = rows.shape[1], _cells(size, rows.shape[1])
        is_raw = cells is not None and rows[..., :4].min() < 0 and np.abs(rows[..., :2]).mean() < _SMALL / 2
        guess = "yolov5" if count % _ANCHORS == 0 and _cells(size, count // _ANCHORS) is not None else None
        guess = guess if cells is None else "yolov8" if by_column else "yolox"
        if (named := guess if kind == "auto" else kind) is None:
            continue
        width = _scored_width(rows, named, coefficients)
        left = rows.shape[2] - width
        is_explained = left == coefficients or (named == "yolov8" and left % 3 == 0 and not coefficients) or not left
        if width < (5 if named == "yolov8" else 6) or (kind == "auto" and not is_explained):
            continue
        if kind != "auto" and guess is None and count < rows.shape[2]:
            continue
        if named == "yolox" and is_raw:
            return Head(named, at, by_column, width, cells)
        return Head(named, at, by_column, width, unit=size if np.abs(rows[..., :4]).max() < _SMALL else (1, 1))
    return None


def prototypes_in(shapes: Sequence[Sequence[int]], size: tuple[int, int]) -> tuple[int, int] | None:
    """The output that holds a segmenter's prototypes, at a quarter of the input's size, and their number."""
    plane = size[1] // 4, size[0] // 4
    for at, shape in enumerate(shapes):
        if len(shape) == 4 and plane in (tuple(shape[2:]), tuple(shape[1:3])):
            return at, shape[1] if tuple(shape[2:]) == plane else shape[3]
    return None


@dataclass(frozen=True)
class Listing:
    """Outputs with a row for each detection, after suppression. Together they are read as one table."""

    kind: str
    outputs: list[int]
    """Those that make the table, and then any that only count its rows."""
    row_axes: list[int]
    boxes: slice | None = None
    score: int | None = None
    classes: Sequence[int] = ()
    unit: tuple[int, int] = (1, 1)
    indices: Sequence[int] = ()
    """Columns of other whole numbers, which change when an equally good candidate is kept."""

    def table(self, outputs: Sequence[Array]) -> Array:
        parts = [np.moveaxis(outputs[at], axis, 0) for at, axis in zip(self.outputs, self.row_axes)]
        return np.hstack([part.reshape(len(part), int(np.prod(part.shape[1:]))) for part in parts]).astype(np.float64)

    def extras(self, outputs: Sequence[Array], rows: Array) -> Array:
        table = self.table(outputs)
        read = [*range(table.shape[1])[self.boxes or slice(0)], *self.classes, self.score]
        return table[rows][:, [column for column in range(table.shape[1]) if column not in [*read, *self.indices]]]

    def detections(self, outputs: Sequence[Array], least: float, overlap: float = 1.0) -> Found:
        """Without boxes, a row is its whole numbers, and is found only by an equal one."""
        table = self.table(outputs)
        boxes = table[:, self.boxes] if self.boxes else np.tile([0.0, 0, 1, 1], (len(table), 1))
        boxes = (boxes[:, [1, 0, 3, 2]] if self.kind == "ssd" else boxes) * (self.unit * 2)
        classes = np.array([hash(tuple(row)) if len(row) > 1 else sum(row) for row in table[:, self.classes]], np.int64)
        scores = np.ones(len(table)) if self.score is None else table[:, self.score]
        return Found(boxes, classes, scores, np.arange(len(table))).picked(scores >= least)


def listing(
    samples: Sequence[Sequence[Array]], row_axes: dict[int, int | None], size: tuple[int, int]
) -> Listing | None:
    """`row_axes` has the outputs that come after suppression, with the axis of their rows where that is known."""
    first, axes = samples[0], dict[int, int]()
    for at, axis in row_axes.items():
        long = [each for each, extent in enumerate(first[at].shape) if extent != 1]
        axes |= {at: axis} if axis is not None else {at: long[0]} if long else {}
    if not axes or any(len({sample[at].shape[axis] for at, axis in axes.items()}) > 1 for sample in samples):
        return None
    plain = Listing("rows", [*axes, *(row_axes.keys() - axes)], list(axes.values()))
    table = np.concatenate([plain.table(sample) for sample in samples])
    whole = (table == table.round()).all(0).tolist()
    start = next((at for at in range(len(whole) - 3) if not any(whole[at : at + 4])), None)
    if start is None:
        return replace(plain, classes=np.flatnonzero(whole).tolist())
    if (
        start + 4 < len(whole)
        and not whole[start + 4]
        and are_scores(table[:, start]) > are_scores(table[:, start + 4])
    ):
        start += 1  # The score comes before the box.
    others = [at for at in range(len(whole)) if not start <= at < start + 4]
    score = next((at for at in others if not whole[at] and are_scores(table[:, at])), None)
    is_ssd = [first[at].shape[2:] for at in axes].count(()) == 2 and len(row_axes) == 4 == len(axes) + 1
    unit = size if np.median(np.abs(table[:, start : start + 4])) < _SMALL else (1, 1)
    classes = [at for at in others if whole[at] and table[:, at].max(initial=0) < _MOST_CLASSES]
    kind, indices = "ssd" if is_ssd else "rows", [at for at in others if whole[at] and at not in classes]
    return Listing(kind, plain.outputs, plain.row_axes, slice(start, start + 4), score, classes, unit, indices)


Detector = Candidates | Listing


def check_kind(kind: str) -> str:
    if str(kind).lower() not in CHOICES:
        raise InputError(f"--detections '{kind}' is unknown. {choices_hint(str(kind), CHOICES)}")
    return _ALIASES.get(kind.lower(), kind.lower())


def recognise(kind: str, samples: Sequence[Sequence[Array]], size: tuple[int, int]) -> Detector | None:
    """From the source's real outputs for some samples, and the width and height of its input."""
    if (kind := check_kind(kind)) == "none":
        return None
    shapes = [each.shape for each in samples[0]]
    if kind == "yolov8" and [shape[2:] for shape in shapes] == [(6,)] and _cells(size, shapes[0][1]) is None:
        return listing(samples, {0: 1}, size)
    prototypes, coefficients = prototypes_in(shapes, size) or (None, 0)
    for at in range(len(shapes)) if kind != "ssd" else ():
        values = np.stack([sample[at] for sample in samples])
        if found := _head(kind, at, values, size, coefficients) or _head(kind, at, values, size, 0):
            return found
    if kind != "ssd" and (raw := raw_head(kind, samples, size, prototypes, coefficients)):
        return raw
    if kind != "auto":
        wanted = "boxes, classes and scores after suppression" if kind == "ssd" else "a box and scores for each cell"
        raise InputError(
            f"--detections {kind} needs {wanted}, and the model's outputs are {[*map(list, shapes)]}. Check the kind, "
            "and compile without --cut-after."
        )
    return None
