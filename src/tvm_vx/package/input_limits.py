"""Finding inputs that a package cannot compute with. `vx_convert.c` has the same rule for C."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tvm_vx.formats import FLOOR_DB, Array

if TYPE_CHECKING:
    from tvm_vx.package.ports import Port

# Fewer values than this have no variance to speak of, and are judged against their size.
_LEAST_VALUES = 3


@np.errstate(all="ignore")
def is_ruined_by_cutting(values: Array, low: float, high: float) -> bool:
    """Whether cutting the values to this range leaves them under the floor."""
    least, most = values.min(), values.max()
    if low <= least and most <= high:
        return False
    real = values.astype(np.float64)
    signal = real.var() if real.size >= _LEAST_VALUES and least < most else np.mean(real**2)
    noise = np.mean((real - np.clip(real, low, high)) ** 2)
    return not (np.isfinite(noise) and noise <= signal * 10 ** (-FLOOR_DB / 10))


def with_nan(sample: Mapping[str, Array], limits: Mapping[str, Sequence[float]]) -> str | None:
    """The first checked input that holds a NaN."""
    return next((name for name in limits if name in sample and np.isnan(sample[name].min())), None)


def complaint(sample: Mapping[str, Array], limits: Mapping[str, Sequence[float]]) -> str | None:
    if name := with_nan(sample, limits):
        return f"The input '{name}' holds NaN, so the result is wrong. Clean the data."
    for name, (low, high) in limits.items():
        if (values := sample.get(name)) is None:
            continue
        if values.dtype.kind != "f" and not low <= values.min() <= values.max() <= high:
            return (
                f"The input '{name}' holds {values.max() if values.max() > high else values.min()}, and what it "
                f"indexes ends at {high:.0f}, so the result is wrong. Keep it within that, or export a larger cache."
            )
        if is_ruined_by_cutting(values, low, high):
            return (
                f"The input '{name}' reaches from {values.min():.4g} to {values.max():.4g} and saturates the range of "
                f"{low:.4g} to {high:.4g} that it was compiled for, so the result is wrong. Check its scaling, or "
                "calibrate on data like this."
            )
    return None


def limits_of(ports: Iterable[Port], calibrated: Mapping[str, Sequence[float]]) -> dict[str, list[Any]]:
    """For each real input of an NPU: the range in `calibrated`, or else that of its format. Infinity is text."""
    found = {}
    for port in ports:
        if "float" in port.dtype and not port.internal and 0 not in port.shape:
            is_cut = port.stored is not None and port.stored.dtype != "float32" and port.stored.dtype != port.dtype
            usual = port.stored.holds if port.stored and is_cut else ("-inf", "inf")
            found[port.name] = list(calibrated.get(port.name, usual))
    return found
