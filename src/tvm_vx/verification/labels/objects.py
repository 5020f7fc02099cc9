"""The mean average precision (mAP) of boxes, masks and key points, by COCO's own tools."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tvm_vx.errors import InputError, first_line
from tvm_vx.package.decoders.results import Object, Thresholds
from tvm_vx.tasks.detect.objects import SPREADS
from tvm_vx.verification.labels.annotations import Annotation, Reader
from tvm_vx.verification.labels.scores import LabelledScore, Labels

Entry = dict[str, Any]
# COCO's name for each way to compare, the key that it reads, and ours.
_KINDS = (("bbox", "bbox", "mAP"), ("segm", "segmentation", "mask mAP"), ("keypoints", "keypoints", "OKS mAP"))


def _truth(label: Annotation, at: int) -> Entry:
    entry = msgspec.structs.asdict(label) | {"image_id": at, "bbox": list(label.bbox)}
    entry["area"] = label.bbox[2] * label.bbox[3] if label.area is None else label.area
    entry["num_keypoints"] = int(np.count_nonzero((label.keypoints or [])[2::3]))
    return entry


def _detection(found: Object, at: int) -> Entry:
    """With the numbers that `run --json` prints."""
    printed = replace(found, mask=None).to_json()
    left, top, right, bottom = printed["box"]
    entry = {"image_id": at, "category_id": found.class_id, "score": printed["score"]}
    entry["bbox"] = [left, top, right - left, bottom - top]
    if found.mask is not None:
        entry["segmentation"] = coco_masks.encode(np.asfortranarray(found.mask.whole, np.uint8))
    if found.keypoints is not None:
        entry["keypoints"] = np.ravel(printed["keypoints"]).tolist()
    return entry


class ObjectLabels(Labels):
    thresholds = Thresholds(0.001)

    def __init__(self, read: Reader, task: str, has_boxes: bool) -> None:
        self._read, self._images, self._truths = read, list[Entry](), list[Entry]()
        self._sides: list[list[Entry]] = [[], []]
        self._compared = {"bbox": has_boxes, "segm": task == "segment", "keypoints": task == "pose"}

    def add(self, at: int, size: tuple[int, int], sides: Sequence[Sequence[Object]]) -> None:
        self._images.append({"id": at, "width": size[0], "height": size[1]})
        self._truths += [_truth(label, at) for label in self._read(at, size)]
        for kept, objects in zip(self._sides, sides):
            kept += [_detection(each, at) for each in objects]

    def _precisions(self, kind: str, detections: list[Entry]) -> list[float]:
        """Over the overlaps from 0.5 to 0.95, and at 0.5."""
        if not detections:
            return [0.0, 0.0]
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": self._images,
            "categories": [{"id": each} for each in {label["category_id"] for label in self._truths}],
            "annotations": [label | {"id": number} for number, label in enumerate(self._truths, 1)],
        }
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes([dict(each) for each in detections]), kind)
        if kind == "keypoints" and (count := len(detections[0]["keypoints"]) // 3) != len(SPREADS):
            evaluation.params.kpt_oks_sigmas = np.full(count, SPREADS.mean())
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        return [float(each) for each in evaluation.stats[:2]]

    def scores(self) -> list[LabelledScore]:
        found: list[LabelledScore] = []
        for kind, key, name in _KINDS:
            if self._compared[kind] and self._truths and all(label[key] for label in self._truths):
                try:
                    with contextlib.redirect_stdout(io.StringIO()):
                        source, package = (self._precisions(kind, side) for side in self._sides)
                except Exception as error:  # COCO's tools raise this very class for a bad outline.
                    raise InputError(
                        f"The labels' {key} do not suit the model: {first_line(error)}. Check them."
                    ) from error
                found += map(LabelledScore, (f"{name}50-95", f"{name}50"), source, package)
        if not found:
            raise InputError(
                "--labels has nothing for these photos that the model gives. Check that they belong together."
            )
        return found
