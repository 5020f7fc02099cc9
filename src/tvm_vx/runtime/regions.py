"""A package's NPU regions in the driver: from its precompiled graphs, or built from its C++ and then cached."""

from __future__ import annotations

import contextlib
import logging
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_vx.errors import SdkError
from tvm_vx.files import PathLike, cache_root, cached_folder, digest, write_bytes
from tvm_vx.formats import Array
from tvm_vx.runtime import board, precompiled
from tvm_vx.runtime.driver import Driver, GraphHandle
from tvm_vx.runtime.package import Package
from tvm_vx.runtime.sdk import Sdk
from tvm_vx.runtime.toolchain import runs_here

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
        # Only a graph that the driver compiles itself puts its cycles in the log.
        self._uses_stored = driver_log is None or not self._can_build
        self._log: list[str] = []
        self._graphs: dict[str, GraphHandle] = {}
        self.latest: dict[str, list[Array]] = {}
        """What each region gave when it last ran."""
        self._driver = self._start()
        if not simulated:
            try:
                board.check_chip(self._driver.chip_id(), package.target, package.manifest["simulator_id"])
            except SdkError:
                self.close()
                raise

    def _start(self) -> Driver:
        memory = sum(entry["memory"] for entry in self._entries.values())
        return Driver(
            self._sdk,
            self._simulator_id,
            cycles=self._driver_log is not None,
            memory=memory,
            listener=self._log.append if self._driver_log else None,
        )

    @property
    def _prelinked(self) -> bytes | None:
        builds = [] if self._simulator_id else self._package.manifest["builds"]
        found = (
            self._package.files.get(f"{each['folder']}/regions.so") for each in builds if runs_here(each["triple"])
        )
        return next(filter(None, found), None)

    @property
    def _can_build(self) -> bool:
        return bool(self._sources and (self._prelinked or self._sdk.include))

    def _library(self) -> Path:
        if linked := self._prelinked:
            folder = cached_folder("libraries", digest(linked), lambda new: (new / "library.so").write_bytes(linked))
            return folder / "library.so"
        try:
            return self._sdk.library(library_sources(self._sources))
        except SdkError as error:
            if self._simulator_id:
                raise
            raise SdkError(
                f"{str(error).rstrip()}\nA board needs no compiler and no headers for a package that was compiled "
                "with --precompile."
            ) from error

    def binary(self, name: str) -> bytes:
        """A region as this driver precompiles it. The chip, the driver and the content all pick the cache's entry."""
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
        if self._uses_stored and (stored := self._package.files.get(precompiled.member(name))):
            try:
                return precompiled.open_binary(self._driver, name, stored, self._entries[name])
            except SdkError as error:
                if not self._can_build:
                    raise SdkError(f"{board.rejection(stored)}\n{error}") from error
                log.warning("%s For now, %s is built from its source.", board.rejection(stored), name)
                self._uses_stored, self._graphs, self._driver = False, {}, self._start()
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

    def _graph(self, name: str) -> GraphHandle:
        if name not in self._graphs:
            graph = self._open(name)
            self._graphs[name] = graph
        return self._graphs[name]

    def open_all(self) -> None:
        """Otherwise each region is opened when it first runs."""
        for name in self._entries:
            self._graph(name)

    def input_count(self, name: str) -> int:
        return len(self._entries[name]["inputs"])

    def run(self, name: str, inputs: Sequence[Array]) -> list[Array]:
        graph = self._graph(name)
        outputs = [(tuple(each["shape"]), each["dtype"]) for each in self._entries[name]["outputs"]]
        self.latest[name] = self._driver.run(graph, inputs, outputs)
        return self.latest[name]

    def close(self) -> None:
        self._driver.stop()
        if self._driver_log is not None:
            write_bytes(self._driver_log, "".join(self._log).encode(errors="surrogateescape"))
