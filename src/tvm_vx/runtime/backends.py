"""Where a package's compiled code runs. A backend takes and gives arrays in the stored formats."""

from __future__ import annotations

import functools
import platform
import tempfile
import threading
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tvm_vx.errors import InputError, first_line
from tvm_vx.files import PathLike
from tvm_vx.formats import Array
from tvm_vx.package.archive import Package
from tvm_vx.package.weights import stored_arguments
from tvm_vx.runtime.cpu import AdaptiveThreads, present_features
from tvm_vx.runtime.driver import sdk
from tvm_vx.runtime.driver.regions import Regions
from tvm_vx.runtime.driver.toolchain import link_library, runs_here

DEVICES = ("cpu", "sim", "npu")
# The virtual machine finds regions through TVM's process-wide registry while it starts.
_REGISTRY_LOCK = threading.Lock()


class Backend(Protocol):
    def run(self, inputs: Sequence[Array]) -> list[Array]: ...

    def close(self) -> None: ...


def build_for_this_machine(package: Package) -> dict[str, Any]:
    builds, present = package.manifest["builds"], present_features()
    complaint = f"for {' and '.join(build['triple'] for build in builds)}, and this machine is {platform.machine()}"
    for build in builds:
        if runs_here(build["triple"]):
            if not (lacking := [name for name in build["features"] if present is not None and name not in present]):
                return dict(build)
            complaint = f"for the CPU {build['cpu']}, and this machine lacks {', '.join(lacking)}"
    raise InputError(
        f"The package was built {complaint}. Compile it on this machine, or name this CPU in --target, "
        'as in "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64".'
    )


def _load(files: Mapping[str, bytes]) -> Any:
    import tvm

    with tempfile.TemporaryDirectory(prefix="vxc-") as scratch:
        folder = Path(scratch)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        library = folder / "library.so" if "library.so" in files else link_library(folder, "library.so")
        try:
            return tvm.runtime.load_module(str(library))
        except RuntimeError as error:
            raise InputError(f"Cannot load the package's CPU code: {first_line(error)}. Compile it again.") from error


class VirtualMachine:
    """TVM's virtual machine on the twin, or on the host's part with `regions` doing the rest."""

    def __init__(self, package: Package, threads: int | None, regions: Regions | None = None) -> None:
        import tvm
        import tvm_ffi
        from tvm.runtime.vm import VirtualMachine

        self.regions = regions
        folder = f"{build_for_this_machine(package)['folder']}/{'host' if regions else 'twin'}"
        module = _load(package.folder(folder))
        self._weights = stored_arguments(package.files, folder)
        names = [entry["name"] for entry in package.manifest["regions"]] if regions else []
        self._failures: list[BaseException] = []
        with _REGISTRY_LOCK:
            for name in names:
                tvm.register_global_func(
                    name, functools.partial(_call_region, regions, name, self._failures), override=True
                )
            try:
                self._machine = VirtualMachine(module, tvm.cpu())
            finally:
                for name in names:
                    tvm_ffi.remove_global_func(name)
        self._main = AdaptiveThreads(self._machine["main"], threads)
        self._inputs = [tvm.runtime.empty(port.shape, port.stored_dtype) for port in package.all_inputs]
        self._outputs = range(len(package.all_outputs))
        self._views = [np.from_dlpack(tensor) for tensor in self._inputs]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        for view, array in zip(self._views, inputs):
            view[...] = array
        try:
            made = self._main(*self._inputs, *self._weights)
        except RuntimeError:
            if self._failures:  # On its way through TVM the error lost its type.
                raise self._failures.pop() from None
            raise
        return [np.from_dlpack(made[at]).copy() for at in self._outputs]

    def close(self) -> None:
        if self.regions:
            self.regions.close()


def _call_region(regions: Any, name: str, failures: list[BaseException], *tensors: Any) -> None:
    views, count = [np.from_dlpack(tensor) for tensor in tensors], regions.input_count(name)
    try:
        for view, result in zip(views[count:], regions.run(name, views[:count])):
            view[...] = result
    except BaseException as error:
        failures.append(error)
        raise RuntimeError(f"{name} failed") from error


class RegionsOnly:
    """A wholly offloaded model, which needs none of TVM: its program only passes tensors between regions."""

    def __init__(self, program: Mapping[str, Any], regions: Any) -> None:
        self._program, self.regions = program, regions

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        values = list(inputs)
        for call in self._program["calls"]:
            values += self.regions.run(call["region"], [values[at] for at in call["inputs"]])
        return [values[at] for at in self._program["outputs"]]

    def close(self) -> None:
        self.regions.close()


def open_backend(
    package: Package, device: str, threads: int | None = None, driver_log: PathLike | None = None
) -> Backend:
    if device != "cpu" and package.target == "llvm":
        raise InputError(
            f"The package was compiled for llvm, so it has nothing for --device {device}. Use "
            "--device cpu, or compile for a chip."
        )
    if (device == "cpu" or not package.manifest.get("program")) and find_spec("tvm") is None:
        raise InputError(
            "--device cpu needs TVM, which is not installed. Use --device npu, or install all of tvm-vx."
            if device == "cpu"
            else "Part of this model runs on the CPU and needs TVM, which is not installed. Install all of tvm-vx, "
            "or compile the model with --output-format c."
        )
    if device == "cpu":
        if driver_log is not None:
            raise InputError("--driver-log needs the driver. Add --device sim or --device npu.")
        return VirtualMachine(package, threads)
    regions = Regions(package, sdk.require() if device == "sim" else sdk.on_board(), device == "sim", driver_log)
    try:
        program = package.manifest.get("program")
        return RegionsOnly(program, regions) if program else VirtualMachine(package, threads, regions)
    except BaseException:
        regions.close()
        raise
