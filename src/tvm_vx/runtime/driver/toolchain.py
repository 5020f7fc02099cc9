"""Calling the C++ compiler, with the results cached by content."""

from __future__ import annotations

import os
import platform
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from tvm_vx.errors import SdkError
from tvm_vx.files import cached_folder, digest


def _family(name: str) -> str:
    name = name.lower().replace("arm64", "aarch64").replace("amd64", "x86_64")
    return "arm" if name.startswith("arm") else name


def runs_here(triple: str) -> bool:
    """Whether code for this triple suits the machine's kind of CPU, which has several names."""
    return _family(triple.split("-")[0]) == _family(platform.machine())


def default_compiler() -> str:
    return os.environ.get("CXX") or "c++"


def link_library(folder: Path, output: str, flags: Sequence[str] = (), compiler: str | None = None) -> Path:
    """Build every C++ source and object file in `folder` into one shared library."""
    command = shlex.split(compiler or default_compiler())
    inputs = [f"./{path.name}" for path in sorted(folder.iterdir()) if path.suffix in (".c", ".cc", ".o")]
    command += ["-std=c++17", "-shared", "-fPIC", "-I.", *inputs, "-o", output, *flags]
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise SdkError(
            f"Cannot run the C++ compiler '{command[0]}': {error.strerror}. Install g++, or name another in CXX."
        ) from error
    if result.returncode:
        raise SdkError(f"'{command[0]}' failed to build {output}:\n{result.stderr[:1500]}")
    return folder / output


def cached_library(files: Mapping[str, bytes], flags: Sequence[str] = (), version: str = "") -> Path:
    """The shared library built from `files`, which are keyed by plain file name."""

    def fill(folder: Path) -> None:
        for name, content in files.items():
            (folder / name).write_bytes(content)
        link_library(folder, "library.so", flags)
        for name in files:
            (folder / name).unlink()

    key = digest(version, *flags, *files, *files.values())
    return cached_folder("libraries", key, fill) / "library.so"
