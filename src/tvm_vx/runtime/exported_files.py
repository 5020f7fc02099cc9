"""An exported NBG, opened as a package of one precompiled region, so that it can test itself."""

from __future__ import annotations

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from tvm_vx.destinations import TFLITE_OPENING
from tvm_vx.errors import InputError, first_line
from tvm_vx.files import PathLike, read_bytes, read_text
from tvm_vx.package import tflite_files
from tvm_vx.package.archive import SELF_TEST, Package
from tvm_vx.package.manifest import Manifest
from tvm_vx.package.typed_json import as_json, from_json
from tvm_vx.package.upgrade import upgraded_excerpt
from tvm_vx.runtime.driver import nbg, precompiled

KEY = "self_test"
"""Of the description that goes with an NBG."""
_KEPT = (
    *("format_version", "producer", "model", "target", "simulator_id", "inputs", "outputs", "state", "regions"),
    *("program", "estimate", "nbgs_suit_a_board", "simulates_its_nbgs"),
)
_SIMULATORS = "simulator_nbg_sha256"


def beside(path: Path) -> Path:
    """Where the description of an .nb file is."""
    return path.with_suffix(".json") if path.suffix.lower() != ".json" else Path(f"{path}.json")


def stand_in_beside(path: Path) -> Path:
    """Where the simulator's NBG is, for a chip whose own the simulator cannot run."""
    return path.with_name(f"{path.name}.simulator")


def stand_in_of(package: Package) -> bytes | None:
    """That NBG, of a package with one region."""
    simulated = package.files.get(precompiled.simulator_member(package.manifest.regions[0].name))
    return None if package.manifest.simulates_its_nbgs else simulated


def entry_for(package: Package, binary: bytes) -> dict[str, Any]:
    """`binary` may be for VIPLite, and so differ in a few bytes from what the simulator's OpenVX has to be given."""
    stand_in = stand_in_of(package)
    simulated = precompiled.for_simulator(package.files, package.manifest.regions[0].name)
    ours = np.frombuffer(binary if stand_in or not simulated else simulated, np.uint8)
    places = np.flatnonzero(ours != np.frombuffer(binary, np.uint8))
    return {
        "nbg": {"bytes": len(binary), "sha256": hashlib.sha256(binary).hexdigest()},
        "for_openvx": base64.b64encode(np.array([places, ours[places]], "<u4").tobytes()).decode(),
        _SIMULATORS: stand_in and hashlib.sha256(stand_in).hexdigest(),
        "manifest": {key: as_json(getattr(package.manifest, key)) for key in _KEPT},
        "test": json.loads(package.files[SELF_TEST]),
    }


def manifest_in(entry: dict[str, Any]) -> Manifest:
    """As much of it as an export keeps."""
    manifest: Manifest = from_json(Manifest, upgraded_excerpt(entry["manifest"]))
    return manifest


def _wraps_an_nbg(content: bytes) -> bool:
    """As the TFLite files of tvm-vx did in version 0.1.0."""
    return tflite_files.is_tflite(content) and b"vsi-npu\0" in content and TFLITE_OPENING in content


def _in_tflite(content: bytes) -> tuple[dict[str, Any], bytes]:
    entry = tflite_files.entry_in(content)[KEY]
    size = entry["nbg"]["bytes"]
    start = content.index(size.to_bytes(4, "little") + nbg.MAGIC) + 4
    return entry, content[start : start + size]


def _stand_in(path: Path, sha256: str) -> bytes:
    content = read_bytes(stand_in_beside(path), "simulator's NBG")
    if hashlib.sha256(content).hexdigest() != sha256:
        raise InputError(f"'{stand_in_beside(path)}' is damaged, or belongs to another export. Export the model again.")
    return content


def open_any(path: PathLike, simulated: bool) -> Package:
    content = read_bytes(path, "package")
    is_nbg = content.startswith(nbg.MAGIC)
    if not is_nbg and not _wraps_an_nbg(content):
        return Package.open(path)
    text = read_text(beside(Path(path)), "NBG's description") if is_nbg else ""
    try:
        entry, binary = (json.loads(text)[KEY], content) if is_nbg else _in_tflite(content)
        is_whole = hashlib.sha256(binary).hexdigest() == entry["nbg"]["sha256"]
        places, values = np.frombuffer(base64.b64decode(entry["for_openvx"]), "<u4").reshape(2, -1)
        loadable = np.frombuffer(binary, np.uint8).copy()
        loadable[places] = values
        manifest = manifest_in(entry)
        region = manifest.regions[0].name
        files = {precompiled.member(region): loadable.tobytes(), SELF_TEST: json.dumps(entry["test"]).encode()}
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"'{path}' has no self-test, or a damaged one ({first_line(error)}). Export it again with `vxc compile`."
        ) from error
    if not is_whole:
        raise InputError(f"The precompiled graph in '{path}' is damaged: its checksum is wrong. Copy it again.")
    if simulated and entry.get(_SIMULATORS):
        files[precompiled.simulator_member(region)] = _stand_in(Path(path), entry[_SIMULATORS])
    return Package(manifest, files)
