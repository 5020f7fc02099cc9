"""How long `vxc compile` takes from an empty cache. Run it on an idle machine."""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from scripts.benchmarks.sequences import lstm
from scripts.common import corpus
from scripts.common.doc_sections import PERFORMANCE, section
from scripts.common.reporting import CompileCost, print_header, print_row, timed_compile
from tvm_vx.runtime.driver import sdk

VISION = corpus.FOLDER.with_name("vision")


def yolox(_: Path) -> list[object]:
    photos = ["--calibration", VISION / "photos" / "calibration", "--channel-order", "bgr", "--std", 1]
    return [VISION / "yolox_nano.onnx", *photos, "--fit", "letterbox"]


def gtcrn(_: Path) -> list[object]:
    (entry,) = corpus.entries(["gtcrn"])
    state = [f"--state={output}={given}" for output, given in entry.load_options["state"].items()]
    return [entry.path, "--calibration", entry.calibration, *state]


def long_lstm(scratch: Path) -> list[object]:
    path, samples, _ = lstm(str(scratch), 1000)
    np.savez(scratch / "samples.npz", **samples)
    return [path, "--calibration", scratch / "samples.npz"]


MODELS: dict[str, Callable[[Path], list[object]]] = {"yolox_nano": yolox, "gtcrn": gtcrn, "lstm_1000": long_lstm}


def from_nothing(name: str, driver: Path | None) -> CompileCost:
    """The SDK lives in the cache, so an empty one has none unless `driver` names it."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"TVM_VX_CACHE": str(Path(scratch, "cache")), "TVM_VX_SDK": str(driver or "")}
        output = ["--target", "imx8mp", "-o", Path(scratch, "model.tar")]
        return timed_compile(*MODELS[name](Path(scratch)), *output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}")
    parser.add_argument("--write", action="store_true", help="write the manual's table")
    arguments, driver = parser.parse_args(), sdk.require().root
    with section(PERFORMANCE, "compile-time", arguments.write):
        print_header(["Model", "Seconds", "With no SDK", "Peak MB"])
        for name in arguments.models:
            cost = from_nothing(name, driver)
            print_row(name, cost.seconds, from_nothing(name, None).seconds, cost.megabytes)


if __name__ == "__main__":
    main()
