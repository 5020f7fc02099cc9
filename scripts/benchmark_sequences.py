"""Compile time and peak memory of an LSTM by its length, and a runner's memory over a long stream."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from onnx_graphs import Net
from reporting import in_fresh_processes, peak_megabytes, print_header, print_row

import tvm_vx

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
        started = time.perf_counter()
        package = tvm_vx.compile(path, "imx8mp", calibration=samples)
        seconds, megabytes = time.perf_counter() - started, peak_megabytes()
        regions = package.manifest["regions"]
        return [
            steps,
            seconds,
            megabytes,
            len(regions),
            sum(each["runs"] for each in regions),
            tvm_vx.verify(path, package, samples).sqnr_db,
        ]


def stream_row(job: tuple[str, int]) -> list[Any]:
    def megabytes() -> float:
        process = psutil.Process()
        return float(sum(each.memory_info().rss for each in (process, *process.children())) / 2**20)

    (device, frames), marks = job, []
    with tempfile.TemporaryDirectory() as scratch:
        path, samples, state = lstm(scratch, 1, stateful=True)
        with tvm_vx.Runner(tvm_vx.compile(path, "imx8mp", calibration=samples, state=state), device) as runner:
            for frame in range(frames):
                runner.run({"x": samples["x"][frame % 16]})
                marks += [megabytes()] if frame + 1 in (frames // 10, frames) else []
    return [device, frames, *marks]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_header(["steps", "compile s", "peak MB", "NPU graphs", "graph runs", "twin dB"])
    for cells in in_fresh_processes(compile_row, (25, 100, 1000)):
        print_row(*cells)
    print()
    print_header(["device", "frames", "MB after a tenth", "MB at the end"])
    for cells in in_fresh_processes(stream_row, (("cpu", 10_000), ("sim", 1_000))):
        print_row(*cells)


if __name__ == "__main__":
    main()
