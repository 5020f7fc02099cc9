"""Telling what kind of labels `--labels` names, by the package's task and the path."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.files import PathLike
from tvm_vx.formats import Array
from tvm_vx.package.archive import Package
from tvm_vx.package.decoders.boxes import Boxes
from tvm_vx.package.decoders.landmarks import Landmarks
from tvm_vx.package.decoders.task import StoredTask
from tvm_vx.runtime.inputs.lists import LIST_SUFFIXES
from tvm_vx.runtime.inputs.photos import Photos
from tvm_vx.runtime.inputs.samples import Batch, read_arrays, visible_files
from tvm_vx.tasks.naming import class_count
from tvm_vx.verification.labels import annotations, tables
from tvm_vx.verification.labels.masks import MaskLabels
from tvm_vx.verification.labels.scores import Labels

_ARRAYS = (".npy", ".npz")
_OF_OBJECTS = "COCO's .json, or a folder of YOLO's .txt files"
_WANTED = {
    "classify": "a folder for each class, or a .txt, .csv or .npy file",
    "text": "a .txt or .csv file with each photo's text",
    "mask": "a folder with an image of class numbers for each photo",
}


def _unsuited(path: Path, task: str) -> InputError:
    if not path.exists():
        return InputError(f"Cannot read the labels '{path}': No such file or directory. Check the path.")
    what = "a folder" if path.is_dir() else f"a {path.suffix} file" if path.suffix else "a file with no suffix"
    return InputError(f"--labels '{path}' is {what}. For the task {task}, give {_WANTED.get(task, _OF_OBJECTS)}.")


def _numbers(arrays: Sequence[Array], count: int) -> Array:
    if len(arrays) != 1 or arrays[0].size != count or arrays[0].dtype.kind not in "iuf":
        raise InputError(
            f"--labels needs one class number for each of the {count} samples. Give an .npy file of that many."
        )
    return np.ravel(arrays[0])


def _classes(path: Path, package: Package, photos: Sequence[Path], count: int) -> Array:
    names, classes = package.manifest.task.names if package.manifest.task else (), max(package.outputs[0].shape or [0])
    if path.is_dir() and photos:
        labels, folders = tables.folder_labels(path, photos)
        return tables.class_numbers(labels, names, path, folders if len(folders) == max(classes, 2) else ())
    if path.suffix.lower() not in LIST_SUFFIXES:
        raise _unsuited(path, "classify")
    return tables.class_numbers(tables.listed_labels(path, photos, count), names, path)


def _objects(path: Path, task: StoredTask, photos: Sequence[Path]) -> Labels:
    from tvm_vx.verification.labels.objects import ObjectLabels

    decoder, count = task.decoder, class_count(task.decoder)
    assert isinstance(decoder, Boxes | Landmarks)
    values = decoder.values if isinstance(decoder, Landmarks) else decoder.levels[0].extras
    classes = range(getattr(decoder, "first_class", 0), count) if count else None
    if path.is_dir():
        size = values.columns * (values.rows if isinstance(decoder, Landmarks) else 1) if values else 0
        read = annotations.yolo_reader(path, photos, classes, size // decoder.points.depth if decoder.points else 0)
    else:
        read = annotations.coco_reader(path, photos, task.names, classes)
    return ObjectLabels(read, task.name, isinstance(decoder, Boxes))


def label_files(given: object) -> list[object]:
    return [*visible_files(Path(given))] if isinstance(given, str | Path) and Path(given).is_dir() else [given]


def read_labels(given: PathLike | Array, package: Package, batch: Batch) -> Array | Labels:
    """An array holds each sample's class."""
    if isinstance(given, np.ndarray):
        return _numbers([given], batch.count)
    path, task = Path(given), package.manifest.task
    photos, suffix = batch.paths if isinstance(batch, Photos) else (), path.suffix.lower()
    if suffix in _ARRAYS:
        return _numbers([*read_arrays(path).values()], batch.count)
    if task is None and suffix == ".json":
        raise InputError(
            f"'{path}' labels objects, and this package has no task. Compile the model again, with --task."
        )
    if task is None or task.name == "classify":
        return _classes(path, package, photos, batch.count)
    if task.name == "text" and suffix in LIST_SUFFIXES:
        if not task.names:
            raise InputError("The package does not know the model's characters. Compile it with --names.")
        return tables.TextLabels(tables.listed_labels(path, photos, batch.count))
    if task.name == "text" or not (path.is_dir() or (suffix == ".json" and task.name != "mask")):
        raise _unsuited(path, task.name)
    if not photos:
        raise InputError(f"The labels '{path}' are in photos' pixels. Give those photos with -i.")
    return (
        MaskLabels(path, photos, class_count(task.decoder) == 2)
        if task.name == "mask"
        else _objects(path, task, photos)
    )
