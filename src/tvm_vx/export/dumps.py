"""The code of a compiled model, as text to read."""

from tvm_vx.codegen.partition.regions import as_module
from tvm_vx.destinations import SEAL, sealed
from tvm_vx.export.packaging import Packager
from tvm_vx.files import PathLike
from tvm_vx.ir.relax.passes import module_of
from tvm_vx.stages import Lowered
from tvm_vx.target import Target

_COMMENTS = {"relax": "#", "cpp": "//", "ll": ";"}
KINDS = tuple(_COMMENTS)


def beside(output: PathLike, kind: str) -> str:
    return f"{output}.{kind}"


def _code(kind: str, packager: Packager, lowered: Lowered, target: Target) -> str:
    if kind == "relax":
        module = as_module(lowered.partitioned, target.chip) if target.chip else module_of(lowered.partitioned.main)
        return str(module.script())
    if kind == "cpp":
        return "\n".join(text.decode() for name, text in packager.sources.items() if name.endswith(".cc"))
    modules = packager.executables["twin"].mod.imports
    return "\n".join(each.inspect_source("ll") for each in modules if each.kind == "llvm")


def content(kind: str, packager: Packager, lowered: Lowered, target: Target) -> bytes:
    return sealed(f"{_code(kind, packager, lowered, target)}\n{_COMMENTS[kind]} {SEAL}\n".encode())
