"""Finding a model's task: the one that was asked for, or one that its graph and its results make plain."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node
from tvm_vx.tasks import best_class
from tvm_vx.tasks.detect.candidates import Candidates, Known, Samples
from tvm_vx.tasks.detect.heads import prototypes_in
from tvm_vx.tasks.detect.objects import Detect, Pose, Segment
from tvm_vx.tasks.landmarks import landmarks_in
from tvm_vx.tasks.mask import is_plainly_a_mask, mask_in
from tvm_vx.tasks.task import Task

OF_OBJECTS = ("detect", "segment", "pose")
_NEEDS = {
    "detect": "a YOLO's head, decoded or raw, or that of an SSD, with --anchors if it is raw",
    "segment": "a YOLO's head with mask coefficients, and their prototypes",
    "pose": "a YOLO's head with key points, or the landmarks of MoveNet or MediaPipe",
    "mask": "an image of classes, scores or logits",
    **dict.fromkeys(best_class.NAMES, "a score or a logit for each class"),
}


@dataclass(frozen=True)
class Wanted:
    """What the options say."""

    task: str = "auto"
    detections: str = "auto"
    """The kind of detector, or "none"."""
    size: tuple[int, int] | None = None
    """The width and height of the model's image, if it takes one."""
    known: Known = field(default_factory=Known)


def unsuited(name: str, samples: Samples) -> InputError:
    shapes = [list(each.shape) for each in samples[0]]
    return InputError(
        f"--task {name} needs {_NEEDS[name]}, and the model's outputs are {shapes}. Give another task, or "
        "--task values to judge every value."
    )


def of_head(head: Candidates, wanted: Wanted, samples: Samples) -> Detect:
    size, extras = wanted.size or (1, 1), head.extras(samples[0], np.arange(0)).shape[1]
    prototypes, coefficients = prototypes_in([each.shape for each in samples[0]], size) or (0, 0)
    if extras and extras == coefficients and wanted.task in ("auto", "segment"):
        return Segment(head, prototypes, size)
    if head.decoder.points and (wanted.task == "pose" or (wanted.task == "auto" and head.kind == "yolov8")):
        return Pose(head)
    if wanted.task in ("segment", "pose") and head.kind != "rows":
        raise unsuited(wanted.task, samples)
    return Detect(head)


def _last_operator(output: Node) -> Node:
    while output.is_a(ops.Convert, ops.Coding, ops.Rearrangement, ops.Resize2d):
        output = output.args[0]
    return output


def _plain_task(outputs: Sequence[Node], samples: Samples) -> Task | None:
    """For a model that takes an image."""
    if len(outputs) > 1 or not (last := _last_operator(outputs[0])).is_a(ops.Sigmoid, ops.Softmax):
        return None
    values = np.stack([sample[0] for sample in samples])
    if last.is_a(ops.Softmax) and last.size == last.shape[last.as_(ops.Softmax).axis]:
        return best_class.best_class_in("classify", 0, values)
    # A softmax needs an axis of classes beside the pixels. Without one, its rows are steps, as of a text.
    if (mask := mask_in(0, values)) is None or (last.is_a(ops.Softmax) and mask.axis is None):
        return None
    return mask if is_plainly_a_mask(mask, values) else None


def of_values(wanted: Wanted, outputs: Sequence[Node], samples: Samples) -> Task | None:
    """For a model with no detector's head. None stands for judging every value."""
    if wanted.task == "auto":
        return _plain_task(outputs, samples) if wanted.size else None
    if wanted.task in OF_OBJECTS:
        if wanted.task == "pose" and wanted.size and (pose := landmarks_in(samples, wanted.size)):
            return pose
        raise unsuited(wanted.task, samples)
    if wanted.task not in ("mask", *best_class.NAMES):
        return None
    for at in range(len(samples[0])):
        if len({sample[at].shape for sample in samples}) == 1:
            values = np.stack([sample[at] for sample in samples])
            if (
                found := mask_in(at, values)
                if wanted.task == "mask"
                else best_class.best_class_in(wanted.task, at, values)
            ):
                return found
    raise unsuited(wanted.task, samples)
