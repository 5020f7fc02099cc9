"""Photos as samples: one file, a folder, or a text file that lists them. Each is decoded when its turn comes."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tvm_vx.destinations import is_sealed
from tvm_vx.errors import InputError, first_line
from tvm_vx.formats import Array
from tvm_vx.package.cameras import Frame
from tvm_vx.package.fitting import Placement, padding
from tvm_vx.package.ports import Port
from tvm_vx.package.preprocessing import Preprocessing
from tvm_vx.runtime.inputs.lists import LIST_SUFFIXES, PHOTO_SUFFIXES, rows_of
from tvm_vx.runtime.inputs.samples import Batch, Sample, array_files, batch_of, visible_files
from tvm_vx.runtime.inputs.sounds import sound_paths

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)


def _is_a_photo(path: Path) -> bool:
    return path.suffix.lower() in PHOTO_SUFFIXES


def _in_folder(folder: Path) -> tuple[list[Path], int]:
    """Its photos, without those that `verify --draw` put in a folder inside it, and how many other files it has."""
    files = visible_files(folder)
    photos = [path for path in files if _is_a_photo(path)]
    found = [path for path in photos if path.parent == folder or not (path.is_file() and is_sealed(path))]
    return found, len(files) - len(found)


def _listed(path: Path) -> list[Path]:
    """Rows before the first photo are a header."""
    found, rows = list[Path](), rows_of(path, "list of photos")
    for row in rows:
        # The vendor's lists have a class number after each path.
        name = row.cells[row.photo] if row.photo is not None else re.sub(r"\s+\d+$", "", row.cells[0])
        paths = (path.parent / each.replace("\\", "/") for each in (row.line, name))
        if photo := next(filter(os.path.isfile, paths), None):
            found.append(photo)
        elif found or row.photo is not None or row is rows[-1]:
            raise InputError(
                f"Line {row.number} of '{path}' names '{name}', which is no file. Paths start at the list's folder."
            )
    if not found:
        raise InputError(f"The list '{path}' is empty. Write one photo's path on each line.")
    return found


def _holds_more_arrays(folder: Path, photos: int, *model: Any) -> bool:
    """A few pictures among arrays are previews, and a few arrays among photos are labels or results."""
    files = array_files(folder)
    try:
        return bool(files) and len(files) * batch_of(files[0], *model).count >= photos
    except InputError:
        return False


def photo_paths(data: object, *model: Any) -> list[Path] | None:
    """None if `data` is arrays. `model` is what a `Batch` takes after its data."""
    if isinstance(data, (list, tuple)) and data and all(isinstance(each, (str, Path)) for each in data):
        return [*map(Path, data)] if all(_is_a_photo(Path(each)) for each in data) else None
    if not isinstance(data, (str, Path)):
        return None
    if not (path := Path(data)).is_dir():
        return [path] if _is_a_photo(path) else _listed(path) if path.suffix.lower() in LIST_SUFFIXES else None
    found, others = _in_folder(path)
    if not found or _holds_more_arrays(path, len(found), *model):
        return None
    if others:
        log.info("Skipped %d file(s) in '%s' that are not photos.", others, path)
    return found


def files_in(data: object) -> list[Path]:
    """Every file that samples given as `data` may be read from."""
    parts = data if isinstance(data, (list, tuple)) else [data]
    found = []
    for path in (Path(each) for each in parts if isinstance(each, (str, Path))):
        if path.is_dir():
            found += [*_in_folder(path)[0], *array_files(path), *sound_paths(path)]
        else:
            found += [path, *(_listed(path) if path.suffix.lower() in LIST_SUFFIXES else ())]
    return found


def picture_of(given: Any) -> Image | Frame:
    """From a photo's path, a Pillow image, a `Frame`, or an array of RGB or grey pixels."""
    if isinstance(given, (str, os.PathLike)):
        return read_photo(Path(given))
    if isinstance(given, np.ndarray) and given.dtype == np.uint8 and given.ndim > 1 and given.shape[2:] in ((), (3,)):
        return Frame(given, "rgb" if given.ndim == 3 else "gray", given.shape[1], given.shape[0])
    if not isinstance(given, Frame) and not hasattr(given, "getexif"):
        raise InputError("A picture is a photo's path, a Pillow image, a Frame, or uint8 pixels of [height, width, 3].")
    try:
        return given if isinstance(given, Frame) else as_it_looks(given)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the image: {first_line(error)}") from error


def _in_8_bits(photo: Image, file_format: str | None) -> Image:
    """Pillow would cut deeper pixels off at 255."""
    from PIL import Image

    if photo.mode == "F" or (photo.mode == "I" and file_format != "PPM"):
        kind = "floating-point numbers" if photo.mode == "F" else "signed or 32-bit integers"
        raise ValueError(f"its pixels are {kind}, which do not say what white is; only 8 and 16 bits are read")
    if not photo.mode.startswith("I"):
        return photo
    pixels = np.asarray(photo)
    if 0 < pixels.max() < 1 << 12:
        raise ValueError("it has 16 bits and uses at most 12, so it would be black; scale its pixels to 16 bits or 8")
    return Image.fromarray((pixels >> 8).astype(np.uint8))


def as_it_looks(opened: Image) -> Image:
    """Upright, in RGB, and on white where it is transparent."""
    from PIL import Image, ImageOps

    photo = _in_8_bits(ImageOps.exif_transpose(opened), opened.format)
    if photo.mode in ("RGBA", "LA", "PA") or "transparency" in photo.info:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo.convert("RGB")


def read_photo(path: Path) -> Image:
    try:
        from PIL import Image
    except ImportError as error:
        raise InputError("Reading photos needs Pillow. Run: pip install pillow") from error
    try:
        with Image.open(path) as opened:
            return as_it_looks(opened)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read the photo '{path}': {cause.rstrip('.')}. Replace or remove it.") from error


def _smoothed(photo: Image, placed: Placement, pad_value: int) -> Array:
    """The canvas in RGB. Every pixel counts, however much the photo shrinks."""
    from PIL import Image

    canvas, (across, down) = padding(placed, pad_value), (span.covered() for span in placed)
    (left, right), (top, bottom) = (span.inside for span in placed)
    (x0, x1), (y0, y1) = (
        (np.clip(span.to_picture(np.array([part.start, part.stop])), *span.inside) - span.inside[0]).tolist()
        for span, part in zip(placed, (across, down))
    )
    if (seen := canvas[down, across]).size:
        # An axis at a time, because Pillow's releases choose their order differently, and so round differently.
        (height, width, _), part = seen.shape, photo.crop((left, top, right, bottom))
        narrow = part.resize((width, part.height), Image.Resampling.BILINEAR, (x0, 0, x1, part.height))
        seen[:] = narrow.resize((width, height), Image.Resampling.BILINEAR, (0, y0, width, y1))
    return canvas


def fitted(
    picture: Image | Frame, photos: Preprocessing, region: Sequence[float] | None = None
) -> tuple[Array, Placement]:
    """What the compiled code takes, and where the picture lies in that."""
    placed = photos.placement(picture.size, region)
    if isinstance(picture, Frame):
        return photos.for_frame(picture, placed), placed
    return photos.for_package(_smoothed(picture, placed, photos.pad_value)), placed


class Photos(Batch):
    def __init__(
        self,
        paths: Sequence[Path],
        preprocessing: Preprocessing,
        ports: Sequence[Port],
        optional: Collection[str] = (),
        stacked: bool = True,
    ) -> None:
        self.paths, self.preprocessing, self.count, self.stacked = paths, preprocessing, len(paths), stacked
        self.region: Sequence[float] | None = None
        """The part of each photo that is used."""
        self.placements: dict[int, Placement] = {}
        """Of each photo that has been read, on the canvas."""
        others = [port for port in ports if port.name not in (*optional, preprocessing.port.name)]
        self._zeros = {port.name: port.start() for port in others}
        if others:
            listed = ", ".join(f"'{port.name}'" for port in others)
            log.warning(
                "Photos leave %s without data, so zeros are used. --state or --freeze gives them values.", listed
            )

    def name_of(self, at: int) -> str:
        return f"The photo '{self.paths[at]}'"

    def picture(self, at: int) -> Image | Frame:
        return read_photo(self.paths[at])

    def sample(self, at: int) -> Sample:
        image, self.placements[at] = fitted(self.picture(at), self.preprocessing, self.region)
        return {**self._zeros, self.preprocessing.port.name: image}

    def __iter__(self) -> Iterator[Sample]:
        return map(self.sample, range(self.count))
