"""Outputs that list a detector's objects, where the model has chosen them itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node
from tvm_vx.package.decoders.boxes import Boxes, Found, Level
from tvm_vx.package.decoders.views import View, numbered
from tvm_vx.tasks.detect.candidates import SMALL, are_scores, level_of

_MOST_CLASSES = 2_000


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

    def decoder(self, outputs: Sequence[Array]) -> Boxes | None:
        """None unless each row has a box and a score, and it is plain which column holds its class."""
        where = numbered(outputs)
        places = self.table(where).astype(np.int64)
        # A column of zeros before the box numbers the batch.
        columns = [at for at in self.classes if len(self.classes) == 1 or at or self.table(outputs)[:, 0].any()]
        if self.boxes is None or self.score is None or len(columns) > 1:
            return None
        extras = self.extras(where, np.arange(len(places))).astype(np.int64)
        level = level_of(places[:, self.boxes], places[:, [self.score]], extras, step=self.unit, size=(0, 0))
        classes = View.of(places[:, columns])
        return Boxes([level], "corners", y_first=self.kind == "ssd", classes=classes) if level else None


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
    unit = size if np.median(np.abs(table[:, start : start + 4])) < SMALL else (1, 1)
    classes = [at for at in others if whole[at] and table[:, at].max(initial=0) < _MOST_CLASSES]
    kind, indices = "ssd" if is_ssd else "rows", [at for at in others if whole[at] and at not in classes]
    return Listing(kind, plain.outputs, plain.row_axes, slice(start, start + 4), score, classes, unit, indices)


def ultralytics_rows(values: Array, size: tuple[int, int], is_in_shares: bool) -> Listing:
    """`values` is the first output. Where it is empty, `is_in_shares` says whether boxes go from 0 to 1."""
    if (boxes := np.abs(values[..., :4])).any():
        is_in_shares = bool(np.median(boxes[boxes > 0]) < SMALL)
    return Listing("rows", [0], [values.ndim - 2], slice(0, 4), 4, [5], size if is_in_shares else (1, 1))


def _holds_classes(node: Node) -> bool:
    while node.is_a(ops.Reshape, ops.Pad, ops.Where):
        node = node.args[node.is_a(ops.Where)]
    return node.is_a(ops.Cast)


def of_post_process(nodes: Sequence[Node], outputs: Sequence[Array], size: tuple[int, int]) -> Boxes | None:
    """The four results of TFLite's own operator, which converters put in any order."""
    views: dict[str, View | None] = {}
    for at, node in enumerate(nodes):
        if node.origin.op_type == "TFLite_Detection_PostProcess":
            role = {1: "count", 3: "box"}.get(node.rank) or ("classes" if _holds_classes(node) else "scores")
            views[role] = View.along(outputs, at, -1 if role == "box" else 0)
    if not ((box := views.get("box")) and (scores := views.get("scores"))):
        return None
    level = Level(box, scores, step=size, size=(0, 0))
    return Boxes([level], "corners", y_first=True, classes=views.get("classes"), count=views.get("count"))
