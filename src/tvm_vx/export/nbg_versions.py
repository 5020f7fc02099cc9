"""Writing the driver's NBG in an earlier version, since a board's library rejects any later than its own.

An NBG is a header, a table of sections, and the sections. Operations refer to blocks of commands, and patches tell
the loader which words of those are addresses. The commands are the chip's, so only their container changes here.
"""

import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.formats import Array
from tvm_vx.runtime.nbg import CHECKSUM, Header

_TABLE = 376
_SECTIONS = (
    *("inputs", "outputs", "layers", "operations", "block table", "blocks", "nn", "tp", "shaders", "patches"),
    *("layer parameters", "software operations", "start-up operations", "start-up table", "start-up blocks"),
    *("shader parameters", "synchronisation", "dma"),
    *("programs", "scalars", "states", "more dma", "weights table", "weights"),
    *("programs table", "scalars table", "states table"),
    *(f"layer dump {number}" for number in range(7)),
)
_PAYLOADS = ("blocks", "start-up blocks", "programs", "scalars", "states", "weights")
_PAYLOAD_ALIGNMENT, _BLOCK_ALIGNMENT = 256, 64


@dataclass(frozen=True)
class _Layout:
    sections: int
    operation_words: int
    patch_words: int

    @property
    def has_one_pool(self) -> bool:
        """Weights, shader programs and states share one section, and the file has no checksum."""
        return self.sections <= _SECTIONS.index("programs")


# Only versions of which a public file shows the layout.
_LAYOUTS = {
    0x1000F: _Layout(17, 6, 7),
    0x10014: _Layout(18, 7, 10),
    0x1001E: _Layout(27, 8, 10),
    0x10020: _Layout(34, 8, 10),
}
VERSIONS = tuple(_LAYOUTS)

# The words of an operation, and its kinds.
_KIND, _INDEX, _LAYER, _STATES, _FIRST_PATCH, _PATCHES = range(6)
_SHADER, _NN, _TP, _STREAM, _START, _END = 1, 2, 3, 6, 0xFFFF, 0xFFFE
# The words of a patch, and what its address can point into.
_IS_IN_COMMAND, _WORD, _SOURCE, _WHICH, _OFFSET, _SHIFTED = range(6)
_COMMAND, _PORTS, _MEMORY_POOL, _ON_CHIP, _SCALARS = 0, (1, 2), 3, (4, 8), (6, 7)
_SHIFT, _SHIFTED_MASK = 6, (1 << 26) - 1
"""A shifted address counts in 64 bytes, and has only these bits of its word."""
_FLAGS, _EARLY_FLAGS = 92, 0x7F
_COMMANDS = {_NN: ("nn", 0x04), _STREAM: ("nn", 0x04), _TP: ("tp", 0x20)}
"""The section of an operation's command, and the flag that makes those 192 bytes instead of 128."""

Sections = dict[str, bytearray]


class _NotExpressibleError(Exception):
    """Says what the graph has that the version lacks."""


def parse_version(given: int | str) -> int:
    try:
        version = int(given, 16) if isinstance(given, str) else given
    except ValueError:
        version = 0
    if version not in _LAYOUTS:
        known = ", ".join(f"0x{each:X}" for each in VERSIONS)
        raise InputError(f"--nbg-version '{given}' cannot be written. The choices are: {known}.")
    return version


def _words(content: bytearray, width: int) -> Array:
    """A view, through which the section can be changed."""
    return np.frombuffer(content, "<u4").reshape(-1, width)


def sections_of(binary: bytes) -> Sections:
    count = _LAYOUTS[Header.of(binary).version].sections
    table = np.frombuffer(binary, "<u4", 2 * count, _TABLE).reshape(-1, 2).tolist()
    return {name: bytearray(binary[start : start + size]) for name, (start, size) in zip(_SECTIONS, table)}


def _patched(sections: Sections, flags: int) -> Iterator[tuple[int, Array, Array]]:
    """Each operation's patches, by their numbers, with the words that they count their place in."""
    patches, states = _words(sections["patches"], 10), _words(sections["states table"], 2).tolist()
    for kind, index, _, state, first, count in _words(sections["operations"], 8)[:, :6].tolist():
        for number in range(first, first + count):
            if patches[number, _IS_IN_COMMAND] and kind in _COMMANDS:
                section, long = _COMMANDS[kind]
                words = _words(sections[section], 48 if flags & long else 32)[index]
            else:
                words = np.frombuffer(sections["states"], "<u4", states[state][1] // 4, states[state][0])
            yield number, patches[number], words


def _straighten(sections: Sections, flags: int, sources: Collection[int]) -> None:
    """A buffer can be a ring, whose end a shifted patch gives. This leaves none in these kinds of memory."""
    patches = _words(sections["patches"], 10)
    kept = np.ones(len(patches), bool)
    for number, patch, words in _patched(sections, flags):
        if patch[_SHIFTED] and patch[_SOURCE] in sources:
            words[patch[_WORD] // 4 - 1] &= 0xFFFFFFFF ^ _SHIFTED_MASK  # Its size.
            words[patch[_WORD] // 4] |= _SHIFTED_MASK
            kept[number] = False
    before = np.concatenate([[0], np.cumsum(kept)])
    for span in (
        _words(sections["operations"], 8)[:, _FIRST_PATCH : _PATCHES + 1],
        _words(sections["start-up operations"], 3)[:, 1:],
    ):
        span[:] = np.stack([before[span[:, 0]], before[span.sum(axis=1)] - before[span[:, 0]]], axis=1)
    sections["patches"] = bytearray(patches[kept].tobytes())


def _move_offset(patch: Array, words: Array, board_api: str) -> None:
    """Later versions keep an address's offset in the patch, and early ones in the word that is patched."""
    at, offset = int(patch[_WORD]) // 4, int(patch[_OFFSET])
    patch[_OFFSET] = 0
    if patch[_SOURCE] in _SCALARS:
        raise _NotExpressibleError("a shader with scalars that are set at run time")
    if patch[_SHIFTED] and offset and (patch[_SOURCE] not in _ON_CHIP or offset % (1 << _SHIFT)):
        raise _NotExpressibleError("a shifted address inside a block")
    if patch[_SHIFTED] and offset and board_api == "openvx":
        # With a base of 0, boards' OpenVX 6.4.6 and 6.4.11 read the word as bytes, as VIPLite always does, and the
        # SDK's reads it as shifted. With a base of 1 every OpenVX shifts it, and this gives each the same address.
        offset, patch[_OFFSET] = (offset >> _SHIFT) + 1, 1
    words[at] |= offset


def _pooled(sections: Sections) -> dict[str, int]:
    """Moves the three kinds of block into one section, and gives the number of the first of each."""
    table, pool, firsts = list[tuple[int, int]](), bytearray(), {}
    for name in ("weights", "programs", "states"):
        firsts[name], content = len(table), sections.pop(name)
        for start, size in _words(sections.pop(f"{name} table"), 2).tolist():
            pool += bytes(-len(pool) % (_PAYLOAD_ALIGNMENT if name == "programs" else _BLOCK_ALIGNMENT))
            table.append((len(pool), size))
            pool += content[start : start + size]
    sections["blocks"] = pool + bytes(-len(pool) % _BLOCK_ALIGNMENT)
    sections["block table"] = bytearray(np.array(table, "<u4").tobytes())
    del sections["scalars"], sections["scalars table"]
    return firsts


def _make_early(sections: Sections, flags: int, layout: _Layout, board_api: str) -> None:
    operations = _words(sections["operations"], 8)
    if unknown := set(operations[:, _KIND].tolist()) - {_SHADER, _NN, _TP, _START, _END}:
        raise _NotExpressibleError(f"operations of a later kind ({min(unknown)})")
    if sections["blocks"] or _words(sections["patches"], 10)[:, 7:].any():
        raise _NotExpressibleError("weight headers or 40-bit addresses")
    # Early loaders take rings only in on-chip memory.
    _straighten(sections, flags, (*_PORTS, _MEMORY_POOL))
    for _, patch, words in _patched(sections, flags):
        if patch[_SOURCE] != _COMMAND:
            _move_offset(patch, words, board_api)
    firsts = _pooled(sections)
    _words(sections["shaders"], 2)[:, 0] += firsts["programs"]
    operations[:, _STATES] += firsts["states"]
    operations[operations[:, _LAYER] == 0xFFFFFFFF, _LAYER] = 0xFFFF
    sections["operations"] = bytearray(operations[:, : layout.operation_words].tobytes())
    sections["patches"] = bytearray(_words(sections["patches"], 10)[:, : layout.patch_words].tobytes())


def _assembled(header: bytes, sections: Sections, version: int) -> bytes:
    layout = _LAYOUTS[version]
    names = _SECTIONS[: layout.sections]
    if extra := [name for name, content in sections.items() if content and name not in names]:
        raise _NotExpressibleError(f"a section of {extra[0]}")
    content, places = bytearray(header + bytes(8 * len(names))), {}
    for name in sorted(names, key=_PAYLOADS.__contains__):
        content += bytes(-len(content) % (_PAYLOAD_ALIGNMENT if name in _PAYLOADS and sections[name] else 4))
        places[name] = len(content), len(sections[name])
        content += sections[name]
    content[_TABLE : _TABLE + 8 * len(names)] = np.array([places[name] for name in names], "<u4").tobytes()
    content[4:8], content[CHECKSUM] = version.to_bytes(4, "little"), bytes(4)
    if layout.has_one_pool:
        content[_FLAGS : _FLAGS + 4] = (content[_FLAGS] & _EARLY_FLAGS).to_bytes(4, "little")
        content[CHECKSUM.stop : CHECKSUM.stop + 4] = bytes(4)
    else:
        content[CHECKSUM] = zlib.crc32(content).to_bytes(4, "little")
    return bytes(content)


def _is_editable(version: int) -> bool:
    return version in _LAYOUTS and not _LAYOUTS[version].has_one_pool


def rebindable(binary: bytes) -> bytes:
    """A loader does not move a ring's end when an input or output gets another buffer, so those become no rings."""
    if not _is_editable(version := Header.of(binary).version):
        raise UnsupportedError(
            f"This SDK writes NBG version 0x{version:X}. Use the one that `vxc sdk install` fetches."
        )
    _straighten(sections := sections_of(binary), binary[_FLAGS], _PORTS)
    return _assembled(binary[:_TABLE], sections, version)


def may_lose_rings(binary: bytes, version: int | None) -> bool:
    """Whether `in_version` straightens a ring that a tile may go round. Only running both graphs can tell."""
    if version is None or Header.of(binary).version <= version or not _LAYOUTS[version].has_one_pool:
        return False
    patches = _words(sections_of(binary)["patches"], 10)
    return bool(patches[patches[:, _SOURCE] == _MEMORY_POOL, _SHIFTED].any())


def refusal(version: int | None, obstacle: str) -> UnsupportedError:
    return UnsupportedError(
        f"This graph cannot be written as NBG version 0x{version:X}: {obstacle}.\nIf the board's library accepts a "
        "later version, name it with --nbg-version. If the board has TIM-VX, use --output-format cpp."
    )


def in_version(binary: bytes, version: int | None, board_api: str = "openvx") -> bytes:
    """The same graph in `version`, unless it is in that one or an earlier one already."""
    made = Header.of(binary).version
    if version is None or made <= version:
        return binary
    if not _is_editable(made):
        raise refusal(version, f"this SDK writes 0x{made:X}, unlike the one that `vxc sdk install` fetches")
    sections = sections_of(binary)
    try:
        if _LAYOUTS[version].has_one_pool:
            _make_early(sections, binary[_FLAGS], _LAYOUTS[version], board_api)
        return _assembled(binary[:_TABLE], sections, version)
    except _NotExpressibleError as error:
        raise refusal(version, f"it has {error}") from None
