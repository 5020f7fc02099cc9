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
from tvm_vx.frontend.tflite import metadata_schema as fields

_LARGEST_FILE = 1 << 22
_OF_ULTRALYTICS = ("metadata.json", "temp_meta.txt")


def _field(table: Table, number: int) -> int:
    """Its offset, or 0."""
    return int(table.Offset(4 + 2 * number))


def _tables(table: Table, number: int) -> list[Table]:
    count = table.VectorLen(offset) if (offset := _field(table, number)) else 0
    return [Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * at)) for at in range(count)]


def _byte(table: Table, number: int) -> int:
    return int(table.Bytes[table.Pos + offset]) if (offset := _field(table, number)) else 0


def _normalization(tensor: Table) -> dict[str, Any]:
    for unit in _tables(tensor, fields.PROCESS_UNITS):
        if _byte(unit, fields.UNIT_KIND) == fields.NORMALIZATION:
            options = Table(unit.Bytes, unit.Indirect(unit.Pos + _field(unit, fields.UNIT_OPTIONS)))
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
    graph = _tables(root, fields.SUBGRAPHS)[0]
    outputs = _tables(graph, fields.OUTPUTS)
    listed = [
        each
        for tensor in outputs
        for each in _tables(tensor, fields.FILES)
        if _byte(each, fields.FILE_KIND) in fields.LABELS
    ]
    labels = [files.get(each.String(each.Pos + _field(each, fields.NAME)).decode()) for each in listed]
    names = labels[0].decode("utf-8-sig").splitlines() if labels and labels[0] else []
    pixels = next(filter(None, map(_normalization, _tables(graph, fields.INPUTS))), {})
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
            if entry.Name() == fields.ENTRY.encode():
                return _described(bytes(model.Buffers(entry.Buffer()).DataAsNumpy()), files, shapes)
    except (EOFError, LookupError, RuntimeError, TypeError, ValueError, struct.error, zipfile.BadZipFile, zlib.error):
        pass
    return Metadata()
