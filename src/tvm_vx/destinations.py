"""The one rule for every file that a command writes for the user.

Without `force`, no file is replaced that the command reads, that tvm-vx did not write, or that was changed since.
A result is known by its content, so it stays known wherever it is moved to.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from tvm_vx.errors import InputError
from tvm_vx.files import PathLike, digest, write_together

SEAL = "tvm-vx checksum " + "0" * 32
"""Goes into a comment near either end of a file. `sealed` fills it in."""
ZIP_COMMENT = b"Written by tvm-vx"
TFLITE_OPENING = b'{"tvm_vx": '
"""Of the metadata in an exported TFLite file."""
_FILLED_SEAL = re.compile(rb"tvm-vx checksum [0-9a-f]{32}")
_NEAR_AN_END = 1024

Recogniser = Callable[[Path], bool]
"""Whether a file is an earlier result, for a kind of file that has no room for a seal."""


def sealed(content: bytes) -> bytes:
    return content.replace(SEAL.encode(), (SEAL[:-32] + digest(content)).encode(), 1)


def is_sealed(path: Path) -> bool:
    """Whether tvm-vx wrote exactly this."""
    with path.open("rb") as stream:
        ends = stream.read(_NEAR_AN_END)
        stream.seek(max(path.stat().st_size - _NEAR_AN_END, 0))
        ends += stream.read()
    if not (seal := _FILLED_SEAL.search(ends)):
        return False
    content = path.read_bytes()
    return sealed(content.replace(seal[0], SEAL.encode(), 1)) == content


def _is_a_package(path: Path) -> bool:
    with tarfile.open(path) as archive:
        first = archive.next()
        manifest = archive.extractfile(first) if first and first.name == "manifest.json" else None
        return manifest is not None and b'"producer": "tvm-vx' in manifest.read(_NEAR_AN_END)


def _is_our_zip(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return archive.comment == ZIP_COMMENT


def _is_our_tflite(path: Path) -> bool:
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content[4:8] == b"TFL3" and content.find(TFLITE_OPENING) >= 0


def _is_a_result(path: Path, also: Recogniser | None) -> bool:
    for recognise in filter(None, (is_sealed, _is_a_package, _is_our_zip, _is_our_tflite, also)):
        damage = EOFError, LookupError, OSError, TypeError, ValueError, tarfile.TarError, zipfile.BadZipFile, zlib.error
        with contextlib.suppress(*damage):
            if recognise(path):
                return True
    return False


def _identity(path: PathLike) -> tuple[int, int] | None:
    """Equal for all links to one file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


class Destinations:
    """Of one command. Claim them before the work starts, so that a refusal is quick."""

    def __init__(self, reads: Iterable[object] = (), force: bool = False) -> None:
        """Anything among `reads` that is no path is passed over."""
        self.force = force
        self._reads = {_identity(each) for each in reads if isinstance(each, (str, os.PathLike))} - {None}
        self._claimed: dict[str, Recogniser | None] = {}

    def claim(self, path: PathLike | None, also: Recogniser | None = None) -> None:
        if path is None:
            return
        if (place := os.path.realpath(path)) in self._claimed and place != os.devnull:
            raise InputError(
                f"Two results would be written to '{path}', and one would be lost. Give each its own name."
            )
        self._claimed[place] = also
        self._check(path)

    def refuse_if_read(self, path: PathLike) -> None:
        if not self.force and _identity(path) in self._reads:
            raise InputError(f"'{path}' is both read and written, and would be lost. Choose another output.")

    def _check(self, path: PathLike) -> None:
        if os.path.isdir(path):
            raise InputError(f"'{path}' is a folder. Name a file.")
        if self.force or not os.path.isfile(path) or not os.path.getsize(path):
            return
        self.refuse_if_read(path)
        if not _is_a_result(Path(path), self._claimed.get(os.path.realpath(path))):
            raise InputError(
                f"'{path}' would be lost: it is not a result of tvm-vx, or was changed since. Choose another output, "
                "or give --force to replace it."
            )

    def write(self, files: Mapping[PathLike, bytes], removed: Iterable[Path] = ()) -> None:
        """All of them or none. They are checked again, since the work may have taken long."""
        for path in files:
            self._check(path)
        write_together(files, removed)
