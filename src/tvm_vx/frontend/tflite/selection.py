"""Detectors' post-processing, and the gathers and sorts around it."""

from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.frontend.selecting import gather_rows, how_many, just_below, largest
from tvm_vx.frontend.tflite.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Node

converts("GATHER_ND")(lambda site: gather_rows(site.build, site[0], site[1]))


@converts("TOPK_V2")
def _top_k(site: Site) -> list[Node]:
    (count,) = site.ints(1, "k")
    if not site[0].is_real or not 0 < count <= site[0].shape[-1]:
        raise UnsupportedError(f"it cannot take {count} of {site[0].shape[-1]} {site[0].dtype} values")
    values, places = largest(site.build, site[0], count)
    return [values, site.build.astype(places, site.outputs[1].dtype)]


@converts("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _suppress(site: Site) -> list[Node]:
    build, (count,) = site.build, site.ints(2, "output size")
    overlap, least, *sigma = (site.value(at, "threshold").item() for at in range(3, len(site.inputs)))
    operands = build.reshape(site[1], (1, 1, -1)), build.unsqueeze(site[0], 0)
    rule = count, least, just_below(overlap), 0.5 / sigma[0] if any(sigma) else 0.0
    places = build.reshape(build.op(ops.Suppress(*rule), *operands), (count,))
    scores = [build.reshape(build.op(ops.Suppress(*rule, True), *operands), (count,)) for _ in sigma]
    return [build.op(ops.Maximum(), places, 0), *scores, how_many(build, build.op(ops.GreaterEqual(), places, 0))]


def _decoded_boxes(build: Builder, encoded: Node, anchors: Node, options: dict[str, Any]) -> Node:
    """[1, n, 4] of top, left, bottom and right, from offsets against anchors of a centre and a size."""
    centres, sizes = build.split(build.reshape(anchors, (1, -1, 4)), 2, 2)
    shifts, growth = (
        build.role(role).multiply(build.role(role).slice(encoded, 2, first, first + 2), gain)
        for role, first, gain in (
            ("shift", 0, build.divide(sizes, np.array([options["y_scale"], options["x_scale"]], np.float32))),
            ("growth", 2, 1 / np.array([options["h_scale"], options["w_scale"]], np.float32)),
        )
    )
    middle = build.role("centre").add(shifts, centres)
    half = build.role("size").multiply(build.role("size").op(ops.Exp(), growth), build.linear(sizes, 0.5))
    return build.concat([build.subtract(middle, half), build.add(middle, half)], 2)


def _best_of_each_class(build: Builder, scores: Node, boxes: Node, options: dict[str, Any]) -> list[Node]:
    """Each class is suppressed on its own, and the best of all are kept."""
    each, count = options.get("detections_per_class", 100), options["max_detections"]
    least, overlap = just_below(options["nms_score_threshold"]), options["nms_iou_threshold"]
    by_class = build.transpose(scores, (0, 2, 1))
    places = build.op(ops.Suppress(each, least, overlap), by_class, boxes)
    firsts = np.arange(scores.shape[2], dtype=np.int32)[:, None] * scores.shape[1]
    found = build.take(build.reshape(by_class, (-1,)), build.add(places, firsts), 0)
    found = build.reshape(build.op(ops.Where(), build.op(ops.Less(), places, 0), -np.inf, found), (1, 1, -1))
    ranks = build.reshape(build.op(ops.Suppress(count, least), found), (count, 1))
    picked = (build.take(build.reshape(x, (-1,)), ranks, 0) for x in (places, found))
    return [ranks, *picked, build.divide(ranks, each)]


def _best_classes_of_each_box(build: Builder, scores: Node, boxes: Node, options: dict[str, Any]) -> list[Node]:
    """Boxes are suppressed by their best score, whatever its class."""
    count, least = options["max_detections"], just_below(options["nms_score_threshold"])
    best = build.reshape(build.reduce(ops.ReduceMax, scores, [2]), (1, 1, -1))
    places = build.reshape(build.op(ops.Suppress(count, least, options["nms_iou_threshold"]), best, boxes), (count, 1))
    rows = build.take(build.squeeze(scores, [0]), build.squeeze(places, [1]), 0)
    return [places, places, *largest(build, rows, min(options["max_classes_per_detection"], scores.shape[2]))]


@converts("TFLite_Detection_PostProcess")
def _detections(site: Site) -> list[Node]:
    build, options, (encoded, predictions, anchors) = site.build, flexbuffers.Loads(site.custom_options), site.operands
    skipped = predictions.shape[-1] - options["num_classes"]
    if predictions.rank != 3 or predictions.shape[0] != 1 or skipped not in (0, 1):
        raise InputError(f"its scores are {list(predictions.shape)}, for one image of {options['num_classes']} classes")
    boxes = _decoded_boxes(build, encoded, anchors, options)
    choose = _best_of_each_class if options.get("use_regular_nms") else _best_classes_of_each_box
    ranks, places, scores, classes = choose(build, build.slice(predictions, 2, skipped, None), boxes, options)
    is_found, (count, each) = build.op(ops.GreaterEqual(), ranks, 0), scores.shape
    corners = build.broadcast(build.take(build.squeeze(boxes, [0]), places, 0), (count, each, 4))
    room = options["max_classes_per_detection"]

    def listed(x: Node, *inner: int) -> Node:
        """With zeros where nothing was found, and room for as many classes as were asked for."""
        x = build.op(ops.Where(), build.unsqueeze(is_found, 2), build.reshape(x, (count, each, -1)), 0.0)
        spare = (count * (room - 1), 0, 0) if options.get("use_regular_nms") else (0, room - each, 0)
        return build.reshape(build.pad(x, (0, 0, 0), spare), (1, -1, *inner))

    number = build.astype(build.reshape(how_many(build, is_found), (1,)), "float32")
    return [listed(corners, 4), listed(build.astype(classes, "float32")), listed(scores), number]
