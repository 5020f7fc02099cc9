"""Writing files so that a failure leaves the old content whole, and the per-user cache."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import signal
import stat
import sys
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Union

from tvm_vx import limits
from tvm_vx.errors import InputError, UnreadableFileError

PathLike = Union[str, os.PathLike[str]]


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C and SIGTERM wait until the end. Python runs their handlers on the main thread only."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    caught: list[int] = []
    handlers = {number: signal.signal(number, lambda got, _: caught.append(got)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])


@contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write '{path}': {error.strerror or error}. Check the path, its permissions and free space."
        ) from error


def write_together(files: Mapping[PathLike, bytes], removed: Iterable[Path] = ()) -> None:
    """No file changes until all are ready to take their places."""
    drafts: dict[Path, Path] = {}
    try:
        for path, content in files.items():
            with _writing(path):
                if os.path.exists(path) and not os.path.isfile(path):
                    Path(path).write_bytes(content)  # A device or pipe is written in place, never replaced.
                    continue
                destination = Path(os.path.realpath(path))
                destination.parent.mkdir(parents=True, exist_ok=True)
                drafts[destination] = draft = destination.with_name(f".vxc-{uuid.uuid4().hex}")
                draft.touch()
                if destination.exists():
                    draft.chmod(destination.stat().st_mode | stat.S_IWUSR)  # A private file stays private.
                draft.write_bytes(content)
        with _uninterrupted():
            for destination, draft in drafts.items():
                with _writing(destination):
                    draft.replace(destination)
            for stale in removed:
                with _writing(stale):
                    stale.unlink()
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def write_bytes(path: PathLike, content: bytes) -> None:
    write_together({path: content})


def write_text(path: PathLike, content: str) -> None:
    write_bytes(path, content.encode())


def read_bytes(path: PathLike, what: str) -> bytes:
    try:
        if os.path.getsize(path) > limits.FILE_BYTES:
            raise UnreadableFileError(
                f"The {what} '{path}' is larger than the limit of {limits.FILE_BYTES >> 30} GiB. Check the path."
            )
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
