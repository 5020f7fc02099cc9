"""Compiling one recipe, running it, and judging the result."""

import tempfile
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from scripts.common.trial import Trial
from scripts.fuzz.bound import Allowances, Bound
from scripts.fuzz.intervals import Interval
from scripts.fuzz.modes import MODES, random_plan
from scripts.fuzz.outcomes import Outcome, Verdict
from scripts.fuzz.recipe import Recipe
from scripts.fuzz.use_verdict import use_verdict
from scripts.fuzz.uses import Use
from tvm_vx import relay_passes as passes
from tvm_vx.errors import InputError, first_line
from tvm_vx.formats import FP16_PEAKS, Array, decibels

_USEFUL_DB = 20
# A bound of more than this share of an output's size would let gross errors through.
_LOOSE = 0.25
_LARGEST_STEADY_ANGLE = 2.0**13


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


class _Judge:
    def __init__(self, trial: Trial, recipe: Recipe) -> None:
        planned, imported, samples = trial.planned, trial.imported, trial.each_sample()
        self._trial, self._recipe, self._expected = trial, recipe, trial.expected()
        source = passes.Decompose().on_graph(passes.UnrollRNN(None).on_graph(imported.model.graph))
        # onnxruntime rounds too.
        self._slack = [each.magnitude for each in Bound(source, samples).errors(Allowances(onnxruntime=True))]
        self._in_fp32 = Bound(planned.graph, samples).errors()
        self.bound = Bound(planned.graph, samples, planned.plan, imported.fallback_precision, imported.target.chip)
        self._cut_ranges = planned.outcome is not None and planned.outcome.method != "minmax"
        self.warned = planned.outcome is not None and planned.outcome.shortfall is not None
        self.loose = False

    def _outside(self, who: str, results: Sequence[Array], errors: Sequence[Interval]) -> Iterator[str]:
        for at, (got, expected, error, slack) in enumerate(
            zip(results, self._expected, errors, self._slack, strict=True)
        ):
            if got.shape != expected.shape:
                yield f"{who} gives output {at} the shape {got.shape}, not {expected.shape}"
                continue
            low, high = error.widened(slack)
            gap = got - expected.astype(np.float64)
            if (outside := ~((low <= gap) & (gap <= high))).any():
                worst = np.argmax(np.where(outside, np.abs(gap), -1))
                yield (
                    f"{who} leaves the bound at {outside.sum()} of {gap.size} values of output {at}: "
                    f"{got.flat[worst]:.6g} for {expected.flat[worst]:.6g}, "
                    f"where rounding adds {low.flat[worst]:.2g} to {high.flat[worst]:.2g}"
                )

    def _useless(self, who: str, results: Sequence[Array]) -> Iterator[str]:
        """Calibration has seen these very samples, so it has to know."""
        for at, (got, expected, error, slack) in enumerate(zip(results, self._expected, self._in_fp32, self._slack)):
            noise = np.maximum(np.abs(got - expected) - error.magnitude - slack, 0)
            if (found := decibels(_rms(expected) ** 2, _rms(noise) ** 2)) < _USEFUL_DB:
                yield f"{who} is at {found:.1f} dB in output {at}, with no warning"

    def _faults_of(self, who: str, results: Sequence[Array], driver: bool) -> Iterator[str]:
        errors = self.bound.errors(Allowances(self._cut_ranges, self._recipe.mode == "fp16", driver))
        self.loose = any(_rms(error.radius) > _LOOSE * _rms(each) for error, each in zip(errors, self._expected))
        yield from self._outside(who, results, errors)
        if MODES[self._recipe.mode].calibrated and not self.warned:
            yield from self._useless(who, results)

    def faults(self, simulator: bool, exported: bool) -> Iterator[str]:
        trial = self._trial
        yield from self._outside("the graph before rounding", self.bound.exact, self._in_fp32)
        if not simulator:
            yield from self._faults_of("the twin", trial.twin(), driver=False)
            return
        yield from self._faults_of("the simulator", trial.simulated(exported), driver=True)
        if trial.uses_software:
            yield "the driver used its software path"
        if self.loose:
            # The sine of a large number turns the last bit of its operand into many steps.
            chaotic = ("sin",) if self.bound.largest > _LARGEST_STEADY_ANGLE else ()
            yield from (
                f"the simulator leaves the twin: {each}" for each in trial.mismatches() if each.op not in chaotic
            )


def compiled(recipe: Recipe, folder: Path) -> Trial:
    (net, outputs), mode = recipe.net(), MODES[recipe.mode]
    samples = recipe.samples(net)
    each = [dict(zip(samples, values)) for values in zip(*samples.values())]
    return Trial(
        net.save(outputs, folder / "model.onnx"),
        samples,
        recipe.chip,
        {**mode.options, "opt_level": recipe.opt_level, "calibration": samples if mode.calibrated else None},
        recipe.forms,
        planned_by=(lambda graph: random_plan(graph, each, recipe.seed)) if mode.random_plan else None,
    )


def _judged(recipe: Recipe, simulator: bool, exported: bool, folder: Path) -> Verdict:
    try:
        trial = compiled(recipe, folder)
    except InputError as error:
        return Verdict(Outcome.REFUSED, first_line(error))
    judge = _Judge(trial, recipe)
    if judge.bound.largest > float(np.finfo(np.float32).max):
        return Verdict(Outcome.REFUSED, "the source model itself overflows fp32")
    if recipe.mode == "fp16" and judge.bound.largest > FP16_PEAKS[1]:
        # Whoever forces fp16 on such numbers is promised nothing.
        return _judged(replace(recipe, mode="fp32"), simulator, exported, folder)
    if fault := next(judge.faults(simulator, exported), None):
        return Verdict(Outcome.WRONG, fault)
    if trial.fallbacks:
        return Verdict(Outcome.REFUSED, trial.fallbacks[0].reason, judge.loose)
    return Verdict(Outcome.WARNED if judge.warned else Outcome.PASSED, loose=judge.loose)


def verdict(recipe: Recipe, simulator: bool, exported: bool = False) -> Verdict:
    """A crash, the driver's or ours, counts as wrong."""
    with tempfile.TemporaryDirectory(prefix="vxc-fuzz-") as folder:
        try:
            if isinstance(recipe, Use):
                return use_verdict(recipe, simulator, Path(folder))
            return _judged(recipe, simulator, exported, Path(folder))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1].name
            return Verdict(Outcome.WRONG, f"{type(error).__name__} in {place}: {first_line(error)}", crashed=True)
