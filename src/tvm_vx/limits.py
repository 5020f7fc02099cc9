"""Sizes past which an input is refused before memory is spent on it. All are far above real use."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from tvm_vx.errors import InputError

FILE_BYTES = 2 << 30
DATA_BYTES = 8 << 30
TENSOR_ELEMENTS = 1 << 28
TENSOR_RANK = 12
NESTING = 32
NODES = 1_000_000
UNROLLED_STEPS = 20_000


def check_shape(shape: Sequence[int], what: str = "a tensor") -> None:
    if min(shape, default=0) < 0:
        raise InputError(f"{what} has the shape {list(shape)}, with a negative size")
    if len(shape) > TENSOR_RANK:
        raise InputError(f"{what} has {len(shape)} axes, and the limit is {TENSOR_RANK}")
    if math.prod(max(int(extent), 1) for extent in shape) > TENSOR_ELEMENTS:
        raise InputError(f"{what} has the shape {list(shape)}, and the limit is {TENSOR_ELEMENTS:,} elements")


@dataclass
class _Nest:
    """The loops that are being unrolled, one inside another."""

    repeats: int = 1
    """How often the innermost body runs, as far as that is known."""
    taken: int = 0


_NEST: ContextVar[_Nest | None] = ContextVar("nest", default=None)


def _check_total(steps: int) -> None:
    if steps > UNROLLED_STEPS:
        raise InputError(
            f"it has {steps:,} steps, and the limit is {UNROLLED_STEPS:,}; stream shorter pieces with --state"
        )


def check_steps(steps: int) -> None:
    """Of a layer, times those of the loops around it."""
    _check_total(steps * (_NEST.get() or _Nest()).repeats)


@contextmanager
def unrolling(known_steps: int = 1) -> Iterator[Callable[[], None]]:
    """Gives a function to call at each step. A loop shares its limit with the loops inside it."""
    check_steps(known_steps)
    outer = _NEST.get()
    nest = outer or _Nest()
    token, repeats = _NEST.set(nest), nest.repeats
    nest.repeats *= max(known_steps, 1)
    own = itertools.count(1)

    def step() -> None:
        nest.taken += outer is not None
        _check_total(max(next(own), nest.taken))

    try:
        yield step
    finally:
        nest.repeats = repeats
        _NEST.reset(token)
