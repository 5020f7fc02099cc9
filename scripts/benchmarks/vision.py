"""The race on real vision models: estimated board time and accuracy, beside the vendor tool's.

Each model is compiled with default flags, and verified on samples that did not calibrate it. A figure that does not
count under the rules in docs/performance.md is marked with !. Nothing here has run on silicon.
"""

import argparse
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm_vx
from scripts.benchmarks.race import VENDORS_CHIP, Figure, Race, chart, print_gains, print_races
from scripts.common import corpus
from scripts.common.doc_sections import ROOT, section
from scripts.common.reporting import corpus_parser
from tvm_vx.codegen.npu.driver_compiler import DriverCompiler
from tvm_vx.progress import progress
from tvm_vx.runtime.driver import sdk
from tvm_vx.target import find_chip

_VISION = corpus.FOLDER.with_name("vision")
_PHOTOS = _VISION / "photos"
_PHOTO_MODELS: dict[str, dict[str, Any]] = {
    "yolox_nano.onnx": {"channel_order": "bgr", "std": 1, "fit": "letterbox"},
    "yolov8n_320.onnx": {"std": 255, "fit": "letterbox"},
    "face_landmark_ptq.tflite": {"mean": 127.5, "std": 127.5},
}
_CORPUS_MODELS = ("selfie_segmentation", "ppocr_v4_det", "mobilenet_v2_qdq")
# On 8 photos. The corpus records decibels alone, which say little of a detector.
_VENDORS_SCORES = {"yolox_nano": "AP50-95 0.00", "yolov8n_320": "AP50-95 0.16"}


@dataclass(frozen=True)
class Racer:
    name: str
    path: Path
    options: Mapping[str, Any]
    samples: Any


def _racers(more_models: Path) -> list[Racer]:
    found = []
    for file, flags in _PHOTO_MODELS.items():
        path = _VISION / file if (_VISION / file).exists() else more_models / file
        found.append(
            Racer(path.stem, path, {**flags, "calibration": _VISION / "photos/calibration"}, _VISION / "photos/test")
        )
    for entry in corpus.entries(list(_CORPUS_MODELS)):
        options = {**entry.load_options, "calibration": entry.calibration}
        found.append(Racer(entry.name, entry.path, options, entry.samples(None)))
    return found


def _figure(racer: Racer, target: str, driver: DriverCompiler, **options: Any) -> Figure:
    package = tvm_vx.compile(racer.path, target, **racer.options, **options)
    found = tvm_vx.verify(racer.path, package, racer.samples)
    scores = [f"{each.metric} {each.score:.3f}" for each in found.all_scores[:1]]
    return Figure.of(package, driver, ", ".join([*scores, f"{found.outputs[0].overall_db:.1f} dB"]), found.passed)


def _vendors_figure(name: str) -> Figure:
    recorded = json.loads((_VISION / "vendor-baseline.json").read_text())[name]
    parts = [_VENDORS_SCORES.get(name), *(f"{each:.1f} dB" for each in recorded["sqnr_db"] or ())]
    return Figure(recorded["operations"], ", ".join(filter(None, parts)) or "not measured")


def _race(racer: Racer, arguments: argparse.Namespace, driver: DriverCompiler) -> Race:
    ours = _figure(racer, arguments.target, driver)
    if arguments.target == VENDORS_CHIP:
        return Race(racer.name, _vendors_figure(racer.name), ours)
    return Race(racer.name, _figure(racer, arguments.target, driver, opt_level=0), ours)


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--from", dest="more_models", type=Path, default=_VISION, help="where yolov8n_320.onnx is")
    parser.add_argument("--target", default=VENDORS_CHIP, help="another chip is compared with its own -O0")
    parser.add_argument("--write", action="store_true", help="update the README and its chart")
    arguments = parser.parse_args()
    against_vendor = arguments.target == VENDORS_CHIP
    if arguments.write and (arguments.models or not against_vendor):
        parser.error("the README gives every model on the vendor's chip, so --write takes no model and no --target")
    logging.disable(logging.WARNING)
    racers = [each for each in _racers(arguments.more_models) if each.name in (arguments.models or [each.name])]
    with DriverCompiler(sdk.require(), find_chip(arguments.target).simulator_id) as driver:
        races = [_race(each, arguments, driver) for each in progress(racers, "Models")]
    print_races(races, "vendor's" if against_vendor else "-O0")
    if arguments.write:
        with section(ROOT / "README.md", "race", write=True):
            print_gains(races)
        (ROOT / "docs" / "race.svg").write_text(chart(races))


if __name__ == "__main__":
    main()
