"""Compile time and peak memory of an LSTM by its length, and a runner's memory over a long stream."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import tvm_vx
from scripts.common.doc_sections import PERFORMANCE, section
from scripts.common.onnx_graphs import Net
from scripts.common.reporting import in_fresh_processes, print_header, print_row, timed_compile

FEATURES, HIDDEN = 64, 128


def lstm(folder: str, steps: int, stateful: bool = False) -> tuple[Path, dict[str, Any], dict[str, str]]:
    net = Net()
    operands = [
        net.input(steps, 1, FEATURES),
        *(net.weights(1, 4 * HIDDEN, size, scale=0.1) for size in (FEATURES, HIDDEN)),
    ]
    states = [net.input(1, 1, HIDDEN, name=name) for name in "hc" * stateful]
    outputs = net.LSTM(*operands, None, None, *states, hidden_size=HIDDEN, outputs=3)
    return net.save(outputs, Path(folder) / "lstm.onnx"), net.samples(16), dict(zip(outputs[1:], states))


def compile_row(steps: int) -> list[Any]:
    with tempfile.TemporaryDirectory() as scratch:
        path, samples, _ = lstm(scratch, steps)
        np.savez(data := path.with_name("samples.npz"), **samples)
        arguments = path, "--target", "imx8mp", "--calibration", data, "-o", (package := path.with_suffix(".tar"))
        cost = timed_compile(*arguments)
        runs = [region.runs for region in tvm_vx.Package.open(package).manifest.regions]
        return [steps, *cost, len(runs), sum(runs), tvm_vx.verify(path, package, samples).sqnr_db]


def stream_row(job: tuple[str, int]) -> list[Any]:
    def megabytes() -> float:
        process = psutil.Process()
        return float(sum(each.memory_info().rss for each in (process, *process.children())) / 2**20)

    (device, frames), marks = job, []
    with tempfile.TemporaryDirectory() as scratch:
        path, samples, state = lstm(scratch, 1, stateful=True)
        with tvm_vx.Runner(
            tvm_vx.compile(path, "imx8mp", calibration=samples, state=state), device, checks=False
        ) as runner:
            for frame in range(frames):
                runner.run({"x": samples["x"][frame % 16]})
                marks += [megabytes()] if frame + 1 in (frames // 10, frames) else []
    return [device, frames, *marks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="write the manual's table")
    with section(PERFORMANCE, "sequences", parser.parse_args().write):
        print_header(["Steps", "Seconds", "Peak MB", "NPU graphs", "Graph runs", "Twin dB"])
        for steps in (25, 100, 1000):
            print_row(*compile_row(steps))
        print()
        print_header(["Device", "Frames", "MB after a tenth", "MB at the end"])
        for cells in in_fresh_processes(stream_row, (("cpu", 10_000), ("sim", 1_000))):
            print_row(*cells)


if __name__ == "__main__":
    main()
