"""A package as a CMake project with a C API."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tvm_vx.codegen import templates
from tvm_vx.codegen.printer import c_string
from tvm_vx.errors import InputError
from tvm_vx.files import replacing
from tvm_vx.formats import Format
from tvm_vx.runtime.package import Package
from tvm_vx.runtime.ports import Port

_MARKER = "vx_model.h"


def check_destination(folder: Path) -> None:
    """Files of ours would overwrite those of another project."""
    if folder.exists() and not (folder.is_dir() and ((folder / _MARKER).exists() or not any(folder.iterdir()))):
        raise InputError(f"-o '{folder}' exists and is not an exported project. Name a new or empty folder.")


def _encoding(dtype: str, number_format: Format | None) -> str:
    if number_format and number_format.axis is not None:
        raise InputError(
            "An input or output has a scale for each channel, which the C API lacks. Use --output-format tar."
        )
    scale, zero_point = (number_format.scale, number_format.zero_point) if number_format else (1.0, 0)
    return f"{{VX_MODEL_{dtype.upper()}, {scale:.9e}f, {zero_point}}}"


def _port(port: Port) -> dict[str, Any]:
    count = int(np.prod(port.shape))
    return {
        "name": c_string(port.name),
        "shape": port.shape,
        "count": count,
        "dtype": port.dtype.upper(),
        "bytes": count * np.dtype(port.dtype).itemsize,
        "outside": _encoding(port.dtype, port.format),
        "inside": _encoding(port.stored.dtype, port.stored) if port.stored else _encoding(port.dtype, port.format),
        "initial": [f"{value:.9e}f" for value in port.initial],
    }


def write(package: Package, host_objects: Mapping[str, bytes], folder: Path) -> None:
    manifest = package.manifest
    names = [[port.name for port in ports] for ports in (package.all_inputs, package.all_outputs)]
    regions = {
        entry["name"]: entry
        | {"bytes": [int(np.prod(each["shape"])) * np.dtype(each["dtype"]).itemsize for each in entry["outputs"]]}
        for entry in manifest["regions"]
    }
    values = {
        "inputs": [_port(port) for port in package.all_inputs],
        "outputs": [_port(port) for port in package.all_outputs],
        "visible": (len(package.inputs), len(package.outputs) + sum(bool(port.length) for port in package.outputs)),
        "state": [(names[1].index(made), names[0].index(given)) for made, given in manifest["state"].items()],
        "regions": regions,
        "program": manifest["program"],
        "host": list(host_objects),
    }
    files = {
        name: content
        for name, content in package.folder("regions").items()
        if name != "vx_loader.h" and not name.endswith(".json")
    }
    files |= {f"host/{name}": content for name, content in host_objects.items()}
    for name in (_MARKER, "vx_ports.h", "main.c", *([] if manifest["program"] else ["vx_host.h"])):
        files[name] = templates.source_file(f"project/{name}").encode()
    for name in ("CMakeLists.txt", "vx_model.cc"):
        files[name] = templates.render(f"project/{name}", **values).encode()
    with replacing(folder) as draft:
        if folder.is_dir():
            # What the user added to an earlier export, such as a build folder, stays.
            shutil.copytree(folder, draft, symlinks=True, ignore=shutil.ignore_patterns("vx_region_*"))
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
