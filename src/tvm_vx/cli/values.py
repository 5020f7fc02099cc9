"""Parsing the values of flags. A malformed entry is an error, never skipped."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.runtime.inputs.samples import read_arrays

# x:[1,3] or x[1,3], and x:1,3 or x:1x3. A name may hold colons.
_SHAPE_ENTRIES = (
    re.compile(r"\s*([^\s\[\]](?:[^\[\]]*?[^\s\[\]])??)\s*:?\s*\[([^\[\]]*)\]\s*[,;]?\s*"),
    re.compile(r"\s*([^\s\[\],;]+):\s*(-?\d+(?:\s*[,x]\s*-?\d+)*)(?:\s*[,;]\s*|\s+|$)"),
)
_SIZE = re.compile(r"[0-9]{1,12}")


def input_shapes(text: str) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    position = 0
    while position < len(text) or not shapes:
        match = min(
            filter(None, (each.match(text, position) for each in _SHAPE_ENTRIES)), key=re.Match.end, default=None
        )
        sizes = [size.strip() for size in re.split("[,x]", match[2])] if match and match[2].strip() else []
        if not match or not all(_SIZE.fullmatch(size) and int(size) for size in sizes):
            wrong = (match[0] if match else text[position:]).strip()
            raise InputError(
                f"--input-shapes: '{wrong}' is malformed. Write positive sizes, as in \"x:[1,3,224,224] h:[2,1,128]\"."
            )
        if match[1] in shapes:
            raise InputError(f"--input-shapes names '{match[1]}' twice. Give each input once.")
        shapes[match[1]], position = [int(size) for size in sizes], match.end()
    return shapes


def pairs(flag: str, form: str, entries: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for entry in entries:
        key, _, value = entry.partition("=")
        if not key or not value:
            raise InputError(f"{flag} '{entry}' is malformed. Write it as {form}.")
        if found.setdefault(key, value) != value:
            raise InputError(f"{flag} names '{key}' twice. Give it once.")
    return found


def frozen_values(entries: Sequence[str]) -> dict[str, Any]:
    values = {}
    for name, text in pairs("--freeze", "NAME=VALUE", entries).items():
        if text.lower().endswith(".npy"):
            (values[name],) = read_arrays(text).values()
            continue
        try:
            values[name] = np.array(
                json.loads(
                    text.lower()
                    if text.lower() in ("true", "false")
                    else f"[{text}]"
                    if "," in text and "[" not in text
                    else text
                )
            )
        except (RecursionError, ValueError):
            raise InputError(
                f"--freeze {name}: '{text}' is not a number, a list such as [1,2], or an .npy file."
            ) from None
    return values


def listed(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def numbers(text: str) -> list[float]:
    try:
        return [float(each) for each in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number, or numbers such as 123.7,116.3,103.5") from None


def numbers_or_file(text: str) -> list[float] | str:
    return text if text.lower().endswith(".npy") else numbers(text)


def frame_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*([0-9]{1,9})\s*[xX*,\u00d7]\s*([0-9]{1,9})\s*", text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a width and a height, such as 1280x720")
    return int(match[1]), int(match[2])


def stft(text: str) -> list[Any]:
    if not (match := re.fullmatch(r"\s*([0-9]{1,9})\s*,\s*([0-9]{1,9})\s*(?:,\s*(\S+)\s*)?", text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a size, a hop and perhaps a window, such as 512,256,hann")
    return [int(match[1]), int(match[2]), *([match[3].lower()] if match[3] else [])]
