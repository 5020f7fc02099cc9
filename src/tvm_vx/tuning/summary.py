"""What a tuning session found, in words."""

from collections.abc import Iterator, Mapping
from typing import Any

_BASES = {
    "estimate": "Estimated board time",
    "npu": "Time on the boards",
    "sim": "Time of the servers' simulators, which says nothing of a board",
}


def _counts(part: str, result: Mapping[str, Any]) -> str:
    return f"{part}: {result['trials']} trial(s) run, {result['lost']} lost, {result['resumed']} resumed."


def _outcome(what: str, before: float, after: float) -> str:
    if after >= before:
        return f"{what}: {before:.4g} ms. Nothing was gained: the defaults stand."
    return f"{what}: {before:.4g} ms before, {after:.4g} ms after, {before / after:.3f} times as fast."


def npu_lines(result: Mapping[str, Any]) -> Iterator[str]:
    yield _counts("NPU", result) + (" No single change is left to try." if result["exhausted"] else "")
    yield _outcome(_BASES[result["basis"]], result["default_ms"], result["tuned_ms"])
    for change in result["changes"]:
        before = f"{change['from']} -> " if change["from"] else ""
        yield f"  {change['layer']}: {change['choice']} {before}{change['to']}"


def cpu_lines(result: Mapping[str, Any]) -> Iterator[str]:
    yield _counts("CPU", result)
    if not result["layers"]:
        yield "The model has no dense layer or convolution to tune. Nothing was gained."
        return
    what = "Time of the model" if result["timed"] == "model" else "Time of the tuned layers"
    yield _outcome(what, 1000 * result["default_seconds"], 1000 * result["tuned_seconds"])
    for layer in (each for each in result["layers"] if each["changes"]):
        changes = ", ".join(f"{knob} {before} -> {after}" for knob, (before, after) in layer["changes"].items())
        times = f"{1e6 * layer['default_seconds']:.1f} -> {1e6 * layer['tuned_seconds']:.1f} us"
        yield f"  {layer['name']}: {times}, {changes}"
