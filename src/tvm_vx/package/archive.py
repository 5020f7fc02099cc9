"""The package: a tar file with a manifest, compiled CPU code, and each NPU region as source and weights."""

from __future__ import annotations

import gzip
import hashlib
import io
import json
import lzma
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tvm_vx import limits
from tvm_vx.destinations import Destinations
from tvm_vx.errors import InputError, choices_hint, first_line
from tvm_vx.files import PathLike, read_bytes
from tvm_vx.formats import Array
from tvm_vx.package import tflite_files
from tvm_vx.package.manifest import FORMAT_VERSION, MAIN, Manifest
from tvm_vx.package.ports import Port
from tvm_vx.package.preprocessing import Preprocessing
from tvm_vx.package.typed_json import as_json, from_json
from tvm_vx.package.upgrade import upgraded

MANIFEST = "manifest.json"
SELF_TEST = "self_test.json"
PLAN_FILE = "quantization.toml"
TWIN_GRAPH = "cpu/twin.json.gz"
RANGE_GRAPH = "cpu/ranges.json.gz"
_CHECKSUMS = "checksums.json"
_LARGEST_PLAIN_BYTES, _SEARCH_DEPTH = 4 << 20, 16
_MEMBER_NAME = re.compile(r"(?:\w[\w.+-]*/)*\w[\w.+-]*", re.ASCII)


class _OtherVersionError(InputError):
    """The package may be sound, and a newer tvm-vx may read it."""


def _check_version(manifest: Mapping[str, object]) -> None:
    if (version := manifest["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise _OtherVersionError(f"it has format version {version!r}, and this tvm-vx reads up to {FORMAT_VERSION}")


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


@dataclass(frozen=True)
class Package:
    manifest: Manifest
    files: Mapping[str, bytes]
    other_shapes: Sequence[Package] = ()
    """The same model for further input shapes."""

    @property
    def entry_points(self) -> dict[str, Package]:
        """A package for each shape alone."""
        others = {f"shape{number}": each for number, each in enumerate(self.other_shapes, 2)}
        return {MAIN: replace(self, other_shapes=()) if others else self, **others}

    def at(self, entry_point: str | None) -> Package:
        """Only this entry point, or with None all of them."""
        known = self.entry_points
        if entry_point not in (None, *known):
            raise InputError(f"The package has no entry point '{entry_point}'. {choices_hint(str(entry_point), known)}")
        return self if entry_point is None else known[entry_point]

    @property
    def all_inputs(self) -> list[Port]:
        """As the compiled code takes them."""
        return self.manifest.inputs

    @property
    def all_outputs(self) -> list[Port]:
        return self.manifest.outputs

    @property
    def frozen_inputs(self) -> dict[str, Array]:
        return {name: each.array for name, each in self.manifest.frozen.items()}

    @property
    def inputs(self) -> list[Port]:
        """The source model's inputs, in its order."""
        ports = [port for port in self.all_inputs if not port.internal]
        return photos.with_frames(ports) if (photos := self.manifest.preprocessing) else ports

    def fitted(self, sample: dict[str, Array]) -> dict[str, Array]:
        return photos.fitted(sample) if (photos := self.manifest.preprocessing) else sample

    @property
    def outputs(self) -> list[Port]:
        return [port for port in self.all_outputs if not port.internal]

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """What `compile` was told about photos, or else the defaults for the image input."""
        free = [port for port in self.inputs if port.name not in self.manifest.feeds]
        return self.manifest.preprocessing or Preprocessing.of(free)

    @property
    def optional_inputs(self) -> list[str]:
        """State and noise, which a sample may leave out."""
        return [*self.manifest.state.values(), *(port.name for port in self.all_inputs if port.noise)]

    @property
    def takes_pictures(self) -> bool:
        return bool(self.manifest.preprocessing or self.manifest.task)

    @cached_property
    def input_limits(self) -> dict[str, tuple[float, float]]:
        """For each input that is checked as it is run, the range that the compiled code holds."""
        stated = self.manifest.input_limits
        return {name: (float(low), float(high)) for name, (low, high) in stated.items()}

    @property
    def target(self) -> str:
        return self.manifest.target

    def folder(self, name: str) -> dict[str, bytes]:
        """The files directly in one of the package's folders, by their own names."""
        inside = {
            path.removeprefix(f"{name}/"): content
            for path, content in self.files.items()
            if path.startswith(f"{name}/")
        }
        return {path: content for path, content in inside.items() if "/" not in path}

    def to_bytes(self) -> bytes:
        if self.manifest.delegate:
            return self.files[tflite_files.MODEL]
        files, stream = dict[str, bytes](), io.BytesIO()
        for entry, each in self.entry_points.items():
            manifest = json.dumps(as_json(replace(each.manifest, format_version=FORMAT_VERSION)), indent=1).encode()
            folder = "" if entry == MAIN else f"{entry}/"
            files |= {folder + name: content for name, content in {MANIFEST: manifest, **each.files}.items()}
        with tarfile.open(fileobj=stream, mode="w") as archive:
            for name, content in {**files, _CHECKSUMS: json.dumps(_checksums(files), indent=1).encode()}.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        if self.other_shapes:
            # Its window reaches back over one whole shape, so the weights of the next are references to those.
            window = max(sum(map(len, each.files.values())) for each in self.entry_points.values()) * 3 // 2
            settings = {
                "id": lzma.FILTER_LZMA2,
                "preset": 1,
                "depth": _SEARCH_DEPTH,
                "dict_size": min(window + 4096, 3 << 29),
            }
            return lzma.compress(stream.getbuffer(), filters=[settings])
        is_worth_it = self.manifest.calibration and stream.tell() > _LARGEST_PLAIN_BYTES
        return gzip.compress(stream.getbuffer(), 6, mtime=0) if is_worth_it else stream.getvalue()

    def save(self, path: PathLike, force: bool = False) -> None:
        Destinations(force=force).write(self.files_at(Path(path)))

    def files_at(self, path: Path) -> dict[PathLike, bytes]:
        """A TFLite file may have NBGs beside it."""
        members = [name for name in tflite_files.BESIDE if self.manifest.delegate and name in self.files]
        return {path: self.to_bytes(), **{tflite_files.beside(path, name): self.files[name] for name in members}}

    @staticmethod
    def _from_tflite(content: bytes) -> Package:
        entry = tflite_files.entry_in(content)
        if "manifest" not in entry:
            raise InputError("it wraps an NBG, as tvm-vx did in version 0.1.0, and only `vxc selftest` takes that")
        _check_version(entry["manifest"])
        files = {tflite_files.MODEL: content, SELF_TEST: json.dumps(entry["test"]).encode()}
        return Package(from_json(Manifest, upgraded(entry["manifest"])), files)

    @staticmethod
    def from_bytes(content: bytes) -> Package:
        if tflite_files.is_tflite(content):
            return Package._from_tflite(content)
        files = _members(content)
        if MANIFEST not in files:
            raise InputError(f"it has no {MANIFEST}, so it is not a tvm-vx package")
        _check_version(json.loads(files[MANIFEST]))
        recorded = json.loads(files.pop(_CHECKSUMS, b"{}"))
        found = _checksums(files)
        if damaged := sorted(name for name in {*recorded, *found} if recorded.get(name) != found.get(name)):
            raise InputError(f"it is damaged: '{damaged[0]}' is missing or does not match its checksum")
        shapes = defaultdict[int, dict[str, bytes]](dict)
        for name, member in files.items():
            further = re.fullmatch(r"shape(\d{1,4})/(.+)", name)
            shapes[int(further[1]) if further else 1][further[2] if further else name] = member
        first, *others = (Package._of_one_shape(shapes[number]) for number in sorted(shapes))
        return replace(first, other_shapes=tuple(others))

    @staticmethod
    def _of_one_shape(files: dict[str, bytes]) -> Package:
        manifest: Manifest = from_json(Manifest, upgraded(json.loads(files.pop(MANIFEST))))
        outputs, inputs = ({port.name for port in ports} for ports in (manifest.outputs, manifest.inputs))
        if not (outputs.issuperset(manifest.state) and inputs.issuperset(manifest.state.values())):
            raise InputError("it is damaged: its state names an input or output that it lacks")
        return Package(manifest, files)

    @staticmethod
    def open(source: PathLike | Package) -> Package:
        if isinstance(source, Package):
            return source
        content = read_bytes(source, "package")
        remedy = "Compile"
        try:
            package = Package.from_bytes(content)
            return replace(
                package, files={**package.files, **tflite_files.members_beside(Path(source), package.manifest)}
            )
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
            lzma.LZMAError,
            zlib.error,
        ) as error:
            cause = f"it is damaged, or is not a package ({first_line(error)})"
        raise InputError(f"Cannot open the package '{source}': {cause}. {remedy} the model again with `vxc compile`.")
