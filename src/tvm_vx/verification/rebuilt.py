"""The stages that made a package, gone through again from its source model and what the package records."""

import itertools
from collections.abc import Iterable
from functools import cached_property

from tvm_vx import stages
from tvm_vx.files import PathLike
from tvm_vx.frontend.model import Model
from tvm_vx.frontend.tflite.signatures import FIRST_SUBGRAPH
from tvm_vx.options import Options
from tvm_vx.package.archive import PLAN_FILE, Package
from tvm_vx.package.cameras import Frame
from tvm_vx.package.state import State
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.interpreter.kernels import Kernels
from tvm_vx.quantization.stored.reading import parse_plan
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.driver.process import Driver
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.verification.layers.simulator_mismatches import mismatches
from tvm_vx.verification.result import Mismatch


def _options(package: Package, is_imported: bool) -> Options:
    manifest, stored = package.manifest, package.manifest.options
    photos, sound = manifest.preprocessing, manifest.sound
    shapes = {port.name: port.shape for port in (*package.inputs, *([photos.port] if photos else []))}
    return Options(
        input_shapes=None if is_imported else shapes,
        freeze=None if is_imported else package.frozen_inputs,
        state={port.name: manifest.state[port.name] for port in package.outputs if port.name in manifest.state},
        precision=stored.precision if stored.precision.startswith("fp") else "auto",
        opt_level=stored.opt_level,
        disabled_pass=stored.disabled_pass,
        cut_before=() if is_imported else manifest.cut_before,
        cut_after=() if is_imported else manifest.cut_after,
        signature=None if is_imported else manifest.signature or FIRST_SUBGRAPH,
        anchors=stored.anchors or None,
        **(photos.settings if photos else {}),
        sample_rate=sound.rate if sound else None,
        stft=(sound.size, sound.hop, sound.window) if sound and sound.is_framed else None,
    )


class Rebuilt:
    """Each stage after the first is made when it is needed, which most are not."""

    def __init__(self, model: PathLike | Model, package: Package) -> None:
        self._package, self._manifest, self.kernels = package, package.manifest, Kernels()
        self._fixed = {(knob, layer): option for knob, layer, option in package.manifest.choices}
        saved = parse_plan(package.files[PLAN_FILE].decode()) if PLAN_FILE in package.files else None
        options = _options(package, isinstance(model, Model))
        self.imported = stages.import_model(model, package.manifest.simulator_id or "llvm", options, saved)

    @cached_property
    def planned(self) -> stages.Planned:
        return stages.plan(stages.prepare(self.imported, self._fixed, by_cost=False))

    @cached_property
    def quantized(self) -> stages.Quantized:
        return stages.quantize(self.planned)

    @cached_property
    def lowered(self) -> stages.Lowered:
        # The recorded choices say where a head runs.
        photos = self._manifest.preprocessing
        placement = stages.Placement(may_use_the_cpu=False, fits_on_the_npu=bool(photos and photos.fits_on_the_npu))
        return stages.lower(self.quantized, self._fixed, placement, by_cost=False)

    def complete_samples(self, given: Iterable[Sample], count: int) -> list[Sample]:
        """The first samples, with the state that they lack found by running them in order."""
        model, samples = self.imported.model, []
        reference = Interpreter(self.planned.graph, self.kernels, reuse_buffers=True)
        state = State.of(model.inputs, model.feeds)
        for sample in itertools.islice(given, count):
            samples.append(state.completed(self._package.fitted(sample)))
            state.advance(reference.run(samples[-1]))
        return samples

    def for_lowered(self, sample: Sample) -> Sample:
        """Where the NPU fits frames, one at the model's size is enlarged to the camera's again."""
        if not (photos := self._manifest.preprocessing) or not photos.fits_on_the_npu:
            return sample
        frame, name = Frame.of(str(photos.camera), sample[photos.port.name]), photos.port.name
        return sample | {name: photos.for_frame(frame, photos.placement(frame.size))}

    def first_mismatch(self, sample: Sample) -> Mismatch | None:
        """Where the simulator first leaves the twin."""
        if (chip := self.imported.target.chip) is None:
            return None
        sample = self.for_lowered(sample)
        memory = 2 * sum(region.memory * region.runs for region in self._manifest.regions)
        with Driver(sdk.require(), chip.simulator_id, memory=memory) as driver:
            return next(mismatches(self.lowered.graph, chip, sample, driver, self.kernels), None)
