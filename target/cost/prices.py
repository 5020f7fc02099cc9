"""From counts of work to milliseconds on a board, by `boards.toml` and the fitted `prices.toml`."""

import functools
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

PRICES_FILE = Path(__file__).with_name("prices.toml")
REFERENCE_CHIP = "imx8mp"
# The board's time is expected within this factor of the likely one, either way.
SPREAD = 1.7
# The prices that published times pin down least, at the dear end of what those allow.
_DEAR = {"shader_start": 5_000, "ddr_byte": 0.2}


@dataclass(frozen=True)
class Board:
    clock_mhz: int
    sram_bytes: int
    nn_cores: int
    tp_cores: int
    native_depthwise: bool
    npu_cycles: Mapping[str, float]
    host_ns: Mapping[str, float]
    fast_depthwise: bool = False
    nn_matmuls: Sequence[str] = ()
    slowdown: float = 1.0
    """Its NPU's cycles for the same work, over the reference chip's."""
    fitted_times: int = 0
    """How many measured times stand behind `slowdown`. With none, the chip's figures are only scaled."""

    def milliseconds(self, work: Mapping[str, float]) -> float:
        cycle_ns = self.slowdown * 1000 / self.clock_mhz
        return 1e-6 * sum(
            amount * (self.host_ns[kind] if kind in self.host_ns else self.npu_cycles[kind] * cycle_ns)
            for kind, amount in work.items()
        )

    def cycles(self, work: Mapping[str, float]) -> float:
        return self.milliseconds(work) * self.clock_mhz * 1000 / self.slowdown

    def cautious_cycles(self, work: Mapping[str, float]) -> float:
        """For comparing choices. One that wins only if the shader, the TP engine or DDR is cheap loses here."""
        return replace(self, npu_cycles={**self.npu_cycles, **_DEAR}).cycles(work)


@functools.cache
def _table(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text())


def board_of(chip_name: str, prices: Mapping[str, Any] | None = None) -> Board:
    """`prices` has the form of `prices.toml`, which it replaces."""
    boards, prices = _table(PRICES_FILE.with_name("boards.toml")), prices or _table(PRICES_FILE)
    return Board(
        **boards.get(chip_name, boards[REFERENCE_CHIP]),
        npu_cycles=prices["npu_cycles"],
        host_ns=prices["host_ns"],
        **prices["chips"].get(chip_name, {}),
    )


def latency_range(likely_ms: float) -> dict[str, float]:
    return {"low": likely_ms / SPREAD, "likely": likely_ms, "high": likely_ms * SPREAD}
