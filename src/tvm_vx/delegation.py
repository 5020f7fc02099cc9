"""Choosing how a model goes into a TFLite file.

A delegate gives the NN engine only uint8 with one scale for each tensor, so that is tried first. A model that needs
more is planned for the chip itself. The file then holds fp32 where that plan has 16 bits, and an NBG holds the plan.
"""

import logging
from dataclasses import dataclass, replace

from tvm_vx import stages
from tvm_vx.errors import AccuracyError, InputError, UnsupportedError, first_line
from tvm_vx.export.outputs import Request
from tvm_vx.export.packaging import Findings
from tvm_vx.export.tflite.cached_nbg import CachedNbg, cached_nbg
from tvm_vx.export.tflite.packaging import BuiltinFile, check_ports
from tvm_vx.formats import FLOOR_DB
from tvm_vx.notes import Notes, explained
from tvm_vx.options import Unstated
from tvm_vx.relay_passes.quantize.lower_per_channel import is_per_channel
from tvm_vx.runtime.driver import sdk
from tvm_vx.stages import Imported, Placement, Planned
from tvm_vx.target.delegates import Delegate
from tvm_vx.trials import passes_verify
from tvm_vx.tuning.candidates import Tuned, tuned
from tvm_vx.tuning.records import Records

log = logging.getLogger(__name__)

_WEIGHT_TOLERANCES = (0.6, 0.3, 0.15)
"""In steps of each layer's result. A smaller one takes more parts, and so more time."""
# Less than `verify` allows, so that other samples pass there too.
_LEEWAY_DB, _LAYER_LENIENCY = 3.0, 0.85
# A second file has to earn its trouble.
_WORTH_AN_NBG = 0.8
_ELSEWHERE = "Use --delegate vx, or --output-format c."


@dataclass(frozen=True)
class Chosen:
    file: BuiltinFile
    planned: Planned
    """With an NBG, it is the NBG's."""
    notes: Notes
    nbg: CachedNbg | None = None


def _file(planned: Planned, fits_frames: bool = True) -> BuiltinFile:
    return BuiltinFile(stages.lower(stages.quantize(planned), None, Placement(False, fits_on_the_npu=fits_frames)))


def _planned(imported: Imported) -> Planned:
    return stages.plan(stages.prepare(imported))


def _is_as_good_as_its_source(planned: Planned) -> bool:
    """A deep quantized model amplifies any rounding, in its own runtime too. `verify` allows for that."""
    imported, options = planned.imported, planned.imported.options
    floor = Unstated(FLOOR_DB + _LEEWAY_DB) if isinstance(options.min_sqnr, Unstated) else options.min_sqnr
    draft = _file(planned, fits_frames=False).draft(Findings())
    return passes_verify(imported, draft, floor, leeway_db=_LEEWAY_DB, layer_leniency=_LAYER_LENIENCY)


def _parted(imported: Imported, delegate: Delegate) -> Planned | None:
    """With the fewest parts that keep the results."""
    for tolerance in _WEIGHT_TOLERANCES:
        log.info("Giving per-channel layers one scale for each part, within %g steps.", tolerance)
        planned = replace(_planned(imported.through(delegate, tolerance)), planner=None)
        assert planned.outcome is not None
        if _is_as_good_as_its_source(planned):
            runs = planned.plan.arrangement.runs
            note = (
                f"Numbers changed: {len(runs)} per-channel layers became {sum(map(len, runs.values()))} with one scale "
                "each, which the NN engine takes. --keep-numbers forbids this."
            )
            return replace(planned, outcome=replace(planned.outcome, shortfall=None, is_wrong=False), notes=(note,))
    return None


def _needs_parting(imported: Imported, delegate: Delegate) -> bool:
    takes_them = delegate.uses_the_vendors_driver and imported.target.chip and imported.target.chip.stream_processor
    return imported.is_quantized and not takes_them and any(map(is_per_channel, stages.prepare(imported).graph.nodes))


def _in_8_bits(imported: Imported, delegate: Delegate) -> Planned | None:
    """The best plan that has every layer in uint8, if one can be tried."""
    options = imported.options
    if not imported.calibrates or options.precision not in ("auto", "uint8"):
        return None
    if _needs_parting(imported, delegate):
        return None if options.keep_numbers else _parted(imported, delegate)
    return replace(_planned(imported.through(delegate)), planner=None)


def _why_not_in_8_bits(imported: Imported) -> str:
    if imported.options.keep_numbers:
        return "Leave out --keep-numbers."
    if imported.saved:
        return "Give --calibration in place of --quantization."
    return _ELSEWHERE if imported.calibrates else "Give --calibration, so that they can be quantized for it."


def _for_teflon(imported: Imported, delegate: Delegate) -> Chosen:
    if imported.options.precision not in ("auto", "uint8"):
        raise InputError(f"{delegate.title} computes only in uint8. Leave out --precision.")
    planned = _in_8_bits(imported, delegate)
    if planned is None and imported.calibrates and not imported.options.keep_numbers:
        raise AccuracyError(
            f"{delegate.title} takes only one scale for a layer's weights, and with that the model's results are not "
            f"kept. {_ELSEWHERE} Nothing was written."
        )
    planned = planned or replace(_planned(imported.through(delegate)), planner=None)
    file = _file(planned)
    if wide := file.wide_layers:
        raise InputError(
            f"{delegate.title} computes only in uint8 with one scale for each tensor, and {len(wide)} layer(s) are "
            f"not in that, such as '{wide[0]}'. {_why_not_in_8_bits(imported)}"
        )
    return Chosen(file, planned, explained(planned))


def _widened(native: Planned, delegate: Delegate) -> Planned:
    """The reported accuracy has to be that of the file."""
    imported = native.imported.through(delegate)
    outcome = (
        native.planner.through(imported.pipeline).measured(native.plan, {}, imported.goal) if native.planner else None
    )
    return replace(native, imported=imported, outcome=outcome, planner=None)


def _nbg(request: Request, best: Tuned, file: BuiltinFile, notes: Notes) -> CachedNbg | None:
    slow, is_asked_for = file.delegated.slow_layers, request.needs_nbgs
    if not (slow or is_asked_for):
        return None
    obstacle = "--no-precompile leaves it out" if request.precompile is False else "there is no SDK"
    if request.precompile is not False and sdk.find():
        try:
            nbg = cached_nbg(best.planned, best.choices, file.delegated, request.version_for(file.delegated.chip))
        except UnsupportedError as error:
            if is_asked_for:
                raise UnsupportedError(
                    f"This file can have no NBG: {first_line(error)}. Use --output-format c."
                ) from error
            obstacle = first_line(error).rstrip(".")
        else:
            if is_asked_for or nbg.estimate["latency_ms"]["likely"] < _WORTH_AN_NBG * file.delegated.estimate().ms:
                return nbg
            obstacle = "one would be little faster"
    notes.add(
        f"The delegate runs {len(slow)} layer(s) on the slow shader, such as '{slow[0]}': they are not in uint8 with "
        f"one scale for each tensor. There is no NBG beside the file, because {obstacle}."
        + " With --calibration they may be."
        * (not best.planned.imported.is_planned)
    )
    return None


def _for_the_chip(request: Request, imported: Imported, delegate: Delegate, records: Records) -> Chosen:
    best = tuned(records, imported)
    notes, widened = explained(best.planned), _widened(best.planned, delegate)
    if widened.outcome and widened.outcome.is_wrong and imported.options.precision == "auto":
        raise AccuracyError(f"As builtin operators: {widened.outcome.shortfall} Nothing was written.")
    best, file = replace(best, planned=replace(best.planned, planner=None)), _file(widened)
    nbg = _nbg(request, best, file, notes)
    for note in nbg.notes if nbg else ():
        notes.add(note)
    return Chosen(file, best.planned, notes, nbg)


def choose(request: Request, imported: Imported, records: Records) -> Chosen:
    assert imported.target.chip is not None
    check_ports(imported.model)
    if not (delegate := request.delegate_for(imported.target.chip)).uses_the_vendors_driver:
        return _for_teflon(imported, delegate)
    planned = None if request.needs_nbgs else _in_8_bits(imported, delegate)
    if planned and planned.outcome and (not planned.outcome.shortfall or imported.options.precision == "uint8"):
        return Chosen(_file(planned), planned, explained(planned))
    if planned and planned.outcome:
        log.info("With every layer in uint8: %s", planned.outcome.shortfall)
    return _for_the_chip(request, imported, delegate, records)
