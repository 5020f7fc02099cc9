"""Matching a list of names to a decoder's classes."""

from collections.abc import Sequence

from tvm_vx.errors import InputError
from tvm_vx.package.decoders.boxes import Boxes
from tvm_vx.package.decoders.classes import ClassMap, Text
from tvm_vx.package.decoders.landmarks import Landmarks
from tvm_vx.package.decoders.task import Decoder


def class_count(decoder: Decoder) -> int | None:
    """None where the outputs hold class numbers, and so do not show how many there are."""
    if isinstance(decoder, Landmarks):
        return 1
    if isinstance(decoder, Boxes):
        return None if decoder.classes else decoder.first_class + decoder.levels[0].scores.columns
    return None if isinstance(decoder, ClassMap) and decoder.holds_classes else max(decoder.scores.values.columns, 2)


def names_for(decoder: Decoder, names: Sequence[str]) -> list[str]:
    """Lists often leave out the background, and alphabets the blank and the space."""
    names, count = list(names), class_count(decoder)
    if not names or count in (None, len(names)):
        return names
    assert count is not None
    if isinstance(decoder, Text):
        names += [" "] * (len(names) == count - 2)
        names.insert(decoder.blank, "")
    elif not isinstance(decoder, Boxes) or decoder.first_class:
        names.insert(0, "background")
    if len(names) != count:
        given = len(names) - (not isinstance(decoder, Boxes) or decoder.first_class)
        raise InputError(f"--names has {given:,} name(s), and the model has {count:,} classes. Give one to a line.")
    return names
