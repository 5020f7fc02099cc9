"""What this machine's CPU offers, and its thread pool."""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tvm_vx.errors import InputError

CHECKED_FEATURES = {
    **{
        name: name
        for name in [
            "avx",
            "avx2",
            "avx512f",
            "avx512bw",
            "avx512dq",
            "avx512vl",
            "bmi2",
            "f16c",
            "fma",
            "ssse3",
            "sve",
            "sve2",
        ]
    },
    "avx512vbmi": "avx512vbmi",
    "avx512fp16": "avx512_fp16",
    "avx512vnni": "avx512_vnni",
    "avxvnni": "avx_vnni",
    "bmi": "bmi1",
    "dotprod": "asimddp",
    "fullfp16": "asimdhp",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
}
"""LLVM's names of the instruction sets that compiled code may use, with Linux's names for them."""


@functools.cache
def present_features() -> frozenset[str] | None:
    """None where the system does not tell."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return None
    flags = {flag for line in lines if line.startswith(("flags", "Features")) for flag in line.split()}
    return frozenset(name for name, flag in CHECKED_FEATURES.items() if flag in flags)


_pool = threading.local()
# After several threads have lost time, one thread runs for this many times as long before they get another try.
_PATIENCE = 20
_LONGEST_WAIT_SECONDS = 30.0
_TRIAL_RUNS = 2


def _resize_pool(count: int) -> None:
    if getattr(_pool, "process", os.getpid()) != os.getpid():
        count = 1  # A fork takes the pool along and leaves its workers behind.
    else:
        _pool.process = os.getpid()
    if getattr(_pool, "size", None) != count:
        import tvm

        tvm.get_global_func("runtime.config_threadpool")(0, count)
        _pool.size = count


@functools.cache
def _usual_threads(cores: int) -> int:
    return int(os.environ.get("TVM_NUM_THREADS") or cores)


def use_threads(count: int | None) -> int:
    """Set the size of TVM's thread pool for the calling thread. The default is every core that may be used."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if count is not None and count < 1:
        raise InputError(f"--threads is {count}. Give 1 or more.")
    # TVM would pin this thread to the first core, and use only half of the cores on x86.
    os.environ.setdefault("TVM_BIND_THREADS", "0")
    # TVM makes its pool once for each thread of ours, and can then only use fewer of its workers.
    os.environ["TVM_NUM_THREADS"] = str(max(usual := _usual_threads(cores), count or 0))
    _pool.size = None  # Other code may have resized it.
    _resize_pool(size := count or usual)
    return size


class AdaptiveThreads:
    """Calls one compiled function with up to `threads` threads, and with one while more are slower.

    Each parallel loop waits for every thread of the pool. On a busy machine that is a time slice for each kernel.
    """

    def __init__(self, threads: int, clock: Callable[[], float] = time.perf_counter) -> None:
        self._threads, self._clock = threads, clock
        self._alone: list[float] = []
        """The seconds of the last runs on one thread."""
        self._lost = 0.0
        self._alone_until = 0.0

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        started = self._clock()
        is_alone = len(self._alone) < _TRIAL_RUNS or started < self._alone_until
        _resize_pool(1 if is_alone else self._threads)
        result = function(*arguments)
        seconds = self._clock() - started
        if is_alone:
            self._alone = [*self._alone[-_TRIAL_RUNS:], seconds]
            return result
        # What the threads have gained lately may pay for a slow run.
        usual = min(self._alone)
        self._lost = max(self._lost + seconds - usual, -4 * usual)
        if self._lost > usual:
            self._alone_until, self._lost = started + seconds + min(_PATIENCE * self._lost, _LONGEST_WAIT_SECONDS), 0.0
        return result


def _on_exactly(threads: int, function: Callable[..., Any], *arguments: Any) -> Any:
    _resize_pool(threads)
    return function(*arguments)


def with_threads(count: int | None) -> Callable[..., Any]:
    """What calls a function with its arguments: on `count` threads, or by default on as many as help."""
    size = use_threads(count)
    return AdaptiveThreads(size) if count is None and size > 1 else functools.partial(_on_exactly, size)
