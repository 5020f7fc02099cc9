"""What `compile` has made of a model in one shape."""

from dataclasses import dataclass, replace

from tvm_vx.codegen.host.c_program import CProgram
from tvm_vx.export.packaging import Findings
from tvm_vx.package.archive import Package
from tvm_vx.stages import Lowered, Planned


@dataclass(frozen=True)
class Written:
    package: Package
    lowered: Lowered
    findings: Findings
    planned: Planned
    """What gives the same result again."""
    code: CProgram | None = None
    """For a project."""

    def with_note(self, note: str) -> "Written":
        manifest = self.package.manifest
        return replace(self, package=replace(self.package, manifest=replace(manifest, notes=[*manifest.notes, note])))
