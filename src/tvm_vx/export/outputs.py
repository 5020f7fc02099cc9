"""The output formats: checking a request for one, and handing the package to its writer."""

from collections.abc import Sequence
from pathlib import Path

from tvm_vx.errors import InputError, choices_hint
from tvm_vx.export import cpp_project, dumps, nbg
from tvm_vx.export.packaging import Packager
from tvm_vx.files import PathLike
from tvm_vx.runtime import sdk
from tvm_vx.runtime.package import Package

OUTPUT_FORMATS = ("tar", "cpp", "nbg")
NPU_ONLY = ("nbg",)


def check_request(output: PathLike | None, output_format: str, dump_code: Sequence[str]) -> None:
    """What can be refused before any time is spent."""
    for flag, given, known in (
        ("--output-format", [output_format], OUTPUT_FORMATS),
        ("--dump-code", dump_code, dumps.KINDS),
    ):
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"{flag} '{unknown[0]}' is unknown. {choices_hint(unknown[0], known)}")
    if output is None:
        if dump_code or output_format != "tar":
            raise InputError("Code dumps and the cpp and nbg formats are written to files. Give an output path.")
    elif output_format == "cpp":
        cpp_project.check_destination(Path(output))
    elif Path(output).is_dir():
        raise InputError(f"-o '{output}' is a folder. Name a file.")
    if output_format == "nbg":
        sdk.require()


def write(packager: Packager, package: Package, output: PathLike, output_format: str) -> None:
    if output_format == "tar":
        package.save(output)
    elif package.target == "llvm":
        raise InputError(f"--output-format {output_format} is for an NPU. Name a chip in --target.")
    elif output_format == "cpp":
        cpp_project.write(package, packager.host_objects(), Path(output))
    else:
        nbg.write(package, Path(output))
