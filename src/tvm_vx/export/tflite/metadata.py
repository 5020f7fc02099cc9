"""TFLite's own metadata, which tells other programs how pixels are scaled and what the classes are called.

It is a FlatBuffer inside the model, and a zip archive of label files after it. LiteRT ships no writer for it.
"""

import io
import zipfile
from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np

from tvm_vx.frontend.tflite import metadata_schema as fields
from tvm_vx.package.archive import Package
from tvm_vx.package.decoders.boxes import Boxes
from tvm_vx.package.decoders.landmarks import Landmarks
from tvm_vx.package.decoders.task import Decoder
from tvm_vx.package.ports import Port

_LABELS = "labels.txt"
_Table = dict[int, Any]
"""By field number. An int is an enum, and a list holds tables."""


def _packed(builder: flatbuffers.Builder, value: Any) -> int:
    if isinstance(value, str):
        return int(builder.CreateString(value.encode(errors="replace")))
    if isinstance(value, np.ndarray):
        return int(builder.CreateNumpyVector(value))
    if isinstance(value, list):
        tables = [_packed(builder, each) for each in value]
        builder.StartVector(4, len(tables), 4)
        for each in reversed(tables):
            builder.PrependUOffsetTRelative(each)
        return int(builder.EndVector())
    inner = {number: _packed(builder, each) for number, each in value.items() if not isinstance(each, int)}
    builder.StartObject(max(value, default=0) + 1)
    for number, each in value.items():
        if number in inner:
            builder.PrependUOffsetTRelativeSlot(number, inner[number], 0)
        else:
            builder.PrependUint8Slot(number, each, 0)
    return int(builder.EndObject())


def _content(kind: int, properties: _Table) -> _Table:
    return {fields.CONTENT_KIND: kind, fields.CONTENT_PROPERTIES: properties}


def _input(package: Package, port: Port) -> _Table:
    photos = package.manifest.preprocessing
    if not photos or photos.camera or photos.port.name != port.name:
        return {fields.NAME: port.name, fields.CONTENT: _content(fields.FEATURES, {})}
    # The schema has no way to say that blue comes first.
    colours = fields.COLOUR_SPACES.get(photos.channel_order, 0)
    table: _Table = {fields.NAME: port.name, fields.CONTENT: _content(fields.IMAGE, {fields.COLOUR_SPACE: colours})}
    table[fields.DESCRIPTION] = f"{photos.channel_order.upper()} pixels, {photos.layout}, fitted by {photos.fit}"
    if photos.std is not None:
        # TFLite's task library wants as many of each.
        both = np.broadcast_arrays(photos.mean or 0, photos.std)
        scaling = {at: np.array(each, np.float32, ndmin=1) for at, each in enumerate(both)}
        table[fields.PROCESS_UNITS] = [{fields.UNIT_KIND: fields.NORMALIZATION, fields.UNIT_OPTIONS: scaling}]
    return table


def _labelled_output(decoder: Decoder) -> int:
    if isinstance(decoder, Boxes):
        return (decoder.classes or decoder.levels[0].scores).output
    return (decoder.values if isinstance(decoder, Landmarks) else decoder.scores.values).output


def _outputs(package: Package, names: Sequence[str]) -> list[_Table]:
    tables = [{fields.NAME: port.name, fields.CONTENT: _content(fields.FEATURES, {})} for port in package.outputs]
    if names and (task := package.manifest.task):
        # A list of objects holds the numbers of their classes. Anything else has a score for each class.
        is_listed = isinstance(task.decoder, Boxes) and task.decoder.classes is not None
        labels = {fields.NAME: _LABELS, fields.FILE_KIND: fields.VALUE_LABELS if is_listed else fields.AXIS_LABELS}
        tables[_labelled_output(task.decoder)] |= {fields.FILES: [labels]}
    return tables


def _names(package: Package) -> Sequence[str]:
    return package.manifest.task.names if package.manifest.task else ()


def description_of(package: Package) -> bytes:
    graph = {
        fields.INPUTS: [_input(package, port) for port in package.all_inputs],
        fields.OUTPUTS: _outputs(package, _names(package)),
    }
    model = {fields.NAME: package.manifest.model.name, fields.SUBGRAPHS: [graph], fields.LEAST_PARSER: "1.0.0"}
    builder = flatbuffers.Builder()
    builder.Finish(_packed(builder, model), file_identifier=fields.IDENTIFIER)
    return bytes(builder.Output())


def with_labels(content: bytes, package: Package) -> bytes:
    if not (names := _names(package)):
        return content
    with zipfile.ZipFile(stream := io.BytesIO(content), "a") as archive:
        archive.writestr(zipfile.ZipInfo(_LABELS), "".join(f"{' '.join(name.splitlines())}\n" for name in names))
    return stream.getvalue()
