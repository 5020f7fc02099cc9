"""The twin of a package that stores it as a graph: compiled when it is first run, and then taken from the cache."""

from __future__ import annotations

import functools
import importlib
import platform
from collections.abc import Mapping
from pathlib import Path

from tvm_vx.files import cached_folder, digest
from tvm_vx.package.archive import TWIN_GRAPH
from tvm_vx.runtime.cpu import present_features
from tvm_vx.runtime.cpu_code import LIBRARY

FOLDER = "twin"
_KERNEL_SOURCES = ("codegen/cpu/*.py", "ir/ops/*.py")


@functools.cache
def _builder() -> str:
    """Differs for another kind of CPU, and for other code that makes kernels."""
    import tvm

    sources = sorted(path for pattern in _KERNEL_SOURCES for path in Path(__file__).parents[1].glob(pattern))
    machine = (platform.machine(), *sorted(present_features() or [platform.node()]))
    return digest(tvm.__version__, *machine, *(path.read_bytes() for path in sources))


def with_twin(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A package's weights, with the twin for this machine in `FOLDER`."""
    blocks = {name: content for name, content in files.items() if name.endswith(".weights")}

    def fill(folder: Path) -> None:
        # By name, because it needs the compiler, which a board lacks.
        importlib.import_module("tvm_vx.codegen.host.twin").build_twin(files, FOLDER, folder)

    folder = cached_folder("twins", digest(_builder(), files[TWIN_GRAPH], *blocks, *blocks.values()), fill)
    made = {path.name: path.read_bytes() for path in folder.iterdir()}
    return blocks | {f"{FOLDER}/{LIBRARY}": made.pop(LIBRARY), **made}
