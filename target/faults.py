"""The driver's faults, read from `faults.toml`."""

import functools
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Fault:
    name: str
    chips: Literal["all"] | Sequence[str]
    symptom: str
    rule: str
    but: Sequence[str] = ()
    kept_by: str | None = None
    seen_on: Sequence[str] = ()
    no_reproducer: str | None = None
    reported_in: str | None = None

    def affects(self, chip: str) -> bool:
        return chip not in self.but if self.chips == "all" else chip in self.chips


@functools.cache
def faults() -> dict[str, Fault]:
    tables = tomllib.loads(Path(__file__).with_name("faults.toml").read_text(encoding="utf-8"))
    return {name: Fault(name, **table) for name, table in tables.items()}
