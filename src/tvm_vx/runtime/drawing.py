"""Objects drawn on their pictures, and the folder that `--draw` fills."""

from __future__ import annotations

import colorsys
import io
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from tvm_vx.destinations import SEAL, Destinations, sealed
from tvm_vx.errors import InputError
from tvm_vx.files import PathLike
from tvm_vx.package import cameras
from tvm_vx.package.decoders.landmarks import SEEN
from tvm_vx.package.decoders.results import Object
from tvm_vx.runtime.inputs.photos import Photos
from tvm_vx.runtime.inputs.samples import Batch

_THUMBNAIL = (720, 480)
_MOST_CAPTIONS = 5
_GOLDEN_RATIO = 0.618
# The limbs between COCO's 17 key points of a person, as chains.
_PERSON, _LIMBS = 17, ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))


def _colour(class_id: int) -> tuple[int, ...]:
    return tuple(round(255 * each) for each in colorsys.hsv_to_rgb((0.6 + class_id * _GOLDEN_RATIO) % 1, 0.9, 0.8))


def line_width(picture: Image.Image) -> int:
    return max(round(max(picture.size) / 400), 1)


def _draw_details(picture: Image.Image, found: Object, colour: tuple[int, ...]) -> None:
    """Its mask and its key points."""
    pen, thick = ImageDraw.Draw(picture), line_width(picture)
    if found.mask is not None and found.mask.pixels.size:
        shade = Image.fromarray(found.mask.pixels.astype(np.uint8) * 128)
        picture.paste(colour, (found.mask.left, found.mask.top), shade)
    if (points := found.keypoints) is None:
        return
    for pair in (pair for chain in _LIMBS for pair in zip(chain, chain[1:])) if len(points) == _PERSON else ():
        if points[list(pair), 2].min() >= SEEN:
            pen.line(points[list(pair), :2].ravel().tolist(), colour, thick)
    radius = thick * (2 if len(points) < 50 else 0.5)
    for x, y, _ in points[points[:, 2] >= SEEN]:
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), "white", colour)


def with_objects(picture: Image.Image, objects: Sequence[Object]) -> Image.Image:
    """Those without a box are listed in a corner."""
    drawn, thick = picture.copy(), line_width(picture)
    pen, size = ImageDraw.Draw(drawn), max(8 * thick, 12)
    for at, found in reversed([*enumerate(objects)]):
        colour, text = _colour(found.class_id), f"{' '.join(found.label.split())} {found.score:.2f}"
        _draw_details(drawn, found, colour)
        if found.box:
            pen.rectangle(found.box, outline=colour, width=thick)
        elif at >= _MOST_CAPTIONS:
            continue
        left, top = (found.box[0], max(found.box[1] - size - 4, 0)) if found.box else (0, at * (size + 4))
        width = pen.textlength(text, font_size=size) + 4
        left = max(min(left, drawn.width - width), 0)
        pen.rectangle((left, top, left + width, top + size + 4), colour)
        pen.text((left + 2, top), text, "white", font_size=size)
    return drawn


def as_image(picture: Image.Image | cameras.Frame) -> Image.Image:
    if isinstance(picture, cameras.Frame):
        return Image.fromarray(cameras.from_frame(picture.camera, picture.packed))
    return picture


def jpeg(picture: Image.Image, small: bool = False) -> bytes:
    picture, stream = picture.copy(), io.BytesIO()
    if small:
        picture.thumbnail(_THUMBNAIL)
    picture.save(stream, "JPEG", quality=88, comment=SEAL)
    return sealed(stream.getvalue())


def names_of(batch: Batch) -> list[str]:
    if isinstance(batch, Photos):
        return [path.name for path in batch.paths]
    return [f"sample_{at}" for at in range(batch.count)]


def _file_names(names: Sequence[str]) -> Iterator[str]:
    used, repeats = set[str](), dict[str, Iterator[int]]()
    for stem in (Path(name).stem for name in names):
        numbered = (f"{stem} ({repeat})" for repeat in repeats.setdefault(stem, itertools.count(2)))
        free = next(each for each in itertools.chain([stem], numbered) if each.lower() not in used)
        used.add(free.lower())
        yield f"{free}.jpg"


def claimed_files(folder: PathLike, batch: Batch, destinations: Destinations) -> list[Path]:
    """One for each sample."""
    paths = batch.paths if isinstance(batch, Photos) else ()
    if os.path.realpath(folder) in {os.path.realpath(path.parent) for path in paths}:
        raise InputError(f"--draw '{folder}' holds the photos themselves, which would be lost. Name another folder.")
    files = [Path(folder, name) for name in _file_names(names_of(batch))]
    for path in files:
        destinations.claim(path)
    return files
