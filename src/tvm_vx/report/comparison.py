"""Comparing a package with its source model."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.accuracy.measure import Measure, PartAccuracy
from tvm_vx.accuracy.readings import Ranking, readings
from tvm_vx.calibrate.interpreter import Interpreter
from tvm_vx.errors import InputError
from tvm_vx.files import PathLike
from tvm_vx.formats import Array, sqnr_db
from tvm_vx.frontend.model import Model
from tvm_vx.progress import progress
from tvm_vx.report.layer_check import check_layers
from tvm_vx.report.layer_errors import layer_errors
from tvm_vx.report.rebuilt import Rebuilt, frozen_inputs
from tvm_vx.report.reference import SourceRuntime, failures_of, source_runtime
from tvm_vx.report.verification import LayerCheck, OutputAccuracy, PartVerdict, Verification
from tvm_vx.runtime.package import Package
from tvm_vx.runtime.runner import Runner
from tvm_vx.runtime.samples import Batch, read_arrays

_SAMPLES_PER_LAYER = 8
_SAMPLES_TRACED = 2
# Two results that each round in their own way differ by chance, and by this much more on a few samples.
_ABOUT_AS_CLOSE_DB = 6.0

Outputs = list[list[Array]]
"""For each sample, the outputs that users see."""


def _labels(given: PathLike | Array, count: int) -> Array:
    arrays = [given] if isinstance(given, np.ndarray) else list(read_arrays(given).values())
    if len(arrays) != 1 or arrays[0].size != count or arrays[0].dtype.kind not in "iuf":
        raise InputError(
            f"--labels needs one class number for each of the {count} samples. Give an .npy file of that many."
        )
    return np.ravel(arrays[0])


@dataclass
class _Source:
    path: PathLike
    package: Package
    batch: Batch
    reset_state: bool

    def run(self, runtime: SourceRuntime) -> Outputs:
        package, frozen, feeds = self.package, frozen_inputs(self.package), self.package.manifest["state"]
        if set(runtime.inputs) != {*frozen, *(port.name for port in package.inputs)}:
            raise InputError(
                f"'{self.path}' has the inputs {runtime.inputs}, which are not the package's. Give "
                "the model that it was compiled from."
            )
        starts = {port.name: port.start() for port in package.inputs if port.name in feeds.values()}
        state, results = starts, []
        with failures_of(runtime.name, self.path):
            for sample in self.batch:
                if self.reset_state:
                    state = starts
                    runtime.reset()
                results.append(outputs := runtime.run(frozen | state | sample))
                state = {given: outputs[made] for made, given in feeds.items() if given in starts}
        for port in package.outputs:
            if port.name not in results[0] or results[0][port.name].shape != port.shape:
                found = {name: list(array.shape) for name, array in results[0].items()}
                raise InputError(
                    f"The package gives '{port.name}' as {list(port.shape)}, but '{self.path}' gives {found}. "
                    "Give the model that it was compiled from."
                )
        return [[outputs[port.name] for port in package.outputs] for outputs in results]

    def other_kernel_sets(self, runtime: SourceRuntime) -> Iterator[Outputs]:
        for kernels in runtime.KERNEL_SETS:
            with contextlib.suppress(InputError):  # Not every set has every operator.
                yield self.run(source_runtime(self.path, kernels=kernels))

    def rankings(self, rebuilt: Rebuilt) -> dict[int, list[Array]]:
        """The source runtime gives only an ArgMax's choice, so our float graph tells how near each tie was."""
        graph, model = rebuilt.compilation.real_graph, rebuilt.compilation.model
        visible = graph.outputs[: len(self.package.outputs)]
        if not (found := {at: ranking for at, node in enumerate(visible) if (ranking := Ranking.of(node))}):
            return {}
        reference = Interpreter(graph, rebuilt.kernels)
        state = starts = {port.name: port.start() for port in model.inputs if port.name in model.feeds}
        rows: dict[int, list[Array]] = {at: [] for at in found}
        for sample in self.batch:
            outputs = reference.run((starts if self.reset_state else state) | sample)
            state = {name: outputs[at].copy() for name, at in model.feeds.items()}
            for at, ranking in found.items():
                rows[at].append(ranking.rows(reference[ranking.values]))
        return rows


def _results(runner: Runner, batch: Batch, device: str, reset_state: bool) -> Outputs:
    results = []
    for sample in progress(batch, f"Running on {device}", batch.count):
        if reset_state:
            runner.reset()
        results.append(list(runner.step(sample).values()))
    return results


def _stacked(package: Package, outputs: Outputs, at: int) -> Array:
    return np.stack([package.outputs[at].real(sample[at]) for sample in outputs]).astype(np.float64)


def _top1(package: Package, outputs: Outputs, truth: Array) -> int:
    scores, port = _stacked(package, outputs, 0).reshape(len(outputs), -1), package.outputs[0]
    is_class = port.format is None and "int" in port.dtype and scores.shape[1] == 1
    return int(((scores[:, 0] if is_class else scores.argmax(1)) == truth).sum())


def _output(
    package: Package, at: int, expected: Outputs, results: Outputs, parts: Sequence[PartVerdict]
) -> OutputAccuracy:
    wanted, got = _stacked(package, expected, at), _stacked(package, results, at)
    largest = float(np.abs(wanted - got).max(initial=0, where=np.isfinite(wanted) & np.isfinite(got)))
    worst = min((part.sqnr_db for part in parts), default=sqnr_db(wanted, got))
    return OutputAccuracy(package.outputs[at].name, worst, largest, sqnr_db(wanted, got), parts)


def _spreads(measure: Measure, others: Iterator[Outputs], count: int) -> list[float | None]:
    """For each part, how far the least like of the source's other kernel sets agrees with the first."""
    judged = [measure.judge(outputs) for outputs in others]
    return [min(part.sqnr_db for part in same) for same in zip(*judged)] or [None] * count


def _is_about_as_close(part: PartAccuracy, spread: float | None, values_spread: float | None) -> bool:
    # Decisions are few, so one kernel set may flip none where another flips some. They may be as far off as values.
    allowed = [each for each in (spread, values_spread if part.decisions else None) if each is not None]
    return bool(allowed) and part.sqnr_db >= min(allowed) - _ABOUT_AS_CLOSE_DB


@np.errstate(all="ignore")
def compare(
    model: PathLike | Model,
    runner: Runner,
    batch: Batch,
    device: str,
    labels: PathLike | Array | None,
    min_sqnr: float,
    reset_state: bool,
    per_layer: bool = False,
) -> Verification:
    package, truth = runner.package, None if labels is None else _labels(labels, batch.count)
    source = _Source(model.path if isinstance(model, Model) else model, package, batch, reset_state)
    expected = source.run(runtime := source_runtime(source.path))
    rebuilt = Rebuilt(model, package)
    compilation, count = rebuilt.compilation, len(package.outputs)
    parts = readings(compilation.model.graph, compilation.model.feeds.values())[:count]
    measure = Measure(package.outputs, parts, expected, source.rankings(rebuilt))
    figures = measure.judge(results := _results(runner, batch, device, reset_state))

    spreads = _spreads(
        measure, source.other_kernel_sets(runtime) if compilation.is_quantized else iter(()), len(figures)
    )
    firsts = dict(zip(measure.owners[::-1], spreads[::-1]))
    close = [_is_about_as_close(part, spread, firsts[at]) for at, part, spread in zip(measure.owners, figures, spreads)]
    short = [is_close for part, is_close in zip(figures, close) if part.sqnr_db < min_sqnr]
    check: LayerCheck | None = None
    if short and all(short):
        samples = compilation.complete_samples(batch, _SAMPLES_TRACED, rebuilt.kernels)
        check = check_layers(package, rebuilt, source_runtime(source.path, traced=True), samples, device)
    is_right = check is not None and check.complaint is None
    verdicts = [
        PartVerdict(part.part, part.sqnr_db, part.sqnr_db >= min_sqnr or is_right, part.decisions, part.flipped, spread)
        for part, spread in zip(figures, spreads)
    ]
    outputs = [
        _output(package, at, expected, results, list(itertools.compress(verdicts, measure.owners == at)))
        for at in range(count)
    ]
    verification = Verification(runtime.name, device, batch.count, min_sqnr, outputs, layer_check=check)
    if truth is not None:
        verification.top1 = {"package": _top1(package, results, truth), "source": _top1(package, expected, truth)}
    if per_layer:
        samples = compilation.complete_samples(batch, _SAMPLES_PER_LAYER, rebuilt.kernels)
        graph, fallback = compilation.real_graph, compilation.fallback_precision
        verification.layers = layer_errors(graph, compilation.plan, fallback, samples, rebuilt.kernels)
        verification.first_departure = rebuilt.first_departure(samples[-1]) if device == "sim" else None
    return verification
