"""The code of a compiled model, as text to read."""

from tvm_vx.codegen.cpu.build import build_functions
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.codegen.cpu.store import WeightStore
from tvm_vx.codegen.partition.regions import as_module
from tvm_vx.destinations import SEAL, sealed
from tvm_vx.export.packaging import Findings
from tvm_vx.files import PathLike
from tvm_vx.ir.relax.passes import module_of
from tvm_vx.package.archive import Package
from tvm_vx.package.manifest import MAIN
from tvm_vx.stages import Lowered

_COMMENTS = {"relax": "#", "cpp": "//", "ll": ";"}
KINDS = tuple(_COMMENTS)


def beside(output: PathLike, kind: str) -> str:
    return f"{output}.{kind}"


def _code(kind: str, package: Package, lowered: Lowered, findings: Findings) -> str:
    target, main = lowered.planned.imported.target, lowered.partitioned.main
    if kind == "relax":
        return str(
            (
                as_module(lowered.partitioned, target.chip) if lowered.npu_graphs and target.chip else module_of(main)
            ).script()
        )
    if kind == "cpp":
        return "\n".join(text.decode() for name, text in package.folder("regions").items() if name.endswith(".cc"))
    twin = build_functions(
        {MAIN: main}, machine_for(target.host), findings.kernel_schedules, WeightStore(package.files, "unused")
    )
    return "\n".join(each.inspect_source("ll") for each in twin.mod.imports if each.kind == "llvm")


def content(kind: str, package: Package, lowered: Lowered, findings: Findings) -> bytes:
    return sealed(f"{_code(kind, package, lowered, findings)}\n{_COMMENTS[kind]} {SEAL}\n".encode())
