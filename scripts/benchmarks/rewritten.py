"""Zoo models after onnxruntime's extended optimiser and after its dynamic quantizer, beside the plain files.

    python -m scripts.benchmarks.rewritten --write

Exits with 1 if one is estimated to be more than a tenth slower than its plain file, or fails `verify`.
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import onnxruntime
from onnxruntime import quantization

import tvm_vx
from scripts.common import corpus
from scripts.common.doc_sections import PERFORMANCE, ROOT, section
from scripts.common.reporting import print_header, print_row
from scripts.zoo import recipes, samples
from scripts.zoo.sources import Sources

_MODELS = ("dtln_1", "dtln_2", "silero_vad", "ppocr_recogniser", "ppocr_detector")
_MOST_SLOWER = 1.1


def optimised(path: Path, made: Path, level: str = "EXTENDED") -> Path:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    options.optimized_model_filepath, options.log_severity_level = str(made), 3
    onnxruntime.InferenceSession(path, options)
    return made


def dynamic(path: Path, made: Path, weights: str = "QInt8") -> Path:
    """As onnxruntime's manual has it, the graph is simplified first."""
    quantization.quantize_dynamic(
        optimised(path, made, "BASIC"),
        made,
        weight_type=quantization.QuantType[weights],
        extra_options={"EnableSubgraph": True},
    )
    return made


def _measured(model: Path, flags: list[str], data: tuple[Path, Path], package: Path) -> tuple[float, bool]:
    """The estimate, and whether `verify` passes."""
    vxc = [sys.executable, "-m", "tvm_vx"]
    compiling = ["compile", model, "--target", "imx8mp", *flags, "--calibration", data[0], "-o", package]
    subprocess.run([*vxc, *map(str, compiling)], check=True, stdout=subprocess.DEVNULL)
    verified = subprocess.run([*vxc, "verify", model, package, "-i", data[1], "--json"], stdout=subprocess.PIPE)
    return tvm_vx.inspect(package).latency_ms["likely"], json.loads(verified.stdout)["passed"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=_MODELS, help="of the zoo's recipes")
    parser.add_argument("--from", dest="folders", type=Path, action="append", default=[], help="look here for files")
    parser.add_argument("--write", action="store_true", help="write the manual's table")
    arguments, known, work, passed = parser.parse_args(), recipes.read_all(), ROOT / "build" / "zoo", True
    sources = Sources([*arguments.folders, corpus.FOLDER], work / "files")
    logging.disable(logging.WARNING)
    with section(PERFORMANCE, "rewritten", arguments.write), tempfile.TemporaryDirectory() as scratch:
        print_header(["Model", "Plain, ms", "Optimised, ms", "Dynamically quantized, ms", "With uint8 weights, ms"])
        for recipe in (known[name] for name in arguments.names):
            plain, data = recipe.model(sources), samples.made(recipe.samples, sources, work / "samples")
            files = [plain, optimised(plain, Path(scratch, "optimised.onnx"))]
            files += [dynamic(plain, Path(scratch, f"{weights}.onnx"), weights) for weights in ("QInt8", "QUInt8")]
            found = [_measured(x, recipe.compile_flags(sources), data, Path(scratch, "model.tar")) for x in files]
            print_row(recipe.title, *(f"{ms:.3g}" + ", **fails `verify`**" * (not right) for ms, right in found))
            print(recipe.name, found, file=sys.stderr)
            passed &= all(right and ms <= _MOST_SLOWER * found[0][0] for ms, right in found)
    return int(not passed)


if __name__ == "__main__":
    raise SystemExit(main())
