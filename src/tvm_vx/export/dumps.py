"""The code of a compiled model, as text to read."""

from collections.abc import Sequence

from tvm_vx.codegen.partition import as_module
from tvm_vx.compiler import Lowered
from tvm_vx.export.packaging import Packager
from tvm_vx.files import PathLike, write_bytes, write_text
from tvm_vx.ir.relax.passes import module_of
from tvm_vx.target import Target

KINDS = ("relax", "cpp", "ll")


def write(packager: Packager, lowered: Lowered, target: Target, output: PathLike, kinds: Sequence[str]) -> None:
    """Each dump goes beside the output, as `<output>.<kind>`."""
    if "relax" in kinds:
        partitioned = lowered.partitioned
        module = as_module(partitioned, target.chip) if target.chip else module_of(partitioned.main)
        write_text(f"{output}.relax", module.script())
    if "cpp" in kinds:
        write_bytes(
            f"{output}.cpp", b"\n".join(text for name, text in packager.sources.items() if name.endswith(".cc"))
        )
    if "ll" in kinds:
        modules = packager.executables["twin"].mod.imports
        write_text(f"{output}.ll", "\n".join(each.inspect_source("ll") for each in modules if each.kind == "llvm"))
