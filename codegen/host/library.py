"""Compiled CPU code as the files of a package."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tvm_vx.errors import InputError, SdkError
from tvm_vx.runtime.cpu_code import LIBRARY
from tvm_vx.runtime.driver.toolchain import link_library


def objects_of(executable: Any) -> dict[str, bytes]:
    objects: dict[str, bytes] = {}

    def collect(_: str, paths: list[str], **__: Any) -> None:
        objects.update({Path(path).name: Path(path).read_bytes() for path in paths})

    collect.object_format = "o"  # type: ignore[attr-defined]
    with tempfile.TemporaryDirectory(prefix="vxc-") as scratch:
        executable.export_library(str(Path(scratch) / LIBRARY), fcompile=collect, workspace_dir=scratch)
    return objects


def linked(files: Mapping[str, bytes], flags: Sequence[str], compiler: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="vxc-") as scratch:
        for name, content in files.items():
            (Path(scratch) / name).write_bytes(content)
        try:
            return link_library(Path(scratch), LIBRARY, flags, compiler).read_bytes()
        except SdkError as error:
            raise InputError(f"{error}\nCheck --cross-compiler, its options and --sysroot.") from error
