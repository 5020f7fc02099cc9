"""TFLite files of every operator and of random graphs, against onnxruntime: in LiteRT, and on the simulator.

    python -m scripts.fuzz.delegates --operators --graphs 300
    python -m scripts.fuzz.delegates --graphs 300 --simulator
    python -m scripts.fuzz.delegates --graphs 300 --delegate teflon

The simulator gets the calls that the VX delegate would make, or the file itself if TVM_VX_DELEGATE names a build of
that delegate. Exits with 1 if any result was wrong.
"""

import argparse
import functools
import itertools
import os
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from scripts.common.trial import CALIBRATING, RunnerOn, Samples, quiet, worst_db
from scripts.fuzz import operator_cases
from scripts.fuzz.differential import recipes, varied
from scripts.fuzz.outcomes import Outcome, Verdict
from scripts.fuzz.recipe import Recipe, shrink
from tvm_vx import stages
from tvm_vx.errors import InputError, first_line
from tvm_vx.export.packaging import Findings
from tvm_vx.export.tflite.packaging import BuiltinFile, check_ports
from tvm_vx.formats import Array
from tvm_vx.options import Options
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.interpreter.kernels import Kernels
from tvm_vx.runtime import tflite_backends
from tvm_vx.runtime.backends import Backend, open_backend
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.driver.process import Driver
from tvm_vx.target import find_chip
from tvm_vx.target.delegates import delegates
from tvm_vx.verification.sources.runtimes import source_runtime

# A runtime may round each operator otherwise than the twin, and so double its noise or more.
_LEEWAY_DB, _PLENTY_DB = 9.0, 45.0
# A driver keeps the graphs of its files, and runs out of memory after about 290.
_FILES_FOR_A_DRIVER = 100
_drivers: dict[str, Driver] = {}
_files = itertools.count(1)


def _stock_driver(chip: str) -> Driver:
    """It stays open, since a family of shader kernels takes seconds to compile."""
    if chip not in _drivers or not _drivers[chip].alive or next(_files) % _FILES_FOR_A_DRIVER == 0:
        stock_flags = tflite_backends.VARIABLE not in os.environ
        _drivers[chip] = Driver(sdk.require(), find_chip(chip).simulator_id, stock_flags=stock_flags, memory=1 << 27)
    return _drivers[chip]


@dataclass
class FileTrial:
    """Each method that runs the model returns every output, with a leading axis of samples, as real numbers."""

    path: Path
    samples: Samples
    calibration: Samples | None = None
    chip: str = "imx8mp"
    delegate: str = "vx"

    def __post_init__(self) -> None:
        options = Options(calibration=self.calibration, calibration_method="minmax")
        with quiet():
            imported = stages.import_model(self.path, self.chip, options).through(delegates()[self.delegate])
            check_ports(imported.model)
            self.file = BuiltinFile(stages.by_default(imported))
            self.package = self.file.draft(Findings())
        self._each = [dict(zip(self.samples, map(np.asarray, values))) for values in zip(*self.samples.values())]

    def _stacked(self, rows: list[list[Array]]) -> list[Array]:
        return [port.real(np.stack(column)) for port, column in zip(self.package.outputs, zip(*rows))]

    def expected(self) -> list[Array]:
        results = map(source_runtime(self.path).run, self._each)
        return self._stacked([[each[port.name] for port in self.package.outputs] for each in results])

    def twin(self) -> list[Array]:
        interpreter = Interpreter(self.file.lowered.graph, Kernels())
        return self._stacked([[each.copy() for each in interpreter.run(sample)] for sample in self._each])

    def _run(self, backend: Backend) -> list[Array]:
        runner = RunnerOn(self.package, backend)
        return self._stacked([list(runner.step(sample).values()) for sample in self._each])

    def in_litert(self) -> list[Array]:
        return self._run(open_backend(self.package, "cpu"))

    def simulated(self) -> list[Array]:
        return self._run(tflite_backends.on_the_npu(self.package, "sim", _stock_driver(self.chip)))

    def complaint(self, simulator: bool, least_db: float = -np.inf) -> str | None:
        """`least_db` is what the twin has to reach."""
        expected = self.expected()
        if (planned := worst_db(expected, self.twin())) < least_db:
            return f"the twin has {planned:.1f} dB"
        for who, run in [("LiteRT", self.in_litert), *[("the simulator", self.simulated)] * simulator]:
            if (found := worst_db(expected, run())) < min(planned, _PLENTY_DB) - _LEEWAY_DB:
                return f"{who} has {found:.1f} dB, and the twin {planned:.1f}"
        return None


def _verdict(
    path: Path, samples: Samples, calibration: Samples | None, least_db: float, given: argparse.Namespace
) -> Verdict:
    try:
        complaint = FileTrial(path, samples, calibration, given.chip, given.delegate).complaint(
            given.simulator, least_db
        )
    except InputError as error:
        return Verdict(Outcome.REFUSED, " ".join(str(error).split()))
    except Exception as error:
        complaint = (
            f"{type(error).__name__} in {traceback.extract_tb(error.__traceback__)[-1].name}: {first_line(error)}"
        )
    return Verdict(Outcome.WRONG, complaint) if complaint else Verdict(Outcome.PASSED)


def operator_verdict(op: str, in_uint8: bool, given: argparse.Namespace) -> Verdict:
    with tempfile.TemporaryDirectory() as folder:
        for path, samples in operator_cases.case_files(op, Path(folder), CALIBRATING):
            judged = {name: each[:2] for name, each in samples.items()}
            found = _verdict(path, judged, samples if in_uint8 else None, 22 if in_uint8 else 55, given)
            if found.outcome != Outcome.PASSED:
                return found
    return Verdict(Outcome.PASSED)


def recipe_verdict(recipe: Recipe, given: argparse.Namespace) -> Verdict:
    recipe = replace(recipe, scale=1.0, unit=1.0)  # Faults of extreme numbers are the other fuzzer's.
    (net, outputs), is_calibrated = recipe.net(), recipe.seed % 4 > 0
    samples = recipe.samples(net)
    with tempfile.TemporaryDirectory() as folder:
        path = net.save(outputs, Path(folder) / "model.onnx")
        return _verdict(path, samples, samples if is_calibrated else None, -np.inf, given)


def _shrunk(recipe: Recipe, given: argparse.Namespace) -> tuple[Recipe, Verdict]:
    judged = functools.partial(recipe_verdict, given=given)
    if (found := judged(recipe)).outcome != Outcome.WRONG:
        return recipe, found
    smallest = shrink(recipe, lambda each: judged(each).outcome == Outcome.WRONG)
    return (smallest, again) if (again := judged(smallest)).outcome == Outcome.WRONG else (recipe, found)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--operators", nargs="*", help="each one's own case; by default, all")
    parser.add_argument("--graphs", type=int, default=0)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--chip", default="imx8mp")
    parser.add_argument("--delegate", choices=[*delegates()], default="vx")
    parser.add_argument("--simulator", action="store_true", help="beside LiteRT")
    parser.add_argument("-v", "--verbose", action="store_true", help="also say why each is refused")
    return parser.parse_args()


def main() -> int:
    given, counts = _arguments(), Counter[Outcome]()

    def report(subject: object, found: Verdict) -> None:
        counts[found.outcome] += 1
        if found.outcome == Outcome.WRONG or (given.verbose and found.reason):
            print(f"{found.outcome}: {subject}: {found.reason}", flush=True)

    for op in () if given.operators is None else given.operators or operator_cases.EVERY_CASE:
        for precision in ("uint8", "fp32"):
            report(f"{op} in {precision}", operator_verdict(op, precision == "uint8", given))
    for recipe in varied(recipes(range(given.first_seed, given.first_seed + given.graphs), [given.chip]), False):
        report(*_shrunk(recipe, given))
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return int(counts[Outcome.WRONG] > 0)


if __name__ == "__main__":
    sys.exit(main())
