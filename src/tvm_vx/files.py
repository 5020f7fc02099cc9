"""Writing files so that a failure leaves the old content whole, and the per-user cache."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Union

from tvm_vx.errors import InputError, UnreadableFileError

PathLike = Union[str, os.PathLike[str]]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path to fill with a file or a folder; it takes the place of `path` on success."""
    destination = Path(path).resolve()
    try:
        if destination.exists() and not (destination.is_file() or destination.is_dir()):
            yield destination  # A device or pipe is written in place, never replaced.
            return
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".vxc-") as scratch:
            draft = Path(scratch) / "new"
            yield draft
            if draft.is_dir() and destination.is_dir():
                destination.rename(Path(scratch) / "old")
            draft.replace(destination)
    except OSError as error:
        raise InputError(
            f"Cannot write '{path}': {error.strerror or error}. Check the path, its permissions and free space."
        ) from error


def write_bytes(path: PathLike, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


def write_text(path: PathLike, content: str) -> None:
    write_bytes(path, content.encode())


def read_bytes(path: PathLike, what: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UnreadableFileError(f"Cannot read the {what} '{path}': {error.strerror}. Check the path.") from error


def read_text(path: PathLike, what: str) -> str:
    try:
        return read_bytes(path, what).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"The {what} '{path}' is not UTF-8 text. Save it as UTF-8.") from error


def cache_root() -> Path:
    """In the system's usual place. A board has only NumPy, so this file uses no other library."""
    usual = os.environ.get("XDG_CACHE_HOME", "").strip() or (
        "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    )
    return Path(os.environ.get("TVM_VX_CACHE") or Path(os.path.expanduser(usual), "tvm-vx")).absolute()


def digest(*parts: str | bytes) -> str:
    """A cache key for the given content."""
    state = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        state.update(len(data).to_bytes(8, "little") + data)
    return state.hexdigest()[:32]


def cached_folder(kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """The cache's folder for `key`, made by `fill` once, however many processes ask at a time."""
    folder = cache_root() / kind / key
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (folder.parent / f"{key}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.is_dir():
                draft = folder.parent / f"{key}.partial"
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                try:
                    fill(draft)
                    draft.rename(folder)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise InputError(
            f"Cannot write the cache '{folder.parent}': {error.strerror or error}. "
            "Free some space, or set TVM_VX_CACHE to another folder."
        ) from error
    return folder
