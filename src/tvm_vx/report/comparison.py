"""Comparing a package with its source model."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tvm_vx.accuracy.decisions import OverHalf
from tvm_vx.accuracy.detections import DetectionCount
from tvm_vx.accuracy.detectors import Detector, Listing, check_kind, listing, recognise
from tvm_vx.accuracy.measure import Measure, PartAccuracy
from tvm_vx.accuracy.readings import readings
from tvm_vx.errors import InputError
from tvm_vx.files import PathLike, write_text
from tvm_vx.formats import Array, sqnr_db
from tvm_vx.frontend.model import Model
from tvm_vx.ir.postprocessing import postprocessing
from tvm_vx.options import Unstated
from tvm_vx.progress import progress
from tvm_vx.report import tallies
from tvm_vx.report.layer_check import check_layers
from tvm_vx.report.layer_errors import layer_errors
from tvm_vx.report.page import render_verification
from tvm_vx.report.rebuilt import Rebuilt
from tvm_vx.report.source import Source
from tvm_vx.report.verification import DetectionVerdict, LayerCheck, OutputAccuracy, PartVerdict, Verification
from tvm_vx.runtime.photos import Photos
from tvm_vx.runtime.preprocessing import image_input
from tvm_vx.runtime.runner import Runner
from tvm_vx.runtime.samples import Batch, Sample, read_arrays

if TYPE_CHECKING:
    from tvm_vx.report.gallery import Gallery

log = logging.getLogger(__name__)

_SAMPLES_PER_LAYER = 8
_SAMPLES_TRACED = 2
# Two results that each round in their own way differ by chance, and by this much more on a few samples.
_ABOUT_AS_CLOSE_DB = 6.0
_VALUES_AT_ONCE, _LEAST_SAMPLES_AT_ONCE = 1 << 23, 8


@dataclass(frozen=True)
class _Step:
    sample: Sample
    sides: Sequence[Sequence[Array]]
    """The outputs of the source, of the package, and of the source's other kernel sets."""
    rankings: dict[int, Array]


def _labels(given: PathLike | Array, count: int) -> Array:
    arrays = [given] if isinstance(given, np.ndarray) else list(read_arrays(given).values())
    if len(arrays) != 1 or arrays[0].size != count or arrays[0].dtype.kind not in "iuf":
        raise InputError(
            f"--labels needs one class number for each of the {count} samples. Give an .npy file of that many."
        )
    return np.ravel(arrays[0])


def _is_about_as_close(part: PartAccuracy, spread: float | None, values_spread: float | None) -> bool:
    # Decisions are few, so one kernel set may flip none where another flips some. They may be as far off as values.
    allowed = [each for each in (spread, values_spread if part.decisions else None) if each is not None]
    return bool(allowed) and part.sqnr_db >= min(allowed) - _ABOUT_AS_CLOSE_DB


def _misses(count: DetectionCount) -> int:
    return count.lost + count.invented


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
        self.parts: list[tallies.Parts] = []
        self.wholes, self.classes = [tallies.Whole() for _ in self._ports], tallies.Classes(self._ports[0])
        self.detector: Detector | None = None
        self.detections: tallies.Detections | None = None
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

    def add(self, steps: Sequence[_Step]) -> None:
        expected = [step.sides[0] for step in steps]
        reals = [[[port.real(x) for port, x in zip(self._ports, side)] for side in step.sides] for step in steps]
        if not self.parts:
            self.parts = [tallies.Parts() for _ in steps[0].sides[1:]]
            self.detector = self._recognised([sides[0] for sides in reals])
            if self.detector:
                self.detections = tallies.Detections(self.detector, isinstance(self.detector, Listing))
        skipped = self.detector.outputs if isinstance(self.detector, Listing) else []
        if ragged := [port.name for at, port in enumerate(self._ports) if port.length and at not in skipped]:
            raise InputError(f"verify cannot line up the rows of '{ragged[0]}'. Compile with a --cut-after before it.")
        rankings = {at: [step.rankings[at] for step in steps] for at in steps[0].rankings}
        measure = Measure(self._ports, self._readings, expected, rankings, skipped)
        for side, parts in enumerate(self.parts, 1):
            parts.add(measure, [step.sides[side] for step in steps])
        for at, whole in enumerate(self.wholes):
            whole.add(*([sides[side][at] for sides in reals] for side in (0, 1)))
        for step, sides in zip(steps, reals):
            self.classes.add(*(firsts := [sides[0][0], sides[1][0]]))
            found = self.detections.add(sides) if self.detections else []
            if self._gallery:
                self._gallery.add(self._seen, step.sample, firsts, found, 0 if found else sqnr_db(*firsts))
            self._seen += 1


def _runs(
    source: Source, runner: Runner, rebuilt: Rebuilt, sides: list[Iterator[list[Array]]], device: str
) -> Iterator[list[_Step]]:
    """All samples, in runs of about one length whose outputs fit in memory."""
    batch, rankings = source.batch, source.rankings(rebuilt)

    def step(sample: Sample) -> _Step:
        if source.reset_state:
            runner.reset()
        expected, *others = map(next, sides)
        return _Step(sample, [expected, list(runner.step(sample).values()), *others], next(rankings))

    values = sum(math.prod(port.shape) for port in (*source.package.inputs, *source.package.outputs))
    count = max(batch.count // max(_VALUES_AT_ONCE // max(values, 1), _LEAST_SAMPLES_AT_ONCE), 1)
    steps = map(step, progress(batch, f"Running on {device}", batch.count))
    for run in np.array_split(np.arange(batch.count), count):
        yield list(itertools.islice(steps, len(run)))
    next(steps, None)  # Ends the progress bar.


def _kind(detections: str, source: Source) -> str:
    """Arrays may be anything, so only photos, or a package that was calibrated as a detector, are read as one."""
    recorded = (source.package.manifest.get("calibration") or {}).get("detections")
    if check_kind(detections) != "auto" or (isinstance(source.batch, Photos) and not recorded):
        return detections
    return recorded["kind"] if recorded and recorded["kind"] != "rows" else "none"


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
    detections: str = "auto",
    draw: PathLike | None = None,
    html: PathLike | None = None,
) -> Verification:
    package, truth = runner.package, None if labels is None else _labels(labels, batch.count)
    rebuilt = Rebuilt(model, package) if package.manifest["model"]["format"] == "pytorch" else None
    path = rebuilt.compilation.model.path if rebuilt else model.path if isinstance(model, Model) else model
    source = Source(path, package, batch, reset_state, rebuilt and getattr(rebuilt.compilation.source, "program", None))
    kind, gallery = _kind(detections, source), None
    if draw is not None or (html is not None and isinstance(batch, Photos)):
        from tvm_vx.report.gallery import Gallery

        gallery = Gallery(batch, package.preprocessing, draw)
    sides = [source.run(runtime := source.runtime())]
    rebuilt = rebuilt or Rebuilt(model, package)
    compilation, found = rebuilt.compilation, _Comparison(source, rebuilt, kind, gallery)
    sides += source.other_kernel_sets(runtime) if compilation.is_quantized else []
    for steps in _runs(source, runner, rebuilt, sides, device):
        found.add(steps)

    (figures, *others), counts = (
        (each.figures() for each in found.parts),
        found.detections and found.detections.counts(),
    )
    if counts and not counts[0].source and not isinstance(found.detector, Listing):
        log.warning("The source detects nothing in these samples, so its raw outputs are judged instead.")
        counts = counts if counts[0].invented else None
    is_spared = found.detector.outputs if found.detector and counts and isinstance(min_sqnr, Unstated) else []
    spreads = [min(part.sqnr_db for _, part in same) for same in zip(*others)] or [None] * len(figures)
    firsts = {at: spread for (at, _), spread in zip(figures[::-1], spreads[::-1])}
    close = [
        _is_about_as_close(part, spread, firsts[at])
        for (at, part), spread in zip(figures, spreads)
        if part.sqnr_db < min_sqnr and at not in is_spared
    ]
    own_misses = max(map(_misses, counts[1:]), default=None) if counts else None
    if counts and not counts[0].holds:
        close.append(own_misses is not None and _misses(counts[0]) <= 2 * own_misses)
    check: LayerCheck | None = None
    if close and all(close):
        samples = compilation.complete_samples(batch, _SAMPLES_TRACED, rebuilt.kernels)
        check = check_layers(package, rebuilt, source.runtime(traced=True), samples, device)
    is_right, outputs = check is not None and check.complaint is None, []
    for at, (port, whole) in enumerate(zip(package.outputs, found.wholes)):
        parts = [
            PartVerdict(
                x.part, x.sqnr_db, x.sqnr_db >= min_sqnr or is_right or at in is_spared, x.decisions, x.flipped, spread
            )
            for (owner, x), spread in zip(figures, spreads)
            if owner == at
        ]
        worst = min((part.sqnr_db for part in parts), default=whole.overall.total)
        outputs.append(OutputAccuracy(port.name, worst, whole.largest_error, whole.overall.total, parts))
    result = Verification(runtime.name, device, batch.count, float(min_sqnr), outputs, layer_check=check)
    if counts:
        result.detections = DetectionVerdict(
            **vars(counts[0]), passed=counts[0].holds or is_right, source_misses=own_misses
        )
    result.top1 = None if truth is None else found.classes.right(truth)
    # Scores that are each a yes or a no, such as a mask's, have no best class unless labels say so.
    is_ranked = truth is not None or all(part.name != OverHalf.name for part in outputs[0].parts)
    result.agreement = found.classes.agreement if is_ranked and not counts else None
    if per_layer:
        samples = compilation.complete_samples(batch, _SAMPLES_PER_LAYER, rebuilt.kernels)
        graph, fallback = compilation.real_graph, compilation.fallback_precision
        result.layers = layer_errors(graph, compilation.plan, fallback, samples, rebuilt.kernels)
        result.first_departure = rebuilt.first_departure(samples[-1]) if device == "sim" else None
    if html is not None:
        write_text(
            html, render_verification(package.manifest["model"]["name"], result, gallery.worst if gallery else [])
        )
    return result
