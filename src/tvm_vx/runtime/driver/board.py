"""What can be wrong with a board, with a sentence for each."""

from __future__ import annotations

import os
from pathlib import Path

from tvm_vx.errors import SdkError
from tvm_vx.runtime.driver.nbg import Header

_DEVICE_NODES = (Path("/dev/galcore"), Path("/dev/graphics/galcore"))
_VIPLITE_NODE = Path("/dev/vipcore")
SIMULATORS_NBG = (
    "This precompiled graph is from an earlier tvm-vx, which compiled it for the simulator and not for the chip. "
    "Compile the model again."
)


def is_simulated() -> bool:
    """Whether the libraries that stand in for a board's are the simulator's, as after `vxc sdk env`."""
    return "VSIMULATOR_CONFIG" in os.environ


def chip_id_of(simulator_id: str) -> int:
    return int(simulator_id.rpartition("_PID")[2], 16)


def check_device_node() -> None:
    """Without one the driver ends the process, and does not say why."""
    if is_simulated():
        return
    node = next((path for path in _DEVICE_NODES if path.exists()), None)
    if node is None and _VIPLITE_NODE.exists():
        raise SdkError(
            f"This board has VIPLite ({_VIPLITE_NODE}), and a package needs OpenVX. Compile with --output-format c."
        )
    if node is None:
        raise SdkError(
            f"The NPU's device node {_DEVICE_NODES[0]} is missing. On a board, load its kernel driver with "
            "`modprobe galcore`, or pass the node into the container; elsewhere use --device sim."
        )
    if not os.access(node, os.R_OK | os.W_OK):
        raise SdkError(f"This user may not open the NPU's device node {node}. Join its group, or run as root.")


def check_chip(found: int | None, target: str, simulator_id: str) -> None:
    if found is not None and found != (wanted := chip_id_of(simulator_id)):
        raise SdkError(
            f"This is the wrong chip: its id is 0x{found:X}, and the model was compiled for {target}, whose id is "
            f"0x{wanted:X}. Compile it with the --target whose simulator id ends in 0X{found:X} in `vxc targets`."
        )


def rejection(binary: bytes) -> str:
    return (
        f"The driver rejected the precompiled graph, most likely for its version, 0x{Header.of(binary).version:X}. "
        "Compile the model again with an earlier --nbg-version."
    )
