"""A package's NPU regions in the driver, built from their C++ or loaded from the cache of compiled graphs."""

import contextlib
import logging
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_vx.errors import SdkError
from tvm_vx.files import PathLike, cache_root, cached_folder, digest, write_bytes
from tvm_vx.formats import Array
from tvm_vx.runtime import precompiled
from tvm_vx.runtime.driver import Driver, GraphHandle
from tvm_vx.runtime.package import Package
from tvm_vx.runtime.sdk import Sdk

log = logging.getLogger(__name__)

LOADER = "vx_loader.h"


def library_sources(sources: dict[str, bytes]) -> dict[str, bytes]:
    """The regions' files as one translation unit, so that TIM-VX's headers are parsed once."""
    renamed = {name.replace(".cc", ".inc"): content for name, content in sources.items() if not name.endswith(".json")}
    included = [LOADER, *(name for name in renamed if name.endswith(".inc"))]
    return renamed | {"regions.cc": "".join(f'#include "{name}"\n' for name in included).encode()}


class Regions:
    def __init__(self, package: Package, sdk: Sdk, simulated: bool, driver_log: PathLike | None = None) -> None:
        self._package, self._sdk, self._driver_log = package, sdk, driver_log
        self._entries: dict[str, dict[str, Any]] = {entry["name"]: entry for entry in package.manifest["regions"]}
        self._simulator_id = package.manifest["simulator_id"] if simulated else None
        self._sources = package.folder("regions")
        self._uses_cache = driver_log is None
        self._log: list[str] = []
        self._graphs: dict[str, GraphHandle] = {}
        self._driver = self._start()

    def _start(self) -> Driver:
        memory = sum(entry["memory"] for entry in self._entries.values())
        return Driver(
            self._sdk,
            self._simulator_id,
            cycles=self._driver_log is not None,
            memory=memory,
            listener=self._log.append if self._driver_log else None,
        )

    def _library(self) -> Path:
        builds = [build for build in self._package.manifest["builds"] if build["triple"].startswith(platform.machine())]
        for build in () if self._simulator_id else builds:
            if linked := self._package.files.get(f"{build['folder']}/regions.so"):
                return (
                    cached_folder("libraries", digest(linked), lambda draft: (draft / "library.so").write_bytes(linked))
                    / "library.so"
                )
        return self._sdk.library(library_sources(self._sources))

    def binary(self, name: str) -> bytes:
        """A region's precompiled graph. The chip, the driver and the content all pick the cache's entry."""
        chip = self._simulator_id or f"board {platform.node()}"
        shared = (
            content for file, content in self._sources.items() if file.endswith(".h") or file.startswith(f"{name}.")
        )
        path = cache_root() / "graphs" / f"{digest(chip, self._sdk.version, *shared)}.nb"
        with contextlib.suppress(OSError):
            checksum, _, content = path.read_bytes().partition(b"\n")
            if checksum == digest(content).encode():  # The driver aborts on a damaged file.
                return content
        graph = self._driver.open(name, self._library(), f"{name}_create")
        content = self._driver.export(graph)
        self._driver.close(graph)
        write_bytes(path, digest(content).encode() + b"\n" + content)
        return content

    def _open(self, name: str) -> GraphHandle:
        if self._uses_cache:
            try:
                return precompiled.open_binary(self._driver, name, self.binary(name), self._entries[name])
            except SdkError:
                if self._driver.alive:
                    raise
                log.warning("The driver could not precompile %s, so its graph is not cached.", name)
                self._uses_cache, self._graphs, self._driver = False, {}, self._start()
        graph = self._driver.open(name, self._library(), f"{name}_create")
        self._driver.compile(graph)
        return graph

    def input_count(self, name: str) -> int:
        return len(self._entries[name]["inputs"])

    def run(self, name: str, inputs: Sequence[Array]) -> list[Array]:
        if name not in self._graphs:
            graph = self._open(name)
            self._graphs[name] = graph
        outputs = [(tuple(each["shape"]), each["dtype"]) for each in self._entries[name]["outputs"]]
        return self._driver.run(self._graphs[name], inputs, outputs)

    def close(self) -> None:
        self._driver.stop()
        if self._driver_log is not None:
            write_bytes(self._driver_log, "".join(self._log).encode(errors="surrogateescape"))
