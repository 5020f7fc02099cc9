"""A bias's correction for the mean error of rounded weights. It is stored in place of the inputs' means, which can
be the user's data itself."""

import zlib
from collections.abc import Sequence

import numpy as np

from tvm_vx.formats import Array


def _checksum(rounded: Array) -> bytes:
    return zlib.crc32(np.ascontiguousarray(rounded + np.float32(0)).data).to_bytes(4, "little")


def packed_correction(rounded: Array, errors: Array) -> bytes:
    """`errors` is what the `rounded` weights add to each output channel."""
    return _checksum(rounded) + errors.astype("<f4").tobytes()


def correction_for(rounded: Array, corrections: Sequence[bytes]) -> Array | float:
    """Zero if none was made for exactly these weights."""
    checksum = _checksum(rounded) if corrections else b""
    for each in corrections:
        if each[:4] == checksum and len(each) == 4 * (1 + len(rounded)):
            return np.nan_to_num(np.frombuffer(each, "<f4", offset=4), posinf=0, neginf=0)
    return 0.0
