"""What Teflon takes of TFLite files, and whether it compiles them. It runs under qemu with no NPU, and gives no values.

    python -m scripts.boards.check_teflon --root ROOT --ids ../shared/teflon_ids.c original.tflite ours.tflite

ROOT holds Debian's arm64 packages mesa-teflon-delegate, mesa-drm-shim and libtensorflow-lite, with all that they need,
unpacked. The source given with --ids answers the driver's questions about the chip. Exits with 1 if a file fails.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.common.reporting import print_header, print_row

_COMPILER = "aarch64-linux-gnu-gcc"
_IMX8MP = "8000 8002 5080009 9f 6000000"
_OPERATOR = re.compile(r"^ *\d+ (\S+) +v\d+ +(supported|unsupported)", re.MULTILINE)


def _command(root: Path, ids: Path, folder: Path) -> list[str]:
    libraries, loader, preload = root / "usr/lib/aarch64-linux-gnu", folder / "load", folder / "ids.so"
    source, runtime = Path(__file__).with_name("teflon_load.c"), max(libraries.glob("libtensorflow-lite.so*"))
    for arguments in (
        [source, runtime, "-Wl,--allow-shlib-undefined", "-o", loader],
        [ids, "-shared", "-fPIC", "-o", preload],
    ):
        subprocess.run([_COMPILER, *map(str, arguments), "-ldl", "-w"], check=True, capture_output=True)
    variables = {
        "LD_LIBRARY_PATH": libraries,
        "LD_PRELOAD": f"{preload}:{libraries / 'libetnaviv_noop_drm_shim.so'}",
        "ETNA_SHIM_GPU": "GC7000L",
        "NPU_IDS": _IMX8MP,
        "TEFLON_DEBUG": "verbose",
    }
    settings = [word for name, value in variables.items() for word in ("-E", f"{name}={value}")]
    return ["qemu-aarch64", "-L", str(root), *settings, str(loader), str(root / "usr/lib/teflon/libteflon.so")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--ids", type=Path, required=True)
    arguments, failures = parser.parse_args(), 0
    print_header(["File", "Convolutions taken", "Operators taken", "Partitions", "Compiled"])
    with tempfile.TemporaryDirectory() as folder:
        command = _command(arguments.root.absolute(), arguments.ids, Path(folder))
        for file in arguments.files:
            result = subprocess.run([*command, str(file)], capture_output=True, text=True, errors="replace")
            operators = _OPERATOR.findall(log := result.stdout + result.stderr)
            layers = [each for each in operators if each[0].endswith("CONV")]
            taken = (f"{sum(verdict == 'supported' for _, verdict in x)} of {len(x)}" for x in (layers, operators))
            print_row(file.name, *taken, log.count("teflon: compiling graph"), "no" if result.returncode else "yes")
            failures += bool(result.returncode)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
