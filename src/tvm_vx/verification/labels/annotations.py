"""Objects' labels, from COCO's JSON or from YOLO's text files."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tvm_vx.errors import InputError, first_line
from tvm_vx.files import read_text
from tvm_vx.formats import Array
from tvm_vx.runtime.inputs.samples import visible_files
from tvm_vx.verification.labels.scores import by_photo, for_every_photo, plain

log = logging.getLogger(__name__)

# Exporters leave shares slightly outside the photo.
_LARGEST_SHARE = 1.5


class Annotation(msgspec.Struct):
    """As COCO has it."""

    category_id: int
    bbox: tuple[float, float, float, float]
    image_id: int | str = 0
    area: float | None = None
    iscrowd: int | bool = 0
    segmentation: list[list[float]] | dict[str, Any] | None = None
    keypoints: list[float] | None = None


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _Category(msgspec.Struct):
    id: int
    name: str = ""


class _Coco(msgspec.Struct):
    images: list[_Image]
    annotations: list[Annotation]
    categories: list[_Category]


Reader = Callable[[int, tuple[int, int]], list[Annotation]]
"""From a photo's number and size to its objects, with the model's class numbers."""


def _classes(
    categories: Sequence[_Category], names: Sequence[str], classes: range | None, path: Path
) -> dict[int, int]:
    """For each category that the model knows, its class."""
    known = {plain(name): at for at, name in enumerate(names)}
    by_name = {each.id: known[plain(each.name)] for each in categories if plain(each.name) in known}
    in_order = dict(zip(sorted(each.id for each in categories), classes or ()))
    if classes and len(categories) == len(classes) and by_name.items() <= in_order.items():
        return in_order
    if not by_name:
        raise InputError(
            f"The {len(categories)} categories of '{path}' cannot be matched to the model's classes. Compile with "
            "--names, spelled as they are there."
        )
    if left := [each.name for each in categories if each.id not in by_name]:
        log.info(
            "The model has no class for %d of the categories, such as '%s'. They do not count.", len(left), left[0]
        )
    return by_name


def coco_reader(path: Path, photos: Sequence[Path], names: Sequence[str], classes: range | None) -> Reader:
    try:
        whole = msgspec.json.decode(read_text(path, "file of labels"), type=_Coco, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"'{path}' is not COCO's JSON: {first_line(error)}. It needs images, annotations and categories."
        ) from error
    images = for_every_photo(photos, ((image.file_name, image) for image in whole.images), path)
    numbers, found = _classes(whole.categories, names, classes, path), defaultdict(list)
    for each in whole.annotations:
        if each.category_id in numbers:
            found[each.image_id].append(msgspec.structs.replace(each, category_id=numbers[each.category_id]))

    def read(at: int, size: tuple[int, int]) -> list[Annotation]:
        if (image := images[at]).width and (image.width, image.height) != size:
            raise InputError(
                f"'{path}' labels a photo of {image.width}x{image.height}, and '{photos[at]}' is {size[0]}x{size[1]} "
                "when it is upright. Give the photos as they were labelled."
            )
        return found[image.id]

    return read


def _yolo_rows(path: Path, classes: range | None) -> list[Array]:
    rows: list[Array] = []
    for number, line in enumerate(read_text(path, "file of labels").splitlines(), 1):
        cells = re.findall(r'[^\s,;"]+', line.partition("#")[0])
        if not cells or not (rows or any(cell[0].isdigit() for cell in cells)):
            continue  # Nothing, or a header.
        try:
            row = np.array(cells, float)
        except ValueError:
            row = np.zeros(0)
        if len(row) < 5 or not np.isfinite(row).all() or row[0] % 1 or np.abs(row[1:5]).max() > _LARGEST_SHARE:
            raise InputError(
                f"Line {number} of '{path}' is no YOLO label. Write a class's number, and then the box's centre and "
                "size from 0 to 1."
            )
        if row[0] < 0 or (classes and row[0] >= len(classes)):
            raise InputError(f"Line {number} of '{path}' has the class {row[0]:g}, which the model lacks. Check both.")
        rows.append(row)
    return rows


def _yolo_object(row: Array, size: tuple[int, int], points: int, first_class: int) -> Annotation:
    """After the class come a box and any key points, or else the corners of an outline."""
    class_id, values = int(row[0]) + first_class, row[1:]
    has_points = points and len(values) - 4 in (2 * points, 3 * points)
    if len(values) > 5 and len(values) % 2 == 0 and not has_points:
        x, y = (corners := values.reshape(-1, 2) * size).T
        area = abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
        box = x.min(), y.min(), np.ptp(x), np.ptp(y)
        return Annotation(class_id, box, area=area, segmentation=[corners.ravel().tolist()])
    (x, y), (width, height) = values[:4].reshape(2, 2) * size
    found = Annotation(class_id, (x - width / 2, y - height / 2, width, height))
    if has_points:
        rows = values[4:].reshape(points, -1)
        found.keypoints = (
            np.column_stack([rows[:, :2] * size, rows[:, 2:] if rows.shape[1] > 2 else rows.any(1)]).ravel().tolist()
        )
    return found


def yolo_reader(folder: Path, photos: Sequence[Path], classes: range | None, points: int) -> Reader:
    """A photo with no file has no objects. `points` is the number of the model's key points."""
    files = [(path, path) for path in visible_files(folder) if path.suffix.lower() == ".txt"]
    if not any(paths := by_photo(photos, files, folder)):
        raise InputError(
            f"'{folder}' has no YOLO labels for these photos. Each needs a .txt file of its name, such as "
            f"'{photos[0].stem}.txt'."
        )
    rows, first = [_yolo_rows(path, classes) if path else [] for path in paths], classes.start if classes else 0
    return lambda at, size: [_yolo_object(row, size, points, first) for row in rows[at]]
