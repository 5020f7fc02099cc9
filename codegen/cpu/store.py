"""Keeping constants out of the CPU's code: in the NPU's weight blocks where those hold them, else as codes."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from tvm_vx.formats import FP32, Array
from tvm_vx.ir.graph import Node
from tvm_vx.package.weights import LIST_SUFFIX, Stored, Unpacking, list_text

_OWN_BLOCK = "cpu/codes.weights"
# An entry in the list takes as much room as this many numbers.
_FEWEST = 64
_LONGEST_IN_PLACE = 8192


def exact_codes(constant: Node) -> Array | None:
    """The codes of a constant, if they give back every bit of its values."""
    if constant.format is None:
        return None
    codes = constant.format.encode(constant.value)
    return codes if np.array_equal(constant.format.decode(codes), constant.value) else None


class WeightStore:
    def __init__(self, files: Mapping[str, bytes], own_block: str = _OWN_BLOCK) -> None:
        """`files` are a package's so far. What none of their blocks of weights holds goes into `own_block`."""
        self._blocks = {name: content for name, content in files.items() if name.endswith(".weights")}
        self._own_block = own_block
        self._places: dict[Node, dict[str, Any]] = {}
        self._own = bytearray()
        self._stored: dict[Stored, int] = {}

    def _place(self, content: bytes, may_add: bool) -> tuple[str, int] | None:
        blocks: dict[str, bytes | bytearray] = {**self._blocks, self._own_block: self._own}
        for name, block in blocks.items():
            if (offset := block.find(content)) >= 0:
                return name, offset
        if not may_add:
            return None
        self._own += content
        return self._own_block, len(self._own) - len(content)

    def number(self, constant: Node, unpacking: Unpacking) -> int | None:
        """The position of this table among those that the code is given. None if it is better kept in it."""
        if constant.size < _FEWEST or constant.dtype not in ("float32", unpacking.reading.dtype):
            return None
        is_float32 = unpacking.reading == FP32
        codes = constant.value if is_float32 or not constant.is_real else exact_codes(constant)
        if codes is None or not (place := self._place(codes.tobytes(), may_add=not is_float32)):
            return None
        return self._stored.setdefault(Stored(*place, constant.shape, unpacking), len(self._stored))

    def place(self, constant: Node) -> dict[str, Any]:
        """Where `constant_at` finds any constant."""
        if constant not in self._places:
            self._places[constant] = self._new_place(constant)
        return self._places[constant]

    def _new_place(self, constant: Node) -> dict[str, Any]:
        codes = exact_codes(constant) if constant.is_real else None
        content = (constant.value if codes is None else codes).tobytes()
        where = self._place(content, may_add=len(content) > _LONGEST_IN_PLACE) if constant.size >= _FEWEST else None
        found = dict(zip(("file", "offset"), where)) if where else {"base64": base64.b64encode(content).decode()}
        reading = {"reading": constant.format.to_json()} if constant.format and codes is not None else {}
        return {**found, **reading, "shape": [int(extent) for extent in constant.shape], "dtype": constant.dtype}

    def files(self, folder: str) -> dict[str, bytes]:
        """For the part in `folder`, which was just compiled with this store. The next part shares the codes."""
        listed, self._stored = list_text(list(self._stored)), {}
        return {f"{folder}{LIST_SUFFIX}": listed} | self.own_block()

    def own_block(self) -> dict[str, bytes]:
        return {self._own_block: bytes(self._own)} if self._own else {}
