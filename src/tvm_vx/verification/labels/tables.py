"""One label for each sample: a class, or a line of text."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.formats import Array
from tvm_vx.package.decoders.results import Object
from tvm_vx.runtime.inputs.lists import Row, rows_of
from tvm_vx.runtime.inputs.samples import visible_files
from tvm_vx.verification.labels.scores import LabelledScore, Labels, for_every_photo, plain

log = logging.getLogger(__name__)

_HEADINGS = ("label", "labels", "class", "class id", "class name", "category", "target", "text", "y")
# ImageNet's lists have this before each name, and its folders are called so.
_SYNSET = re.compile(r"n[0-9]{8}\b")
_NUMBER = re.compile(r"[0-9]{1,9}(?:[.,]0*)?")


def _label_column(rows: Sequence[Row]) -> tuple[int, int] | None:
    """The header's row, and the column that it calls the labels."""
    for at, row in enumerate(rows[:5]):
        if row.photo is None and (found := [k for k, cell in enumerate(row.cells) if plain(cell) in _HEADINGS]):
            return at, found[0]
    return None


def _label(row: Row, column: int | None, photo: int | None, path: Path) -> str:
    others = [cell for at, cell in enumerate(row.cells) if at != photo and cell]
    if column is not None and column != photo and column < len(row.cells):
        return row.cells[column]
    if len(others) > 1:
        raise InputError(f"Line {row.number} of '{path}' has several columns. Head the one with the labels 'label'.")
    return "".join(others)


def listed_labels(path: Path, photos: Sequence[Path], count: int) -> list[str]:
    """By the photos' names where the rows have those, and otherwise in the samples' order."""
    rows, stems = rows_of(path, "file of labels"), {photo.stem for photo in photos if not photo.stem.isdigit()}
    header, column = _label_column(rows) or (-1, None)
    rows = rows[header + 1 :]
    named = [(row, 0 if row.photo is None and row.cells[0] in stems else row.photo) for row in rows]
    if photos and any(at is not None for _, at in named):
        entries = [(row.cells[at], _label(row, column, at, path)) for row, at in named if at is not None]
        return for_every_photo(photos, entries, path)
    if len(rows) == count + 1 and header < 0 and not _NUMBER.fullmatch(rows[0].cells[-1]):
        rows = rows[1:] if all(_NUMBER.fullmatch(row.cells[-1]) for row in rows[1:]) else rows
    if len(rows) != count:
        raise InputError(
            f"'{path}' has {len(rows)} labels for {count} samples. Give one to a line, or each after its photo's name."
        )
    return [_label(row, column, row.photo, path) for row in rows]


def folder_labels(folder: Path, photos: Sequence[Path]) -> tuple[list[str], list[str]]:
    """The folder in which each photo lies, and all those folders."""
    inside = [path.relative_to(folder) for path in visible_files(folder)]
    entries = [(path, path.parts[0]) for path in inside if len(path.parts) > 1]
    if not entries:
        raise InputError(f"'{folder}' has no folder for each class. Put each photo in the folder of its class.")
    return for_every_photo(photos, entries, folder), sorted({label for _, label in entries})


def class_numbers(labels: Sequence[str], names: Sequence[str], where: Path, in_order: Sequence[str] = ()) -> Array:
    """`in_order` serves where the labels are neither names nor numbers. A name may list several, with commas."""
    known = {match[0]: at for at, name in enumerate(names) if (match := _SYNSET.match(name))}
    known |= {plain(part): at for at, name in enumerate(names) for part in _SYNSET.sub("", name).split(",")}
    known |= {plain(name): at for at, name in enumerate(names)}
    if all(plain(label) in known for label in labels):
        return np.array([known[plain(label)] for label in labels])
    if all(map(_NUMBER.fullmatch, labels)):
        return np.array([int(re.split("[.,]", label)[0]) for label in labels])
    if in_order and not any(plain(label) in known for label in labels):
        log.info("The folders of '%s' are taken as the classes in the order of their names.", where)
        return np.array([in_order.index(label) for label in labels])
    unknown = next((x for x in labels if plain(x) not in known and not _NUMBER.fullmatch(x)), labels[0])
    raise InputError(
        f"'{where}' has the label '{unknown}', which is no class of the package. Give class numbers throughout, or "
        "compile with --names."
    )


class TextLabels(Labels):
    def __init__(self, texts: Sequence[str]) -> None:
        self._texts, self._errors = texts, np.zeros(2)

    def add(self, at: int, size: tuple[int, int], sides: Sequence[Sequence[Object]]) -> None:
        from rapidfuzz.distance import Levenshtein

        self._errors += [
            Levenshtein.distance(self._texts[at], "".join(x.label for x in side).strip()) for side in sides
        ]

    def scores(self) -> list[LabelledScore]:
        return [LabelledScore("character error rate", *(self._errors / max(sum(map(len, self._texts)), 1)).tolist())]
