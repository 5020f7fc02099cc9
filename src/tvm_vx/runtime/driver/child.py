"""The process that holds the vendor's driver. Only a delegate needs more than the standard library.

A message is a count of parts, then each part's size and bytes. A request's first part is JSON.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import os
import signal
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm_vx.runtime.driver.litert import Delegated
from tvm_vx.runtime.driver.openvx import Context, Precompiled, RefusedError

STOCK_FLAGS = "TVM_VX_STOCK_FLAGS"
_PR_SET_PDEATHSIG = 1
_SKIPS_EXECUTION = "_ZN11StateParser18m_SkippedExecutionE"
_SIZE = struct.Struct("<Q")


def pack(parts: Sequence[bytes]) -> bytes:
    return _SIZE.pack(len(parts)) + b"".join(_SIZE.pack(len(part)) + part for part in parts)


def unpack(read: Callable[[int], bytes]) -> list[bytes]:
    def size() -> int:
        return int(_SIZE.unpack(read(_SIZE.size))[0])

    return [read(size()) for _ in range(size())]


@contextlib.contextmanager
def _without_computing() -> Iterator[None]:
    """The driver runs a graph in order to export it, and needs none of its values. The simulator can skip them."""
    try:
        switch = ctypes.c_int.in_dll(ctypes.CDLL("libEmulator.so", os.RTLD_NOLOAD), _SKIPS_EXECUTION)
    except (OSError, ValueError):  # This is a board, or another SDK.
        switch = ctypes.c_int()
    before, switch.value = switch.value, 1
    try:
        yield
    finally:
        switch.value = before


class Built:
    """A graph that generated C++ builds, driven through the C functions of `vx_loader.h`."""

    def __init__(self, library: str, symbol: str, arguments: Sequence[bytes]) -> None:
        self._library = ctypes.CDLL(library)
        create = self._library[symbol]
        create.restype = ctypes.c_void_p
        self._handle = ctypes.c_void_p(create(*arguments))
        if not self._handle:
            raise RefusedError

    def compile(self) -> None:
        if not self._library.vx_compile(self._handle):
            raise RefusedError

    def export(self) -> bytes:
        size = ctypes.c_size_t()
        self._library.vx_export.restype = ctypes.c_void_p
        with _without_computing():
            address = self._library.vx_export(self._handle, ctypes.byref(size))
        if not address:
            raise RefusedError
        return ctypes.string_at(address, size.value)

    def run(self, inputs: Sequence[bytes], output_bytes: Sequence[int]) -> list[bytes]:
        outputs = [ctypes.create_string_buffer(size) for size in output_bytes]
        sources = (ctypes.c_char_p * len(inputs))(*inputs)
        targets = (ctypes.c_void_p * len(outputs))(*map(ctypes.addressof, outputs))
        if not self._library.vx_run(self._handle, sources, targets):
            raise RefusedError
        return [output.raw for output in outputs]

    def close(self) -> None:
        self._library.vx_close(self._handle)


class Copying:
    """Gives slots, as `Precompiled` has them, to a graph that copies all its tensors in each run."""

    def __init__(self, graph: Built | Delegated) -> None:
        self._graph, self._slots = graph, dict[int, bytes]()
        self.write, self.read = self._slots.__setitem__, self._slots.__getitem__
        self.export, self.close = graph.export, graph.close

    def compile(self) -> None:
        with _without_computing() if isinstance(self._graph, Delegated) else contextlib.nullcontext():
            self._graph.compile()

    def swap(self, first: int, second: int) -> None:
        self._slots[first], self._slots[second] = self._slots[second], self._slots[first]

    def process(self, inputs: int, output_bytes: Sequence[int]) -> None:
        self._slots.update(enumerate(self._graph.run([*map(self.read, range(inputs))], output_bytes), inputs))


class Graphs:
    """The open graphs. Each method answers the request of its name."""

    def __init__(self) -> None:
        self._open: dict[int, Copying | Precompiled] = {}
        self._context = functools.cache(functools.partial(Context, stock_flags=STOCK_FLAGS in os.environ))

    def open(self, request: dict[str, Any], parts: list[bytes]) -> list[bytes]:
        self._open[request["id"]] = Copying(Built(request["library"], request["symbol"], parts))
        return []

    def load(self, request: dict[str, Any], parts: list[bytes]) -> list[bytes]:
        context = self._context(request["library"])
        self._open[request["id"]] = Precompiled(context, parts[0], request["inputs"], request["outputs"])
        return []

    def delegate(self, request: dict[str, Any], parts: list[bytes]) -> list[bytes]:
        sys.path += request["import_path"]
        self._open[request["id"]] = Copying(Delegated(request["library"], *parts))
        return []

    def identify(self, request: dict[str, Any], _: list[bytes]) -> list[bytes]:
        return [json.dumps(self._context(request["library"]).chip_id()).encode()]

    def compile(self, request: dict[str, Any], _: list[bytes]) -> list[bytes]:
        self._open[request["id"]].compile()
        return []

    def export(self, request: dict[str, Any], _: list[bytes]) -> list[bytes]:
        return [self._open[request["id"]].export()]

    def run(self, request: dict[str, Any], parts: list[bytes]) -> list[bytes]:
        graph = self._open[request["id"]]
        for slots in request["swapped"]:
            graph.swap(*slots)
        for slot, content in zip(request["written"], parts):
            graph.write(slot, content)
        graph.process(request["inputs"], request["output_bytes"])
        return self.read(request, [])

    def read(self, request: dict[str, Any], _: list[bytes]) -> list[bytes]:
        return [*map(self._open[request["id"]].read, request["slots"])]

    def close(self, request: dict[str, Any], _: list[bytes]) -> list[bytes]:
        self._open.pop(request["id"]).close()
        return []


def main() -> None:
    libc = ctypes.CDLL(None)
    parent = os.getppid()
    # A driver stuck in native code would never notice that its parent was killed.
    if sys.argv[3] == "bound":
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    requests, replies = os.fdopen(int(sys.argv[1]), "rb"), os.fdopen(int(sys.argv[2]), "wb")
    graphs = Graphs()
    while requests.peek(1) and os.getppid() == parent:
        header, *parts = unpack(requests.read)
        request = json.loads(header)
        try:
            reply = [b"ok", *getattr(graphs, request["action"])(request, parts)]
        except (OSError, RefusedError) as error:
            reply = [b"failed", str(error).encode()]
        libc.fflush(None)
        replies.write(pack(reply))
        replies.flush()
    os._exit(0)  # The driver's exit handlers can crash, and nothing is left to save.
