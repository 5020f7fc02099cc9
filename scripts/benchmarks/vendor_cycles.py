"""Reproduce the vendor tool's estimated cycles on imx8mp, in its default uint8. Opt-in: it needs about 3 GB.

    micromamba create -p vendor -c conda-forge python=3.12 pytorch-cpu numpy=1.26 pip
    vendor/bin/pip install --no-deps acuitylite==6.42.0
    vendor/bin/pip install dill==0.2.8.2 networkx==3.3 numpy==1.26.4 onnx==1.17.0 onnxoptimizer==0.4.2 \\
        ply==3.11 ruamel.yaml==0.17.40 scipy tensorflow-cpu==2.18.0
    python -m scripts.benchmarks.vendor_cycles --python vendor/bin/python

The recorded figures of float models come from acuitylite 6.54.0, and silero_vad_16k's is in int16.
"""

import os
import re
import subprocess
import tempfile
from pathlib import Path

from scripts.common import corpus
from scripts.common.reporting import corpus_parser, print_header, print_row
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.driver.process import CYCLE_MODEL
from tvm_vx.target import find_chip

_MAIN = """
#include "vsi_nn_pub.h"
#include "vnn_global.h"
#include "vnn_model.h"
int main(void) {
  vsi_nn_graph_t* graph = vnn_CreateModel("model.export.data", NULL, NULL, 0, NULL, 0);
  return !graph || vsi_nn_VerifyGraph(graph) != VSI_SUCCESS;
}
"""


def cycles(entry: corpus.Entry, python: Path) -> int | str:
    installed = sdk.require()
    simulated = os.environ | installed.environment(find_chip("imx8mp").simulator_id) | CYCLE_MODEL
    includes = [f"-I{folder}" for folder in (installed.root / "include", *installed.root.glob("include/*/"))]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "verify.c").write_text(_MAIN)
        export = [python.absolute(), Path(__file__).resolve().with_name("vendor_export.py"), entry.path, folder]
        steps = {
            "export": [*export, *filter(None, [entry.calibration])],
            "build": ["cc", "-w", *includes, "verify.c", "vnn_model.c", *installed.link_flags, "-lovxlib", "-lm"],
            "compile": ["./a.out"],
        }
        for name, command in steps.items():
            environment = simulated if name == "compile" else None
            result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
            if result.returncode:
                return f"failed to {name}: {result.stderr.strip().splitlines()[-1:]}"
    return sum(map(int, re.findall(r"^CycleCount: *(\d+)", result.stdout, re.MULTILINE)))


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--python", type=Path, required=True, help="the interpreter that has acuitylite")
    arguments = parser.parse_args()
    print_header(["model", "recorded", "reproduced"])
    for entry in corpus.entries(arguments.models):
        if arguments.models or entry.vendor.get("race"):
            print_row(entry.name, entry.vendor.get("cycles"), cycles(entry, arguments.python))


if __name__ == "__main__":
    main()
