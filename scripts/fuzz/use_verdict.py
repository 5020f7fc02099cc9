"""Judging a graph as its user would: each result reaches the floor, or comes with an error."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from scripts.common.trial import RunnerOn, Trial, quiet
from scripts.fuzz.outcomes import Outcome, Verdict
from scripts.fuzz.uses import Use
from tvm_vx.errors import AccuracyError, InputError, first_line
from tvm_vx.export.packaging import package_of
from tvm_vx.formats import FLOOR_DB, Array, decibels
from tvm_vx.notes import explained
from tvm_vx.package.state import State
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.verification.sources.runtimes import source_runtime

_SCORING = {"Sigmoid", "HardSigmoid", "Softmax"}
# A sigmoid ends at about 1e-38 and not at zero.
_LEAST_POWER = 1e-60
# A constant whose last bits flicker in fp32 is still a constant.
_LAST_BITS = 1e-12
_NUDGE = np.float32(1 + 2.0**-21)


def _streamed(path: Path, tests: Sequence[Sample], starts: Sample, state: dict[str, str]) -> list[Sample]:
    runtime, results = source_runtime(path), []
    carried = State(starts, {given: made for made, given in state.items()})
    for sample in tests:
        results.append(runtime.run(carried.completed(sample)))
        carried.advance(results[-1])
    return results


def _signal(expected: Array, may_be_scores: bool) -> float:
    """The variance. One or two values have none, and nobody reads a score to better than a twentieth."""
    variance, power = float(np.var(expected)), float(np.mean(expected**2))
    variance = variance if expected[0].size > 2 and variance > _LAST_BITS * power else power
    are_scores = may_be_scores and expected.min() >= 0 and expected.max() <= 1
    return max(variance, 0.25 / expected[0].size, 0.0025) if are_scores else variance


def _signal_of_zeros(use: Use, path: Path, name: str, calibration: Sample, starts: Sample) -> float:
    """A result that is zero throughout has no size of its own. It gets calibration's, at the level of its inputs."""
    samples = [dict(zip(calibration, values)) for values in zip(*calibration.values())]
    usual = np.array([each[name] for each in _streamed(path, samples, starts, use.net()[0].state)], np.float64)
    return max(float(np.mean(usual**2)) * min(use.level, 1) ** 2, _LEAST_POWER)


def _results(trial: Trial, tests: Sequence[Sample], simulator: bool) -> tuple[dict[int, Sample], str]:
    """Those that come with no error, and the first error. An error ends a stream."""
    results, error = {}, ""
    with RunnerOn(package_of(trial.lowered), trial.backend(simulator), checks=True) as runner:
        for at, sample in enumerate(tests):
            try:
                results[at] = runner.step(sample)
            except AccuracyError as raised:
                error = error or first_line(raised)
                if trial.imported.model.state:
                    break
    return results, error


@quiet()
@np.errstate(all="ignore")
def use_verdict(use: Use, simulator: bool, folder: Path) -> Verdict:
    net, outputs = use.net()
    (calibration, tests), plain = (
        use.data(net),
        net.save([*dict.fromkeys([*outputs, *net.state])], folder / "model.onnx"),
    )
    starts = {name: np.zeros(*net.inputs[name]) for name in net.state.values()}
    try:
        path = use.quantized(plain, calibration) if use.mode == "quantized" else plain
        expected = _streamed(path, tests, starts, net.state)
    except Exception as error:  # onnxruntime's errors share no narrower base.
        return Verdict(Outcome.REFUSED, f"onnxruntime cannot quantize or run it: {first_line(error)}")
    try:
        is_calibrated = use.mode != "quantized" or use.seed % 4 < 2
        trial = Trial(path, {}, use.chip, {"calibration": calibration if is_calibrated else None, "state": net.state})
        explained(trial.planned)
    except (AccuracyError, InputError) as error:
        return Verdict(Outcome.REFUSED, first_line(error))
    # No result can be closer than the source is to itself: to its float model, or on inputs a last bit away.
    nudged = [{name: x * _NUDGE if x.dtype == np.float32 else x for name, x in each.items()} for each in tests]
    other = _streamed(plain, nudged, starts, net.state)
    results, stopped = _results(trial, tests, simulator)
    may_be_scores = any(node.op_type in _SCORING for node in net.nodes)
    for name in outputs if results else ():
        wanted, got, own = (
            np.array([side[at][name] for at in results], np.float64) for side in (expected, results, other)
        )
        if not np.isfinite(wanted).all():
            return Verdict(Outcome.REFUSED, "the source model itself overflows fp32")
        noise, own_noise = (float(np.mean((each - wanted) ** 2)) for each in (got, own))
        signal = _signal(wanted, may_be_scores) or _signal_of_zeros(use, plain, name, calibration, starts)
        if not noise <= 4 * own_noise and (found := decibels(signal, noise)) < FLOOR_DB:
            return Verdict(Outcome.WRONG, f"'{name}' has {found:.1f} dB, with no error")
    return Verdict(Outcome.STOPPED, stopped) if stopped else Verdict(Outcome.PASSED)
