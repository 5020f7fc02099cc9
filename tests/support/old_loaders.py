"""An NBG as the loaders of boards' OpenVX read it, by rules taken from the aarch64 libraries that Khadas ships.

Each gives the work that the chip would be handed, with every address resolved. It shares no code with the writer.
"""

import struct
from dataclasses import dataclass

SHADER, NN, TP, START, END = 1, 2, 3, 0xFFFF, 0xFFFE
COMMAND, INPUT, OUTPUT, POOL, AXI_SRAM, WEIGHTS, READ_BLOCK, WRITTEN_BLOCK, VIP_SRAM = range(9)
LOW_26 = (1 << 26) - 1


@dataclass(frozen=True)
class Loader:
    latest: int | None
    """None for those that check no version."""
    shader_record_bytes: int
    knows_long_tp_commands: bool = False


LOADERS = {
    "6.4.3": Loader(None, 4),
    "6.4.4.3": Loader(None, 4),
    "6.4.6.2": Loader(None, 8),
    "6.4.8.7": Loader(0x1000F, 8),
    "6.4.11.2": Loader(0x10014, 8, knows_long_tp_commands=True),
}


def words(content):
    return list(struct.unpack(f"<{len(content) // 4}I", content[: len(content) // 4 * 4]))


def records(content, size):
    assert len(content) % size == 0
    return [words(content[at : at + size]) for at in range(0, len(content), size)]


def sections(binary, count):
    table = records(binary[376 : 376 + 8 * count], 8)
    assert all(start + size <= len(binary) for start, size in table)
    return [binary[start : start + size] for start, size in table]


def blocks(table, content):
    assert all(start + size <= len(content) for start, size in records(table, 8))
    return [content[start : start + size] for start, size in records(table, 8)]


def _work(kind, command, states, program, patches, address_of):
    """Takes each address out of its word, so that what is left compares between versions."""
    command, states, addresses = words(command), words(states), []
    for patch in patches:
        is_in_command, place, source, _, _, shifted = patch[:6]
        assert source <= VIP_SRAM
        target = command if is_in_command and kind in (NN, TP) else states
        if source != COMMAND and kind != START:  # The loader supplies those whole.
            addresses.append((place, source, *address_of(patch, target[place // 4])))
        if source != COMMAND:
            target[place // 4] &= ~LOW_26 if shifted else 0
    return kind, command, states, program, addresses


def loaded(binary, loader):
    (version,), flags = struct.unpack_from("<I", binary, 4), binary[92]
    assert loader.latest is None or version <= loader.latest, "the loader rejects this version"
    # A loader that knows no later version reads every file with the earlier sizes.
    is_later = version > 0x1000F and (loader.latest or 0) > 0x1000F
    _, _, _, operations, table, pool, nn, tp, shaders, patches = sections(binary, 10)
    pool, patches = blocks(table, pool), records(patches, 40 if is_later else 28)
    commands = {
        NN: (nn, 192 if flags & 0xC == 4 else 128),
        TP: (tp, 192 if flags & 0x20 and loader.knows_long_tp_commands else 128),
    }

    def address_of(patch, word):
        _, _, source, which, base, shifted = patch[:6]
        if shifted and (base or source == WEIGHTS):
            offset = ((word & LOW_26) << 6) - base >> 6 << 6
        else:
            offset = (word & LOW_26 if shifted else word) - base
        is_block = source in (WEIGHTS, READ_BLOCK, WRITTEN_BLOCK)
        return pool[which] if is_block else which * (source in (INPUT, OUTPUT)), offset

    work = []
    for kind, index, _, states, first, count, *_ in records(operations, 28 if is_later else 24):
        assert kind in (SHADER, NN, TP, START, END)
        section, size = commands.get(kind, (b"", 0))
        command = section[index * size : index * size + size].ljust(192, b"\0")
        program = kind == SHADER and pool[words(shaders)[index * loader.shader_record_bytes // 4]]
        work.append(_work(kind, command, pool[states], program, patches[first : first + count], address_of))
    return work


def meant(binary):
    """The same for the SDK's own version, 0x10020, which keeps offsets in the patches and each kind of block apart."""
    found, flags = sections(binary, 27), binary[92]
    operations, nn, tp, shaders, patches = (found[at] for at in (3, 6, 7, 8, 9))
    weights, programs = blocks(found[22], found[23]), blocks(found[24], found[18])
    constants, states = blocks(found[25], found[19]), blocks(found[26], found[20])
    commands = {NN: (nn, 192 if flags & 4 else 128), TP: (tp, 192 if flags & 0x20 else 128)}

    def address_of(patch, _):
        source, which, offset = patch[2:5]
        held = {WEIGHTS: weights, READ_BLOCK: constants, WRITTEN_BLOCK: constants}.get(source)
        return held[which] if held else which * (source in (INPUT, OUTPUT)), offset

    work, patches = [], records(patches, 40)
    for kind, index, _, state, first, count, *_ in records(operations, 32):
        section, size = commands.get(kind, (b"", 0))
        command = section[index * size : index * size + size].ljust(192, b"\0")
        program = kind == SHADER and programs[words(shaders)[2 * index]]
        work.append(_work(kind, command, states[state], program, patches[first : first + count], address_of))
    return work
