"""The host's time for a 1080p frame through a YOLOv8's steps before and after, in the C runtime and in OpenCV.

    python -m scripts.benchmarks.host_steps yolov8n.tar street.jpg

Install `opencv-python-headless` first. Both sides take turns on one core, and each figure is a median. Both end with
the NPU's own input, and start from its own output. The last row leaves OpenCV only its resize and its suppression.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tvm_vx
from scripts.common.reporting import print_header, print_row
from tvm_vx.cli.values import frame_size
from tvm_vx.export.projects import pictures
from tvm_vx.export.projects.sources import completed, encoding, shipped
from tvm_vx.formats import Array
from tvm_vx.package import cameras
from tvm_vx.runtime.inputs.photos import read_photo

_ROUNDS = 200
_SOURCES = ("fit", "resample", "canvas", "task", "boxes", "views", "results", "convert")
_MIN_SCORE, _OVERLAP = 0.25, 0.7


def _library(project: Path, package: tvm_vx.Package) -> Any:
    """With the flags of CMake's usual build."""
    (output,), part = package.all_outputs, pictures.part_of(package)
    files = part.library | shipped("runtime", "vx_instance.h", "vx_program.h", "vx_board.h")
    for name, content in completed(package, "timed", files, part.private).items():
        (project / name).write_bytes(content)
    flags = ["-std=c99", "-O3", "-shared", "-fPIC", "-I.", f"-DOUTPUT={encoding(output.stored_dtype, output.stored)}"]
    sources = [Path(__file__).with_suffix(".c"), *(f"vx_{name}.c" for name in _SOURCES)]
    subprocess.run(["cc", *flags, "-Wl,-Bsymbolic", *sources, "-lm", "-o", "steps.so"], cwd=project, check=True)
    return ctypes.CDLL(str(project / "steps.so"))


def _medians(*steps: Callable[[], object]) -> list[float]:
    def milliseconds(step: Callable[[], object]) -> float:
        start = time.perf_counter()
        step()
        return 1000 * (time.perf_counter() - start)

    return [statistics.median(each) for each in zip(*([*map(milliseconds, steps)] for _ in range(_ROUNDS)))]


class _OpenCv:
    """Written as a careful user would: nothing is converted to floats but the candidates that pass."""

    def __init__(self, package: tvm_vx.Package, stored: Array, size: tuple[int, int]) -> None:
        import cv2

        cv2.setNumThreads(1)
        self._cv2, self._port, self._table = cv2, package.all_outputs[0], stored[0]
        self._spans = package.preprocessing.placement(size)
        self._canvas = np.full(package.all_inputs[0].shape[1:], 114, np.uint8)
        self._chosen = self._candidates()

    def resize(self, rgb: Array) -> Array:
        return self._cv2.resize(rgb, [int(span.placed) for span in self._spans])

    def before(self, frame: Array) -> None:
        rgb = self._cv2.cvtColor(frame, self._cv2.COLOR_YUV2RGB_NV12) if frame.ndim == 2 else frame
        self._canvas[:, self._spans[1].covered(), self._spans[0].covered()] = self._cv2.split(self.resize(rgb))

    def _candidates(self) -> tuple[Array, Array, Array]:
        # Scores are not negative, so their bits have their order.
        codes, least = self._table[4:], self._port.to_stored(np.float32([_MIN_SCORE]))
        as_integers = np.int16 if codes.itemsize == 2 else codes.dtype
        rows = self._port.from_stored(self._table[:, codes.view(as_integers).max(0) >= least.view(as_integers)])
        return np.vstack([rows[:2] - rows[2:4] / 2, rows[2:4]]).T, rows[4:].max(0), rows[4:].argmax(0)

    def suppress(self) -> int:
        return len(self._cv2.dnn.NMSBoxesBatched(*self._chosen, _MIN_SCORE, _OVERLAP))

    def after(self) -> int:
        self._chosen = self._candidates()
        return self.suppress()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package", type=Path)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--frame", type=frame_size, default=(1920, 1080), metavar="WxH")
    arguments = parser.parse_args()
    package = tvm_vx.Package.open(arguments.package)
    with tempfile.TemporaryDirectory() as folder:
        ours = _library(Path(folder), package)
    rgb = np.asarray(read_photo(arguments.photo).resize(arguments.frame))
    with tvm_vx.Runner(package) as runner:
        count = len(runner.find(rgb))
        stored = np.ascontiguousarray(runner.results[0])
    theirs, placed = _OpenCv(package, stored, arguments.frame), np.zeros(64).ctypes
    canvas = np.zeros(package.all_inputs[0].shape, package.all_inputs[0].stored_dtype)

    def before(frame: Array) -> None:
        assert not ours.before(frame.ctypes, 3 * (frame.ndim == 2), *arguments.frame, canvas.ctypes, placed)

    before(rgb)
    assert ours.after(stored.ctypes, placed) == theirs.after() == count
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    nv12 = cameras.to_frame("nv12", rgb)[0]
    rows = {
        "Before, from RGB": (lambda: before(rgb), lambda: theirs.before(rgb)),
        "Before, from NV12": (lambda: before(nv12), lambda: theirs.before(nv12)),
        f"After, with {count} objects": (lambda: ours.after(stored.ctypes, placed), theirs.after),
        "Both from RGB, beside a bare resize and NMS": (
            lambda: (before(rgb), ours.after(stored.ctypes, placed)),
            lambda: (theirs.resize(rgb), theirs.suppress()),
        ),
    }
    print_header(["Step", "Ours, ms", "OpenCV, ms"])
    for name, steps in rows.items():
        print_row(name, *(f"{each:.2f}" for each in _medians(*steps)))


if __name__ == "__main__":
    main()
