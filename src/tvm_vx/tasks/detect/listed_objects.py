"""The decoder for a model that chooses its objects itself, by suppression or by their rank."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir.analysis.postprocessing import postprocessing
from tvm_vx.ir.graph import Graph
from tvm_vx.package.decoders.boxes import Boxes
from tvm_vx.package.decoders.views import View
from tvm_vx.package.ports import Port
from tvm_vx.tasks.detect.candidates import Samples
from tvm_vx.tasks.detect.heads import fits_a_grid, prototypes_in
from tvm_vx.tasks.detect.listings import listing, of_post_process, ultralytics_rows
from tvm_vx.tasks.detect.objects import with_prototypes
from tvm_vx.tasks.detect.ssd_heads import LEAST_CANDIDATES, are_corners, has_y_first
from tvm_vx.tasks.recognition import Wanted

_ROW_WIDTH = 6


def _by_values(ports: Sequence[Port], listed: Sequence[int], samples: Samples, size: tuple[int, int]) -> Boxes | None:
    """`samples` has what the suppression chooses from after the outputs."""
    names, first = [port.name for port in ports], samples[0]
    axes = {at: length[0] if (length := ports[at].length) else None for at in listed}
    counts = [names.index(length[1]) for at in listed if (length := ports[at].length)]

    def filled(sample: Sequence[Array]) -> list[Array]:
        rows = range(int(sample[counts[0]]) if counts else 0)
        return [x if axes.get(at) is None else x.take(rows, axes[at]) for at, x in enumerate(sample)]

    found = listing([*map(filled, samples)], axes, size)
    if not (found and found.boxes and (decoder := found.decoder(first))):
        return None
    if not are_corners(found.table(filled(first))[:, found.boxes]):
        decoder = replace(decoder, coding="centre", levels=[replace(decoder.levels[0], size=found.unit)])
    chosen_from = (each.reshape(-1, 4) for each in first[len(ports) :] if each.shape[-1:] == (4,))
    boxes = next((each for each in chosen_from if len(each) >= LEAST_CANDIDATES and are_corners(each)), None)
    y_first = decoder.y_first if boxes is None else has_y_first(boxes)
    return replace(decoder, y_first=y_first, count=View.along(first, counts[0]) if counts else None)


def _with_extras(decoder: Boxes, outputs: Sequence[Array], wanted: Wanted) -> tuple[str, Boxes]:
    assert wanted.size is not None
    extras, depth = getattr(decoder.levels[0].extras, "columns", 0), wanted.known.point_depth
    prototypes, coefficients = prototypes_in([each.shape for each in outputs], wanted.size) or (0, 0)
    if extras and extras == coefficients and wanted.task in ("auto", "segment"):
        return "segment", with_prototypes(decoder, outputs, prototypes)
    if extras and extras % depth == 0 and wanted.task == "pose":
        return "pose", replace(decoder, points=wanted.known.points)
    return "detect", decoder


def listed_objects(
    graph: Graph, ports: Sequence[Port], samples: Samples, wanted: Wanted, model_format: str
) -> tuple[str, Boxes] | None:
    """The task's name and its decoder."""
    assert wanted.size is not None
    first, size, after = samples[0][: len(ports)], wanted.size, postprocessing(graph)
    if decoder := of_post_process(graph.outputs, first, size):
        return "detect", decoder
    listed = [at for at, port in enumerate(ports) if not port.internal and (port.length or graph.outputs[at] in after)]
    has_rows = first[0].ndim == 3 and first[0].shape[2] >= _ROW_WIDTH and not fits_a_grid(first[0].shape, size)
    is_ultralytics = (wanted.known.lists_objects and 0 in listed) or (
        wanted.detections == "yolov8" and first[0].shape[2:] == (_ROW_WIDTH,)
    )
    if has_rows and is_ultralytics and (np.mod(first[0][..., 5], 1) == 0).all():
        decoder = ultralytics_rows(first[0], size, model_format == "tflite").decoder(first)
    elif listed:
        decoder = _by_values(ports, listed, samples, size)
    return _with_extras(decoder, first, wanted) if decoder else None
