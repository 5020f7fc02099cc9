"""Export real models as C, and run them on the simulator's OpenVX under the address and leak sanitizers.

Each has to build with no warning, pass its self-test, equal `--device sim`, and fail with a damaged NBG:

    python -m scripts.boards.check_c_export mnist_cnn dtln1
    python -m scripts.boards.check_c_export --model yolox.onnx --quantization plan.toml --photo street.jpg

A name is one of the model corpus. A model with state runs 128 frames of its stream.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import tvm_vx
from scripts.common import c_projects, corpus

_FRAMES, _SAMPLES = 128, 8


def check(name: str, path: Path, chip: str, data: Any, options: dict[str, Any]) -> bool:
    with tempfile.TemporaryDirectory(prefix="vxc-") as scratch:
        package = tvm_vx.compile(path, chip, project := Path(scratch), output_format="c", **options)
        main = c_projects.build(project, flags=c_projects.SANITIZED)
        tested = c_projects.simulated(main, package, "--self-test")
        print(tested.stdout + tested.stderr, end="", flush=True)
        with tvm_vx.Runner(package, "sim") as runner:
            samples = list(runner.batch(data))
            expected = [runner.step(sample) for sample in samples]
        got = c_projects.outputs_of(
            main, package, {key: np.stack([each[key] for each in samples]) for key in samples[0]}
        )
        pairs = [(got[key][at], each[key]) for at, each in enumerate(expected) for key in each]
        largest = max(
            float(np.abs(ours[: len(theirs)].astype(float) - theirs).max(initial=0)) for ours, theirs in pairs
        )
        damaged = bytearray((graph := project / "vx_region_0.nb").read_bytes())
        damaged[len(damaged) // 2] ^= 1
        graph.write_bytes(damaged)
        refused = c_projects.simulated(c_projects.build(project, flags=c_projects.SANITIZED), package, "--self-test")
    is_noticed = "is damaged" in refused.stdout
    print(
        f"{name}: {len(package.manifest.fallbacks)} node(s) on the CPU; {len(samples)} sample(s) differ from "
        f"--device sim by at most {largest:g}; a damaged NBG {'fails' if is_noticed else 'DOES NOT FAIL'}\n"
    )
    # The CPU's part rounds its last bit as the C compiler chooses.
    is_equal = all(np.allclose(ours[: len(theirs)], theirs, rtol=1e-5, atol=1e-6) for ours, theirs in pairs)
    return not tested.returncode and is_equal and is_noticed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--target", default="imx8mp")
    for flag in ("--model", "--quantization", "--photo"):
        parser.add_argument(flag, type=Path)
    arguments = parser.parse_args()
    entries = corpus.entries(arguments.names) if arguments.names else []
    if not (entries or (arguments.model and arguments.photo)):
        parser.error("name models of the corpus, or give --model and --photo")
    results = []
    for entry in entries:
        data = entry.samples(_FRAMES, "stream.npz") if entry.facts.get("state") else entry.samples(_SAMPLES)
        options = {"calibration": entry.calibration, **entry.load_options}
        results.append(check(entry.name, entry.path, arguments.target, data, options))
    if model := arguments.model:
        results.append(
            check(model.stem, model, arguments.target, arguments.photo, {"quantization": arguments.quantization})
        )
    return int(not all(results))


if __name__ == "__main__":
    raise SystemExit(main())
