"""A TFLite file's metadata: a FlatBuffer of its own inside the model, and files in a zip archive after it."""

import io
import struct
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers.number_types import Float32Flags
from flatbuffers.table import Table

from tvm_vx.formats import Shape
from tvm_vx.frontend.metadata import Metadata, entries_in, of_entries

_LARGEST_FILE = 1 << 22
_OF_ULTRALYTICS = ("metadata.json", "temp_meta.txt")
# Numbers of fields and of kinds in the metadata's schema, for which LiteRT ships no reader.
_SUBGRAPHS, _INPUTS, _OUTPUTS, _PROCESS_UNITS, _FILES = 3, 2, 3, 4, 6
_UNIT_KIND, _UNIT_OPTIONS, _NORMALIZATION = 0, 1, 1
_FILE_NAME, _FILE_KIND, _LABELS = 0, 2, (2, 3)


def _field(table: Table, number: int) -> int:
    """Its offset, or 0."""
    return int(table.Offset(4 + 2 * number))


def _tables(table: Table, number: int) -> list[Table]:
    count = table.VectorLen(offset) if (offset := _field(table, number)) else 0
    return [Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * at)) for at in range(count)]


def _byte(table: Table, number: int) -> int:
    return int(table.Bytes[table.Pos + offset]) if (offset := _field(table, number)) else 0


def _normalization(tensor: Table) -> dict[str, Any]:
    for unit in _tables(tensor, _PROCESS_UNITS):
        if _byte(unit, _UNIT_KIND) == _NORMALIZATION:
            options = Table(unit.Bytes, unit.Indirect(unit.Pos + _field(unit, _UNIT_OPTIONS)))
            mean, std = (options.GetVectorAsNumpy(Float32Flags, _field(options, at)) for at in (0, 1))
            return {"mean": mean.tolist(), "std": std.tolist()} if std.size and np.all(std) else {}
    return {}


def _packed_files(content: bytes) -> dict[str, bytes]:
    if not zipfile.is_zipfile(stream := io.BytesIO(content)):
        return {}
    with zipfile.ZipFile(stream) as archive:
        return {each.filename: archive.read(each) for each in archive.infolist()[:64] if each.file_size < _LARGEST_FILE}


def _described(buffer: bytes, files: dict[str, bytes], shapes: Sequence[Shape]) -> Metadata:
    root = Table(buffer, flatbuffers.encode.Get(flatbuffers.packer.uoffset, buffer, 0))
    graph = _tables(root, _SUBGRAPHS)[0]
    outputs = _tables(graph, _OUTPUTS)
    listed = [each for tensor in outputs for each in _tables(tensor, _FILES) if _byte(each, _FILE_KIND) in _LABELS]
    labels = [files.get(each.String(each.Pos + _field(each, _FILE_NAME)).decode()) for each in listed]
    names = labels[0].decode("utf-8-sig").splitlines() if labels and labels[0] else []
    pixels = next(filter(None, map(_normalization, _tables(graph, _INPUTS))), {})
    axes = sum(extent > 1 for extent in shapes[0]) if names and len(shapes) == 1 else 0
    return Metadata({1: "classify", 3: "mask"}.get(axes), names, preprocessing=pixels)


def metadata_of(model: Any, content: bytes, shapes: Sequence[Shape]) -> Metadata:
    """`shapes` are its outputs'. No runtime needs metadata, so any that is damaged is taken as absent."""
    try:
        files = _packed_files(content)
        for name in files.keys() & _OF_ULTRALYTICS:
            if (found := of_entries(entries_in(files[name]))).is_ultralytics:
                return found
        for entry in map(model.Metadata, range(model.MetadataLength())):
            if entry.Name() == b"TFLITE_METADATA":
                return _described(bytes(model.Buffers(entry.Buffer()).DataAsNumpy()), files, shapes)
    except (EOFError, LookupError, RuntimeError, TypeError, ValueError, struct.error, zipfile.BadZipFile, zlib.error):
        pass
    return Metadata()
