"""Loading a precompiled graph (NBG) into the driver, through plain OpenVX as the board makers' runtimes do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tvm_vx.package.manifest import Region, RegionTensor
from tvm_vx.runtime.driver.process import Driver, GraphHandle


def member(region: str) -> str:
    """Where a package keeps a region's NBG, if it has one."""
    return f"precompiled/{region}.nb"


def simulator_member(region: str) -> str:
    """Where it keeps the one that the simulator runs, if the simulator cannot read the board's."""
    return f"precompiled/{region}.simulator.nb"


def for_simulator(files: Mapping[str, bytes], region: str) -> bytes | None:
    return files.get(simulator_member(region)) or files.get(member(region))


def described(tensor: RegionTensor) -> dict[str, Any]:
    """A region's input or output in OpenVX's terms."""
    stored = tensor.npu_format
    plain = {"dtype": tensor.dtype, "sizes": list(reversed(tensor.shape or (1,)))}
    if stored is None or stored.is_float:
        return plain
    if stored.dtype == "int16":
        return plain | {"fraction_bits": stored.fraction_bits}
    return plain | {"affine": [stored.scale, stored.zero_point]}


def open_binary(driver: Driver, binary: bytes, region: Region) -> GraphHandle:
    return driver.load(region.name, binary, [*map(described, region.inputs)], [*map(described, region.outputs)])
