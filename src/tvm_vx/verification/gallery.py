"""The pictures of `verify --draw`, and the worst of them for its HTML page."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from tvm_vx.destinations import Destinations
from tvm_vx.files import PathLike
from tvm_vx.package.archive import Package
from tvm_vx.package.decoders.boxes import Found
from tvm_vx.package.decoders.results import Thresholds
from tvm_vx.package.fitting import Placement, placement
from tvm_vx.runtime.drawing import as_image, claimed_files, jpeg, names_of, with_objects
from tvm_vx.runtime.finding import objects_at, placement_of
from tvm_vx.runtime.inputs.photos import Photos
from tvm_vx.runtime.inputs.samples import Batch, Sample
from tvm_vx.tasks.detect.detections import DetectionCount
from tvm_vx.verification import drawing

_WORST = 8


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    rank: tuple[float, float]
    """The larger, the worse."""
    base64_jpeg: str


class Gallery:
    def __init__(self, batch: Batch, package: Package, folder: PathLike | None, to: Destinations) -> None:
        self._batch, self._package, self._destinations = batch, package, to
        self._preprocessing, self._names = package.preprocessing, names_of(batch)
        self._files = [] if folder is None else claimed_files(folder, batch, to)
        self.worst: list[Picture] = []

    def _as_the_model_sees(self, sample: Sample) -> Image.Image:
        photos = self._preprocessing
        return Image.fromarray(photos.pixels(photos.for_source(sample[photos.port.name])))

    def _photo(self, at: int, sample: Sample) -> tuple[Image.Image, Placement]:
        """With its place in the model's pixels."""
        photos, batch = self._preprocessing, self._batch
        if isinstance(batch, Photos):
            return as_image(batch.picture(at)), placement_of(self._package, batch, at)
        return self._as_the_model_sees(sample), placement("stretch", photos.size, photos.size)

    def _picture(self, at: int, sample: Sample, sides: Sequence[Sample], found: Sequence[Found]) -> Image.Image:
        package, (photo, placed) = self._package, self._photo(at, sample)
        task, first = package.manifest.task, package.outputs[0]
        if task and not (found and task.name == "detect"):
            return drawing.side_by_side(
                *(with_objects(photo, objects_at(package, x, placed, Thresholds())) for x in sides)
            )
        if found:
            return drawing.with_boxes(photo, found, placed, task.names if task else ())
        planes = (drawing.class_planes(first.real(each[first.name]), self._preprocessing.size) for each in sides)
        masks = [each for each in planes if each is not None]
        return drawing.with_masks(self._as_the_model_sees(sample), masks) if masks else photo

    def add(self, at: int, sample: Sample, sides: Sequence[Sample], found: Sequence[Found], sqnr_db: float) -> None:
        """`sides` are the outputs, and `found` any detections, of the source and of the package."""
        if found:
            count = DetectionCount.of("", [(found[0], found[1])])
            rank, caption = (count.lost + count.invented, count.score_drift), str(count)
        else:
            rank, caption = (0, -sqnr_db), f"{sqnr_db:.1f} dB"
        is_bad = len(self.worst) < _WORST or rank > self.worst[-1].rank
        if not is_bad and not self._files:
            return
        picture = self._picture(at, sample, sides, found)
        if self._files:
            self._destinations.write({self._files[at]: jpeg(picture)})
        if is_bad:
            shown = Picture(self._names[at], caption, rank, base64.b64encode(jpeg(picture, small=True)).decode())
            self.worst = sorted([*self.worst, shown], key=lambda each: each.rank, reverse=True)[:_WORST]
