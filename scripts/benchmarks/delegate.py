"""The VX delegate's schedule of our TFLite files beside its schedule of the users' own, under both fixed price lists.

    TVM_VX_DELEGATE=libvx_delegate.so python -m scripts.benchmarks.delegate original.tflite=ours.tflite ...

The delegate has to be built for the simulator. An original gets the driver's flag for per-channel weights, which puts
its convolutions on the NN engine. Ours gets no flag and no NBG. The times are estimates: nothing has run on silicon.
"""

import argparse
import os
import runpy
import statistics
import tempfile
from pathlib import Path
from unittest import mock

from scripts.common import corpus
from scripts.common.doc_sections import ROOT, section
from scripts.common.reporting import print_header, print_row
from tvm_vx.export.tflite.delegated import Delegated
from tvm_vx.package.archive import Package
from tvm_vx.runtime import tflite_backends
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.driver.process import Driver, without_start_up_work
from tvm_vx.target import find_chip

_PER_CHANNEL = {"VIV_VX_ENABLE_GRAPH_TRANSFORM": "-pcq:1"}


def _log(path: Path, chip: str, flags: dict[str, str]) -> str:
    library, simulator_id = os.path.abspath(os.environ[tflite_backends.VARIABLE]), find_chip(chip).simulator_id
    with mock.patch.dict(os.environ, flags):
        driver = Driver(sdk.require(), simulator_id, for_a_board=True, cycles=True, memory=1 << 29)
    with driver:
        driver.compile(driver.delegate(path.read_bytes(), library, None))
        return without_start_up_work(driver.last_log)


def _milliseconds(log: str) -> list[float]:
    """By the corpus's own script, which needs no graph of ours."""
    pricing = runpy.run_path(str(corpus.FOLDER.with_name("board_time.py")))
    with tempfile.NamedTemporaryFile("w", errors="replace") as file:
        print(log, file=file, flush=True)
        return [pricing["milliseconds"](pricing["operations"](file.name), name) for name in ("likely", "harsh")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", nargs="+", metavar="ORIGINAL=OURS")
    parser.add_argument("--target", default="imx8mp")
    parser.add_argument("--write", action="store_true", help="write the manual's table")
    arguments, gains = parser.parse_args(), []
    with section(ROOT / "docs" / "tflite.md", "race", arguments.write):
        print_header(["File", "Original, ms", "Ours, ms", "Times faster"])
        for original, ours in (map(Path, pair.split("=")) for pair in arguments.pairs):
            before = _milliseconds(_log(original, arguments.target, _PER_CHANNEL))
            # The lists price a convolution on the shader far too low, so it counts as no gain.
            is_slow = Delegated.of(Package.open(ours)).slow_layers
            after = before if is_slow else _milliseconds(_log(ours, arguments.target, {}))
            gains.append([one / other for one, other in zip(before, after)])
            print_row(f"`{original.name}`", *("{:.2f} / {:.2f}".format(*each) for each in (before, after, gains[-1])))
        print_row("Geometric mean", "", "", "{:.2f} / {:.2f}".format(*map(statistics.geometric_mean, zip(*gains))))


if __name__ == "__main__":
    main()
