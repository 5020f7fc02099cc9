"""Running a package on a board through TVM's RPC tracker.

The board runs TVM's own RPC server with tvm-vx installed, whose plugin adds the function that `serve` defines.
"""

from __future__ import annotations

import io
import json
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_vx.errors import InputError, SdkError, VxError, first_line
from tvm_vx.formats import Array
from tvm_vx.package.archive import Package
from tvm_vx.package.ports import Port
from tvm_vx.runtime.backends import open_backend
from tvm_vx.runtime.driver import child, sdk

SERVE = "tvm_vx.serve"
ITS_OWN = "own"
"""In place of a device: the server's NPU, or on a machine that has none, its simulator."""
_CONNECT_SECONDS = 10


class LostError(SdkError):
    """A server has gone. That says nothing about what it was running."""


@dataclass(frozen=True)
class Tracker:
    host: str
    port: int
    key: str

    def connect(self) -> Any:
        """A connection to the tracker, which has at least one server under the key."""
        from tvm import rpc

        try:
            socket.create_connection((self.host, self.port), _CONNECT_SECONDS).close()
            connection = rpc.connect_tracker(self.host, self.port)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"--rpc-tracker: cannot reach {self.host}:{self.port} ({first_line(error)}). Start the tracker."
            ) from error
        if not self.servers(connection):
            raise InputError(f"--rpc-key: the tracker has no server with the key '{self.key}'. Start one on the board.")
        return connection

    def servers(self, connection: Any) -> int:
        return sum(entry["key"].split(":", 1)[-1] == self.key for entry in connection.summary()["server_info"])


def tracker_of(address: str | None, key: str | None) -> Tracker | None:
    if address is None and key is None:
        return None
    host, _, port = (address or "").rpartition(":")
    if not host or not (port.isascii() and port.isdigit() and 0 < int(port) < 65536) or not key:
        raise InputError("RPC needs both --rpc-tracker HOST:PORT and --rpc-key KEY.")
    return Tracker(host, int(port), key)


def _parts(message: bytes) -> list[bytes]:
    return child.unpack(io.BytesIO(message).read)


def _arrays(parts: Sequence[bytes], ports: Sequence[Port]) -> list[Array]:
    return [np.frombuffer(part, port.stored_dtype).reshape(port.shape).copy() for part, port in zip(parts, ports)]


def serve() -> Callable[[bytes], bytes]:
    """On the board: a function whose first message opens a package, and whose later ones each run a sample."""
    opened: list[Any] = []

    def handle(message: bytes) -> bytes:
        header, *parts = _parts(bytes(message))
        started = time.perf_counter()
        try:
            if not opened:
                package = Package.from_bytes(parts[0])
                settings = json.loads(header)
                if settings["device"] == ITS_OWN:
                    settings["device"] = "sim" if sdk.find() else "npu"
                opened[:] = package, open_backend(package, **settings), settings["device"]
                results = []
            else:
                results = opened[1].run(_arrays(parts, opened[0].all_inputs))
            reply: dict[str, Any] = {"seconds": time.perf_counter() - started, "device": opened[2]}
        except VxError as error:
            reply, results = {"error": str(error), "exit_code": error.exit_code}, []
        return child.pack([json.dumps(reply).encode(), *(np.asarray(array).tobytes() for array in results)])

    return handle


class RemoteBackend:
    def __init__(
        self, tracker: Tracker, package: Package, device: str, threads: int | None, longest_seconds: int = 0
    ) -> None:
        self._outputs, self._key, self.device = package.all_outputs, tracker.key, device
        self.seconds = 0.0
        try:
            self._session = tracker.connect().request(tracker.key, session_timeout=longest_seconds)
            self._handle = self._session.get_function(SERVE)()
        except AttributeError as error:
            raise InputError(
                f"The server '{tracker.key}' lacks tvm-vx. Install it on the board and start the server again."
            ) from error
        except RuntimeError as error:
            raise LostError(f"The tracker gave no server '{tracker.key}': {first_line(error)}. Try again.") from error
        self._send({"device": device, "threads": threads}, [package.to_bytes()])

    def _send(self, header: dict[str, Any], parts: Sequence[bytes]) -> list[bytes]:
        try:
            status, *results = _parts(bytes(self._handle(child.pack([json.dumps(header).encode(), *parts]))))
        except RuntimeError as error:
            raise LostError(f"The server '{self._key}' was lost: {first_line(error)}. Check the board.") from error
        reply = json.loads(status)
        if "error" in reply:
            raise (SdkError if reply["exit_code"] == SdkError.exit_code else InputError)(
                f"On the board: {reply['error']}"
            )
        self.seconds, self.device = reply["seconds"], reply.get("device", self.device)
        return results

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return _arrays(self._send({}, [array.tobytes() for array in inputs]), self._outputs)

    def close(self) -> None:
        self._handle = self._session = None
