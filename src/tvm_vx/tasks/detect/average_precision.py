"""A detector's score: COCO's AP50-95, pooled over the classes, with the source's detections as the labels."""

from collections.abc import Sequence

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package.decoders.boxes import Found, overlaps
from tvm_vx.tasks.task import Score

METRIC, FLOOR = "AP50-95", 0.85
LABEL_SCORE, LEAST_SCORE = 0.25, 0.05
"""What the source has to score for a label, and the package for a detection."""
SUPPRESSION = 0.65
_OVERLAPS = np.linspace(0.5, 0.95, 10)


def _hits(labels: Found, found: Found) -> Array:
    """[overlap, detection]: whether the detection, in its turn by score, finds a label that is still free."""
    hits = np.zeros((len(_OVERLAPS), len(found.scores)), bool)
    free, rows = np.ones((len(_OVERLAPS), len(labels.scores))), np.arange(len(_OVERLAPS))
    shares = np.nan_to_num(overlaps(found.boxes[:, None], labels.boxes)) * (found.classes[:, None] == labels.classes)
    for at in np.argsort(-found.scores, kind="stable"):
        if shares[at].max(initial=0) >= _OVERLAPS[0]:
            best = (shares[at] * free).argmax(1)
            hits[:, at] = shares[at, best] * free[rows, best] >= _OVERLAPS
            free[rows, best] *= ~hits[:, at]
    return hits


def average_precision(pairs: Sequence[tuple[Found, Found]], label_score: float = LABEL_SCORE) -> float:
    """`pairs` holds the source's detections and ours for each sample. With no labels, it is 0 if we invent one."""
    labels = [theirs.picked(theirs.scores >= label_score) for theirs, _ in pairs]
    scores = np.concatenate([ours.scores for _, ours in pairs])
    if not (count := sum(len(each.scores) for each in labels)):
        return float(scores.max(initial=0) < 2 * label_score)
    hits = np.hstack([_hits(wanted, ours) for wanted, (_, ours) in zip(labels, pairs)])
    hits = hits[:, np.argsort(-scores, kind="stable")]
    precision = hits.cumsum(1) / np.arange(1, len(scores) + 1)
    best_from_here = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
    return float((best_from_here * hits).sum(1).mean() / count)


def score_of(pairs: Sequence[tuple[Found, Found]]) -> Score:
    return Score(METRIC, average_precision(pairs), FLOOR)
