"""Putting a model that was lowered for a delegate into a TFLite file, and reading that file as a package."""

import hashlib
import json
import logging
from dataclasses import dataclass, replace
from functools import cached_property

from tvm_vx.codegen.tflite.flatbuffer import content_of
from tvm_vx.codegen.tflite.guards import teflon, vx
from tvm_vx.codegen.tflite.lower import to_builtins
from tvm_vx.codegen.tflite.writer import has_8_bits
from tvm_vx.errors import DriverError, InputError, first_line
from tvm_vx.export.manifests import manifest_of, region_of
from tvm_vx.export.packaging import Findings
from tvm_vx.export.self_tests import file_record
from tvm_vx.export.tflite import metadata
from tvm_vx.export.tflite.cached_nbg import CachedNbg
from tvm_vx.export.tflite.delegated import Delegated
from tvm_vx.frontend.model import Model
from tvm_vx.frontend.tflite import metadata_schema
from tvm_vx.ir import ops
from tvm_vx.notes import Notes
from tvm_vx.package import tflite_files
from tvm_vx.package.archive import SELF_TEST, Package
from tvm_vx.package.manifest import Delegation, NbgBeside
from tvm_vx.package.program import Program
from tvm_vx.relay_passes.delegates.part_by_scale import orders_by_source
from tvm_vx.runtime.driver import sdk
from tvm_vx.stages import Lowered, prepare

log = logging.getLogger(__name__)


def check_ports(model: Model) -> None:
    """What no TFLite file of ours can have."""
    if varying := [port.name for port in model.outputs if port.length]:
        raise InputError(
            f"The length of '{varying[0]}' depends on the data, and a delegate needs fixed shapes. End the model "
            "before it with --cut-after, or use --output-format c."
        )
    if hidden := [port.name for port in (*model.inputs, *model.outputs) if port.internal]:
        raise InputError(
            f"The model keeps '{hidden[0]}' inside itself, which a delegate cannot. Use --output-format c."
        )
    if any(port.format and port.format.axis is not None for port in (*model.inputs, *model.outputs)):
        raise InputError(
            "An input or output has a scale for each channel, which a delegate lacks. Use --output-format c."
        )
    if empty := [port.name for port in (*model.inputs, *model.outputs) if 0 in port.shape]:
        raise InputError(f"'{empty[0]}' has no elements, which a delegate cannot take. Use --output-format c.")


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class BuiltinFile:
    lowered: Lowered
    caution: vx.Caution = vx.Caution.RULES

    @property
    def wide_layers(self) -> list[str]:
        """The convolutions whose weights are not uint8 with one scale."""
        layers = (node for node in self.lowered.graph.nodes if node.is_a(ops.Conv2d))
        return list(dict.fromkeys(node.origin.source for node in layers if not has_8_bits(node.args[1])))

    @cached_property
    def delegated(self) -> Delegated:
        lowered, chip = self.lowered, self.lowered.planned.imported.target.chip
        assert chip is not None and chip.delegate is not None
        plain = to_builtins(lowered.graph, lowered.inputs, lowered.outputs)
        graph = (
            vx.guarded(plain, chip, self.caution)
            if chip.delegate.uses_the_vendors_driver
            else teflon.guarded(plain, chip.delegate)
        )
        return Delegated(graph, chip, chip.delegate)

    @cached_property
    def _channel_orders(self) -> dict[str, tuple[int, ...]]:
        planned = self.lowered.planned
        orders = planned.plan.arrangement.orders
        return orders_by_source(prepare(planned.imported).graph, orders) if orders else {}

    def _content(self, package: Package, entries: dict[str, bytes]) -> bytes:
        manifest = package.manifest
        names = manifest.inputs, manifest.outputs, manifest.signature or "serving_default"
        return content_of(self.delegated.graph, *names, entries, manifest.producer)

    def draft(self, findings: Findings, nbg: CachedNbg | None = None) -> Package:
        """It runs, and has no estimate, no metadata and no self-test."""
        file = self.delegated
        manifest = manifest_of(self.lowered, Program([], []), findings.accuracy_by_layer)
        stand_in = _sha256(nbg.stand_in) if nbg and nbg.stand_in else None
        beside = NbgBeside(_sha256(nbg.binary), stand_in, nbg.estimate) if nbg else None
        manifest = replace(
            manifest,
            delegate=Delegation(
                file.delegate.name, file.delegate.title, file.delegate.library, beside, self._channel_orders
            ),
            regions=[region_of(name, graph, 1) for name, graph in file.npu_graphs.items()],
            layers=[*map(file.placed, manifest.layers)],
            fallbacks=file.fallbacks(manifest.layers),
            notes=list(findings.notes),
            task=findings.task,
        )
        graphs = {tflite_files.NBG: nbg.binary, tflite_files.STAND_IN: nbg.stand_in} if nbg else {}
        package = Package(manifest, {name: content for name, content in graphs.items() if content})
        return replace(package, files={**package.files, tflite_files.MODEL: self._content(package, {})})

    def finished(self, findings: Findings, nbg: CachedNbg | None = None) -> Package:
        try:
            return self._tested(findings, nbg)
        except DriverError as error:
            if nbg or self.caution is vx.Caution.COPIES:
                raise
            failure, caution = first_line(error), vx.Caution(self.caution + 1)
        if caution is vx.Caution.NO_VIEWS:
            log.info("%s Trying again with a copy at every slice and concat.", failure)
        else:
            note = f"{failure} So every operator now reads copies, which is slow. Please report this."
            findings = replace(findings, notes=[*findings.notes, *Notes([note]).all])
        return replace(self, caution=caution).finished(findings)

    def _tested(self, findings: Findings, nbg: CachedNbg | None) -> Package:
        package = self.draft(findings, nbg)
        package = replace(
            package, manifest=replace(package.manifest, estimate=Delegated.of(package).estimate().stored())
        )
        simulates = self.delegated.delegate.uses_the_vendors_driver and sdk.find() is not None
        record = file_record(package, self.delegated, simulates)
        entries = {
            metadata_schema.ENTRY: metadata.description_of(package),
            tflite_files.ENTRY: tflite_files.entry_of(package.manifest, record),
        }
        content = metadata.with_labels(self._content(package, entries), package)
        added = {tflite_files.MODEL: content, SELF_TEST: json.dumps(record).encode()}
        return replace(package, files={**package.files, **added})
