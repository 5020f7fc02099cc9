"""Estimated board time and accuracy of quantized models, compiled with no data, beside another checkout's.

Times are the driver's schedule under the two fixed price lists. Accuracy is each output's plain SQNR, of the twin
against the source runtime. Nothing here has run on silicon.
"""

import argparse
import logging
import statistics
import tempfile
from pathlib import Path

import numpy as np

import tvm_vx
from scripts.common.reporting import print_header, print_row, timed_compile
from tvm_vx.codegen.npu.driver_compiler import DriverCompiler
from tvm_vx.export.stored_graphs import npu_graphs
from tvm_vx.formats import Array, sqnr_db
from tvm_vx.package.archive import Package
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.runner import Runner
from tvm_vx.target import find_chip
from tvm_vx.target.cost.lists import LISTS, tally_of
from tvm_vx.verification.sources.runtimes import source_runtime


def compiled_by(checkout: Path, model: Path, target: str) -> Package:
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder) / "model.tar"
        timed_compile(model, "--target", target, "-o", package, checkout=checkout)
        return Package.open(package)


def milliseconds(package: Package, cycle_model: DriverCompiler) -> list[float]:
    tallies = [tally_of(cycle_model.blocks(graph)) for graph in npu_graphs(package).values()]
    return [sum(map(prices.milliseconds, tallies)) for prices in LISTS.values()]


def accuracy(package: Package, model: Path, samples: Array) -> str:
    (image,), runtime = package.inputs, source_runtime(model)
    with Runner(package, checks=False) as runner:
        given = [{image.name: sample.reshape(image.shape)} for sample in samples]
        results = [[run(sample) for sample in given] for run in (runtime.run, runner.step)]
    return ", ".join(
        f"{sqnr_db(*(port.real(np.stack([each[port.name] for each in side])) for side in results)):.1f}"
        for port in package.outputs
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, help="each with one input")
    parser.add_argument("--against", type=Path, required=True, help="the other checkout")
    parser.add_argument("--inputs", type=Path, required=True, help="a folder with NAME.npy for each model NAME")
    parser.add_argument("--target", default="imx8mp")
    arguments, gains = parser.parse_args(), []
    logging.disable(logging.WARNING)
    print_header(["Model", "Theirs, ms", "Ours, ms", *(f"Gain, {name}" for name in LISTS), "Their dB", "Our dB"])
    with DriverCompiler(sdk.require(), find_chip(arguments.target).simulator_id) as cycle_model:
        for model in arguments.models:
            packages = compiled_by(arguments.against, model, arguments.target), tvm_vx.compile(model, arguments.target)
            theirs, ours = (milliseconds(package, cycle_model) for package in packages)
            gains.append(np.divide(theirs, ours))
            samples = np.load(arguments.inputs / f"{model.stem}.npy")
            figures = (f"{each:.2f}" for each in (theirs[0], ours[0], *gains[-1]))
            print_row(model.stem, *figures, *(accuracy(package, model, samples) for package in packages))
    print_row("Geometric mean", "", "", *(f"{statistics.geometric_mean(each):.2f}" for each in zip(*gains)), "", "")


if __name__ == "__main__":
    main()
