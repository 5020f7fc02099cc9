"""Estimated and measured times in words. `vxc run` uses this on a board, so it imports none of the compiler."""

from __future__ import annotations

import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from tvm_vx.destinations import SEAL, sealed
from tvm_vx.errors import InputError
from tvm_vx.formats import PLENTY_DB
from tvm_vx.package.archive import Package
from tvm_vx.package.typed_json import as_json
from tvm_vx.terminal import printable

NOT_ON_SILICON = "NPU times are estimates: nothing has run on silicon."
SCALED = "No times are published for this chip, so they are scaled from other chips' and may miss the range."


def figure(value: float) -> str:
    """Three digits, and never an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}" if value >= 0.001 else f"{value:.4f}"


def size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB" if count >= 1e3 else f"{count} B"


def latency(estimate: Mapping[str, Any]) -> str:
    low, likely, high = (figure(estimate["latency_ms"][key]) for key in ("low", "likely", "high"))
    return f"{likely} ms ({low} to {high})"


def frames_a_second(estimate: Mapping[str, Any]) -> str:
    return figure(1000 / likely) if (likely := estimate["latency_ms"]["likely"]) else "-"


def headline(estimate: Mapping[str, Any]) -> str:
    return f"{latency(estimate)}, {frames_a_second(estimate)} frames/s, {size(estimate['memory_bytes'])} of NPU memory"


def _origin(estimate: Mapping[str, Any]) -> str:
    basis = "the driver's schedule" if estimate["latency_basis"] == "schedule" else "the graph alone"
    return f"from {basis}" + (", scaled from other chips" if estimate["latency_scaled"] else "")


def _decibels(sqnr_db: float) -> str:
    """A few dozen samples cannot vouch for more than plenty."""
    return f"over {PLENTY_DB:g} dB" if sqnr_db > PLENTY_DB else f"{sqnr_db:.1f} dB"


def compile_summary(package: Package) -> str | None:
    """Without an NPU there is no estimate, and without calibration no accuracy."""
    estimate, calibration = package.manifest.estimate_as_deployed, package.manifest.calibration
    accuracy = f"{_decibels(calibration.sqnr_db)} on calibration samples" if calibration else ""
    if calibration and calibration.scores:
        scores = " and ".join(f"{each['metric']} of {each['score']:.3f}" for each in calibration.scores)
        found = f"{calibration.detections['source']} detections in the " if calibration.detections else ""
        accuracy = f"{scores} on {found}calibration samples"
    elif calibration and not calibration.reached:
        accuracy += f" (BELOW THE TARGET of {calibration.min_sqnr:g} dB, at {printable(calibration.worst_part)})"
    elif calibration and calibration.doubt:
        accuracy += " (too few, or too unlike each other, to tell)"
    if not estimate:
        return f"Accuracy: {accuracy}" if accuracy else None
    return (
        f"Estimated {headline(estimate)}, {accuracy or 'accuracy not measured'} "
        f"(time {_origin(estimate)}; nothing has run on silicon)"
    )


def comparison(package: Package, times_ms: Sequence[float]) -> str:
    """A board's times beside the estimate that was stored with the package."""
    median, estimate = statistics.median(times_ms), package.manifest.estimate_as_deployed
    if not estimate:
        return f"Measured {figure(median)} ms. This package holds no estimate; `vxc inspect` makes one."
    inside = estimate["latency_ms"]["low"] <= median <= estimate["latency_ms"]["high"]
    return (
        f"Measured {figure(median)} ms, {'inside' if inside else 'outside'} the range of the estimate, "
        f"{latency(estimate)}, which was made {_origin(estimate)} and not on silicon."
    )


def check_recordable(package: Package, device: str) -> None:
    if device != "npu":
        raise InputError("--save-timing needs --device npu: only a board's times can refit the estimates.")
    if not package.manifest.estimate_as_deployed:
        raise InputError("--save-timing needs a package that holds an estimate. Compile the model again, for a chip.")


def timing_record(package: Package, times_ms: Sequence[float]) -> bytes:
    """All that `scripts/fit_prices.py` needs. It has no weights or layer names, so it can be shared."""
    named = {key: as_json(getattr(package.manifest, key)) for key in ("format_version", "producer", "model", "target")}
    record = {**named, "times_ms": list(times_ms), **(package.manifest.estimate_as_deployed or {}), "seal": SEAL}
    return sealed(f"{json.dumps(record, indent=1)}\n".encode())
