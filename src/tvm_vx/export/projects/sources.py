"""The sources of a project that do not depend on the board's library: the C API, its demo and the self-test."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tvm_vx.codegen import templates
from tvm_vx.codegen.host.c_functions import byte_count
from tvm_vx.codegen.host.c_printer import real_literal
from tvm_vx.codegen.npu.printer import c_string
from tvm_vx.errors import InputError
from tvm_vx.files import digest
from tvm_vx.formats import Format
from tvm_vx.package.archive import SELF_TEST, Package
from tvm_vx.package.manifest import RegionTensor
from tvm_vx.package.ports import Port
from tvm_vx.runtime import self_test
from tvm_vx.runtime.driver import board

_SHARED = (
    "main.c",
    "self_test.c",
    "self_test.h",
    "vx_convert.c",
    "vx_convert.h",
    "vx_driver.c",
    "vx_driver.h",
    "vx_tensor.h",
)
# Symbols, less their prefix.
_API = ("input_count", "output_count", "input", "output", "create", "destroy", "run", "reset", "error")
_IN_STEPS = ("input_buffer", "output_buffer", "start", "wait", "set_frame", "find", "objects", "free_objects")
_FOR_SOUND = ("sound", "process", "process_frames", "frames")
_ONCE = ("set_input", "best", "state_bytes", "save_state", "load_state")
_PRIVATE = (
    *("size_of", "are_alike", "convert", "fitness_of", "to_half", "from_half"),
    *("driver_open", "driver_close", "driver_start", "driver_stop", "model_region_output"),
    *(
        "enter",
        "is_state",
        "is_next_state",
        "draw_noise",
        "runs_once",
        "run_in_place",
        "run_copying",
        "input_room",
        "ready_inputs",
        "end_worker",
        "check_fork",
    ),
    *("fail", "take_turn", "end_turn", "check_input", "check_device_node", "check_chip", "is_simulated"),
)
_NO_TEST = {"made_by": "twin", "steps": 1, "inputs": {}, "checks": []}


class Part(NamedTuple):
    """The files that only some projects have."""

    library: dict[str, bytes]
    demo: dict[str, bytes]
    private: tuple[str, ...]
    """The library's symbols, less their prefix."""
    demo_macros: tuple[str, ...] = ()


def encoding(dtype: str, number_format: Format | None) -> str:
    if number_format and number_format.axis is not None:
        raise InputError(
            "An input or output has a scale for each channel, which the C API lacks. Use --output-format tar."
        )
    scale, zero_point = (number_format.scale, number_format.zero_point) if number_format else (1.0, 0)
    return f"{{VX_MODEL_{dtype.upper()}, {scale:.9e}f, {zero_point}}}"


def _port(port: Port, limits: Sequence[float] = ()) -> dict[str, Any]:
    return {
        "name": c_string(port.name),
        "shape": port.shape,
        "count": math.prod(port.shape),
        "dtype": port.dtype.upper(),
        "bytes": byte_count(port.shape, port.dtype),
        "outside": encoding(port.dtype, port.format),
        "inside": encoding(port.stored.dtype, port.stored) if port.stored else encoding(port.dtype, port.format),
        "initial": [f"{value:.9e}f" for value in port.initial],
        "noise": port.noise and (int(port.noise[0] == "normal"), *port.noise[1:]),
        "limits": [*map(real_literal, np.array(limits, np.float32))],
    }


def template_values(package: Package, name: str) -> dict[str, Any]:
    inputs = [*package.inputs, *package.all_inputs[len(package.inputs) :]]
    photos = package.preprocessing if package.takes_pictures else None
    return {
        "name": name,
        "picture": [port.name for port in inputs].index(photos.port.name) if photos else -1,
        "fits_frames": bool(photos and photos.is_fitted_by_the_host),
        "inputs": [_port(port, package.input_limits.get(port.name, ())) for port in inputs],
        "outputs": [_port(port) for port in package.all_outputs],
        "visible": (len(package.inputs), len(package.outputs) + sum(bool(port.length) for port in package.outputs)),
        "target": c_string(package.target),
        "chip_id": board.chip_id_of(package.manifest.chip_model),
    }


def _self_test_data(package: Package) -> str:
    record: dict[str, Any] = self_test.stored_test(package) if SELF_TEST in package.files else _NO_TEST
    regions, simulates_its_nbgs = package.manifest.regions, package.manifest.simulates_its_nbgs
    fed = {port.name: f"input_{at}" for at, port in enumerate(package.inputs) if record["inputs"].get(port.name)}
    arrays = {array: record["inputs"][name] for name, array in fed.items()}
    checks = []
    for at, check in enumerate(record["checks"]):
        region = [each.name for each in regions].index(check["region"]) if "region" in check else -1
        tensor: Port | RegionTensor = (package.manifest if region < 0 else regions[region]).outputs[check["output"]]
        arrays[f"expected_{at}"] = check["values"]
        size = byte_count(tensor.shape, tensor.dtype)
        named = {"name": c_string(check["name"]), "array": f"expected_{at}"}
        checks.append(check | named | {"region": region, "dtype": tensor.dtype, "bytes": size})
    return templates.render(
        "runtime/self_test_data.c",
        arrays={name: [*map(real_literal, np.array(values, np.float32))] for name, values in arrays.items()},
        inputs=[fed.get(port.name) for port in package.inputs],
        checks=checks,
        model=c_string(self_test.model_line(package)),
        estimate=c_string(self_test.estimate_line(package)),
        made_by=record["made_by"],
        stand_in=record["made_by"] == "simulator" and not simulates_its_nbgs and c_string(self_test.STAND_IN),
        steps=record["steps"],
    )


def shipped(folder: str, *names: str) -> dict[str, bytes]:
    return {name: templates.source_file(f"{folder}/{name}").encode() for name in names}


def _headers(package: Package, name: str, files: Mapping[str, bytes], private: Sequence[str]) -> dict[str, bytes]:
    values = {
        "name": name,
        "takes_pictures": package.takes_pictures,
        "takes_sound": bool(package.manifest.sound and package.manifest.sound.input),
        "task": package.manifest.task and package.manifest.task.name,
        "checksum": digest(*files.values())[:8],
        "public": ["model", *(f"model_{function}" for function in (*_API, *_IN_STEPS, *_FOR_SOUND, *_ONCE))],
        "private": [*_PRIVATE, *private],
    }
    templated = {f"{name}_model.h": "model.h", "vx_model.h": "vx_model.h", "vx_names.h": "vx_names.h"}
    return {file: templates.render(f"runtime/{source}", **values).encode() for file, source in templated.items()}


def completed(package: Package, name: str, files: Mapping[str, bytes], private: Sequence[str]) -> dict[str, bytes]:
    """With the files that every project has. `private` are the further symbols of `files`, less their prefix."""
    everything = {**files, **shipped("runtime", *_SHARED), **_headers(package, name, files, private)}
    return everything | {"self_test_data.c": _self_test_data(package).encode()}
