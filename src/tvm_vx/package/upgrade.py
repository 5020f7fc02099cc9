"""Manifests of earlier versions, brought up to the present one as they are loaded. Nothing else knows of them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tvm_vx.package.input_limits import limits_of
from tvm_vx.package.manifest import MAIN
from tvm_vx.package.ports import Port
from tvm_vx.package.program import Program
from tvm_vx.package.typed_json import as_json

Json = dict[str, Any]


def _from_version_1(manifest: Json) -> Json:
    """Its NBGs were compiled for the simulator's own, lesser chip, and it has no limits for its inputs."""
    checked = map(Port.from_json, manifest["inputs"]) if manifest["target"] != "llvm" else ()
    ranges = {name: np.multiply(ends, 2).tolist() for name, ends in manifest.get("input_ranges", {}).items()}
    if (photos := manifest.get("preprocessing")) and photos["std"] is None and "float" in photos["input"]["dtype"]:
        photos["std"] = 1  # Its ranges were found on undivided pixels.
    added = {"nbgs_suit_a_board": False, "simulates_its_nbgs": False, "input_limits": limits_of(checked, ranges)}
    return manifest | added


def _with_cpu_work(manifest: Json) -> list[Json]:
    """The first packages lack the size of a layer on the CPU. The largest tensor at a border stands in."""
    borders = [tensor for region in manifest["regions"] for tensor in (*region["inputs"], *region["outputs"])]
    usual = max((math.prod(tensor["shape"]) for tensor in borders or manifest["inputs"]), default=0)
    return [
        {"cpu_elements": usual * ("cpu" in row["device"]), "cpu_macs": row["macs"] * (row["device"] == "cpu"), **row}
        for row in manifest.get("layers", [])
    ]


def _from_version_2(manifest: Json) -> Json:
    """Unless it ran wholly on the NPU, it has no program: one CPU function did everything, and called the regions."""
    manifest = manifest | {"layers": _with_cpu_work(manifest)}
    if manifest["program"]:
        return manifest
    program = Program.of_one_function(MAIN, len(manifest["inputs"]), len(manifest["outputs"]))
    return manifest | {"program": as_json(program), "called_back": [region["name"] for region in manifest["regions"]]}


def upgraded(manifest: Json) -> Json:
    """`format_version` stays, to say what was read."""
    for step in (_from_version_1, _from_version_2)[manifest["format_version"] - 1 :]:
        manifest = step(manifest)
    return manifest


def upgraded_excerpt(manifest: Json) -> Json:
    """The part of a manifest that an exported NBG carries. The first ones did not give its version."""
    return upgraded({"format_version": 2 if "nbgs_suit_a_board" in manifest else 1, **manifest})
