"""Writing a project into a folder that its user may also work in."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from tvm_vx.destinations import Destinations
from tvm_vx.errors import InputError
from tvm_vx.files import PathLike, read_bytes, read_text, write_together

RECORD = "exported.sha256"
"""What the last export wrote, as `sha256sum` lists it."""
_NAMED = 5


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _present(path: Path) -> str | None:
    return _checksum(read_bytes(path, "project's file")) if path.exists() else None


def _recorded(folder: Path) -> dict[str, str]:
    text = read_text(folder / RECORD, "list of exported files") if (folder / RECORD).exists() else ""
    listed = {name: checksum for checksum, _, name in (line.partition("  ") for line in text.splitlines())}
    return {name: each for name, each in listed.items() if folder.resolve() in (folder / name).resolve().parents}


def check_folder(folder: Path, force: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"-o '{folder}' exists and is not an exported project. Name a new or empty folder.")
    if not force and folder.exists() and not (folder / RECORD).exists() and any(folder.iterdir()):
        raise InputError(
            f"-o '{folder}' exists and is not an exported project that has its {RECORD}, so your own work in it "
            "could be lost. Name a new or empty folder, or give --force to replace files of the same names."
        )


def write_folder(folder: Path, files: Mapping[str, bytes], destinations: Destinations) -> None:
    """The user's change to a file stays if this export has nothing new for that file."""
    check_folder(folder, destinations.force)
    before, wanted = _recorded(folder), {name: _checksum(content) for name, content in files.items()}
    present = {name: _present(folder / name) for name in {**before, **wanted}}
    differing = [name for name in files if present[name] != wanted[name]]
    edited = [name for name in differing if present[name] not in (None, before.get(name)) and not destinations.force]
    if clashing := [name for name in edited if wanted[name] != before.get(name)]:
        raise InputError(
            f"This export would replace your own work in '{folder}': {', '.join(clashing[:_NAMED])}. Nothing was "
            "written. Export into a new folder and merge the two, or give --force."
        )
    written: dict[PathLike, bytes] = {folder / name: files[name] for name in differing if name not in edited}
    stale = [folder / name for name in before if name not in files and present[name] == before[name]]
    for path in (*written, *stale):
        destinations.refuse_if_read(path)
    record = "".join(f"{checksum}  {name}\n" for name, checksum in sorted(wanted.items()))
    write_together({**written, folder / RECORD: record.encode()}, stale)
