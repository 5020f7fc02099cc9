"""Using the machine's other cores, through forks of this process. A fork has the graphs and kernels already."""

import contextlib
import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, Generic, TypeVar

from threadpoolctl import threadpool_limits

Result = TypeVar("Result")
_is_a_fork = False


def is_a_fork() -> bool:
    return _is_a_fork


def _may_fork() -> bool:
    """Another thread may hold a lock, which a fork could never take. On macOS, system libraries forbid it."""
    if sys.platform != "linux" or _is_a_fork or threading.active_count() > 1:
        return False
    return len(os.sched_getaffinity(0)) > 1


def _serve(job: Callable[[], Any], pipe: int) -> None:
    global _is_a_fork
    _is_a_fork = True
    try:
        with os.fdopen(pipe, "wb") as stream:
            pickle.dump(job(), stream)
    finally:
        os._exit(0)


class Job(Generic[Result]):
    """Starts on another core if it can. Otherwise, or if it fails there, it runs when its result is asked for."""

    def __init__(self, job: Callable[[], Result], is_worth_a_fork: bool = True) -> None:
        self._job = job
        self._fork: tuple[int, BinaryIO] | None = None
        if not (is_worth_a_fork and _may_fork()):
            return
        reading, writing = os.pipe()
        with contextlib.suppress(OSError), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # The idle threads of BLAS and TVM hold no lock.
            if (process := os.fork()) == 0:
                _serve(job, writing)
            self._fork = process, os.fdopen(os.dup(reading), "rb")
        os.close(reading)
        os.close(writing)

    def __enter__(self) -> "Job[Result]":
        return self

    def __exit__(self, *_: object) -> None:
        if self._fork:
            (process, pipe), self._fork = self._fork, None
            pipe.close()
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                os.kill(process, signal.SIGKILL)
                os.waitpid(process, 0)

    @property
    def is_started(self) -> bool:
        return self._fork is not None

    def result(self) -> Result:
        if self._fork:
            with self, contextlib.suppress(EOFError, pickle.UnpicklingError):
                made: Result = pickle.load(self._fork[1])
                return made
        return self._job()


def in_two_halves(jobs: Sequence[Callable[[], Result]], is_worth_a_fork: bool) -> list[Result]:
    """Every result, in order. Every second job runs on another core."""
    with Job(lambda: [job() for job in jobs[1::2]], is_worth_a_fork and len(jobs) > 1) as other:
        results: list[Any] = [None] * len(jobs)
        results[::2] = [job() for job in jobs[::2]]
        results[1::2] = other.result()
    return results


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """More would spin beside the forks, and would make a sum's last bit depend on the machine's cores."""
    with threadpool_limits(1, "blas"):
        yield
