"""Writing the driver's NBG in an earlier version. A board's library rejects a later one than its own, or misreads it.

An NBG is a header, a table of sections, and the sections. Operations refer to blocks of commands, and patches tell
the loader which words of those are addresses. The commands are the chip's, so only their container changes here.
Only what a public file or an old loader shows is written: `scripts/boards/compare_nbgs.py` compares with the first, and
`tests/support/old_loaders.py` has the rules of the second.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.formats import Array
from tvm_vx.runtime.driver.nbg import CHECKSUM, Header

# Places in the header.
_FLAGS, _POOL, _TABLE = 92, 348, 376
_SECTIONS = (
    *("inputs", "outputs", "layers", "operations", "block table", "blocks", "nn", "tp", "shaders", "patches"),
    *("layer parameters", "software operations", "start-up operations", "start-up table", "start-up blocks"),
    *("shader parameters", "synchronisation", "dma"),
    *("programs", "constants", "states", "more dma", "weights table", "weights"),
    *("programs table", "constants table", "states table"),
    *(f"layer dump {number}" for number in range(7)),
)
_PAYLOADS = ("blocks", "start-up blocks", "programs", "constants", "states", "weights")
_PAYLOAD_ALIGNMENT, _BLOCK_ALIGNMENT = 256, 64


@dataclass(frozen=True)
class Layout:
    sections: int
    operation_words: int
    patch_words: int
    flags: int = 0xFFFFFFFF
    """Those that its loaders know."""
    features_end: int = _POOL
    """The header's description of the chip is zero from this byte on."""

    @property
    def has_one_pool(self) -> bool:
        """Weights, shader programs and states share one section, and the file has no checksum."""
        return self.sections <= _SECTIONS.index("programs")


# Only versions of which a public file shows the layout.
LAYOUTS = {
    0x1000F: Layout(17, 6, 7, flags=0x0F, features_end=101),
    0x10014: Layout(18, 7, 10, flags=0x2F, features_end=108),
    0x1001E: Layout(27, 8, 10),
    0x10020: Layout(34, 8, 10),
}
VERSIONS = tuple(LAYOUTS)

# The words of an operation, and its kinds.
_KIND, _INDEX, _LAYER, _STATES, _FIRST_PATCH, _PATCHES = range(6)
_SHADER, _NN, _TP, _START, _END = 1, 2, 3, 0xFFFF, 0xFFFE
# The words of a patch, and what its address can point into.
_IS_IN_COMMAND, _WORD, _SOURCE, _WHICH, _OFFSET, _SHIFTED = range(6)
_COMMAND, _ON_CHIP, _WEIGHTS, _CONSTANTS, _LAST_SOURCE = 0, (4, 8), 5, (6, 7), 8
_SHIFT = 6
"""A shifted address counts in 64 bytes."""
_SHORT_COMMAND_WORDS, _LONG_COMMAND_WORDS = 32, 48
_COMMANDS = {_NN: ("nn", 0x04), _TP: ("tp", 0x20)}
"""The section of an operation's command, and the flag that makes those long."""
_PORT_WORDS, _PORT_TYPE = 29, 7
_UINT8, _LAST_EARLY_PORT_TYPE, _BOOL = 2, 12, 16

Sections = dict[str, bytearray]


class VersionError(UnsupportedError):
    """A graph has something that an NBG version lacks."""

    def __init__(self, version: int, what: str) -> None:
        super().__init__(f"NBG version 0x{version:X} cannot hold {what}")


class _NotExpressibleError(Exception):
    """Says what the graph has that the version lacks."""


def parse_version(given: int | str) -> int:
    try:
        version = int(given, 16) if isinstance(given, str) else given
    except ValueError:
        version = 0
    if version not in LAYOUTS:
        known = ", ".join(f"0x{each:X}" for each in VERSIONS)
        raise InputError(f"--nbg-version '{given}' cannot be written. The choices are: {known}.")
    return version


def _words(content: bytearray, width: int) -> Array:
    """A view, through which the section can be changed."""
    return np.frombuffer(content, "<u4").reshape(-1, width)


def sections_of(binary: bytes) -> Sections:
    count = LAYOUTS[Header.of(binary).version].sections
    table = np.frombuffer(binary, "<u4", 2 * count, _TABLE).reshape(-1, 2).tolist()
    return {name: bytearray(binary[start : start + size]) for name, (start, size) in zip(_SECTIONS, table)}


def _flags(header: bytes | bytearray) -> int:
    return int.from_bytes(header[_FLAGS : _FLAGS + 4], "little")


def _patched(sections: Sections, flags: int) -> Iterator[tuple[Array, Array]]:
    """Each operation's patches, with the words that they count their place in."""
    patches, states = _words(sections["patches"], 10), _words(sections["states table"], 2).tolist()
    for kind, index, _, state, first, count in _words(sections["operations"], 8)[:, :6].tolist():
        for patch in patches[first : first + count]:
            if patch[_IS_IN_COMMAND] and kind in _COMMANDS:
                section, long = _COMMANDS[kind]
                width = _LONG_COMMAND_WORDS if flags & long else _SHORT_COMMAND_WORDS
                yield patch, _words(sections[section], width)[index]
            else:
                start, size = states[state]
                yield patch, np.frombuffer(sections["states"], "<u4", size // 4, start)


def _check_early(sections: Sections) -> None:
    operations, patches = _words(sections["operations"], 8), _words(sections["patches"], 10)
    if not set(operations[:, _KIND].tolist()) <= {_SHADER, _NN, _TP, _START, _END}:
        raise _NotExpressibleError("work for the stream processor, or another later engine")
    if sections["blocks"] or patches[:, 7:].any() or (patches[:, _SOURCE] > _LAST_SOURCE).any():
        raise _NotExpressibleError("weight headers or 40-bit addresses")


def _use_early_port_types(sections: Sections) -> None:
    """Early versions have no booleans. They are bytes of 0 or 1, and a port's type changes no command."""
    for name in ("inputs", "outputs"):
        types = _words(sections[name], _PORT_WORDS)[:, _PORT_TYPE]
        types[types == _BOOL] = _UINT8
        if (types > _LAST_EARLY_PORT_TYPE).any():
            raise _NotExpressibleError(f"an input or output of type {types.max()}")


def _move_offset(patch: Array, words: Array, board_api: str) -> None:
    """Later versions keep an address's offset in the patch, and early ones in the word that is patched."""
    at, offset = int(patch[_WORD]) // 4, int(patch[_OFFSET])
    patch[_OFFSET] = 0
    if patch[_SHIFTED] and patch[_SOURCE] not in (*_ON_CHIP, _WEIGHTS):
        raise _NotExpressibleError("a ring buffer in main memory")
    if patch[_SHIFTED] and offset and (patch[_SOURCE] == _WEIGHTS or offset % (1 << _SHIFT)):
        raise _NotExpressibleError("a shifted address inside a block")
    if patch[_SHIFTED] and offset and board_api == "openvx":
        # With a base of 0, boards' OpenVX 6.4.3 to 6.4.11 read the word as bytes, as VIPLite always does, and the
        # SDK's reads it as shifted. With a base of 1 every OpenVX shifts it, and this gives each the same address.
        offset, patch[_OFFSET] = (offset >> _SHIFT) + 1, 1
    words[at] |= offset


def _pooled(sections: Sections) -> dict[str, int]:
    """Moves every kind of block into one section, and gives the number of the first of each."""
    table, pool, firsts = list[tuple[int, int]](), bytearray(), {}
    for name in ("weights", "constants", "programs", "states"):
        firsts[name], content = len(table), sections.pop(name)
        for start, size in _words(sections.pop(f"{name} table"), 2).tolist():
            pool += bytes(-len(pool) % (_PAYLOAD_ALIGNMENT if name == "programs" else _BLOCK_ALIGNMENT))
            table.append((len(pool), size))
            pool += content[start : start + size]
    sections["blocks"] = pool + bytes(-len(pool) % _BLOCK_ALIGNMENT)
    sections["block table"] = bytearray(np.array(table, "<u4").tobytes())
    return firsts


def _renumber_blocks(sections: Sections, firsts: dict[str, int]) -> None:
    operations, patches = _words(sections["operations"], 8), _words(sections["patches"], 10)
    _words(sections["shaders"], 2)[:, 0] += firsts["programs"]
    operations[:, _STATES] += firsts["states"]
    # The start-up operations have patches too, but blocks of their own.
    for first, count in operations[:, _FIRST_PATCH : _PATCHES + 1].tolist():
        own = patches[first : first + count]
        own[np.isin(own[:, _SOURCE], _CONSTANTS), _WHICH] += firsts["constants"]


def _shorten_tp_commands(sections: Sections) -> None:
    commands = _words(sections["tp"], _LONG_COMMAND_WORDS)
    if commands[:, _SHORT_COMMAND_WORDS:].any():
        raise _NotExpressibleError("a TP command of over 128 bytes")
    sections["tp"] = bytearray(commands[:, :_SHORT_COMMAND_WORDS].tobytes())


def _suit_both_shader_records(sections: Sections) -> None:
    """A shader's record has two words, of which the second is unused. OpenVX before 6.4.6 takes it to have one.

    So shader k gets the index 2k + 1, at which a step of one word and a step of two both find its program.
    """
    programs, operations = _words(sections["shaders"], 2)[:, 0], _words(sections["operations"], 8)
    records = np.zeros((2 * len(programs), 2), "<u4")
    records[:, 0] = np.repeat(programs, 2)
    # Those loaders set memory aside for each word's block, so no word names the first block, which holds weights.
    records[:, 1] = np.tile(programs, 2)
    sections["shaders"] = bytearray(records.tobytes())
    shaders = operations[:, _KIND] == _SHADER
    operations[shaders, _INDEX] = 2 * operations[shaders, _INDEX] + 1


def _make_early(sections: Sections, flags: int, version: int, board_api: str) -> None:
    layout, operations = LAYOUTS[version], _words(sections["operations"], 8)
    _check_early(sections)
    _use_early_port_types(sections)
    for patch, words in _patched(sections, flags):
        if patch[_SOURCE] != _COMMAND:
            _move_offset(patch, words, board_api)
    _renumber_blocks(sections, _pooled(sections))
    if flags & ~layout.flags & _COMMANDS[_TP][1]:
        _shorten_tp_commands(sections)
    if version == VERSIONS[0] and board_api == "openvx":
        _suit_both_shader_records(sections)
    operations[operations[:, _LAYER] == 0xFFFFFFFF, _LAYER] = 0xFFFF
    sections["operations"] = bytearray(operations[:, : layout.operation_words].tobytes())
    sections["patches"] = bytearray(_words(sections["patches"], 10)[:, : layout.patch_words].tobytes())


def _assembled(header: bytes, sections: Sections, version: int) -> bytes:
    layout = LAYOUTS[version]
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
    content[_FLAGS : _FLAGS + 4] = (_flags(header) & layout.flags).to_bytes(4, "little")
    content[layout.features_end : _POOL] = bytes(_POOL - layout.features_end)
    if not layout.has_one_pool:
        content[CHECKSUM] = zlib.crc32(content).to_bytes(4, "little")
    return bytes(content)


def in_version(binary: bytes, version: int | None, board_api: str = "openvx") -> bytes:
    """The same graph in `version`, unless it is in that one or an earlier one already."""
    made = Header.of(binary).version
    if version is None or made <= version:
        return binary
    if made not in LAYOUTS or LAYOUTS[made].has_one_pool:
        raise UnsupportedError(f"This SDK writes NBG version 0x{made:X}. Use the one that `vxc sdk install` fetches.")
    sections = sections_of(binary)
    try:
        if LAYOUTS[version].has_one_pool:
            _make_early(sections, _flags(binary), version, board_api)
        return _assembled(binary[:_TABLE], sections, version)
    except _NotExpressibleError as error:
        raise VersionError(version, str(error)) from None
