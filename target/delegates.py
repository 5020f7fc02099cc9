"""The LiteRT delegates, read from `delegates.toml`."""

import functools
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tvm_vx.errors import InputError, choices_hint


@dataclass(frozen=True)
class Limits:
    """Past these a delegate still takes an operator, and gets it wrong."""

    padded_kernels: Sequence[int]
    largest_kernel: int
    strides: Sequence[int]
    longest_axis: int
    most_padding: int
    most_parts: int


@dataclass(frozen=True, eq=False)
class Delegate:
    name: str
    title: str
    library: str
    operators: frozenset[str]
    faults_found: str
    chips: Sequence[str] | None = None
    declined_types: Sequence[str] = ()
    most_axes: int | None = None
    longest_axis: int | None = None
    graph_operators: Sequence[str] | None = None
    limits: Limits | None = None
    faults: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @property
    def uses_the_vendors_driver(self) -> bool:
        """It then runs on the simulator, and can load an NBG."""
        return self.name == "vx"


@functools.cache
def delegates() -> dict[str, Delegate]:
    found = {}
    for name, table in tomllib.loads(Path(__file__).with_name("delegates.toml").read_text(encoding="utf-8")).items():
        table["operators"] = frozenset(table["operators"].split())
        table["limits"] = Limits(**table["limits"]) if "limits" in table else None
        found[name] = Delegate(name, **table)
    return found


def find_delegate(name: str, chip: str) -> Delegate:
    if name not in delegates():
        raise InputError(f"--delegate '{name}' is unknown. {choices_hint(name, delegates())}")
    delegate = delegates()[name]
    if delegate.chips is not None and chip not in delegate.chips:
        raise InputError(
            f"{delegate.title} drives only {', '.join(delegate.chips)}, and not {chip}. Use --output-format c."
        )
    return delegate
