"""A text recogniser that takes three widths from one package."""

from collections.abc import Iterator
from pathlib import Path

import tvm_vx
from scripts.speech.common import Finding, megabytes
from scripts.zoo.samples import printed_text

_WIDTHS = (96, 192, 320)


def widths(files: list[Path], target: str) -> Iterator[Finding]:
    calibration, test = printed_text((_WIDTHS[1], 32), Path())
    shapes = [{"x": [1, 3, 32, width]} for width in _WIDTHS]
    settings = {"calibration": calibration, "task": "text", "channel_order": "bgr", "mean": 127.5, "std": 127.5}
    tvm_vx.compile(files[0], target, "one.tar", input_shapes=shapes[1], **settings)
    package = tvm_vx.compile(files[0], target, "three.tar", input_shapes=shapes, **settings)
    one, three = megabytes("one.tar"), megabytes("three.tar")
    yield Finding("Three widths over one", f"{three:.2f} over {one:.2f} MB: {three / one:.2f}", three <= 1.3 * one)
    for width, name in zip(_WIDTHS, ("main", "shape2", "shape3")):
        result = tvm_vx.verify(files[0], package, test, device="sim", entry_point=name)
        yield Finding(
            f"Agreement at a width of {width}, on the simulator", f"{result.scores[0].score:.3f}", result.passed
        )
