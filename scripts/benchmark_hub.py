"""Time, memory, size and accuracy of the models that `fetch_hub_models.py` fetched. NPU times are estimates.

Accuracy is the twin's least cosine to the source over the test samples, of the whole first output.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tvm_vx
from scripts.common.reporting import print_header, print_row, timed_compile
from tvm_vx.runtime.timing import size
from tvm_vx.target.cost.prices import board_of
from tvm_vx.verification.sources.runtimes import source_runtime


def compiled(model: Path, package: Path, flags: list[str]) -> tuple[float, int]:
    data = ["--calibration", str(model.with_name("calibration.npz"))]
    with np.load(model.with_name("test.npz")) as arrays:
        shapes = " ".join(f"{name}:{list(arrays[name].shape[1:])}" for name in arrays)
    return timed_compile(model, *data, "--input-shapes", shapes, *flags, "-o", package)


def accuracy(model: Path, package: tvm_vx.Package) -> tuple[float, str | None]:
    if model.suffix == ".pt2":
        from tvm_vx.verification.sources.pytorch import PyTorch

        source = PyTorch(model)
    else:
        source = source_runtime(model)
    cosines, same, name = [], 0, package.outputs[0].name
    with tvm_vx.Runner(package, checks=False) as runner:
        for sample in runner.batch(model.with_name("test.npz")):
            a, b = (run(sample)[name].ravel().astype(np.float64) for run in (source.run, runner.step))
            cosines.append(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
            same += a.argmax() == b.argmax()
    return min(cosines), f"{same} of {len(cosines)}" if len(package.outputs[0].shape) == 2 else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to vxc compile.")
    parser.add_argument("models", nargs="+", type=Path, help="the models' folders")
    parser.add_argument("--target", default="imx8mp")
    arguments, flags = parser.parse_known_args()
    times = ["NPU ms", "CPU ms", "NPU memory"]
    print_header(["Model", "Chip", *times, "Cosine", "Top-1", "Shader products", "Size", "Compile s", "Compile MB"])
    for folder in arguments.models:
        (model,), path = folder.glob("model.*"), folder / f"{arguments.target}.tar"
        seconds, peak = compiled(model, path, ["--target", arguments.target, *flags])
        package = tvm_vx.Package.open(path)
        estimate, (cosine, top) = package.manifest.estimate, accuracy(model, package)
        on_cpu = board_of(package.target).milliseconds({"cpu_mac": sum(x.macs for x in package.manifest.layers)})
        print_row(
            folder.name,
            package.target,
            *(f"{ms:.3g}" for ms in (estimate["latency_ms"]["likely"], on_cpu)),
            size(estimate["memory_bytes"]),
            f"{cosine:.4f}",
            top,
            f"{estimate['work'].get('shader_mac', 0) / 1e6:.0f}M",
            f"{path.stat().st_size / model.stat().st_size:.2f}",
            f"{seconds:.0f}",
            peak,
        )


if __name__ == "__main__":
    main()
