"""The compilation that made a package, done again from its source model and what the package records."""

from functools import cached_property

import numpy as np

from tvm_vx.export.packaging import PLAN_FILE
from tvm_vx.files import PathLike
from tvm_vx.frontend.model import Model
from tvm_vx.frontend.tflite.signatures import FIRST_SUBGRAPH
from tvm_vx.ir.graph import Graph
from tvm_vx.options import Options
from tvm_vx.package.archive import Package
from tvm_vx.quantization.interpreter import Kernels
from tvm_vx.quantization.stored.plan_file import parse_plan
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.driver.process import Driver
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.stages import Compilation, Lowered
from tvm_vx.verification.layers.simulator_mismatches import mismatches
from tvm_vx.verification.result import Mismatch


def frozen_inputs(package: Package) -> Sample:
    return {name: np.array(entry["value"], entry["dtype"]) for name, entry in package.manifest["frozen"].items()}


class Rebuilt:
    def __init__(self, model: PathLike | Model, package: Package) -> None:
        self._package, manifest, self.kernels = package, package.manifest, Kernels()
        stored, is_imported = manifest["options"], isinstance(model, Model)
        photos = package.preprocessing if manifest.get("preprocessing") else None
        shapes = {port.name: port.shape for port in (*package.inputs, *([photos.port] if photos else []))}
        options = Options(
            None if is_imported else shapes,
            None if is_imported else frozen_inputs(package),
            {port.name: manifest["state"][port.name] for port in package.outputs if port.name in manifest["state"]},
            precision=stored["precision"] if stored["precision"].startswith("fp") else "auto",
            opt_level=stored["opt_level"],
            disabled_pass=stored["disabled_pass"],
            cut_after=() if is_imported else manifest.get("cut_after", ()),
            signature=None if is_imported else manifest.get("signature") or FIRST_SUBGRAPH,
            **(photos.settings if photos else {}),
        )
        plan = parse_plan(package.files[PLAN_FILE].decode()) if PLAN_FILE in package.files else None
        self.detector = plan.detector if plan else None
        self.compilation = Compilation(model, manifest["simulator_id"] or "llvm", options, plan)
        self.compilation.may_use_the_cpu = False  # The recorded choices say where a head runs.
        self._choices = {(knob, layer): value for knob, layer, value in manifest["choices"]}

    @cached_property
    def quantized(self) -> Graph:
        return self.compilation.quantized(self.compilation.plan)

    @cached_property
    def lowered(self) -> Lowered:
        return self.compilation.lowered(self.quantized, self._choices)

    def first_departure(self, sample: Sample) -> Mismatch | None:
        """Where the simulator first leaves the twin."""
        compilation, regions = self.compilation, self._package.manifest["regions"]
        if (chip := compilation.target.chip) is None:
            return None
        graph = compilation.finished(compilation.real_graph, compilation.plan, self._choices)
        memory = 2 * sum(entry["memory"] * entry["runs"] for entry in regions)
        with Driver(sdk.require(), chip.simulator_id, memory=memory) as driver:
            return next(mismatches(graph, chip, sample, driver, self.kernels), None)
