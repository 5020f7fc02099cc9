"""A graph's work as the driver schedules it."""

from collections.abc import Iterable
from dataclasses import dataclass

ENGINES = ("NN", "TP", "SH")
TP_CORES = 3
"""They take a plane each, so a table or a copy on fewer planes runs on one."""


@dataclass(frozen=True)
class Block:
    """One piece of work, as the driver schedules it."""

    engine: str
    """NN, TP, SH, or SW for the driver's own code on the CPU, which has no estimate."""
    operation: str
    cycles: int
    ddr_bytes: int
    source: str
    products: bool
    """Whether it is a convolution or a matrix product."""
    arithmetic: int
    call: int = 0
    """The index of the graph's call that it works for."""
    elements: int = 0
    """How many it writes."""
    starts: bool = True
    """False for the later tiles of an operation."""
    on_one_core: bool = False


def by_engine(blocks: Iterable[Block]) -> dict[str, int]:
    totals = dict.fromkeys(ENGINES, 0)
    for block in blocks:
        if block.engine in totals:
            totals[block.engine] += block.cycles
    return totals
