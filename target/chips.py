"""The chips, read from `chips.toml`."""

import functools
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tvm_vx.errors import InputError, choices_hint
from tvm_vx.target.delegates import Delegate
from tvm_vx.target.faults import faults

_SIMULATOR_ID = re.compile(r"[A-Z0-9_]+_PID0X[0-9A-F]+", re.ASCII)


@dataclass(frozen=True)
class Chip:
    """The defaults are the cautious ones, which an unlisted chip gets."""

    name: str
    simulator_id: str
    product: str = "an unlisted chip"
    macs_per_cycle: int = 1152
    stream_processor: bool = False
    native_strides: bool = False
    compresses_weights: bool = False
    pointwise_dense: bool = False
    kernel_limit: int = 8
    convolutions: Mapping[str, Sequence[str]] = field(
        default_factory=lambda: {"uint8": ["uint8"], "int16": ["int16"]}, hash=False
    )
    board_api: str = "openvx"
    nbg_version: int | None = None
    """None leaves an NBG in the version that the SDK writes."""
    simulates_its_nbgs: bool = False
    """Whether the simulator can run an NBG that was compiled for the board."""
    ignored_faults: frozenset[str] = frozenset()
    """Faults whose rules are not followed, so that a survey can see whether the driver still has them."""
    delegate: Delegate | None = None
    """The LiteRT delegate through which it is driven, if any."""

    def through(self, delegate: Delegate) -> "Chip":
        """A TFLite file can give the NN engine only uint8."""
        return replace(self, delegate=delegate, convolutions={"uint8": ["uint8"]})

    @property
    def writes_fp16(self) -> bool:
        """Whether the NN engine can give the sums of a uint8 layer in fp16."""
        return "float16" in self.convolutions["uint8"]

    def has_fault(self, name: str) -> bool:
        return faults()[name].affects(self.name) and name not in self.ignored_faults


@functools.cache
def chips() -> dict[str, Chip]:
    tables = tomllib.loads(Path(__file__).with_name("chips.toml").read_text())
    return {name: Chip(name, **table) for name, table in tables.items()}


def find_chip(name: str) -> Chip:
    """A chip by its name, or by the simulator's id for it."""
    for chip in chips().values():
        if name.lower() in (chip.name, chip.simulator_id.lower()):
            return chip
    if _SIMULATOR_ID.fullmatch(name.upper()):
        return Chip(name.upper(), name.upper())
    hint = choices_hint(name, [*chips(), "llvm"])
    raise InputError(f"--target: '{name}' is not a known chip. {hint} A simulator id works too.")
