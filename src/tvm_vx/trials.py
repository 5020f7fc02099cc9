"""Running `verify` on a package while it is made, with its calibration samples."""

import itertools
from typing import Any

from tvm_vx.destinations import Destinations
from tvm_vx.package.archive import Package
from tvm_vx.runtime.inputs.photos import Photos
from tvm_vx.runtime.inputs.samples import Batch, Listed
from tvm_vx.runtime.runner import Runner
from tvm_vx.stages import Imported
from tvm_vx.verification.comparison import Settings, compare

_SAMPLES = 48


def _samples(imported: Imported, runner: Runner) -> Batch:
    if isinstance(photos := runner.photos(imported.options.calibration), Photos):
        return runner.batch(photos.paths[:: -(-photos.count // _SAMPLES)])
    return Listed([each.sample for each in itertools.islice(imported.data.samples(imported.model), _SAMPLES)])


def passes_verify(imported: Imported, package: Package, floor: float, **stricter: Any) -> bool:
    """`stricter` are further fields of `Settings`."""
    settings = Settings("cpu", None, floor, False, False, imported.options.detections, None, None, **stricter)
    with Runner(package, checks=False) as runner:
        return compare(imported.source, runner, _samples(imported, runner), settings, Destinations()).passed
