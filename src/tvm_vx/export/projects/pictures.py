"""A project's part for pictures: fitting frames to the model, and decoding its task's results."""

import dataclasses
from typing import Any

import numpy as np

from tvm_vx.codegen import templates
from tvm_vx.codegen.host.c_printer import real_literal
from tvm_vx.codegen.npu.printer import c_string
from tvm_vx.export.projects.sources import Part, shipped
from tvm_vx.package.archive import Package
from tvm_vx.package.decoders.boxes import Boxes, Points
from tvm_vx.package.decoders.task import StoredTask

_DECODER_FILES = {"boxes": "vx_boxes.c", "landmarks": "vx_landmarks.c"}
_FITTING = ("covered", "place", "resample", "resample_smoothly", "fit", "the_canvas")
_FRAMES = ("set_frame", "in_model_pixels", "fit_camera_frame")
_DECODING = (
    *("the_task", "mark_rows", "best_column", "rank", "add_object", "object_memory", "box_in_picture"),
    *("set_box", "set_points", "set_mask"),
    *(f"decode_{kind}" for kind in ("boxes", "landmarks", "classes", "text", "class_map")),
)
_LONGEST_IN_BRACES = 2
_LEVELS = np.arange(256, dtype=np.uint8)


def _initializer(value: Any, indent: str = "") -> str:
    """A decoder's fields have the same names in C, where one that is None is left at zero."""
    if dataclasses.is_dataclass(value):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        if isinstance(value, Points) and value.score is None:
            fields["score"] = -1
        if isinstance(value, Boxes):
            fields["level_count"] = len(value.levels)
        parts = [f".{name} = {_initializer(x, indent + '    ')}" for name, x in fields.items() if x not in (None, ())]
        is_nested = any(map(dataclasses.is_dataclass, fields.values())) or isinstance(value, Boxes)
        return "{" + ("".join(f"\n    {indent}{part}," for part in parts) if is_nested else ", ".join(parts)) + "}"
    if isinstance(value, list):
        return "(const vx_level[]){" + ", ".join(_initializer(each, indent) for each in value) + "}"
    if isinstance(value, tuple):
        return "(const double[])" * (len(value) > _LONGEST_IN_BRACES) + "{" + ", ".join(map(_initializer, value)) + "}"
    if isinstance(value, str):
        return f"VX_{value.upper().replace(' ', '_')}"
    return repr(float(value)) if isinstance(value, float) else str(int(value))


def canvas_of(package: Package) -> dict[str, Any]:
    photos = package.preprocessing
    (port,) = (port for port in package.all_inputs if port.name == photos.port.name)
    table, reals = _LEVELS, np.zeros(0, np.float32)
    if photos.camera is None:
        # A row for each of R, G and B.
        levels = photos.values_of(_LEVELS[:, None].repeat(3, 1)).T
        levels = np.ascontiguousarray(levels[::-1] if photos.channel_order == "bgr" else levels)
        table, (low, high) = port.to_stored(levels), package.input_limits.get(port.name, (-np.inf, np.inf))
        reals = levels.astype(np.float32) if levels.min() < low or levels.max() > high else reals
    return {
        "pixels": photos.camera or photos.channel_order,
        "has_camera": photos.camera is not None,
        "size": photos.canvas_size,
        "is_planar": photos.camera is None and photos.layout == "NCHW",
        "fit": photos.fit,
        "pad_value": photos.pad_value,
        "value_bytes": table.itemsize,
        "table": [] if table.dtype == np.uint8 and (table == _LEVELS).all() else list(table.tobytes()),
        "reals": [*map(real_literal, reals.ravel().tolist())],
        "frame_size": photos.camera_size or photos.size,
        "model_size": photos.size,
    }


def _task(task: StoredTask) -> dict[str, Any]:
    return {"kind": task.kind, "decoder": _initializer(task.decoder), "names": [*map(c_string, task.names)]}


def part_of(package: Package) -> Part:
    if not package.takes_pictures:
        return Part({}, {}, ())
    canvas, task = canvas_of(package), package.manifest.task
    library = shipped("pictures", "vx_picture.h", "vx_fit.h", "vx_fit.c", "vx_resample.c", "vx_frames.h", "vx_frames.c")
    library["vx_canvas.c"] = templates.render("pictures/vx_canvas.c", canvas=canvas).encode()
    if task is None:
        return Part(library, {}, (*_FITTING, *_FRAMES))
    own = _DECODER_FILES.get(task.kind, "vx_classes.c")
    library |= shipped("decoders", "vx_decode.h", "vx_views.c", "vx_results.c", "vx_find.c", own)
    library["vx_task.c"] = templates.render("decoders/vx_task.c", task=_task(task)).encode()
    demo = shipped("pictures", "show_objects.c", "picture_files.c", "picture_files.h")
    demo["show_objects.h"] = templates.render("pictures/show_objects.h", canvas=canvas).encode()
    return Part(library, demo, (*_FITTING, *_FRAMES, *_DECODING), ("HAS_TASK",))
