"""A package's NPU regions in the driver: from its precompiled graphs, or built from its C++ and then cached."""

from __future__ import annotations

import contextlib
import logging
import math
import platform
from collections.abc import Sequence
from pathlib import Path

from tvm_vx.destinations import SEAL, sealed
from tvm_vx.errors import DriverError, SdkError
from tvm_vx.files import PathLike, cache_root, cached_folder, digest, write_bytes
from tvm_vx.formats import Array
from tvm_vx.package.archive import Package
from tvm_vx.runtime.driver import board, precompiled
from tvm_vx.runtime.driver.process import Driver, GraphHandle
from tvm_vx.runtime.driver.sdk import Sdk
from tvm_vx.runtime.driver.slots import Slots
from tvm_vx.runtime.driver.toolchain import runs_here

log = logging.getLogger(__name__)

LOADER = "vx_loader.h"
# So many values come with the other results sooner than in a message of their own.
_SMALL_STATE = 16_384


def library_sources(sources: dict[str, bytes]) -> dict[str, bytes]:
    """The regions' files as one translation unit, so that TIM-VX's headers are parsed once."""
    renamed = {name.replace(".cc", ".inc"): content for name, content in sources.items() if not name.endswith(".json")}
    included = [LOADER, *(name for name in renamed if name.endswith(".inc"))]
    return renamed | {"regions.cc": "".join(f'#include "{name}"\n' for name in included).encode()}


class Regions:
    def __init__(self, package: Package, sdk: Sdk, simulated: bool, driver_log: PathLike | None = None) -> None:
        self._package, self._sdk, self._driver_log = package, sdk, driver_log
        self._entries = {entry.name: entry for entry in package.manifest.regions}
        self._simulator_id = package.manifest.simulator_id if simulated else None
        self._sources = package.folder("regions")
        # A board's driver puts cycles in the log only for a graph that it compiles and keeps.
        self._uses_cache = driver_log is None or simulated
        self._uses_stored = driver_log is None or not self._can_build
        self._log: list[str] = []
        self._graphs: dict[str, Slots] = {}
        self._unread: dict[str, list[int]] = {name: [] for name in self._entries}
        self.latest: dict[str, list[Array]] = {}
        """What each region gave when it last ran."""
        self._driver = self._start()
        if not simulated:
            try:
                board.check_chip(self._driver.chip_id(), package.target, package.manifest.chip_model)
            except SdkError:
                self.close()
                raise

    def _start(self, for_a_board: bool = False) -> Driver:
        return Driver(
            self._sdk,
            self._simulator_id,
            for_a_board=for_a_board,
            cycles=self._driver_log is not None and (for_a_board or not self._simulator_id),
            memory=sum(entry.memory for entry in self._entries.values()),
            listener=self._log.append if self._driver_log else None,
        )

    @property
    def _prelinked(self) -> bytes | None:
        builds = [] if self._simulator_id else self._package.manifest.builds
        found = (self._package.files.get(f"{each.folder}/regions.so") for each in builds if runs_here(each.triple))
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

    def _exported(self, name: str) -> bytes:
        """The simulator gets the board's NBG wherever it can run that, and its log has the board's schedule."""
        library, symbol = self._library(), f"{name}_create"
        runs_the_boards = self._package.manifest.simulates_its_nbgs
        if self._simulator_id and (runs_the_boards or self._driver_log):
            with self._start(for_a_board=True) as compiler:
                content = compiler.export(compiler.open(name, library, symbol))
            if runs_the_boards:
                return content
        graph = self._driver.open(name, library, symbol)
        content = self._driver.export(graph)
        self._driver.close(graph)
        return content

    def binary(self, name: str) -> bytes:
        """A region as this driver precompiles it. The chip, the driver and the content all pick the cache's entry."""
        chip = self._simulator_id or f"board {platform.node()}"
        shared = (
            content for file, content in self._sources.items() if file.endswith(".h") or file.startswith(f"{name}.")
        )
        key = digest(chip, self._sdk.version, str(self._package.manifest.simulates_its_nbgs), *shared)
        path = cache_root() / "graphs" / f"{key}.nb"
        with contextlib.suppress(OSError):
            checksum, _, content = path.read_bytes().partition(b"\n")
            if checksum == digest(content).encode() and not self._driver_log:  # The driver aborts on a damaged file.
                return content
        content = self._exported(name)
        write_bytes(path, digest(content).encode() + b"\n" + content)
        return content

    def _open_stored(self, name: str) -> GraphHandle | None:
        """None if the region has to be built."""
        files, is_simulated = self._package.files, self._simulator_id or board.is_simulated()
        stored = precompiled.for_simulator(files, name) if is_simulated else files.get(precompiled.member(name))
        if not stored:
            return None
        obstacle, details = board.SIMULATORS_NBG, ""
        if is_simulated or self._package.manifest.nbgs_suit_a_board:
            try:
                return precompiled.open_binary(self._driver, stored, self._entries[name])
            except SdkError as error:
                obstacle, details = board.rejection(stored), f"\n{error}"
        if not self._can_build:
            raise SdkError(obstacle + details)
        log.warning("%s For now, %s is built from its source.", obstacle, name)
        self._uses_stored = False
        self._restart()
        return None

    def _restart(self) -> None:
        self._driver.stop()
        self._graphs, self._driver = {}, self._start()

    def _open(self, name: str) -> GraphHandle:
        if self._uses_stored and (graph := self._open_stored(name)):
            return graph
        if self._uses_cache:
            try:
                return precompiled.open_binary(self._driver, self.binary(name), self._entries[name])
            except DriverError:
                log.warning("The driver could not precompile %s, so its graph is not cached.", name)
                self._uses_cache = False
                self._restart()
        graph = self._driver.open(name, self._library(), f"{name}_create")
        self._driver.compile(graph)
        return graph

    def _graph(self, name: str) -> Slots:
        if name not in self._graphs:
            graph = self._open(name)
            self._graphs[name] = Slots(self._driver, graph, self._entries[name], self._unread[name])
        return self._graphs[name]

    def open_all(self) -> None:
        """Otherwise each region is opened when it first runs."""
        while closed := [name for name in self._entries if name not in self._graphs]:
            self._graph(closed[0])

    def keep_state(self) -> None:
        """From now on `run` gives a stand-in for state that is large or that users never see."""
        for each in self._package.manifest.kept_state:
            if (port := self._package.all_outputs[each.output]).internal or math.prod(port.shape) > _SMALL_STATE:
                self._unread[each.region].append(each.output_slot)

    def input_count(self, name: str) -> int:
        return len(self._entries[name].inputs)

    def run(self, name: str, inputs: Sequence[Array]) -> list[Array]:
        if self._unread[name]:
            self.open_all()  # Opening one can restart the driver.
        self.latest[name] = self._graph(name).run(inputs)
        return self.latest[name]

    def close(self) -> None:
        self._driver.stop()
        if self._driver_log is not None:
            log_text = "".join([*self._log, f"\n{SEAL}\n"])
            write_bytes(self._driver_log, sealed(log_text.encode(errors="surrogateescape")))
