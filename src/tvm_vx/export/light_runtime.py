"""The light runtime: the part of tvm-vx that runs packages, as a wheel that needs only NumPy."""

import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from wheel.wheelfile import WheelFile

from tvm_vx.destinations import ZIP_COMMENT, Destinations
from tvm_vx.files import PathLike

_ROOT = Path(__file__).parents[1]
MODULES = (
    *("__init__", "__main__", "destinations", "errors", "files", "formats", "limits", "options", "terminal"),
    *("cli/*", "package/**/*", "runtime/**/*"),
)
_METADATA = """\
Metadata-Version: 2.1
Name: tvm-vx-runtime
Version: {version}
Summary: Runs tvm-vx packages on a board
License: Apache-2.0
Requires-Python: >=3.9
Requires-Dist: numpy
"""


def write_wheel(folder: PathLike, force: bool = False) -> Path:
    version = metadata.version("tvm-vx")
    name = f"tvm_vx_runtime-{version}"
    paths = sorted(path for pattern in MODULES for path in _ROOT.glob(f"{pattern}.py"))
    files = {f"tvm_vx/{path.relative_to(_ROOT).as_posix()}": path.read_bytes() for path in paths}
    about = {
        "METADATA": _METADATA.format(version=version),
        "WHEEL": "Wheel-Version: 1.0\nGenerator: tvm-vx\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": "[console_scripts]\nvxc = tvm_vx.cli:main\n",
    }
    files |= {f"{name}.dist-info/{file}": text.encode() for file, text in about.items()}
    path = Path(folder) / f"{name}-py3-none-any.whl"
    with tempfile.TemporaryDirectory(prefix="vxc-") as scratch:
        with WheelFile(draft := Path(scratch, path.name), "w") as archive:
            archive.comment = ZIP_COMMENT
            for file, content in files.items():
                archive.writestr(zipfile.ZipInfo(file), content, zipfile.ZIP_DEFLATED)
        Destinations(force=force).write({path: draft.read_bytes()})
    return path
