"""A package's compiled CPU code, in TVM's virtual machine."""

from __future__ import annotations

import functools
import platform
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvm_vx.errors import InputError, first_line
from tvm_vx.formats import Array
from tvm_vx.package.manifest import Build
from tvm_vx.package.weights import stored_arguments
from tvm_vx.runtime.cpu import present_features, use_threads, with_threads
from tvm_vx.runtime.driver.regions import Regions
from tvm_vx.runtime.driver.toolchain import link_library, runs_here

LIBRARY = "library.so"
# The virtual machine finds regions through TVM's process-wide registry while it starts.
_REGISTRY_LOCK = threading.Lock()


def build_for_this_machine(builds: Sequence[Build]) -> Build:
    present = present_features()
    complaint = f"for {' and '.join(build.triple for build in builds)}, and this machine is {platform.machine()}"
    for build in builds:
        if runs_here(build.triple):
            if not (lacking := [name for name in build.features if present is not None and name not in present]):
                return build
            complaint = f"for the CPU {build.cpu}, and this machine lacks {', '.join(lacking)}"
    raise InputError(
        f"The package was built {complaint}. Compile it on this machine, or name this CPU in --target, "
        'as in "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64".'
    )


def load_module(files: Mapping[str, bytes]) -> Any:
    """From a library, or from the objects that make one."""
    import tvm

    with tempfile.TemporaryDirectory(prefix="vxc-") as scratch:
        folder = Path(scratch)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        library = folder / LIBRARY if LIBRARY in files else link_library(folder, LIBRARY)
        try:
            return tvm.runtime.load_module(str(library))
        except RuntimeError as error:
            raise InputError(f"Cannot load the package's CPU code: {first_line(error)}. Compile it again.") from error


def _call_region(regions: Regions, name: str, failures: list[BaseException], *tensors: Any) -> None:
    views, count = [np.from_dlpack(tensor) for tensor in tensors], regions.input_count(name)
    try:
        for view, result in zip(views[count:], regions.run(name, views[:count])):
            view[...] = result
    except BaseException as error:
        failures.append(error)
        raise RuntimeError(f"{name} failed") from error


class CpuCode:
    def __init__(
        self, module: Any, weights: Sequence[Any], threads: int | None, callbacks: Mapping[str, Regions] | None = None
    ) -> None:
        """Every function takes `weights` after its inputs. `callbacks` are the regions that the code calls itself."""
        import tvm
        import tvm_ffi
        from tvm.runtime.vm import VirtualMachine

        self._weights, self._threads = weights, threads
        use_threads(threads)
        self._functions: dict[str, tuple[Any, list[Array]]] = {}
        self._failures: list[BaseException] = []
        with _REGISTRY_LOCK:
            for name, regions in (callbacks or {}).items():
                callback = functools.partial(_call_region, regions, name, self._failures)
                tvm.register_global_func(name, callback, override=True)
            try:
                self._machine = VirtualMachine(module, tvm.cpu())
            finally:
                for name in callbacks or ():
                    tvm_ffi.remove_global_func(name)

    @staticmethod
    def stored(
        files: Mapping[str, bytes], folder: str, threads: int | None, callbacks: Mapping[str, Regions] | None = None
    ) -> CpuCode:
        """The code in one folder of a package's `files`."""
        own = {path.removeprefix(f"{folder}/"): files[path] for path in files if path.startswith(f"{folder}/")}
        return CpuCode(load_module(own), stored_arguments(files, folder), threads, callbacks)

    def _open(self, name: str, inputs: Sequence[Array]) -> tuple[Any, list[Array]]:
        import tvm

        tensors = [tvm.runtime.empty(np.shape(each), each.dtype.name) for each in inputs]
        call = functools.partial(with_threads(self._threads), self._machine[name], *tensors, *self._weights)
        self._functions[name] = call, [np.from_dlpack(tensor) for tensor in tensors]
        return self._functions[name]

    def run(self, name: str, inputs: Sequence[Array]) -> list[Array]:
        call, views = self._functions.get(name) or self._open(name, inputs)
        for view, array in zip(views, inputs):
            view[...] = array
        try:
            made = call()
        except RuntimeError:
            if self._failures:  # On its way through TVM the error lost its type.
                raise self._failures.pop() from None
            raise
        return [np.from_dlpack(made[at]).copy() for at in range(len(made))]
