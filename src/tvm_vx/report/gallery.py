"""The pictures of `verify --draw`, and the worst of them for its HTML page."""

import base64
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from tvm_vx.accuracy.detections import DetectionCount
from tvm_vx.accuracy.detectors import Found
from tvm_vx.errors import InputError
from tvm_vx.files import PathLike, write_bytes
from tvm_vx.formats import Array
from tvm_vx.report import drawing
from tvm_vx.runtime.photos import Photos, read_photo
from tvm_vx.runtime.preprocessing import Preprocessing
from tvm_vx.runtime.samples import Batch, Sample

_WORST = 8


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    rank: tuple[float, float]
    """The larger, the worse."""
    base64_jpeg: str


class Gallery:
    def __init__(self, batch: Batch, preprocessing: Preprocessing, folder: PathLike | None) -> None:
        self._paths = batch.paths if isinstance(batch, Photos) else None
        self._preprocessing, self._folder = preprocessing, None if folder is None else Path(folder)
        self._used: Counter[str] = Counter()
        self.worst: list[Picture] = []
        if folder is not None and os.path.realpath(folder) in {os.path.realpath(x.parent) for x in self._paths or ()}:
            raise InputError(
                f"--draw '{folder}' holds the photos themselves, which would be lost. Name another folder."
            )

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
        name = self._paths[at].name if self._paths else f"sample_{at}"
        masks = [] if found else [planes for each in firsts if (planes := drawing.class_planes(each)) is not None]
        if found:
            count = DetectionCount.of("", [(found[0], found[1])])
            rank, caption = (count.lost + count.invented, count.score_drift), str(count)
        else:
            rank, caption = (0, -sqnr_db), f"{sqnr_db:.1f} dB"
        is_bad = len(self.worst) < _WORST or rank > self.worst[-1].rank
        if not is_bad and self._folder is None:
            return
        picture = self._picture(at, sample, found, masks)
        if self._folder is not None:
            self._used[(stem := Path(name).stem).lower()] += 1
            repeat = self._used[stem.lower()]
            write_bytes(self._folder / f"{stem}{f' ({repeat})' * (repeat > 1)}.jpg", drawing.jpeg(picture))
        if is_bad:
            shown = Picture(name, caption, rank, base64.b64encode(drawing.jpeg(picture, small=True)).decode())
            self.worst = sorted([*self.worst, shown], key=lambda each: each.rank, reverse=True)[:_WORST]
