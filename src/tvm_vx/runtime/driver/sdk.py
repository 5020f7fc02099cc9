"""Finding and installing VeriSilicon's SDK, which this project may not redistribute."""

from __future__ import annotations

import hashlib
import logging
import os
import platform
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tvm_vx.errors import InputError, SdkError, first_line
from tvm_vx.files import PathLike, cache_root, cached_folder, digest, write_text
from tvm_vx.runtime.driver import board
from tvm_vx.runtime.driver.toolchain import cached_library

log = logging.getLogger(__name__)

# Later wheels pair this TIM-VX with a driver that it cannot create a context on.
WHEEL_VERSION = "6.42.0"
WHEEL_SHA256 = "3a3c58da2cade6af987eaef67b071949145471b5629375123aa01a0f28e39fb0"
_ARCHIVE = "acuitylib/vsi_sdk.tar.gz"
_INSIDE_ARCHIVE = PurePosixPath("vsi_sdk/prebuilt-sdk/x86_64_linux")
DRIVER_SETTINGS = {
    # Any other value stops the simulator from computing, and the vendor's tools leave it set.
    "VIV_VX_COLLECT_PERF_TYPE": "0",
    # Early loaders take no ring buffer in main memory, and none moves a ring when its port is rebound.
    "VIV_VX_ENABLE_DDR_CIRCULAR_BUFFER": "0",
}


@dataclass(frozen=True)
class Sdk:
    """A folder with the driver's libraries: the simulator's, or a board's."""

    root: Path
    include: Path | None
    """TIM-VX's headers. Most boards have none, and run only what is precompiled."""
    lib: Path

    @staticmethod
    def at(folder: PathLike) -> Sdk | None:
        base = Path(folder).absolute()
        for root in (base, base / _INSIDE_ARCHIVE, base / "usr", base / "usr/local"):
            includes = (root / "include/tim-vx", root / "include")
            include = next((path for path in includes if (path / "tim/vx/context.h").is_file()), None)
            libraries = [*root.glob("lib*/libtim-vx.so"), *root.glob("lib/*/libtim-vx.so")]
            if include and libraries:
                return Sdk(root, include, libraries[0].parent)
        return None

    @staticmethod
    def without_headers(folder: PathLike) -> Sdk | None:
        base = Path(folder).absolute()
        patterns = ("lib*/libOpenVX.so*", "lib/*/libOpenVX.so*", "libOpenVX.so*")
        for root in (base, base / "usr", base / "usr/local"):
            if found := next((path for pattern in patterns for path in sorted(root.glob(pattern))), None):
                return Sdk(root, None, found.parent)
        return None

    @property
    def openvx(self) -> Path:
        """A board may have only the name with a version, or keep it apart from TIM-VX, where the loader finds it."""
        return min(self.lib.glob("libOpenVX.so*"), default=Path("libOpenVX.so"))

    @property
    def driver_version(self) -> str:
        """As the vendor numbers it. No call gives it, but a library holds it as text."""
        stamps = (re.search(rb"\$VERSION\$([\w.:]+)", path.read_bytes()) for path in self.lib.glob("libGAL.so*"))
        return next((stamp[1].decode() for stamp in stamps if stamp), "of unknown version")

    @property
    def version(self) -> str:
        """Tells one build of the driver from another, in cache keys and tuning records."""
        stamp = self.root / "VERSION"
        label = "-".join(stamp.read_text(errors="replace").split()) if stamp.is_file() else "unlabelled"
        libraries = (self.lib / f"lib{name}.so" for name in ("tim-vx", "ovxlib", "OpenVX", "GAL"))
        sizes = [str(path.stat().st_size) for path in libraries if path.exists()]
        return f"{label}+{digest(*sizes)[:8]}"

    @property
    def compile_flags(self) -> list[str]:
        return [f"-I{self.include}", f"-I{self.root / 'include'}"]

    @property
    def link_flags(self) -> list[str]:
        search = ["-Xlinker", "-rpath-link", "-Xlinker", str(self.lib)]
        return [f"-L{self.lib}", *search, "-Wl,--no-as-needed", "-ltim-vx", "-lOpenVX"]

    def library(self, files: Mapping[str, bytes], *flags: str) -> Path:
        """The shared library built from these files against this SDK."""
        if self.include is None:
            raise SdkError(f"The regions have to be built, and there are no TIM-VX headers under {self.root}.")
        return cached_library(files, [*self.compile_flags, *self.link_flags, *flags], self.version)

    def environment(self, simulator_id: str | None, memory: int = 0, for_a_board: bool = False) -> dict[str, str]:
        """The variables that the driver needs; with a simulator id, those that simulate that chip.

        The simulator either computes, on a chip with fewer features than the real one, or it compiles `for_a_board`
        and computes nothing. Only the second gives the board's schedule, weight encoding and hardware workarounds.
        """
        search_path = os.pathsep.join(filter(None, [str(self.lib), os.environ.get("LD_LIBRARY_PATH")]))
        variables = {"LD_LIBRARY_PATH": search_path}
        if simulator_id:
            variables |= {
                "VIVANTE_SDK_DIR": str(self.root),
                "VSIMULATOR_CONFIG": simulator_id,
                # Otherwise the simulator tries to reach a debugger on a local port.
                "DISABLE_IDE_DEBUG": "1",
                # The default of 4 GB takes seconds to clear at every start.
                "VSIMULATOR_CONTIGUOUS_SIZE": hex(min(1 << max(memory.bit_length(), 26), 1 << 31)),
                "VIV_VX_ENABLE_SAVE_NETWORK_BINARY": str(int(for_a_board)),
                **DRIVER_SETTINGS,
            }
        return variables


def _pointer() -> Path:
    return cache_root() / "sdk" / "current"


def find() -> Sdk | None:
    """The simulator's SDK: the one in TVM_VX_SDK, or else the installed one."""
    if chosen := os.environ.get("TVM_VX_SDK"):
        return _checked(chosen, "TVM_VX_SDK")
    return Sdk.at(_pointer().parent / _pointer().read_text()) if _pointer().is_file() else None


def require() -> Sdk:
    if sdk := find():
        return sdk
    raise SdkError("The VeriSilicon SDK is not installed, and the simulator needs it. Run: vxc sdk install")


def on_board() -> Sdk:
    """This machine's own driver, for running on a real NPU."""
    board.check_device_node()
    chosen = os.environ.get("TVM_VX_BOARD_SDK")
    if sdk := Sdk.at(chosen or "/") or Sdk.without_headers(chosen or "/"):
        return sdk
    if chosen:
        raise SdkError(f"TVM_VX_BOARD_SDK is '{chosen}', which has no libOpenVX.so. Fix or unset it.")
    raise SdkError(
        "This machine has no libOpenVX.so under /usr, so --device npu has no driver to run on. "
        "On a board, set TVM_VX_BOARD_SDK to the folder with the driver's libraries; elsewhere use --device sim."
    )


def _checked(folder: str, variable: str) -> Sdk:
    if sdk := Sdk.at(folder):
        return sdk
    raise SdkError(f"{variable} is '{folder}', which has no TIM-VX headers and libtim-vx.so. Fix or unset it.")


def install(source: PathLike | None = None) -> Sdk:
    """Install from the vendor's wheel, downloaded unless `source` is one, or adopt an SDK folder."""
    if source is not None and Path(source).is_dir():
        if not (own := Sdk.at(source)):
            raise InputError(
                f"'{source}' is not an SDK: it needs lib/libtim-vx.so and tim/vx/context.h under include/."
            )
        write_text(_pointer(), str(own.root))
        return own
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise SdkError("The vendor's simulator exists only for x86-64 Linux. Use --device cpu here.")
    if source is not None:
        _check_hash(Path(source))

    def fill(folder: Path) -> None:
        with tempfile.TemporaryDirectory(prefix="vxc-") as scratch:
            _unpack(Path(source) if source is not None else _download(Path(scratch)), folder)

    cached_folder("sdk", WHEEL_VERSION, fill)
    write_text(_pointer(), WHEEL_VERSION)
    return require()


def _download(folder: Path) -> Path:
    log.info("Downloading acuitylite %s (235 MB) with pip", WHEEL_VERSION)
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version", "3.12"]
    wanted = f"acuitylite=={WHEEL_VERSION}"
    command = [sys.executable, "-m", "pip", "download", *options, "--dest", str(folder), wanted]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    wheel = next(folder.glob("*.whl"), None)
    if result.returncode or wheel is None:
        cause = (result.stderr.strip().splitlines() or ["no output"])[-1]
        raise SdkError(
            f"pip could not download {wanted}: {cause}\nFetch the wheel elsewhere, then: vxc sdk install --from WHEEL"
        )
    _check_hash(wheel)
    return wheel


def _check_hash(wheel: Path) -> None:
    try:
        found = hashlib.sha256(wheel.read_bytes()).hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read '{wheel}': {error.strerror}. Give a wheel or an SDK folder.") from error
    if found != WHEEL_SHA256:
        raise InputError(
            f"'{wheel.name}' is not the acuitylite {WHEEL_VERSION} wheel for Python 3.12: its sha256 is {found}, "
            f"not {WHEEL_SHA256}. Download it again, or pass an unpacked SDK folder to --from."
        )


def _unpack(wheel: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(wheel) as outer, tarfile.open(fileobj=outer.open(_ARCHIVE), mode="r|gz") as archive:
            # The wheel's hash is checked, so it is trusted. Python before 3.11.4 has no filters, and ignores this.
            archive.extraction_filter = lambda member, _: member
            for member in archive:
                path = PurePosixPath(member.name)
                if _INSIDE_ARCHIVE in path.parents:
                    member.name = str(path.relative_to(_INSIDE_ARCHIVE))
                    member.uid, member.gid, member.uname, member.gname = os.getuid(), os.getgid(), "", ""
                    member.mode &= 0o755
                    archive.extract(member, folder)
    except tarfile.TarError as error:
        raise SdkError(f"Cannot unpack the SDK from '{wheel.name}': {first_line(error)}") from error
