"""Comparing a package with its source model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.files import PathLike
from tvm_vx.formats import Array, sqnr_db
from tvm_vx.progress import progress
from tvm_vx.report.reference import failures_of, source_runtime
from tvm_vx.runtime.package import Package
from tvm_vx.runtime.runner import Runner
from tvm_vx.runtime.samples import Batch, Sample, read_arrays


@dataclass(frozen=True)
class OutputAccuracy:
    name: str
    sqnr_db: float
    largest_error: float


@dataclass(frozen=True)
class LayerAccuracy:
    name: str
    op: str
    own_db: float
    """With exact inputs, so only this layer's formats count."""
    accumulated_db: float


@dataclass(frozen=True)
class Departure:
    """A node whose result on the simulator is not what the twin makes of the same inputs."""

    name: str
    op: str
    format: str
    steps: float
    """The largest difference, in steps of the node's format."""


@dataclass
class Verification:
    runtime: str
    device: str
    samples: int
    min_sqnr: float
    outputs: list[OutputAccuracy]
    top1: dict[str, int] | None = None
    """How many samples the "package" and the "source" each get right."""
    layers: list[LayerAccuracy] = field(default_factory=list)
    """Worst first."""
    first_departure: Departure | None = None

    @property
    def sqnr_db(self) -> float:
        """Of the first output."""
        return self.outputs[0].sqnr_db

    @property
    def passed(self) -> bool:
        return all(output.sqnr_db >= self.min_sqnr for output in self.outputs)

    def to_json(self) -> dict[str, Any]:
        return {"passed": self.passed, "sqnr_db": self.sqnr_db, **asdict(self)}


def frozen_inputs(package: Package) -> Sample:
    return {name: np.array(entry["value"], entry["dtype"]) for name, entry in package.manifest["frozen"].items()}


def _labels(given: PathLike | Array, count: int) -> Array:
    arrays = [given] if isinstance(given, np.ndarray) else list(read_arrays(given).values())
    if len(arrays) != 1 or arrays[0].size != count or arrays[0].dtype.kind not in "iuf":
        raise InputError(
            f"--labels needs one class number for each of the {count} samples. Give an .npy file of that many."
        )
    return np.ravel(arrays[0])


def _expected(model: PathLike, package: Package, batch: Batch, reset_state: bool) -> tuple[str, list[Sample]]:
    runtime, frozen, feeds = source_runtime(model), frozen_inputs(package), package.manifest["state"]
    if set(runtime.inputs) != {*frozen, *(port.name for port in package.inputs)}:
        raise InputError(
            f"'{model}' has the inputs {runtime.inputs}, which are not the package's. Give "
            "the model that it was compiled from."
        )
    starts = {port.name: port.start() for port in package.inputs if port.name in feeds.values()}
    state, results = starts, []
    with failures_of(runtime.name, model):
        for sample in batch:
            if reset_state:
                state = starts
                runtime.reset()
            results.append(outputs := runtime.run(frozen | state | sample))
            state = {given: outputs[made] for made, given in feeds.items() if given in starts}
    for port in package.outputs:
        if port.name not in results[0] or results[0][port.name].shape != port.shape:
            found = {name: list(array.shape) for name, array in results[0].items()}
            raise InputError(
                f"The package gives '{port.name}' as {list(port.shape)}, but '{model}' gives {found}. "
                "Give the model that it was compiled from."
            )
    return runtime.name, results


def compare(
    model: PathLike,
    runner: Runner,
    batch: Batch,
    device: str,
    labels: PathLike | Array | None,
    min_sqnr: float,
    reset_state: bool,
) -> Verification:
    truth = None if labels is None else _labels(labels, batch.count)
    runtime, expected = _expected(model, runner.package, batch, reset_state)
    results = []
    for sample in progress(batch, f"Running on {device}", batch.count):
        if reset_state:
            runner.reset()
        results.append(runner.step(sample))

    def stacked(samples: Sequence[Sample], at: int) -> Array:
        port = runner.package.outputs[at]
        return np.stack([port.real(sample[port.name]) for sample in samples]).astype(np.float64)

    outputs = []
    for at, port in enumerate(runner.package.outputs):
        wanted, got = stacked(expected, at), stacked(results, at)
        finite = np.isfinite(wanted) & np.isfinite(got)
        outputs.append(
            OutputAccuracy(port.name, sqnr_db(wanted, got), float(np.abs(wanted[finite] - got[finite]).max(initial=0)))
        )
    verification = Verification(runtime, device, batch.count, min_sqnr, outputs)
    if truth is not None:
        scores = {
            "package": stacked(results, 0).reshape(batch.count, -1),
            "source": stacked(expected, 0).reshape(batch.count, -1),
        }
        is_class = runner.package.outputs[0].format is None and "int" in runner.package.outputs[0].dtype
        guesses = {
            name: each[:, 0] if is_class and each.shape[1] == 1 else each.argmax(1) for name, each in scores.items()
        }
        verification.top1 = {name: int((each == truth).sum()) for name, each in guesses.items()}
    return verification
