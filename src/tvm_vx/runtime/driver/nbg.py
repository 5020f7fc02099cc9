"""The header of a network binary graph (NBG): a graph that the driver has already compiled for one chip."""

from __future__ import annotations

import struct
from dataclasses import dataclass

from tvm_vx.errors import InputError

MAGIC = b"VPMN"
CHECKSUM = slice(108, 112)
"""Where later versions keep the CRC-32 of the whole file, taken with these bytes at zero."""


@dataclass(frozen=True)
class Header:
    version: int
    chip_id: int

    @staticmethod
    def of(binary: bytes) -> Header:
        if not binary.startswith(MAGIC) or len(binary) < CHECKSUM.stop:
            raise InputError("The precompiled graph is not an NBG. Compile the model again.")
        return Header(*struct.unpack_from("<II", binary, len(MAGIC)))
