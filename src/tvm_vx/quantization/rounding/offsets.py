"""Learned rounding, stored as how far each weight's code lies from the nearest one."""

import zlib

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.formats import Array

NOISE_LEFT = 0.4
"""About this share of the weights' noise remains."""


def _checksum(nearest: Array) -> bytes:
    return zlib.crc32(nearest.tobytes()).to_bytes(4, "little")


def packed_offsets(codes: Array, nearest: Array) -> bytes:
    packer = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    steps = (codes.astype(np.int32) - nearest).clip(-127, 127).astype(np.int8)
    return _checksum(nearest) + packer.compress(steps.tobytes()) + packer.flush()


def with_offsets(nearest: Array, rounding_offsets: bytes) -> Array | None:
    """None if they were learned for other weights, or for another format."""
    if rounding_offsets[:4] != _checksum(nearest):
        return None
    try:
        steps = np.frombuffer(zlib.decompressobj().decompress(rounding_offsets[4:], nearest.size + 1), np.int8)
        return np.asarray(nearest + steps.reshape(nearest.shape).astype(np.int32))
    except (ValueError, zlib.error):
        raise InputError("A line of the plan's [rounding] is damaged. Save the plan again.") from None
