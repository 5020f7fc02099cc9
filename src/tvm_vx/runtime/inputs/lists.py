"""Text files with a line for each photo: its path, and perhaps a label."""

from __future__ import annotations

import csv
import re
from pathlib import Path
from typing import NamedTuple

from tvm_vx.errors import InputError
from tvm_vx.files import read_text

PHOTO_SUFFIXES = tuple(f".{each}" for each in "avif bmp gif jfif jpe jpeg jpg pgm png ppm tif tiff webp".split())  # noqa: SIM905
LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv")
_PHOTO = rf"\.(?:{'|'.join(each[1:] for each in PHOTO_SUFFIXES)})"
_AFTER_A_PHOTO = re.compile(rf'{_PHOTO}"? *?([\t;,]| (?=[^ \t;,]))', re.IGNORECASE)
_PATH_AND_WORDS = re.compile(rf'"?(.*?{_PHOTO})"? +(.*)', re.IGNORECASE)


class Row(NamedTuple):
    number: int
    line: str
    cells: list[str]

    @property
    def photo(self) -> int | None:
        """The cell that holds a photo's path."""
        return next((at for at, cell in enumerate(self.cells) if cell.lower().endswith(PHOTO_SUFFIXES)), None)


def _delimiter(lines: list[str]) -> str:
    """What follows the photos' paths, or else what nearly every line has."""
    for match in filter(None, map(_AFTER_A_PHOTO.search, lines)):
        return match[1]
    return next((each for each in "\t;," if sum(each in line for line in lines) > len(lines) / 2), " ")


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return list(match.groups()) if (match := _PATH_AND_WORDS.fullmatch(line.strip())) else [line.strip().strip('"')]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def rows_of(path: Path, what: str) -> list[Row]:
    """Without empty rows and comments."""
    if "\0" in (text := read_text(path, what)):
        raise InputError(f"The {what} '{path}' is not UTF-8 text. Save it as UTF-8.")
    lines = {number: line for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()[:1] not in "#"}
    delimiter = _delimiter([line.strip() for line in lines.values()])
    try:
        rows = [Row(number, line.strip(), _cells(line, delimiter)) for number, line in lines.items()]
    except csv.Error as error:
        raise InputError(f"The {what} '{path}' cannot be split into columns: {error}. Check the file.") from error
    return [row for row in rows if any(row.cells)]
