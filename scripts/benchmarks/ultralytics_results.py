"""Our objects beside those of Ultralytics' own `predict`, on the same file. Install `ultralytics` first.

    python -m scripts.benchmarks.ultralytics_results yolov8n.onnx yolov8n-pose.tflite --photos photos/test

Each photo is tried as it is, and as a camera stores it when it is held on its side. The package is for the CPU, so only
the steps before and after the model differ. Ours gets the photo's file, and then its pixels as a frame, which is
resized as OpenCV does.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import tvm_vx
from scripts.common.reporting import print_header, print_row
from tvm_vx.package.decoders.boxes import overlaps
from tvm_vx.runtime.inputs.photos import read_photo

_CONFIDENT, _SAME_BOX, _VISIBLE = 0.4, 0.5, 0.5
_ORIENTATION, _ON_ITS_SIDE = 0x112, 6


def _with_turned(photos: Sequence[Path], folder: Path) -> Iterator[Path]:
    for path in photos:
        (exif := Image.Exif())[_ORIENTATION] = _ON_ITS_SIDE
        read_photo(path).rotate(90, expand=True).save(turned := folder / path.name, exif=exif, quality=95)
        yield from (path, turned)


def _compared(theirs: Any, ours: Sequence[tvm_vx.Object]) -> Iterator[list[float]]:
    """For each of their confident objects: whether we have it, and how near its box, mask and key points are."""
    for at in np.flatnonzero(theirs.boxes.conf > _CONFIDENT):
        box, label = theirs.boxes.xyxy[at], theirs.names[int(theirs.boxes.cls[at])]
        shares = [overlaps(box, np.array(each.box)) * (each.label == label) for each in ours]
        row = [float(max(shares, default=0) >= _SAME_BOX), np.nan, np.nan, np.nan]
        if row[0]:
            same, row[1] = ours[int(np.argmax(shares))], max(shares)
            if same.mask:
                wanted = theirs.masks.data[at] > 0
                row[2] = (wanted & same.mask.whole).sum() / (wanted | same.mask.whole).sum()
            if same.keypoints is not None:
                points = theirs.keypoints.data[at]
                row[3] = np.median(np.hypot(*(points - same.keypoints)[points[:, 2] > _VISIBLE, :2].T))
        yield row


def main() -> None:
    from ultralytics import YOLO

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--photos", type=Path, required=True)
    arguments = parser.parse_args()
    print_header(["Model", "Given", "Their objects", "Found", "Box IoU", "Mask IoU", "Key points off by, px"])
    with tempfile.TemporaryDirectory() as folder:
        photos = [*_with_turned(sorted(arguments.photos.glob("*.jpg")), Path(folder))]
        for model in arguments.models:
            with tvm_vx.Runner(package := tvm_vx.compile(model, "llvm")) as runner:
                assert package.manifest.task is not None
                reference = YOLO(model, package.manifest.task.name)
                theirs = [reference.predict(path, verbose=False, retina_masks=True)[0].numpy() for path in photos]
                for given, pictures in (("photos", photos), ("frames", (np.asarray(read_photo(x)) for x in photos))):
                    rows = np.array(
                        [row for pair in zip(theirs, map(runner.find, pictures)) for row in _compared(*pair)]
                    )
                    means = [f"{np.nanmean(each):.3f}" if np.isfinite(each).any() else "" for each in rows.T[1:]]
                    print_row(model.stem, given, len(rows), int(rows[:, 0].sum()), *means)


if __name__ == "__main__":
    main()
