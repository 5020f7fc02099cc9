"""Memory that both NumPy and TVM see, and the steps that compute on it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm

from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.formats import Array
from tvm_vx.ir.analysis.lifetimes import ALIGNMENT, aligned
from tvm_vx.target import Host

Step = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function and its arguments."""


@np.errstate(all="ignore")
def execute(steps: Sequence[Step]) -> None:
    for function, arguments in steps:
        function(*arguments)


def lanes() -> int:
    return machine_for(Host()).lanes


def aligned_block(size: int) -> Array:
    raw = np.zeros(size + 2 * ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][: aligned(size)]


class Storage:
    """One tensor, padded to whole vectors."""

    def __init__(self, shape: Sequence[int], dtype: str, memory: Array | None = None) -> None:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self.memory = memory = aligned_block(size) if memory is None else memory
        self.array: Array = memory[:size].view(dtype).reshape(shape)

    @staticmethod
    def holding(values: Array) -> "Storage":
        storage = Storage(values.shape, values.dtype.name)
        storage.array[...] = values
        return storage

    @functools.cached_property
    def flat(self) -> Any:
        """For a kernel, with the padding."""
        return tvm.runtime.from_dlpack(self.memory.view(self.array.dtype))


class Constant(Storage):
    """It is copied to aligned memory only if a kernel asks for it."""

    def __init__(self, values: Array) -> None:
        self.array = values

    @functools.cached_property
    def memory(self) -> Array:  # type: ignore[override]
        return Storage.holding(self.array).memory
