"""What a TFLite file of ours says of itself: a manifest and a self-test, in an entry of its metadata.

With those it serves as a package, whose members are the file and any NBG beside it.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvm_vx.destinations import TFLITE_OPENING
from tvm_vx.errors import InputError
from tvm_vx.files import read_bytes
from tvm_vx.package.manifest import FORMAT_VERSION, Manifest
from tvm_vx.package.typed_json import as_json

ENTRY = "tvm_vx"
MODEL, NBG, STAND_IN = "model.tflite", "model.tflite.nb", "model.tflite.simulator"
BESIDE = (NBG, STAND_IN)


def is_tflite(content: bytes) -> bool:
    return content[4:8] == b"TFL3"


def beside(path: Path, member: str) -> Path:
    """Where a member other than the file itself is."""
    return path.with_name(path.name + member.removeprefix(MODEL))


def entry_of(manifest: Manifest, self_test: dict[str, Any]) -> bytes:
    """Its opening lets a board find it with no FlatBuffers library."""
    entry = {"manifest": as_json(replace(manifest, format_version=FORMAT_VERSION)), "test": self_test}
    return TFLITE_OPENING + json.dumps(entry, separators=(",", ":")).encode() + b"}"


def entry_in(content: bytes) -> dict[str, Any]:
    if (start := content.find(TFLITE_OPENING)) < 0:
        raise InputError("it is a TFLite file that tvm-vx did not write")
    # A FlatBuffers vector follows its length.
    length = int.from_bytes(content[start - 4 : start], "little")
    return dict(json.loads(content[start : start + length])[ENTRY])


def members_beside(path: Path, manifest: Manifest) -> dict[str, bytes]:
    """Those that are there. One that belongs to another export would give that model's results, and is refused."""
    nbg = manifest.delegate.nbg if manifest.delegate else None
    found = {}
    for member, checksum in ((NBG, nbg.sha256), (STAND_IN, nbg.stand_in_sha256)) if nbg else ():
        if checksum and (place := beside(path, member)).exists():
            found[member] = read_bytes(place, "NBG")
            if hashlib.sha256(found[member]).hexdigest() != checksum:
                raise InputError(f"'{place}' is damaged, or belongs to another export")
    return found
