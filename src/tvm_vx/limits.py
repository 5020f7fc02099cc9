"""Sizes past which an input is refused before memory is spent on it. All are far above real use."""

import math
from collections.abc import Sequence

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


def check_steps(steps: int) -> None:
    if steps > UNROLLED_STEPS:
        raise InputError(
            f"it has {steps:,} steps, and the limit is {UNROLLED_STEPS:,}; stream shorter pieces with --state"
        )
