"""A text recogniser that takes three widths from one package."""

import lzma
from collections.abc import Iterator
from pathlib import Path

import tvm_vx
from scripts.speech.common import Finding, megabytes
from scripts.zoo.samples import printed_text

_WIDTHS, _TESTS, _ON_THE_SIMULATOR = (96, 192, 320), 64, 2


def widths(files: list[Path], target: str) -> Iterator[Finding]:
    calibration, tests = [], []
    for width in _WIDTHS:
        (folder := Path(str(width))).mkdir(exist_ok=True)
        own, test = (sorted(each.iterdir()) for each in printed_text((width, 32), folder, _TESTS))
        calibration, tests = calibration + own, [*tests, test]
    shapes = [{"x": [1, 3, 32, width]} for width in _WIDTHS]
    settings = {"calibration": calibration, "task": "text", "channel_order": "bgr", "mean": 127.5, "std": 127.5}
    tvm_vx.compile(files[0], target, "one.tar", input_shapes=shapes[-1], **settings)
    package = tvm_vx.compile(files[0], target, "three.tar", input_shapes=shapes, **settings)
    # A package of several shapes is compressed, so the other has to be as well.
    one, three = len(lzma.compress(Path("one.tar").read_bytes())) / 1e6, megabytes("three.tar")
    ratio = f"{three:.2f} over {one:.2f} MB: {three / one:.2f}"
    yield Finding("Three widths over one, both compressed", ratio, three <= 1.3 * one)
    for width, lines in zip(_WIDTHS, tests):
        twin = tvm_vx.verify(files[0], package, lines)
        simulator = tvm_vx.verify(files[0], package, lines[:_ON_THE_SIMULATOR], device="sim")
        scores = f"{twin.scores[0].score:.3f} on the twin, {simulator.scores[0].score:.3f} on the simulator"
        yield Finding(f"Agreement at a width of {width}", scores, twin.passed and simulator.passed)
