"""Choosing and sorting by value. No delegate takes these."""

import numpy as np

from tvm_vx.codegen.tflite.builtins import REAL, Emitter, constant, ints
from tvm_vx.codegen.tflite.writer import Laid, Writer, in_order, writes
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node


def _largest(emit: Emitter, x: Node, count: int) -> tuple[Node, Node]:
    """Along the last axis, with their positions. Of equal values the first wins."""
    shape = (*x.shape[:-1], count)
    values, places = emit.several("TOPK_V2", [x, ints(count)], [(shape, REAL), (shape, "int32")])
    return values, emit.convert(places, "int64")


def _where(emit: Emitter, condition: Node, x: Node, other: float) -> Node:
    return emit.op("SELECT_V2", condition, x, constant(np.full((1,) * x.rank, other), x.dtype), to=x.dtype)


def _by_score(emit: Emitter, scores: Node, rule: ops.Suppress) -> Node:
    values, places = _largest(emit, scores, count := min(rule.count, scores.shape[-1]))
    chosen, filler = (values, 0) if rule.gives_scores else (places, -1)
    if rule.least_score is not None:
        chosen = _where(emit, emit.binary("GREATER", values, rule.least_score, "bool"), chosen, filler)
    spare = constant(np.full((*scores.shape[:-1], rule.count - count), filler), chosen.dtype)
    return emit.concat([part for part in (chosen, spare) if part.size], 2)


def _without_overlaps(emit: Emitter, scores: Node, boxes: Node, rule: ops.Suppress) -> Node:
    """Of one class in one image. TFLite drops a box whose overlap equals the threshold."""
    overlap = min(np.nextafter(np.float32(rule.most_overlap), np.float32(2)), 1)
    least = np.finfo(REAL).min if rule.least_score is None else rule.least_score
    settings = (constant(each, REAL) for each in (overlap, least, 0.5 / rule.softness if rule.softness else 0))
    results: list[ops.Result] = [((rule.count,), "int32"), ((rule.count,), REAL), ((), "int32")]
    places, kept, found = emit.several("NON_MAX_SUPPRESSION_V5", [boxes, scores, ints(rule.count), *settings], results)
    if rule.gives_scores:
        return kept
    ranks = constant(np.arange(rule.count), "int64")
    is_found = emit.binary("LESS", ranks, emit.convert(found, "int64"), "bool")
    return _where(emit, is_found, emit.convert(places, "int64"), -1)


@writes(ops.Suppress)
def suppress(writer: Writer, node: Node) -> Node:
    emit, rule = writer.emit, node.as_(ops.Suppress)
    scores, *boxes = (writer.operand(arg, stored=REAL) for arg in node.args)
    if not boxes:
        return _by_score(emit, scores, rule)

    def part(x: Node, *first: int) -> Node:
        ranges = [*(range(at, at + 1) for at in first), *map(range, x.shape[len(first) :])]
        whole = x if x.shape[: len(first)] == (1,) * len(first) else emit.slice(x, ranges)
        return emit.reshape(whole, x.shape[len(first) :])

    corners = [part(boxes[0], image) for image in range(scores.shape[0])]
    rows = [_without_overlaps(emit, part(scores, *at), corners[at[0]], rule) for at in np.ndindex(scores.shape[:2])]
    return emit.concat(rows, 0)


@writes("relax.topk")
def top_k(writer: Writer, node: Node) -> Laid:
    (source,), emit, attributes = node.args, writer.emit, node.as_(ops.Opaque).call.attrs
    axis = int(attributes.axis) % source.rank
    order = [*(each for each in range(source.rank) if each != axis), axis]
    x = writer.operand(source, axes := tuple(np.argsort(order).tolist()), REAL)
    values, places = _largest(emit, x if attributes.largest else emit.binary("MUL", x, -1), int(attributes.k))
    values = values if attributes.largest else emit.binary("MUL", values, -1)
    writer.results[node] = [emit.transpose(each, axes) for each in (values, places)]
    return Laid(values, in_order(source.rank))
