"""Where a TFLite file of ours runs: in LiteRT alone, through its delegate, or on the simulator."""

from __future__ import annotations

import importlib
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_vx.destinations import SEAL, sealed
from tvm_vx.errors import InputError, SdkError, first_line
from tvm_vx.files import PathLike, write_bytes
from tvm_vx.formats import Array
from tvm_vx.package import tflite_files
from tvm_vx.package.archive import Package
from tvm_vx.package.manifest import Delegation, Region, RegionTensor
from tvm_vx.package.ports import Port
from tvm_vx.runtime.driver import board, litert, precompiled, sdk
from tvm_vx.runtime.driver.openvx import RefusedError
from tvm_vx.runtime.driver.process import Driver, GraphHandle
from tvm_vx.terminal import quiet_stderr

VARIABLE = "TVM_VX_DELEGATE"
"""Names the delegate's library, where it is not in its usual place or is built for the simulator."""
VENDORS = "vx"


@dataclass(frozen=True)
class _InTheDriver:
    driver: Driver
    graph: GraphHandle
    outputs: Sequence[Port]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self.driver.run(self.graph, inputs, [(port.shape, port.dtype) for port in self.outputs])

    def close(self) -> None:
        self.driver.stop()


class _OnTheCpu(litert.LiteRt):
    def __init__(self, content: bytes, threads: int | None) -> None:
        try:
            with quiet_stderr():
                super().__init__(content, threads)
        except RefusedError as error:
            raise InputError(f"LiteRT cannot load the file: {first_line(error)}. Export the model again.") from error


def _nbg(package: Package, delegation: Delegation, is_simulated: bool) -> bytes | None:
    if (nbg := delegation.nbg) is None:
        return None
    member = tflite_files.STAND_IN if is_simulated and nbg.stand_in_sha256 else tflite_files.NBG
    if member not in package.files:
        suffix = member.removeprefix(tflite_files.MODEL)
        raise InputError(f"The file needs its NBG, which has its name with {suffix} added. Copy that beside it.")
    return package.files[member]


def _as_a_region(package: Package) -> Region:
    (region,) = package.manifest.regions
    ports = (
        [RegionTensor(x.shape, x.dtype, x.format) for x in side] for side in (package.all_inputs, package.all_outputs)
    )
    return Region(region.name, 1, region.memory, *ports)


def _library(delegation: Delegation) -> str:
    if not Path(library := os.environ.get(VARIABLE, delegation.library)).is_file():
        raise SdkError(
            f"This machine has no '{library}', so there is no {delegation.title.removeprefix('the ')} to run on. On a "
            f"board, install it, or set {VARIABLE} to where it is; elsewhere use --device cpu."
        )
    return os.path.abspath(library)


def libraries_for(delegation: Delegation, device: str) -> sdk.Sdk:
    if delegation.name == VENDORS:
        return sdk.require() if device == "sim" else sdk.on_board()
    if device == "sim":
        raise InputError(f"{delegation.title} has no simulator. Use --device cpu here, and --device npu on the board.")
    return sdk.Sdk(Path("/"), None, Path(_library(delegation)).parent)


def on_the_npu(package: Package, device: str, driver: Driver) -> Any:
    delegation = package.manifest.delegate
    assert delegation is not None
    nbg = _nbg(package, delegation, device == "sim" or board.is_simulated())
    if device == "npu" or VARIABLE in os.environ:
        graph = driver.delegate(package.files[tflite_files.MODEL], _library(delegation), nbg)
    elif nbg:
        graph = precompiled.open_binary(driver, nbg, _as_a_region(package))
    else:
        # By name, because it needs the compiler, and a board has no simulator.
        return importlib.import_module("tvm_vx.export.tflite.simulated").SimulatedFile(package, driver)
    return _InTheDriver(driver, graph, package.all_outputs)


def _keeping(path: PathLike) -> Callable[[str], None]:
    parts: list[str] = []

    def keep(text: str) -> None:
        parts.append(text)
        write_bytes(path, sealed("".join([*parts, f"\n{SEAL}\n"]).encode(errors="surrogateescape")))

    return keep


def open_file(package: Package, device: str, threads: int | None, driver_log: PathLike | None) -> Any:
    manifest, delegation = package.manifest, package.manifest.delegate
    assert delegation is not None
    if litert.installed() is None:
        raise InputError(f"A TFLite file needs {' or '.join(litert.PACKAGES)}, and neither is installed. Install one.")
    if device == "cpu":
        return _OnTheCpu(package.files[tflite_files.MODEL], threads)
    driver = Driver(
        libraries_for(delegation, device),
        manifest.simulator_id if device == "sim" else None,
        cycles=driver_log is not None,
        stock_flags=device == "sim" and VARIABLE not in os.environ,
        memory=2 * sum(region.memory for region in manifest.regions),
        listener=None if driver_log is None else _keeping(driver_log),
    )
    try:
        return on_the_npu(package, device, driver)
    except BaseException:
        driver.stop()
        raise


def how_to_load(output: Path, delegation: Delegation) -> str:
    """For a file with an NBG beside it."""
    name = tflite_files.beside(output, tflite_files.NBG).name
    options = litert.cache_options(name)
    listed = ";".join(f"{key}:{value}" for key, value in options.items())
    return (
        f"Its NBG is {name}. Copy that too, make it writable, and give the delegate these options:\n"
        f"  Python           load_delegate({delegation.library!r}, {options})\n"
        f"  benchmark_model  --external_delegate_options={shlex.quote(listed)}"
    )
