"""The package: a tar file with a manifest, compiled CPU code, and each NPU region as source and weights."""

from __future__ import annotations

import gzip
import hashlib
import io
import json
import re
import tarfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tvm_vx import limits
from tvm_vx.destinations import Destinations
from tvm_vx.errors import InputError, first_line
from tvm_vx.files import PathLike, read_bytes
from tvm_vx.package.ports import Port
from tvm_vx.package.preprocessing import Preprocessing

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
SELF_TEST = "self_test.json"
RANGE_GRAPH = "cpu/ranges.json.gz"
_CHECKSUMS = "checksums.json"
_LARGEST_PLAIN_BYTES = 4 << 20
_MEMBER_NAME = re.compile(r"(?:\w[\w.+-]*/)*\w[\w.+-]*", re.ASCII)
_REQUIRED = {
    "target": str,
    "inputs": list,
    "outputs": list,
    "state": dict,
    "regions": list,
    "builds": list,
    "layers": list,
    "fallbacks": list,
    "nbgs_suit_a_board": bool,
    "simulates_its_nbgs": bool,
}
OF_VERSION_1 = {"nbgs_suit_a_board": False, "simulates_its_nbgs": False}
"""What version 2 added to the manifest. The NBGs of version 1 were compiled for the simulator's own, lesser chip."""


class _OtherVersionError(InputError):
    """The package may be sound, and a newer tvm-vx may read it."""


def _checksums(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def _members(content: bytes) -> dict[str, bytes]:
    files, room = {}, limits.FILE_BYTES
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        for member in archive:
            name = member.name.removeprefix("./")
            if member.isdir() and (name == "." or _MEMBER_NAME.fullmatch(name)):
                continue
            if not member.isfile() or not _MEMBER_NAME.fullmatch(name):
                raise InputError(f"its member '{member.name}' is not a plain file inside the package")
            if (room := room - member.size) < 0:
                raise InputError(f"it unpacks to more than the limit of {limits.FILE_BYTES >> 30} GiB")
            stream = archive.extractfile(member)
            files[name] = stream.read() if stream else b""
    return files


def limits_of(ports: Iterable[Port], calibrated: Mapping[str, Sequence[float]]) -> dict[str, list[Any]]:
    """For each real input of an NPU: the range in `calibrated`, or else that of its format. Infinity is text."""
    found = {}
    for port in ports:
        if "float" in port.dtype and not port.internal and 0 not in port.shape:
            is_cut = port.stored is not None and port.stored.dtype != "float32" and port.stored.dtype != port.dtype
            usual = port.stored.holds if port.stored and is_cut else ("-inf", "inf")
            found[port.name] = list(calibrated.get(port.name, usual))
    return found


def _upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """From version 1."""
    checked = map(Port.from_json, manifest["inputs"]) if manifest["target"] != "llvm" else ()
    ranges = {name: np.multiply(ends, 2).tolist() for name, ends in manifest.get("input_ranges", {}).items()}
    if (photos := manifest.get("preprocessing")) and photos["std"] is None and "float" in photos["input"]["dtype"]:
        photos["std"] = 1  # Its ranges were found on undivided pixels.
    return manifest | OF_VERSION_1 | {"input_limits": limits_of(checked, ranges)}


@dataclass(frozen=True)
class Package:
    manifest: dict[str, Any]
    files: Mapping[str, bytes]

    @cached_property
    def all_inputs(self) -> list[Port]:
        return [Port.from_json(entry) for entry in self.manifest["inputs"]]

    @cached_property
    def all_outputs(self) -> list[Port]:
        return [Port.from_json(entry) for entry in self.manifest["outputs"]]

    @property
    def inputs(self) -> list[Port]:
        """The source model's inputs, in its order."""
        return [port for port in self.all_inputs if not port.internal]

    @property
    def outputs(self) -> list[Port]:
        return [port for port in self.all_outputs if not port.internal]

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """What `compile` was told about photos, or else the defaults for the image input."""
        if recorded := self.manifest.get("preprocessing"):
            return Preprocessing.from_json(recorded)
        return Preprocessing.of([port for port in self.inputs if port.name not in self.manifest["state"].values()])

    @cached_property
    def input_limits(self) -> dict[str, tuple[float, float]]:
        """For each input that is checked as it is run, the range that the compiled code holds."""
        stated = self.manifest.get("input_limits", {})
        return {name: (float(low), float(high)) for name, (low, high) in stated.items()}

    @property
    def target(self) -> str:
        return str(self.manifest["target"])

    def folder(self, name: str) -> dict[str, bytes]:
        """The files directly in one of the package's folders, by their own names."""
        inside = {
            path.removeprefix(f"{name}/"): content
            for path, content in self.files.items()
            if path.startswith(f"{name}/")
        }
        return {path: content for path, content in inside.items() if "/" not in path}

    def to_bytes(self) -> bytes:
        files = {MANIFEST: json.dumps(self.manifest, indent=1).encode(), **self.files}
        stream = io.BytesIO()
        with tarfile.open(fileobj=stream, mode="w") as archive:
            for name, content in {**files, _CHECKSUMS: json.dumps(_checksums(files), indent=1).encode()}.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        is_worth_it = self.manifest.get("calibration") and stream.tell() > _LARGEST_PLAIN_BYTES
        return gzip.compress(stream.getbuffer(), 6, mtime=0) if is_worth_it else stream.getvalue()

    def save(self, path: PathLike, force: bool = False) -> None:
        Destinations(force=force).write({path: self.to_bytes()})

    @staticmethod
    def from_bytes(content: bytes) -> Package:
        files = _members(content)
        if MANIFEST not in files:
            raise InputError(f"it has no {MANIFEST}, so it is not a tvm-vx package")
        manifest = json.loads(files[MANIFEST])
        if (version := manifest["format_version"]) not in (1, FORMAT_VERSION):
            raise _OtherVersionError(f"it has format version {version!r}, and this tvm-vx reads up to {FORMAT_VERSION}")
        recorded = json.loads(files.pop(_CHECKSUMS, b"{}"))
        found = _checksums(files)
        if damaged := sorted(name for name in {*recorded, *found} if recorded.get(name) != found.get(name)):
            raise InputError(f"it is damaged: '{damaged[0]}' is missing or does not match its checksum")
        del files[MANIFEST]
        if version == 1:
            manifest = _upgraded(manifest)
        if wrong := [key for key, kind in _REQUIRED.items() if not isinstance(manifest[key], kind)]:
            raise InputError(f"it is damaged: '{wrong[0]}' in its manifest has the wrong type")
        package = Package(manifest, files)
        names = [{port.name for port in ports} for ports in (package.all_outputs, package.all_inputs)]
        if not all(output in names[0] and given in names[1] for output, given in manifest["state"].items()):
            raise InputError("it is damaged: its state names an input or output that it lacks")
        return package

    @staticmethod
    def open(source: PathLike | Package) -> Package:
        if isinstance(source, Package):
            return source
        content = read_bytes(source, "package")
        remedy = "Compile"
        try:
            return Package.from_bytes(content)
        except _OtherVersionError as error:
            cause, remedy = str(error), "Upgrade tvm-vx, or compile"
        except InputError as error:
            cause = str(error)
        except (
            tarfile.TarError,
            ArithmeticError,
            AttributeError,
            EOFError,
            LookupError,
            OSError,
            RecursionError,
            TypeError,
            ValueError,
            zlib.error,
        ) as error:
            cause = f"it is damaged, or is not a package ({first_line(error)})"
        raise InputError(f"Cannot open the package '{source}': {cause}. {remedy} the model again with `vxc compile`.")
