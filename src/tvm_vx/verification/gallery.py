"""The pictures of `verify --draw`, and the worst of them for its HTML page."""

import base64
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from tvm_vx.destinations import Destinations
from tvm_vx.errors import InputError
from tvm_vx.files import PathLike
from tvm_vx.formats import Array
from tvm_vx.package.preprocessing import Preprocessing
from tvm_vx.runtime.inputs.photos import Photos, read_photo
from tvm_vx.runtime.inputs.samples import Batch, Sample
from tvm_vx.tasks.detect.detections import DetectionCount
from tvm_vx.tasks.detect.heads import Found
from tvm_vx.verification import drawing

_WORST = 8


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    rank: tuple[float, float]
    """The larger, the worse."""
    base64_jpeg: str


def _file_names(names: Sequence[str]) -> Iterator[str]:
    used = set[str]()
    for stem in (Path(name).stem for name in names):
        numbered = (f"{stem} ({repeat})" for repeat in itertools.count(2))
        free = next(each for each in itertools.chain([stem], numbered) if each.lower() not in used)
        used.add(free.lower())
        yield f"{free}.jpg"


class Gallery:
    def __init__(self, batch: Batch, preprocessing: Preprocessing, folder: PathLike | None, to: Destinations) -> None:
        self._paths = batch.paths if isinstance(batch, Photos) else None
        self._preprocessing, self._destinations = preprocessing, to
        self._names = [path.name for path in self._paths or ()] or [f"sample_{at}" for at in range(batch.count)]
        self.worst: list[Picture] = []
        if folder is not None and os.path.realpath(folder) in {os.path.realpath(x.parent) for x in self._paths or ()}:
            raise InputError(
                f"--draw '{folder}' holds the photos themselves, which would be lost. Name another folder."
            )
        self._files = [] if folder is None else [Path(folder, name) for name in _file_names(self._names)]
        for path in self._files:
            to.claim(path)

    def _picture(self, at: int, sample: Sample, found: Sequence[Found], masks: Sequence[Array]) -> Image.Image:
        preprocessing = self._preprocessing
        if self._paths and not masks:
            photo = read_photo(self._paths[at])
            placed = preprocessing.placement(*photo.size)
        else:
            photo = Image.fromarray(preprocessing.pixels(preprocessing.for_source(sample[preprocessing.port.name])))
            placed = (0, 0, *photo.size)
        return (
            drawing.with_boxes(photo, found, placed) if found else drawing.with_masks(photo, masks) if masks else photo
        )

    def add(self, at: int, sample: Sample, firsts: Sequence[Array], found: Sequence[Found], sqnr_db: float) -> None:
        """`firsts` is the first output, and `found` any detections, of the source and of the package."""
        name = self._names[at]
        masks = [] if found else [planes for each in firsts if (planes := drawing.class_planes(each)) is not None]
        if found:
            count = DetectionCount.of("", [(found[0], found[1])])
            rank, caption = (count.lost + count.invented, count.score_drift), str(count)
        else:
            rank, caption = (0, -sqnr_db), f"{sqnr_db:.1f} dB"
        is_bad = len(self.worst) < _WORST or rank > self.worst[-1].rank
        if not is_bad and not self._files:
            return
        picture = self._picture(at, sample, found, masks)
        if self._files:
            self._destinations.write({self._files[at]: drawing.jpeg(picture)})
        if is_bad:
            shown = Picture(name, caption, rank, base64.b64encode(drawing.jpeg(picture, small=True)).decode())
            self.worst = sorted([*self.worst, shown], key=lambda each: each.rank, reverse=True)[:_WORST]
