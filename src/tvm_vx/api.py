"""The Python calls behind the commands of `vxc`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from tvm_vx import delegation, several_shapes, stages
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.destinations import Destinations
from tvm_vx.errors import InputError
from tvm_vx.export import dumps, outputs
from tvm_vx.export.acceptance import getting_ready
from tvm_vx.export.packaging import Findings, package_of
from tvm_vx.export.task_steps import TaskFinder
from tvm_vx.export.written import Written
from tvm_vx.files import PathLike
from tvm_vx.formats import FLOOR_DB, Array
from tvm_vx.frontend.implied import what_was_taken
from tvm_vx.frontend.model import Model
from tvm_vx.inspection.report import Report, inspect_package
from tvm_vx.ir.garbage import collecting_rarely, give_back_memory
from tvm_vx.notes import Notes, explained
from tvm_vx.options import OptionKeywords, Options, Unstated
from tvm_vx.package.archive import Package
from tvm_vx.package.decoders.task import StoredTask
from tvm_vx.parallel import Job
from tvm_vx.pipeline import PassTimer
from tvm_vx.quantization.evaluation.evaluator import is_worth_a_fork
from tvm_vx.quantization.stored.writing import plan_text
from tvm_vx.runtime.inputs.photos import files_in
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.runtime.runner import Runner
from tvm_vx.stages import Imported, Lowered, Planned
from tvm_vx.target import Target, parse_target
from tvm_vx.tuning.candidates import Tuned, tuned
from tvm_vx.tuning.records import Records
from tvm_vx.tuning.tasks import tuned_schedules
from tvm_vx.verification.comparison import Settings, compare
from tvm_vx.verification.labels.reading import label_files
from tvm_vx.verification.layers.errors import accumulated_errors
from tvm_vx.verification.result import Verification

log = logging.getLogger(__name__)

_FLOOR_DB = Unstated(FLOOR_DB)
_SAMPLES_BY_LAYER = 3


def _accuracy_by_layer(planned: Planned, samples: Sequence[Sample]) -> dict[str, float]:
    if not samples:
        return {}
    give_back_memory(planned.graph)
    found = accumulated_errors(planned.graph, planned.plan, planned.imported.fallback_precision, samples)
    return {name: round(db, 1) for name, db in found.items()}


def _claimed(
    imported: Imported, given: Options, request: outputs.Request, others: Sequence[PathLike | None], force: bool
) -> Destinations:
    """Every file that will be written is checked before any time is spent."""
    read = [*imported.source.files, given.quantization, given.names, given.anchors, *files_in(given.calibration)]
    destinations = Destinations(read, force)
    request.claim(destinations, imported.target.chip)
    for path in others:
        destinations.claim(path)
    return destinations


def _planned(records: Records, imported: Imported) -> tuple[Tuned, list[Sample]]:
    """Without the planner and its copies of the weights, and with a few of its samples."""
    found = tuned(records, imported)
    samples = found.planned.planner.samples[:_SAMPLES_BY_LAYER] if found.planned.planner else []
    return replace(found, planned=replace(found.planned, planner=None)), samples


def _task(finder: TaskFinder, planned: Planned, given: Options, notes: Notes) -> StoredTask | None:
    task, imported = finder.checked(finder.task(planned.plan)), planned.imported
    if finder.doubt:
        notes.add(finder.doubt)
    if taken := what_was_taken(given, imported.options, imported.source, task.name if task else None):
        log.info("Taken from the model's metadata: %s.", ", ".join(taken))
    return task


def _explain_fitting(lowered: Lowered, output_format: str) -> None:
    if (photos := lowered.preprocessing) and photos.camera_size and lowered.npu_graphs:
        place = "the NPU" if photos.fits_on_the_npu else "the host"
        why = "this format has no host" if output_format in outputs.NPU_ONLY else "the estimate is lower there"
        log.info("Frames of %dx%d are fitted to the model on %s, because %s.", *photos.camera_size, place, why)


def _package(request: outputs.Request, given: Options, records: Records, imported: Imported) -> Written:
    finder = TaskFinder(imported)
    with getting_ready(imported.target.chip):
        finder.task()  # Its refusals come before the time for calibration.
        best, samples = _planned(records, imported)
    notes, is_slow = explained(best.planned), is_worth_a_fork(best.planned.graph, len(samples))
    task = _task(finder, best.planned, given, notes)
    with Job(partial(_accuracy_by_layer, best.planned, samples), bool(samples) and is_slow) as by_layer:
        taken = request.accepted(stages.quantize(best.planned), best.choices, notes)
        accuracy = by_layer.result()
    schedules = tuned_schedules(records, taken.lowered.partitioned.main, machine_for(imported.target.host))
    if records.folder is not None and not (schedules or best.is_known):
        notes.add(
            f"The tuning records '{records.folder}' hold nothing for this model on this target, so the defaults stand."
        )
    findings = Findings(notes.all, accuracy, schedules, taken.schedules, task)
    package, code = request.finished(package_of(taken.lowered, findings), taken)
    return Written(package, taken.lowered, findings, best.planned, code)


def _tflite_file(request: outputs.Request, given: Options, records: Records, imported: Imported) -> Written:
    finder = TaskFinder(imported)
    finder.task()
    chosen = delegation.choose(request, imported, records)
    if records.folder is not None and not chosen.nbg:
        chosen.notes.add(f"The tuning records '{records.folder}' serve only an NBG, and this file has none.")
    findings = Findings(chosen.notes.all, task=_task(finder, chosen.planned, given, chosen.notes))
    return Written(chosen.file.finished(findings, chosen.nbg), chosen.file.lowered, findings, chosen.planned)


@np.errstate(all="ignore")
@collecting_rarely()
def compile(
    model: PathLike | Model,
    target: str | Target,
    output: PathLike | None = None,
    *,
    output_format: str = "tar",
    board_api: str | None = None,
    nbg_version: int | str | None = None,
    precompile: bool | None = None,
    name: str | None = None,
    delegate: str | None = None,
    tuning_records: PathLike | None = None,
    save_quantization: PathLike | None = None,
    dump_code: Sequence[str] = (),
    pass_times: dict[str, float] | None = None,
    force: bool = False,
    **options: Unpack[OptionKeywords],
) -> Package:
    """Compile a model, and write the result if `output` is given. `options` are the fields of `Options`.

    `board_api` and `nbg_version` default to the chip's. `precompile` stores each region's NBG in a package, and by
    default does so if the target or a cross compiler names a board's CPU. `name` is the prefix of a C or C++
    project's symbols, and `delegate` what a TFLite file is for. `pass_times` is filled with the seconds that each pass
    took. `force` replaces files that the user changed, or that are no results. A result under the floor raises
    `AccuracyError`, and nothing is written.
    """
    request = outputs.Request(output, output_format, board_api, nbg_version, precompile, name, delegate)
    request.check(parse_target(target), dump_code)
    given = Options(**options)
    several_shapes.check(request, given, bool(dump_code or save_quantization))
    records, shapes = Records(tuning_records), [stages.import_model(model, target, each) for each in given.each_shape]
    if pass_times is not None:
        shapes = [replace(each, pipeline=replace(each.pipeline, run_pass=PassTimer(pass_times))) for each in shapes]
    imported = shapes[0]
    dump_paths = {kind: dumps.beside(output, kind) for kind in dump_code if output is not None}
    destinations = _claimed(imported, given, request, [save_quantization, *dump_paths.values()], force)
    if save_quantization is not None and not imported.is_planned:
        raise InputError(
            "--save-quantization has nothing to save. Give --calibration, and a chip or an integer --precision."
        )

    make = partial(_tflite_file if output_format == "tflite" else _package, request, given, records)
    first, *_ = made = several_shapes.each_made(shapes, make)
    package = request.write(made, destinations)
    _explain_fitting(first.lowered, output_format)
    for kind, path in dump_paths.items():
        destinations.write({path: dumps.content(kind, package, first.lowered, first.findings)})
    if save_quantization is not None:
        destinations.write({save_quantization: plan_text(first.planned.stored_plan).encode()})
    return package


def verify(
    model: PathLike | Model,
    package: PathLike | Package,
    inputs: PathLike | Mapping[str, Any] | Array,
    *,
    device: str = "cpu",
    labels: PathLike | Array | None = None,
    per_layer: bool = False,
    min_sqnr: float = _FLOOR_DB,
    reset_state: bool = False,
    detections: str = "auto",
    task: str = "auto",
    draw: PathLike | None = None,
    html: PathLike | None = None,
    threads: int | None = None,
    driver_log: PathLike | None = None,
    rpc_tracker: str | None = None,
    rpc_key: str | None = None,
    force: bool = False,
    entry_point: str | None = None,
    seed: int = 0,
) -> Verification:
    """Compare a package with its source model in onnxruntime or LiteRT. The last seven keywords are `Runner`'s.

    A model with a task is judged by its score, and by `min_sqnr` too only if that is given. `draw` is a folder for the
    photos with boxes or masks on them, and `html` a page with the worst of them.
    """
    destinations = Destinations([model, package, *label_files(labels), *files_in(inputs)], force)
    destinations.claim(html)
    destinations.claim(driver_log)
    passed: dict[str, Any] = {"rpc_tracker": rpc_tracker, "rpc_key": rpc_key, "entry_point": entry_point, "seed": seed}
    with Runner(package, device, threads=threads, driver_log=driver_log, force=force, checks=False, **passed) as runner:
        settings = Settings(device, labels, min_sqnr, reset_state, per_layer, detections, draw, html, task)
        batch = runner.batch(inputs)  # It turns the runner to the shape that suits them.
        return compare(model, runner, batch, settings, destinations)


def inspect(package: PathLike | Package, *, sort: str = "model", entry_point: str | None = None) -> Report:
    """A package's layers, fallbacks, and estimated time and memory. `sort="time"` puts the costliest layer first."""
    return inspect_package(Package.open(package).at(entry_point), sort)
