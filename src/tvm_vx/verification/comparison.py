"""Comparing a package with its source model."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tvm_vx.destinations import Destinations
from tvm_vx.errors import AccuracyError, InputError
from tvm_vx.files import PathLike
from tvm_vx.formats import Array, sqnr_db
from tvm_vx.frontend.model import Model
from tvm_vx.ir.analysis.postprocessing import postprocessing
from tvm_vx.options import Unstated
from tvm_vx.package.preprocessing import image_input
from tvm_vx.pages import render_page
from tvm_vx.progress import progress
from tvm_vx.runtime.inputs.photos import Photos
from tvm_vx.runtime.inputs.samples import Batch, Sample, read_arrays
from tvm_vx.runtime.runner import Runner
from tvm_vx.tasks.detect import average_precision
from tvm_vx.tasks.detect.heads import Detector, Listing, check_kind, listing, recognise
from tvm_vx.verification import tallies
from tvm_vx.verification.layers.errors import layer_errors
from tvm_vx.verification.layers.quantized_layers import check_layers
from tvm_vx.verification.measure.decisions import OverHalf
from tvm_vx.verification.measure.levels import Levels, band_name
from tvm_vx.verification.measure.parts import Measure, PartAccuracy
from tvm_vx.verification.measure.readings import readings
from tvm_vx.verification.rebuilt import Rebuilt
from tvm_vx.verification.result import DetectionVerdict, OutputAccuracy, PartVerdict, Verification
from tvm_vx.verification.sources.source import Source
from tvm_vx.verification.text import summary

if TYPE_CHECKING:
    from tvm_vx.verification.gallery import Gallery

log = logging.getLogger(__name__)

_SAMPLES_PER_LAYER = 8
_SAMPLES_TRACED = 2
# Two results that each round in their own way differ by chance, and by this much more on a few samples.
_ABOUT_AS_CLOSE_DB = 6.0
_VALUES_AT_ONCE, _LEAST_SAMPLES_AT_ONCE = 1 << 23, 8


@dataclass(frozen=True)
class Settings:
    """As `verify` takes them."""

    device: str
    labels: PathLike | Array | None
    min_sqnr: float
    reset_state: bool
    per_layer: bool
    detections: str
    draw: PathLike | None
    html: PathLike | None


@dataclass(frozen=True)
class _Step:
    sample: Sample
    sides: Sequence[Sequence[Array]]
    """The outputs of the source, of the package, and of the source's other kernel sets."""
    rankings: dict[int, Array]
    band: int
    """How quiet the sample is."""


@dataclass(frozen=True)
class _Judged:
    output: int
    part: PartAccuracy
    spread: float | None
    """How far the source runtime's kernel sets agree with each other."""
    is_spared: bool = False
    """It holds a head's raw values, of which only the detections count."""


def _labels(given: PathLike | Array, count: int) -> Array:
    arrays = [given] if isinstance(given, np.ndarray) else list(read_arrays(given).values())
    if len(arrays) != 1 or arrays[0].size != count or arrays[0].dtype.kind not in "iuf":
        raise InputError(
            f"--labels needs one class number for each of the {count} samples. Give an .npy file of that many."
        )
    return np.ravel(arrays[0])


def _is_about_as_close(judged: _Judged, parts: Sequence[_Judged]) -> bool:
    # Decisions are few, so one kernel set may flip none where another flips some. They may be as far off as values.
    of_values = next(each.spread for each in parts if each.output == judged.output)
    allowed = [each for each in (judged.spread, of_values if judged.part.decisions else None) if each is not None]
    return bool(allowed) and judged.part.sqnr_db >= min(allowed) - _ABOUT_AS_CLOSE_DB


def _finds_about_as_much(found: DetectionVerdict) -> bool:
    if found.source_score is None:
        return False
    ours, theirs = map(average_precision.as_decibels, (found.score, found.source_score))
    return ours >= theirs - _ABOUT_AS_CLOSE_DB


class _Comparison:
    def __init__(self, source: Source, rebuilt: Rebuilt, kind: str, gallery: "Gallery | None") -> None:
        self._source, self._kind, self._gallery, self._ports = source, kind, gallery, source.package.outputs
        graph, feeds = rebuilt.compilation.model.graph, rebuilt.compilation.model.feeds
        self._readings, after = readings(graph, feeds.values())[: len(self._ports)], postprocessing(graph)
        self._listed = {
            at: port.length and port.length[0]
            for at, (port, node) in enumerate(zip(self._ports, graph.outputs))
            if node in after or port.length
        }
        self._parts: list[tallies.Parts] = []
        self.wholes, self.classes = [tallies.Whole() for _ in self._ports], tallies.Classes(self._ports[0])
        self._detector: Detector | None = None
        self._detections: tallies.Detections | None = None
        self._seen = 0

    def _recognised(self, expected: Sequence[Sequence[Array]]) -> Detector | None:
        package = self._source.package
        has_image = package.manifest.get("preprocessing") or (
            (port := image_input(package.inputs)) and port.shape[0] == 1
        )
        size = package.preprocessing.size if has_image else (1, 1)
        if not self._listed:
            return recognise(self._kind, expected, size)
        return listing(expected, self._listed, size)

    def _measure(self, steps: Sequence[_Step], skipped: Sequence[int], apart: str | None = None) -> None:
        rankings = {at: [step.rankings[at] for step in steps] for at in steps[0].rankings}
        measure = Measure(self._ports, self._readings, [step.sides[0] for step in steps], rankings, skipped, apart)
        for side, parts in enumerate(self._parts, 1):
            parts.add(measure, [step.sides[side] for step in steps])

    def add(self, steps: Sequence[_Step]) -> None:
        reals = [[[port.real(x) for port, x in zip(self._ports, side)] for side in step.sides] for step in steps]
        if not self._parts:
            self._parts = [tallies.Parts() for _ in steps[0].sides[1:]]
            self._detector = self._recognised([sides[0] for sides in reals])
            self._detections = tallies.Detections(self._detector) if self._detector else None
        skipped = self._detector.outputs if isinstance(self._detector, Listing) else []
        if ragged := [port.name for at, port in enumerate(self._ports) if port.length and at not in skipped]:
            raise InputError(f"verify cannot line up the rows of '{ragged[0]}'. Compile with a --cut-after before it.")
        self._measure(steps, skipped)
        for band in sorted({step.band for step in steps} - {0}):
            self._measure([step for step in steps if step.band == band], skipped, band_name(band))
        for at, whole in enumerate(self.wholes):
            whole.add(*([sides[side][at] for sides in reals] for side in (0, 1)))
        for step, sides in zip(steps, reals):
            self.classes.add(*(firsts := [sides[0][0], sides[1][0]]))
            found = self._detections.add(sides) if self._detections else []
            if self._gallery:
                self._gallery.add(self._seen, step.sample, firsts, found, 0 if found else sqnr_db(*firsts))
            self._seen += 1

    def detections(self) -> DetectionVerdict | None:
        if self._detections is None:
            return None
        found = self._detections.verdict()
        if not self._detections.has_labels and not isinstance(self._detector, Listing):
            log.warning("The source detects nothing in these samples, so its raw outputs are judged instead.")
            return None if found.passed else found
        return found

    def parts(self, spares_the_head: bool) -> list[_Judged]:
        spared = self._detector.outputs if self._detector and spares_the_head else []
        judged = []
        for (at, part), *others in zip(*(each.figures() for each in self._parts)):
            judged.append(_Judged(at, part, min((x.sqnr_db for _, x in others), default=None), at in spared))
        if self._detector and self._detections:
            at = self._detector.outputs[0]
            for (name, ours), *theirs in zip(*self._detections.extras()):
                spread = min((each for _, each in theirs), default=None)
                judged.append(_Judged(at, PartAccuracy(self._ports[at].name, name, ours), spread))
        return judged


def _bands(source: Source) -> list[int]:
    if isinstance(source.batch, Photos):
        return [0] * source.batch.count
    levels = Levels(source.package.inputs, list(source.package.manifest["state"].values()))
    for sample in source.batch:
        levels.add(sample)
    return levels.bands()


def _runs(
    source: Source, runner: Runner, rebuilt: Rebuilt, sides: list[Iterator[list[Array]]], device: str
) -> Iterator[list[_Step]]:
    """All samples, in runs of about one length whose outputs fit in memory."""
    batch, rankings = source.batch, source.rankings(rebuilt)

    def step(sample: Sample, band: int) -> _Step:
        if source.reset_state:
            runner.reset()
        expected, *others = map(next, sides)
        return _Step(sample, [expected, list(runner.step(sample).values()), *others], next(rankings), band)

    values = sum(math.prod(port.shape) for port in (*source.package.inputs, *source.package.outputs))
    count = max(batch.count // max(_VALUES_AT_ONCE // max(values, 1), _LEAST_SAMPLES_AT_ONCE), 1)
    steps = map(step, progress(batch, f"Running on {device}", batch.count), _bands(source))
    for run in np.array_split(np.arange(batch.count), count):
        yield list(itertools.islice(steps, len(run)))
    next(steps, None)  # Ends the progress bar.


def _kind(detections: str, source: Source, rebuilt: Rebuilt) -> str:
    """Arrays may be anything, so only photos, or a package that was calibrated as a detector, are read as one."""
    counted = (source.package.manifest.get("calibration") or {}).get("detections")
    recorded = counted["kind"] if counted else rebuilt.detector
    if check_kind(detections) != "auto" or (isinstance(source.batch, Photos) and not recorded):
        return detections
    return recorded if recorded and recorded != "rows" else "none"


def _saturation(source: Source) -> str | None:
    """What `run` would say of these samples."""
    try:
        with Runner(source.package) as twin:
            for _ in twin.each(source.batch, source.reset_state):
                pass
    except AccuracyError as error:
        return str(error)
    except InputError:  # The twin is for another machine.
        pass
    return None


def _verification(
    found: _Comparison, source: Source, rebuilt: Rebuilt, runtime: str, settings: Settings
) -> Verification:
    floor, detections, check = settings.min_sqnr, found.detections(), None
    parts = found.parts(spares_the_head=bool(detections) and isinstance(floor, Unstated))
    low = [each for each in parts if each.part.sqnr_db < floor and not each.is_spared]
    close = [_is_about_as_close(each, parts) for each in low]
    close += [_finds_about_as_much(detections)] if detections and not detections.passed else []
    if close and all(close):
        samples = rebuilt.compilation.complete_samples(source.batch, _SAMPLES_TRACED, rebuilt.kernels)
        check = check_layers(source.package, rebuilt, source.runtime(traced=True), samples, settings.device)
    is_right, outputs = check is not None and check.complaint is None, []
    for at, (port, whole) in enumerate(zip(source.package.outputs, found.wholes)):
        verdicts = [
            PartVerdict(
                x.part.part, x.part.sqnr_db, is_right or x not in low, x.part.decisions, x.part.flipped, x.spread
            )
            for x in parts
            if x.output == at
        ]
        worst = min((part.sqnr_db for part in verdicts), default=whole.overall.total)
        outputs.append(OutputAccuracy(port.name, worst, whole.largest_error, whole.overall.total, verdicts))
    result = Verification(runtime, settings.device, source.batch.count, float(floor), outputs, layer_check=check)
    result.detections = detections and replace(detections, passed=detections.passed or is_right)
    return result


@np.errstate(all="ignore")
def compare(
    model: PathLike | Model, runner: Runner, batch: Batch, settings: Settings, destinations: Destinations
) -> Verification:
    package, truth = runner.package, None if settings.labels is None else _labels(settings.labels, batch.count)
    rebuilt = Rebuilt(model, package) if package.manifest["model"]["format"] == "pytorch" else None
    path = rebuilt.compilation.model.path if rebuilt else model.path if isinstance(model, Model) else model
    program = rebuilt and getattr(rebuilt.compilation.source, "program", None)
    source, gallery = Source(path, package, batch, settings.reset_state, program), None
    check_kind(settings.detections)
    if settings.draw is not None or (settings.html is not None and isinstance(batch, Photos)):
        from tvm_vx.verification.gallery import Gallery

        gallery = Gallery(batch, package.preprocessing, settings.draw, destinations)
    sides = [source.run(runtime := source.runtime())]
    rebuilt = rebuilt or Rebuilt(model, package)
    compilation, found = (
        rebuilt.compilation,
        _Comparison(source, rebuilt, _kind(settings.detections, source, rebuilt), gallery),
    )
    sides += source.other_kernel_sets(runtime) if compilation.is_quantized else []
    for steps in _runs(source, runner, rebuilt, sides, settings.device):
        found.add(steps)

    result = _verification(found, source, rebuilt, runtime.name, settings)
    result.saturation = None if result.passed else _saturation(source)
    result.top1 = None if truth is None else found.classes.right(truth)
    # Scores that are each a yes or a no, such as a mask's, have no best class unless labels say so.
    is_ranked = truth is not None or all(part.name != OverHalf.name for part in result.outputs[0].parts)
    result.agreement = found.classes.agreement if is_ranked and not result.detections else None
    if settings.per_layer:
        samples = compilation.complete_samples(batch, _SAMPLES_PER_LAYER, rebuilt.kernels)
        graph, fallback = compilation.real_graph, compilation.fallback_precision
        result.layers = layer_errors(graph, compilation.plan, fallback, samples, rebuilt.kernels)
        result.first_departure = rebuilt.first_departure(samples[-1]) if settings.device == "sim" else None
    if settings.html is not None:
        page = render_page(
            Path(__file__).with_name("page.html.j2"),
            name=package.manifest["model"]["name"],
            result=result,
            lines=summary(result),
            pictures=gallery.worst if gallery else [],
        )
        destinations.write({settings.html: page})
    return result
