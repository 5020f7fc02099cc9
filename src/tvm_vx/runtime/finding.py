"""From a package's outputs for a picture to the objects in it."""

from __future__ import annotations

from collections.abc import Mapping

from tvm_vx.errors import InputError
from tvm_vx.formats import Array
from tvm_vx.package.archive import Package
from tvm_vx.package.decoders.results import Object, Thresholds
from tvm_vx.package.decoders.task import StoredTask, as_decoded
from tvm_vx.package.fitting import Placement
from tvm_vx.runtime.inputs.photos import Photos
from tvm_vx.runtime.inputs.samples import Batch


def task_of(package: Package, asked_by: str) -> StoredTask:
    if package.manifest.task is None:
        raise InputError(
            f"{asked_by} needs a package with a task, and this one gives only tensors. Compile the model again, with "
            "--task and the flags for its photos."
        )
    return package.manifest.task


def objects_at(package: Package, outputs: Mapping[str, Array], placed: Placement, wanted: Thresholds) -> list[Object]:
    """`placed` is the picture's place in the model's pixels."""
    return task_of(package, "Finding objects").objects(as_decoded(package.all_outputs, outputs), placed, wanted)


def placement_of(package: Package, batch: Batch, at: int) -> Placement:
    """Of a sample that has been read, in the model's pixels. An array is its own picture."""
    photos = package.preprocessing
    return photos.in_model_pixels(batch.placements[at]) if isinstance(batch, Photos) else photos.camera_placement
