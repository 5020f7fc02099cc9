"""Where a package's compiled code runs. A backend takes and gives arrays in the stored formats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Protocol

from tvm_vx.errors import InputError
from tvm_vx.files import PathLike
from tvm_vx.formats import Array
from tvm_vx.package.archive import TWIN_GRAPH, Package
from tvm_vx.package.manifest import MAIN
from tvm_vx.package.program import Program
from tvm_vx.runtime import tflite_backends, twin_cache
from tvm_vx.runtime.cpu_code import CpuCode, build_for_this_machine
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.driver.regions import Regions
from tvm_vx.runtime.driver.toolchain import runs_here

DEVICES = ("cpu", "sim", "npu")


class Backend(Protocol):
    def run(self, inputs: Sequence[Array]) -> list[Array]: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class HostProgram:
    """A program with what runs its regions and its functions, each by name."""

    program: Program
    regions: Any = None
    functions: Any = None

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self.program.run(inputs, self.regions and self.regions.run, self.functions and self.functions.run)

    def close(self) -> None:
        if self.regions:
            self.regions.close()


def _twin(package: Package, threads: int | None) -> HostProgram:
    manifest, files = package.manifest, package.files
    builds = [build for build in manifest.builds if package.folder(f"{build.folder}/twin")]
    if TWIN_GRAPH in files and not any(runs_here(build.triple) for build in builds):
        files, folder = twin_cache.with_twin(files), twin_cache.FOLDER
    else:
        folder = f"{build_for_this_machine(builds).folder}/twin"
    program = Program.of_one_function(MAIN, len(manifest.inputs), len(manifest.outputs))
    return HostProgram(program, functions=CpuCode.stored(files, folder, threads))


def _on_the_npu(package: Package, regions: Regions, threads: int | None) -> HostProgram:
    manifest = package.manifest
    regions.keep_state()
    if not manifest.program.functions:
        return HostProgram(manifest.program, regions)
    folder = f"{build_for_this_machine(manifest.builds).folder}/host"
    code = CpuCode.stored(package.files, folder, threads, dict.fromkeys(manifest.called_back, regions))
    return HostProgram(manifest.program, regions, code)


def _check_device(package: Package, device: str, driver_log: PathLike | None) -> None:
    if device != "cpu" and package.target == "llvm":
        raise InputError(
            f"The package was compiled for llvm, so it has nothing for --device {device}. Use "
            "--device cpu, or compile for a chip."
        )
    if device == "cpu" and find_spec("tvm") is None and not package.manifest.delegate:
        raise InputError("--device cpu needs TVM, which is not installed. Use --device npu, or install all of tvm-vx.")
    if package.manifest.program.functions and find_spec("tvm") is None:
        raise InputError(
            "Part of this model runs on the CPU and needs TVM, which is not installed. Install all of tvm-vx, "
            "or compile the model with --output-format c."
        )
    if device == "cpu" and driver_log is not None:
        raise InputError("--driver-log needs the driver. Add --device sim or --device npu.")


def open_backend(
    package: Package, device: str, threads: int | None = None, driver_log: PathLike | None = None
) -> Backend:
    _check_device(package, device, driver_log)
    if package.manifest.delegate:
        return tflite_backends.open_file(package, device, threads, driver_log)
    if device == "cpu":
        return _twin(package, threads)
    regions = Regions(package, sdk.require() if device == "sim" else sdk.on_board(), device == "sim", driver_log)
    try:
        return _on_the_npu(package, regions, threads)
    except BaseException:
        regions.close()
        raise
