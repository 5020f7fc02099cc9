"""Which of a package's shapes suits the data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tvm_vx import terminal
from tvm_vx.errors import InputError
from tvm_vx.package.archive import Package
from tvm_vx.runtime.inputs.samples import batch_of


def for_arrays(entries: Mapping[str, Package], data: Any, set_once: Sequence[str]) -> str:
    """One sample of a shape goes before several of another."""
    stacked, failure = [], ""
    for name, package in entries.items():
        try:
            batch = batch_of(data, package.inputs, [*package.optional_inputs, *set_once], package.manifest.frozen)
        except InputError as error:
            failure = failure or str(error)
            continue
        if not batch.stacked:
            return name
        stacked.append(name)
    if not stacked:
        known = "; or ".join(terminal.shapes(package.inputs) for package in entries.values())
        raise InputError(f"{failure} The package takes {known}.")
    return stacked[0]


def for_pictures(inputs: Sequence[tuple[int, int]], pictures: Sequence[tuple[float, float]]) -> int:
    """The narrowest input that is as wide for its height as every picture, or else the widest. Of equals, the first."""
    widest = max(width / height for width, height in pictures)
    ratios = [width / height for width, height in inputs]
    return min(range(len(inputs)), key=lambda at: (max(widest - ratios[at], 0), ratios[at]))
