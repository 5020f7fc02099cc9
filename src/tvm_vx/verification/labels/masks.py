"""A class for each pixel, from a folder with an image for each photo."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from tvm_vx.errors import InputError, first_line
from tvm_vx.formats import Array
from tvm_vx.package.decoders.results import Object
from tvm_vx.runtime.inputs.lists import PHOTO_SUFFIXES
from tvm_vx.runtime.inputs.samples import visible_files
from tvm_vx.verification.labels.scores import LabelledScore, Labels, for_every_photo

_IGNORED = 255


class MaskLabels(Labels):
    def __init__(self, folder: Path, photos: Sequence[Path], has_two_classes: bool) -> None:
        images = [(path, path) for path in visible_files(folder) if path.suffix.lower() in PHOTO_SUFFIXES]
        self._paths, self._has_two_classes = for_every_photo(photos, images, folder), has_two_classes
        self._shared, self._either = ([Counter[int](), Counter[int]()] for _ in range(2))

    def _classes(self, path: Path, size: tuple[int, int]) -> Array:
        try:
            with Image.open(path) as image:
                pixels = np.asarray(image.convert("L") if self._has_two_classes and image.mode != "P" else image)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(f"Cannot read the mask '{path}': {first_line(error)}. Replace it.") from error
        if pixels.shape != size[::-1]:
            raise InputError(
                f"The mask '{path}' is {list(pixels.shape)}, and its photo has {size[1]} rows of {size[0]}. Give one "
                "class number for each pixel, in grey or with a palette."
            )
        return np.asarray(pixels > pixels.max() / 2 if self._has_two_classes else pixels, int)

    def add(self, at: int, size: tuple[int, int], sides: Sequence[Sequence[Object]]) -> None:
        truth = self._classes(self._paths[at], size)
        for objects, shared, either in zip(sides, self._shared, self._either):
            masks = {each.class_id: each.mask.whole & (truth != _IGNORED) for each in objects if each.mask}
            for class_id in {*masks, *np.unique(truth).tolist()} - {0, _IGNORED}:
                wanted, got = truth == class_id, masks.get(class_id, False)
                shared[class_id] += int((wanted & got).sum())
                either[class_id] += int((wanted | got).sum())

    def scores(self) -> list[LabelledScore]:
        """The mean over the classes other than the background."""
        source, package = (
            float(np.mean([shared[class_id] / count for class_id, count in either.items() if count] or 1))
            for shared, either in zip(self._shared, self._either)
        )
        return [LabelledScore("mask IoU", source, package)]
