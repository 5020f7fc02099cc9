"""Comparing a package with its source model."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tvm_vx.destinations import Destinations
from tvm_vx.errors import AccuracyError, InputError
from tvm_vx.files import PathLike
from tvm_vx.formats import Array
from tvm_vx.frontend.model import Model
from tvm_vx.options import TASKS, check_choice
from tvm_vx.package.archive import Package
from tvm_vx.pages import render_page
from tvm_vx.progress import progress
from tvm_vx.runtime.finding import objects_at, placement_of
from tvm_vx.runtime.inputs.photos import Photos
from tvm_vx.runtime.inputs.samples import Batch, Sample
from tvm_vx.runtime.inputs.sounds import Sounds
from tvm_vx.runtime.runner import Runner
from tvm_vx.runtime.waveforms import Waveforms
from tvm_vx.tasks import best_class
from tvm_vx.tasks.detect.heads import check_kind
from tvm_vx.tasks.recognition import OF_OBJECTS
from tvm_vx.tasks.tokens import token_input
from tvm_vx.verification.free_running import run_freely
from tvm_vx.verification.labels.reading import read_labels
from tvm_vx.verification.labels.scores import LabelledScore, Labels
from tvm_vx.verification.layers.errors import layer_errors
from tvm_vx.verification.layers.quantized_layers import check_file, check_layers
from tvm_vx.verification.measure.decisions import OverHalf
from tvm_vx.verification.measure.levels import Levels
from tvm_vx.verification.outputs import OutputComparison, SampleResults
from tvm_vx.verification.rebuilt import Rebuilt
from tvm_vx.verification.result import LayerCheck, Verification
from tvm_vx.verification.sound import Clip, SoundComparison
from tvm_vx.verification.sources.source import Source
from tvm_vx.verification.text import summary
from tvm_vx.verification.verdict import ABOUT_AS_CLOSE_DB, check_unrounded, verdict_on

if TYPE_CHECKING:
    from tvm_vx.verification.gallery import Gallery


_SAMPLES_PER_LAYER = 8
_SAMPLES_TRACED = 2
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
    task: str = "auto"
    leeway_db: float = ABOUT_AS_CLOSE_DB
    """How much farther from a quantized source a result may be than that source's own kernel sets are."""
    layer_leniency: float = 1.0
    """The share of the usual error that each layer of a TFLite file may have."""


def _bands(source: Source) -> list[int]:
    if isinstance(source.batch, Photos):
        return [0] * source.batch.count
    levels = Levels(source.package.inputs, source.package.optional_inputs)
    for sample in source.batch:
        levels.add(sample)
    return levels.bands()


def _in_runs(
    source: Source, runner: Runner, rebuilt: Rebuilt, sides: list[Iterator[list[Array]]], device: str
) -> Iterator[list[SampleResults]]:
    """All samples, in runs of about one length whose outputs fit in memory."""
    batch, rankings = source.batch, source.rankings(rebuilt)

    def results_of(at: int, sample: Sample, band: int) -> SampleResults:
        if source.starts_afresh(at):
            runner.reset()
        expected, *of_kernel_sets = map(next, sides)
        ours = list(runner.step(sample).values())
        return SampleResults(at, sample, [expected, ours, *of_kernel_sets], next(rankings), band)

    values = sum(math.prod(port.shape) for port in (*source.package.inputs, *source.package.outputs))
    at_once = max(_VALUES_AT_ONCE // max(values, 1), _LEAST_SAMPLES_AT_ONCE)
    results = map(
        results_of, itertools.count(), progress(source.samples(), f"Running on {device}", batch.count), _bands(source)
    )
    for run in np.array_split(np.arange(batch.count), max(batch.count // at_once, 1)):
        yield list(itertools.islice(results, len(run)))
    next(results, None)  # Ends the progress bar.


def _task_name(asked: str, package: Package, rebuilt: Rebuilt) -> str:
    """Unless one is asked for, the task that the package was compiled for."""
    made_by = rebuilt.imported.saved.plan if rebuilt.imported.saved else package.manifest.calibration
    recorded = made_by.task if made_by else None
    if asked != "auto":
        return asked
    return recorded or (
        stated if (stated := package.manifest.options.task) != "auto" else rebuilt.imported.data.task_name
    )


def _detector_kind(asked: str, source: Source, rebuilt: Rebuilt, task: str) -> str:
    """Arrays may be anything, so only photos, or a package that was calibrated as a detector, are read as one."""
    calibration, saved = source.package.manifest.calibration, rebuilt.imported.saved
    if calibration and calibration.detections:
        recorded = calibration.detections["kind"]
    else:
        recorded = saved.plan.detector if saved else None
    if asked != "auto" or ((isinstance(source.batch, Photos) or task in OF_OBJECTS) and not recorded):
        return asked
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


def _gallery(package: Package, batch: Batch, settings: Settings, destinations: Destinations) -> "Gallery | None":
    if settings.draw is None and (settings.html is None or not isinstance(batch, Photos)):
        return None
    from tvm_vx.verification.gallery import Gallery

    return Gallery(batch, package, settings.draw, destinations)


def _layer_check(source: Source, rebuilt: Rebuilt, settings: Settings) -> LayerCheck:
    samples = rebuilt.complete_samples(source.samples(), _SAMPLES_TRACED)
    if source.package.manifest.delegate:
        return check_file(source.package, rebuilt, source.runtime(traced=True), samples, settings.layer_leniency)
    return check_layers(source.package, rebuilt, source.runtime(traced=True), samples, settings.device)


def _add_classes(result: Verification, compared: OutputComparison, labels: Array | None) -> None:
    result.top1 = None if labels is None else compared.classes.right(labels)
    if right := result.top1:
        result.labelled_scores = [
            LabelledScore("top-1", *(right[side] / result.samples for side in ("source", "package")))
        ]
    # Scores that are each a yes or a no, such as a mask's, have no best class unless labels say so.
    is_ranked = labels is not None or all(part.name != OverHalf.name for part in result.outputs[0].parts)
    is_ranked &= labels is not None or not compared.starts_with_a_signal
    result.agreement = (
        compared.classes.agreement if is_ranked and result.task_name in ("values", *best_class.NAMES) else None
    )


def _add_labelled(labels: Labels, source: Source, results: list[SampleResults]) -> None:
    package = source.package
    for each in results:
        across, down = placed = placement_of(package, source.batch, each.number)
        sides = [objects_at(package, side, placed, labels.thresholds) for side in each.by_name(package.outputs)]
        labels.add(each.number, (across.picture, down.picture), sides)


def _add_layers(result: Verification, rebuilt: Rebuilt, source: Source) -> None:
    samples, planned = rebuilt.complete_samples(source.samples(), _SAMPLES_PER_LAYER), rebuilt.planned
    result.layers = layer_errors(planned.graph, planned.plan, rebuilt.imported.fallback_precision, samples)
    result.first_departure = rebuilt.first_mismatch(samples[-1]) if result.device == "sim" else None


def _page(name: str, result: Verification, gallery: "Gallery | None", clips: list[Clip]) -> bytes:
    template, pictures = Path(__file__).with_name("page.html.j2"), gallery.worst if gallery else []
    return render_page(template, name=name, result=result, lines=summary(result), pictures=pictures, clips=clips)


@np.errstate(all="ignore")
def compare(
    model: PathLike | Model, runner: Runner, batch: Batch, settings: Settings, destinations: Destinations
) -> Verification:
    package = runner.package
    if isinstance(batch, Sounds) and settings.labels is None:
        batch = batch.at_two_levels()
    labels = None if settings.labels is None else read_labels(settings.labels, package, batch)
    if settings.per_layer and package.manifest.delegate:
        raise InputError("--per-layer needs a package, and this is a TFLite file. Compile without --output-format.")
    check_kind(settings.detections)
    check_choice("--task", settings.task, TASKS)
    gallery = _gallery(package, batch, settings, destinations)
    # PyTorch's program comes from the import. Any other runtime goes first, and says best if the file is another's.
    rebuilt = Rebuilt(model, package) if package.manifest.model.format == "pytorch" else None
    loaded = rebuilt.imported.source if rebuilt else model
    path = loaded.path if isinstance(loaded, Model) else loaded
    program = getattr(loaded, "program", None) if rebuilt else None
    source = Source(path, package, batch, settings.reset_state, program, runner.seed)
    runtime = source.runtime()
    sides = [source.run(runtime)]
    rebuilt = rebuilt or Rebuilt(model, package)
    if rebuilt.imported.is_quantized:
        sides += source.other_kernel_sets(runtime)
    elif unrounded := source.unrounded(runtime):
        sides.append(unrounded)

    task = _task_name(settings.task, package, rebuilt)
    kind = _detector_kind(settings.detections, source, rebuilt, task)
    compared = OutputComparison(package, rebuilt.imported, task, kind, gallery)
    is_dynamic = len(sides) > 1 and not rebuilt.imported.is_quantized
    with_unrounded = OutputComparison(package, rebuilt.imported, task, kind, None) if is_dynamic else None
    is_heard = task == "sound" and Waveforms.of(package.manifest.sound, batch)
    heard = SoundComparison(package, batch) if is_heard else None
    for results in _in_runs(source, runner, rebuilt, sides, settings.device):
        compared.add(results)
        if with_unrounded:
            with_unrounded.add([each.against_the_last() for each in results])
        if heard:
            heard.add(results)
        if isinstance(labels, Labels):
            _add_labelled(labels, source, results)

    floor, check = settings.min_sqnr, partial(_layer_check, source, rebuilt, settings)
    if with_unrounded:
        check = partial(check_unrounded, with_unrounded, package.outputs, floor)
    verdict = verdict_on(compared, package.outputs, floor, check, settings.leeway_db)
    result = Verification(runtime.name, settings.device, batch.count, float(floor), verdict.outputs)
    result.detections, result.layer_check = verdict.detections, verdict.layer_check
    result.scores = verdict.scores
    if heard:
        result.outputs = heard.judged(result.outputs, [*package.manifest.state], floor)
    result.task_name = compared.task_name if result.all_scores else "sound" if task == "sound" else "values"
    # The simulator would take as long again, and the twin has its numbers.
    if (
        result.task_name == "tokens"
        and settings.device != "sim"
        and (token := token_input(rebuilt.imported.model.graph))
    ):
        result.free_running = run_freely(source, runner, token)
    result.saturation = None if result.passed else _saturation(source)
    _add_classes(result, compared, None if isinstance(labels, Labels) else labels)
    if isinstance(labels, Labels):
        result.labelled_scores = labels.scores()
    if settings.per_layer:
        _add_layers(result, rebuilt, source)
    if settings.html is not None:
        destinations.write(
            {settings.html: _page(package.manifest.model.name, result, gallery, heard.clips() if heard else [])}
        )
    return result
