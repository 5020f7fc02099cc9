"""One model in several input shapes. They share one plan, and so the codes of their weights."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.export.outputs import NPU_ONLY, Request
from tvm_vx.export.written import Written
from tvm_vx.options import Options, Unstated
from tvm_vx.package.archive import Package
from tvm_vx.package.ports import Port
from tvm_vx.quantization.search.data import CalibrationData
from tvm_vx.quantization.stored.reading import SavedPlan
from tvm_vx.runtime.inputs.photos import picture_of
from tvm_vx.runtime.inputs.samples import Sample, batch_of, parts_of
from tvm_vx.runtime.shapes import for_pictures
from tvm_vx.stages import Imported
from tvm_vx.trials import passes_verify
from tvm_vx.verification.measure.parts import WELL_ABOVE_THE_FLOOR_DB

log = logging.getLogger(__name__)

_ALLOWED_LOSS_DB = 3.0
_BORROWED_SAMPLES = 64


def check(request: Request, options: Options, writes_one_graph: bool) -> None:
    if len(options.each_shape) == 1:
        return
    if request.output_format in NPU_ONLY:
        raise InputError(f"--output-format {request.output_format} holds one shape. Compile each, or use tar or c.")
    if options.quantization is not None or writes_one_graph:
        raise InputError("A saved plan and a dump of code are for one shape. Give --input-shapes once with them.")


def _with_data(imported: Imported, data: Any) -> Imported:
    options = replace(imported.options, calibration=data)
    return replace(imported, options=options, data=CalibrationData(imported.source, options))


def _fits(part: Any, imported: Imported) -> bool:
    try:
        batch_of(part, *imported.data.as_a_batch_takes_it)
    except InputError:
        return False
    return True


def _stretched(samples: Iterator[Sample], ports: Sequence[Port]) -> Iterator[Sample]:
    """Cut or repeated along each axis."""
    for sample in samples:
        places = {port.name: np.indices(port.shape, sparse=True) for port in ports if port.name in sample}
        yield {
            name: np.asarray(sample[name][tuple(at % extent for at, extent in zip(each, sample[name].shape))])
            for name, each in places.items()
        }


def _size(imported: Imported) -> int:
    return sum(math.prod(port.shape) for port in imported.model.inputs)


def _with_own_photos(shapes: Sequence[Imported], photos: Sequence[Path]) -> tuple[list[Imported], int]:
    """The shape that most photos suit is calibrated on all. Each other one is checked on those that it would get."""
    inputs = [each.data.preprocessing.size for each in shapes if each.data.preprocessing]
    are_unlike = len({width / height for width, height in inputs}) > 1
    suited = [for_pictures(inputs, [picture_of(path).size]) for path in photos] if are_unlike else []
    own = [[path for path, chosen in zip(photos, suited) if chosen == at] for at in range(len(shapes))]
    leader = max(range(len(shapes)), key=lambda at: (len(own[at]), _size(shapes[at])))
    own[leader] = []
    return [_with_data(each, paths or photos) for each, paths in zip(shapes, own)], leader


def _with_own_samples(shapes: Sequence[Imported]) -> tuple[list[Imported], int]:
    """And which is to be calibrated. A shape that no sample has borrows those of that one."""
    if photos := shapes[0].data.photos:
        return _with_own_photos(shapes, photos)
    if not shapes[0].data.is_of_arrays:
        return [*shapes], max(range(len(shapes)), key=lambda at: _size(shapes[at]))
    parts = list(parts_of(shapes[0].options.calibration))
    fitting = [[_fits(part, each) for part in parts] for each in shapes]
    for part, fits in zip(parts, zip(*fitting)):
        if not any(fits):
            batch_of(part, *shapes[0].data.as_a_batch_takes_it)
    own = [[*itertools.compress(parts, each)] for each in fitting]
    leader = max(range(len(shapes)), key=lambda at: (bool(own[at]), _size(shapes[at])))
    lender = _with_data(shapes[leader], own[leader])
    lent = [each.sample for each in itertools.islice(lender.data.samples(lender.model), _BORROWED_SAMPLES)]
    borrowed = ([*_stretched(iter(lent), each.data.as_a_batch_takes_it[0])] for each in shapes)
    return [_with_data(each, data or spare) for each, data, spare in zip(shapes, own, borrowed)], leader


def _following(imported: Imported, leader: Written, make: Callable[[Imported], Written]) -> Written | None:
    """None if the leader's plan is not accurate enough for this shape."""
    measured = leader.package.manifest.calibration
    assert measured is not None
    reached = min(imported.options.min_sqnr, measured.sqnr_db)
    floor = max(reached - _ALLOWED_LOSS_DB, min(reached, WELL_ABOVE_THE_FLOOR_DB))
    written = make(replace(imported, saved=SavedPlan(leader.planned.plan, {})))
    return written if passes_verify(imported, written.package, Unstated(floor)) else None


def _calibrated(shapes: Sequence[Imported], first: int, make: Callable[[Imported], Written]) -> list[Written]:
    """If a shape needs more than the first one's plan, its own plan may serve them all."""

    def led_by(leader: int) -> list[Written | None]:
        written = make(shapes[leader])
        return [written if at == leader else _following(each, written, make) for at, each in enumerate(shapes)]

    made = led_by(first)
    if None in made:
        needy = made.index(None)
        second = led_by(needy)
        if None in second:
            log.warning("No one plan is accurate enough for every shape, so the package holds several sets of weights.")
            made = [one or other for one, other in zip(made, second)]
        else:
            made = second
    return [written or make(each) for written, each in zip(made, shapes)]


def _held_twice(package: Package, count: int) -> str:
    megabytes = (
        sum(len(content) for name, content in package.folder("regions").items() if name.endswith(".weights")) / 1e6
    )
    also = " So do the package's NBGs." * bool(package.folder("precompiled"))
    return (
        f"Each of the {count} shapes is a graph of its own, so the NPU holds the {megabytes:.3g} MB of weights, and "
        f"any state, once for each shape that has been used.{also}"
    )


def each_made(shapes: Sequence[Imported], make: Callable[[Imported], Written]) -> list[Written]:
    if len(shapes) == 1 or not shapes[0].calibrates:
        made = [*map(make, shapes)]
    else:
        made = _calibrated(*_with_own_samples(shapes), make)
    if len(made) > 1 and made[0].package.manifest.regions:
        log.info("%s", note := _held_twice(made[0].package, len(made)))
        made[0] = made[0].with_note(note)
    return made
