"""What tuning gains: on this CPU, or with --npu in estimated board time. Nothing here runs on silicon.

For the CPU, the tuned and the untuned model take turns, and the noise is the same ratio for two untuned copies.
For the NPU, the models are those of the corpus's neighbour `vision`. With --exhaustive every combination of the choices
is costed instead.
"""

import itertools
import logging
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import tvm_vx
from scripts.common import corpus
from scripts.common.doc_sections import PERFORMANCE, section
from scripts.common.reporting import corpus_parser, print_header, print_row
from tvm_vx import stages
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.codegen.npu.driver_compiler import DriverCompiler
from tvm_vx.runtime.driver import sdk
from tvm_vx.target import Host
from tvm_vx.target.cost.lists import LISTS
from tvm_vx.tuning.meters import Cost, Estimator
from tvm_vx.tuning.npu import NpuTuner
from tvm_vx.tuning.records import Records
from tvm_vx.tuning.tasks import tuned_schedules
from tvm_vx.tuning.timers import whole_model

ON_THE_CPU = ("mnist_cnn", "decoder", "ppocr_v4_det", "resnet8_float", "vww_mobilenet_float", "mlp_b16")
VISION = corpus.FOLDER.parent / "vision"
OPTIONS: dict[str, dict[str, Any]] = {
    "yolox_nano": {"calibration": VISION / "photos" / "calibration", "channel_order": "bgr", "fit": "letterbox"}
}


def on_the_cpu(names: list[str], trials: int) -> None:
    gains, machine = [], machine_for(Host())
    print_header(["model", "trials", "untuned us", "gain", "noise", "seconds"])
    for entry in corpus.entries(names):
        with tempfile.TemporaryDirectory() as scratch:
            started, folder = time.perf_counter(), Path(scratch) / "records"
            result = tvm_vx.tune(entry.path, "llvm", folder, trials=trials, threads=1, **entry.load_options).cpu
            seconds, records = time.perf_counter() - started, Records(folder)
        graph = stages.by_default(stages.import_model(entry.path, "llvm", tvm_vx.Options(**entry.load_options))).graph
        before, after, again = whole_model(graph, machine, tuned_schedules(records, graph, machine), {})
        gains.append(before / after)
        cells = f"{gains[-1]:.3f}", f"{before / again:.3f}", round(seconds)
        print_row(entry.name, result and result["trials"], round(1e6 * before), *cells)
    print(f"\nGeometric mean {statistics.geometric_mean(gains):.3f}, lowest {min(gains):.3f}")


def _priced(trial: stages.Lowered, model: DriverCompiler) -> list[float]:
    """By the product's estimator, and by each fixed price list."""
    (cost,) = Estimator(model).costs([trial])
    return [cost.ms, *cost.listed] if isinstance(cost, Cost) else [math.inf] * (1 + len(LISTS))


def on_the_npu(paths: list[Path], chip: str, trials: int, exhaustive: bool) -> None:
    gains = []
    print_header(["model", "trials", "estimated ms", "gain", *(f"gain, {name} list" for name in LISTS), "seconds"])
    for path in paths:
        started = time.perf_counter()
        imported = stages.import_model(path, chip, tvm_vx.Options(**OPTIONS.get(path.stem, {})))
        assert imported.target.chip is not None
        quantized = stages.quantize(stages.plan(stages.prepare(imported)))
        with DriverCompiler(sdk.require(), imported.target.chip.simulator_id) as model:
            before = _priced(default := stages.lower(quantized), model)
            if exhaustive:
                every = list(itertools.product(*(choice.options for choice in default.choices.values())))
                trials_of = (stages.lower(quantized, dict(zip(default.choices, each))) for each in every)
                count, after = len(every), min(_priced(each, model) for each in trials_of)
            else:
                tuner = NpuTuner(imported, Records(), Estimator(model))
                count, after = tuner.tune(trials)["trials"], _priced(tuner.winner(), model)
        gains.append(before[0] / after[0])
        ratios = (f"{old / new:.3f}" for old, new in zip(before, after))
        print_row(path.stem, count, f"{before[0]:.3f}", *ratios, round(time.perf_counter() - started))
    print(f"\nGeometric mean {statistics.geometric_mean(gains):.3f}, lowest {min(gains):.3f}")


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--trials", type=int, default=256)
    parser.add_argument("--npu", metavar="CHIP")
    parser.add_argument("--exhaustive", action="store_true")
    parser.add_argument("--write", action="store_true", help="write the manual's table for the CPU")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    if not arguments.npu:
        with section(PERFORMANCE, "tuning", arguments.write and not arguments.models):
            return on_the_cpu(arguments.models or list(ON_THE_CPU), arguments.trials)
    paths = [path for path in sorted(VISION.iterdir()) if path.suffix in (".onnx", ".tflite")]
    chosen = [path for path in paths if path.stem in arguments.models or not arguments.models]
    on_the_npu(chosen, arguments.npu, arguments.trials, arguments.exhaustive)


if __name__ == "__main__":
    main()
