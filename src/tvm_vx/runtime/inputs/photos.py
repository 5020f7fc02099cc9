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
from tvm_vx.files import read_text
from tvm_vx.formats import Array
from tvm_vx.package.ports import Port
from tvm_vx.package.preprocessing import Preprocessing
from tvm_vx.runtime.inputs.samples import Batch, Sample, array_files, batch_of, visible_files

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

_SUFFIXES = (
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpe",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
)
_LIST_SUFFIXES = (".txt", ".lst", ".list")
# The vendor's lists may have a class number after each path.
_LISTED = re.compile(r'"?(.*?)"?(?:[\s,]+\d+)?')


def _is_a_photo(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _in_folder(folder: Path) -> tuple[list[Path], int]:
    """Its photos, without those that `verify --draw` put in a folder inside it, and how many other files it has."""
    files = visible_files(folder)
    photos = [path for path in files if _is_a_photo(path)]
    found = [path for path in photos if path.parent == folder or not (path.is_file() and is_sealed(path))]
    return found, len(files) - len(found)


def _listed(path: Path) -> list[Path]:
    found = []
    for number, line in enumerate(map(str.strip, read_text(path, "list of photos").splitlines()), 1):
        if line and not line.startswith("#") and (match := _LISTED.fullmatch(line)):
            found.append(path.parent / match[1].replace("\\", "/"))
            if "\0" in line or not os.path.isfile(found[-1]):
                raise InputError(
                    f"Line {number} of '{path}' names '{match[1]}', which is no file. Paths start at the list's folder."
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
        return [path] if _is_a_photo(path) else _listed(path) if path.suffix.lower() in _LIST_SUFFIXES else None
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
            found += [*_in_folder(path)[0], *array_files(path)]
        else:
            found += [path, *(_listed(path) if path.suffix.lower() in _LIST_SUFFIXES else ())]
    return found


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


def read_photo(path: Path) -> Image:
    """Upright, in RGB, and on white where it is transparent."""
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise InputError("Reading photos needs Pillow. Run: pip install pillow") from error
    try:
        with Image.open(path) as opened:
            photo = _in_8_bits(ImageOps.exif_transpose(opened), opened.format)
        if photo.mode in ("RGBA", "LA", "PA") or "transparency" in photo.info:
            photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
        return photo.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read the photo '{path}': {cause.rstrip('.')}. Replace or remove it.") from error


def fitted(photo: Image, preprocessing: Preprocessing) -> Array:
    """Its pixels at the model's size."""
    from PIL import Image

    left, top, *size = preprocessing.placement(*photo.size)
    if preprocessing.fit == "crop":
        ratios = [photo.width / size[0], photo.height / size[1]] * 2
        seen = np.multiply([-left, -top, preprocessing.size[0] - left, preprocessing.size[1] - top], ratios)
        box = tuple(np.minimum(seen, photo.size * 2).tolist())
        return np.asarray(photo.resize(preprocessing.size, Image.Resampling.BILINEAR, box))
    canvas = Image.new("RGB", preprocessing.size, (preprocessing.pad_value,) * 3)
    canvas.paste(photo.resize((size[0], size[1]), Image.Resampling.BILINEAR), (left, top))
    return np.asarray(canvas)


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
        others = [port for port in ports if port.name not in (*optional, preprocessing.port.name)]
        self._zeros = {port.name: port.start() for port in others}
        if others:
            listed = ", ".join(f"'{port.name}'" for port in others)
            log.warning(
                "Photos leave %s without data, so zeros are used. --state or --freeze gives them values.", listed
            )

    def name_of(self, at: int) -> str:
        return f"The photo '{self.paths[at]}'"

    def sample(self, at: int) -> Sample:
        pixels = fitted(read_photo(self.paths[at]), self.preprocessing)
        return {**self._zeros, self.preprocessing.port.name: self.preprocessing.for_package(pixels)}

    def __iter__(self) -> Iterator[Sample]:
        return map(self.sample, range(self.count))
