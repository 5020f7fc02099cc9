"""The process that holds the vendor's driver. Started by `driver.py`; uses only the standard library.

A message is a count of parts, then each part's size and bytes. A request's first part is JSON.
"""

import ctypes
import json
import os
import signal
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

_PR_SET_PDEATHSIG = 1
_SIZE = struct.Struct("<Q")


def pack(parts: Sequence[bytes]) -> bytes:
    return _SIZE.pack(len(parts)) + b"".join(_SIZE.pack(len(part)) + part for part in parts)


def unpack(read: Callable[[int], bytes]) -> list[bytes]:
    def size() -> int:
        return int(_SIZE.unpack(read(_SIZE.size))[0])

    return [read(size()) for _ in range(size())]


class Graphs:
    """The open graphs, driven through the C functions of `vx_loader.h`."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[ctypes.CDLL, ctypes.c_void_p]] = {}

    def open(self, request: dict[str, Any], parts: list[bytes]) -> list[bytes] | None:
        library = ctypes.CDLL(request["library"])
        create = library[request["symbol"]]
        create.restype = ctypes.c_void_p
        handle = ctypes.c_void_p(create(*parts))
        if not handle:
            return None
        self._open[request["id"]] = library, handle
        return []

    def compile(self, request: dict[str, Any], _: list[bytes]) -> list[bytes] | None:
        library, handle = self._open[request["id"]]
        return [] if library.vx_compile(handle) else None

    def export(self, request: dict[str, Any], _: list[bytes]) -> list[bytes] | None:
        library, handle = self._open[request["id"]]
        size = ctypes.c_size_t()
        library.vx_export.restype = ctypes.c_void_p
        address = library.vx_export(handle, ctypes.byref(size))
        return [ctypes.string_at(address, size.value)] if address else None

    def run(self, request: dict[str, Any], parts: list[bytes]) -> list[bytes] | None:
        library, handle = self._open[request["id"]]
        outputs = [ctypes.create_string_buffer(size) for size in request["output_bytes"]]
        sources = (ctypes.c_char_p * len(parts))(*parts)
        targets = (ctypes.c_void_p * len(outputs))(*map(ctypes.addressof, outputs))
        return [output.raw for output in outputs] if library.vx_run(handle, sources, targets) else None

    def close(self, request: dict[str, Any], _: list[bytes]) -> list[bytes] | None:
        library, handle = self._open.pop(request["id"])
        library.vx_close(handle)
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
        result = getattr(graphs, request["action"])(request, parts)
        libc.fflush(None)
        replies.write(pack([b"failed"] if result is None else [b"ok", *result]))
        replies.flush()
    os._exit(0)  # The driver's exit handlers can crash, and nothing is left to save.


if __name__ == "__main__":
    main()
