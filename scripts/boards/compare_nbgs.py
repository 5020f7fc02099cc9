"""List what our NBGs hold that no public NBG of the same version and chip holds.

    python -m scripts.boards.compare_nbgs --public yolov8n_uint8.nb --ours build/zoo/a311d/*/c/*.nb

The project holds no vendor file, so the public ones come from a board maker's examples.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tvm_vx.export.nbg_versions import LAYOUTS, Sections, sections_of
from tvm_vx.formats import Array
from tvm_vx.runtime.driver.nbg import CHECKSUM, Header

# From the flags to the sizes of memory, which differ from graph to graph.
_FIXED_HEADER_WORDS = [at for at in range(92, 348, 4) if at != CHECKSUM.start]
_KINDS = {1: "shader", 2: "nn", 3: "tp", 0xFFFF: "start", 0xFFFE: "end"}
_PORT_WORDS, _PORT_TYPE, _PORT_QUANTIZATION = 29, 7, 9


def _rows(content: bytearray, width: int) -> Array:
    return np.frombuffer(content, "<u4").reshape(-1, width)


def _operations(sections: Sections, version: int) -> Iterator[str]:
    operations = _rows(sections["operations"], LAYOUTS[version].operation_words)
    patches = _rows(sections["patches"], LAYOUTS[version].patch_words)
    for number, _, _, _, first, count, *later in operations.tolist():
        kind = _KINDS.get(number, hex(number))
        yield f"{kind} operation, with later words in use: {[bool(word) for word in later]}"
        for in_command, word, source, _, base, shifted, *rest in patches[first : first + count].tolist():
            place = f"byte {word} of the command" if in_command and kind in ("nn", "tp") else "the states"
            yield f"{kind} patch of {place}: source {source}, shifted {shifted}, based {int(base > 0)}, then {rest}"
    for number in (2, 3):
        if (count := np.count_nonzero(operations[:, 0] == number)) > 1:
            # A section may end in unused commands.
            used = len(sections[_KINDS[number]].rstrip(b"\0"))
            yield f"{_KINDS[number]} commands {64 * math.ceil(used / count / 64)} bytes apart"


def features(binary: bytes) -> set[str]:
    sections = sections_of(binary)
    ports = _rows(sections["inputs"] + sections["outputs"], _PORT_WORDS)
    return {
        *(f"header byte {at}: {binary[at : at + 4].hex()}" for at in _FIXED_HEADER_WORDS),
        *(f"a section of {name}" for name, content in sections.items() if content),
        *(f"a port of type {port[_PORT_TYPE]} and quantization {port[_PORT_QUANTIZATION]}" for port in ports),
        *_operations(sections, Header.of(binary).version),
    }


def _by_version_and_chip(paths: list[Path]) -> dict[tuple[int, int], set[str]]:
    found: dict[tuple[int, int], set[str]] = defaultdict(set)
    for path in paths:
        header = Header.of(binary := path.read_bytes())
        found[header.version, header.chip_id] |= features(binary)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag in ("--public", "--ours"):
        parser.add_argument(flag, type=Path, nargs="+", required=True)
    arguments = parser.parse_args()
    public = _by_version_and_chip(arguments.public)
    for (version, chip), ours in _by_version_and_chip(arguments.ours).items():
        print(f"Version 0x{version:X}, chip 0x{chip:X}:")
        lines = sorted(ours - public[version, chip]) if (version, chip) in public else ["no public file"]
        print("".join(f"  {line}\n" for line in lines or ["nothing new"]), end="")


if __name__ == "__main__":
    main()
