"""The vendor's driver, in a child process: it aborts, hangs, writes files and fixes its chip for life."""

from __future__ import annotations

import itertools
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tvm_vx.errors import DriverError, InputError, SdkError
from tvm_vx.files import cache_root, digest, write_bytes
from tvm_vx.formats import Array, Shape
from tvm_vx.runtime.driver import child
from tvm_vx.runtime.driver.sdk import Sdk

_DEFAULT_TIMEOUT_SECONDS = 1800.0
# "failed to generate ... block info" is only the scheduler giving up one tiling for another.
_FAILURE = re.compile(r"^(?:E \[|.*\b(?:[Ff]ail(?:ed)? to(?! generate \w+ block info)|Assertion)\b).*", re.MULTILINE)
# The root can be a folder or the light runtime's wheel.
_IMPORT_ROOT = os.path.abspath(Path(__file__).parents[3])
_CHILD = f"import sys; sys.path.append(sys.argv[-1]); import {child.__name__} as child; child.main()"
CYCLE_MODEL = {"NN_EXT_SHOW_PERF": "1", "VIV_VX_DEBUG_LEVEL": "1"}
BLOCK_MARK = "**********Show Perf********"
"""Starts each piece of work in the cycle model's log."""
_START_UP_BLOCK = re.compile(r"^layer_id:0 .*\n.*\n.*\nuid:-1\nupstream_layer_num:0 ", re.MULTILINE)


@dataclass(frozen=True)
class GraphHandle:
    id: int
    name: str


_NO_GRAPH = GraphHandle(-1, "")
Kind = tuple[Shape, str]


def _array(content: bytes, shape: Shape, dtype: str) -> Array:
    return np.frombuffer(content, dtype).reshape(shape).copy()


def _stop(process: subprocess.Popen[bytes], descriptors: Sequence[int], scratch: Path, owner: int) -> None:
    if os.getpid() != owner:  # A forked copy leaves its parent's driver alone.
        return
    process.kill()
    process.wait()
    for descriptor in descriptors:
        os.close(descriptor)
    shutil.rmtree(scratch, ignore_errors=True)


def without_start_up_work(log: str) -> str:
    """A board's schedule ends with tiny layers that reset the engines. They run when the graph loads, and not again."""
    head, *blocks = log.split(BLOCK_MARK)
    while len(blocks) > 1 and _START_UP_BLOCK.search(blocks[-1]) and "downstream_layer_num:0 " in blocks[-1]:
        blocks.pop()
    return BLOCK_MARK.join([head, *blocks])


def _timeout(usual: float) -> float:
    text = os.environ.get("TVM_VX_DRIVER_TIMEOUT", usual)
    try:
        return float(text)
    except ValueError:
        raise InputError(f"TVM_VX_DRIVER_TIMEOUT is '{text}'. Set it to a number of seconds.") from None


class Driver:
    """One driver process. `simulator_id` picks the simulated chip; None means this board's own.

    With `for_a_board` the simulator compiles and exports as the board's driver would, and cannot run a graph. With
    `stock_flags` the driver gets none of the flags that cure its faults, as under a delegate.
    """

    def __init__(
        self,
        sdk: Sdk,
        simulator_id: str | None,
        *,
        for_a_board: bool = False,
        cycles: bool = False,
        stock_flags: bool = False,
        memory: int = 0,
        seconds: float = _DEFAULT_TIMEOUT_SECONDS,
        listener: Callable[[str], None] | None = None,
    ) -> None:
        self.sdk, self._listener = sdk, listener
        self._timeout = _timeout(seconds)
        self._simulator_id, self._for_a_board = simulator_id, for_a_board
        self._ids = itertools.count()
        self._scratch = Path(tempfile.mkdtemp(prefix="vxc-driver-"))
        self._log_path = self._scratch / "driver.log"
        self._log_offset = 0
        self.last_log = ""
        """What the driver printed during the latest call."""
        environment = os.environ | sdk.environment(simulator_id, memory, for_a_board) | (CYCLE_MODEL if cycles else {})
        environment |= {"TVM_VX_OWN_PROCESS": "1"} | ({child.STOCK_FLAGS: "1"} if stock_flags else {})
        if stock_flags and for_a_board:
            # Pipelining changes no cycles, and loses the numbers by which the log names each call.
            environment["VIV_VX_ENABLE_GRAPH_TRANSFORM"] = "-swPipeline:0"
        their_requests, self._requests = os.pipe()
        self._replies, their_replies = os.pipe()
        theirs = (their_requests, their_replies)
        # Linux ties the death signal to the starting thread, so only the main one may ask for it.
        lifetime = "bound" if threading.current_thread() is threading.main_thread() else "free"
        with self._log_path.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _CHILD, *map(str, theirs), lifetime, _IMPORT_ROOT],
                cwd=self._scratch,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=theirs,
            )
        for descriptor in theirs:
            os.close(descriptor)
        ours = self._requests, self._replies
        self.stop = weakref.finalize(self, _stop, self._process, ours, self._scratch, os.getpid())
        if stock_flags:
            self.chip_id()  # The driver reads its flags with the first context, before any graph can set them.

    def __enter__(self) -> Driver:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def alive(self) -> bool:
        return self.stop.alive

    @property
    def pid(self) -> int:
        return self._process.pid

    def open(self, name: str, library: Path, symbol: str, *arguments: bytes) -> GraphHandle:
        """Create a graph by calling `symbol` in `library`."""
        graph = GraphHandle(next(self._ids), name)
        self._call(graph, "open", arguments, library=str(library), symbol=symbol)
        return graph

    def load(self, name: str, binary: bytes, inputs: Sequence[Any], outputs: Sequence[Any]) -> GraphHandle:
        """Create a graph from its precompiled (NBG) form."""
        graph = GraphHandle(next(self._ids), name)
        self._call(graph, "load", [binary], library=str(self.sdk.openvx), inputs=inputs, outputs=outputs)
        return graph

    def delegate(self, content: bytes, library: str, nbg: bytes | None) -> GraphHandle:
        """Hand a TFLite file to the delegate in `library`."""
        graph = GraphHandle(next(self._ids), "of the delegate")
        import_path = [os.path.abspath(each) for each in sys.path]
        self._call(graph, "delegate", [content, nbg or b""], library=library, import_path=import_path)
        return graph

    def chip_id(self) -> int | None:
        """None if the driver does not tell."""
        found: int | None = json.loads(self._call(_NO_GRAPH, "identify", library=str(self.sdk.openvx))[0])
        return found

    def compile(self, graph: GraphHandle) -> None:
        self._call(graph, "compile")

    def export(self, graph: GraphHandle) -> bytes:
        """The precompiled (NBG) form of a graph that has not been compiled or run."""
        return self._call(graph, "export")[0]

    def run(self, graph: GraphHandle, inputs: Sequence[Array], outputs: Sequence[Kind]) -> list[Array]:
        return [*self.run_in_slots(graph, inputs, outputs).values()]

    def run_in_slots(
        self,
        graph: GraphHandle,
        inputs: Sequence[Array | None],
        outputs: Sequence[Kind],
        swapped: Sequence[tuple[int, int]] = (),
        unread: Collection[int] = (),
    ) -> dict[int, Array]:
        """Slots count through the inputs and then the outputs. An input that is None keeps what its slot holds."""
        assert not self._for_a_board, "it would return with no error and no result"
        sizes = [int(np.prod(shape)) * np.dtype(dtype).itemsize for shape, dtype in outputs]
        written = {slot: array.tobytes() for slot, array in enumerate(inputs) if array is not None}
        read = {slot: kind for slot, kind in enumerate(outputs, len(inputs)) if slot not in unread}
        slots = {"inputs": len(inputs), "swapped": swapped, "written": [*written], "slots": [*read]}
        parts = self._call(graph, "run", [*written.values()], output_bytes=sizes, **slots)
        return {slot: _array(part, *read[slot]) for slot, part in zip(read, parts)}

    def read(self, graph: GraphHandle, slot: int, kind: Kind) -> Array:
        return _array(self._call(graph, "read", slots=[slot])[0], *kind)

    def close(self, graph: GraphHandle) -> None:
        self._call(graph, "close")

    def _call(self, graph: GraphHandle, action: str, parts: Sequence[bytes] = (), **fields: Any) -> list[bytes]:
        if not self.alive:
            raise SdkError(f"The driver for {graph.name} has stopped. Open the package again.")
        request = json.dumps({"action": action, "id": graph.id, **fields}).encode()
        deadline = time.monotonic() + self._timeout
        try:
            with os.fdopen(self._requests, "wb", closefd=False) as stream:
                stream.write(child.pack([request, *parts]))
            status, *result = child.unpack(lambda size: self._read(size, deadline))
        except TimeoutError:
            self._fail(graph, f"gave no answer in {self._timeout:g} s (TVM_VX_DRIVER_TIMEOUT sets the limit)")
        except (EOFError, BrokenPipeError):
            code = self._process.wait()
            self._fail(graph, f"crashed ({signal.Signals(-code).name if code < 0 else f'exit code {code}'})")
        except BaseException:
            self.stop()  # Half a message may be in the pipe.
            raise
        self._read_log()
        self._check_chip()
        if status != b"ok":
            self._fail(graph, f"could not {action} it" + (f" ({result[0].decode()})" if result[0] else ""))
        if _FAILURE.search(self.last_log):
            self._fail(graph, "logged a failure, so its results cannot be trusted")
        return result

    def _read(self, size: int, deadline: float) -> bytes:
        received = bytearray()
        waiting = select.poll()
        waiting.register(self._replies)
        while len(received) < size:
            if not waiting.poll(max(deadline - time.monotonic(), 0) * 1000):
                raise TimeoutError
            if not (chunk := os.read(self._replies, min(size - len(received), 1 << 20))):
                raise EOFError
            received += chunk
        return bytes(received)

    def _read_log(self) -> None:
        with self._log_path.open("rb") as stream:
            stream.seek(self._log_offset)
            fresh = stream.read()
        self._log_offset += len(fresh)
        self.last_log = fresh.decode(errors="surrogateescape")
        if self._listener:
            self._listener(without_start_up_work(self.last_log))

    def _check_chip(self) -> None:
        """Given an id that it does not know, the simulator picks another chip and carries on."""
        if "not found GPU configuration" in self.last_log:
            self.stop()
            raise SdkError(f"The driver does not know the chip {self._simulator_id}. `vxc targets` lists known ones.")

    def _fail(self, graph: GraphHandle, what: str) -> NoReturn:
        self._read_log()
        log = self._log_path.read_bytes()
        self.stop()
        subject = f"NPU region {graph.name}" if graph.name else "Opening the NPU"
        message = f"{subject}: the driver {what}."
        if clue := _FAILURE.search(log.decode(errors="replace")):
            message += f"\nIt said: {clue[0].strip()[:300]}"
        if log.strip():
            write_bytes(kept := cache_root() / "logs" / f"driver-{digest(log)[:12]}.log", log)
            message += f"\nIts log is kept in {kept}"
        raise DriverError(message, what)
