"""What a model's file says of its task, its classes and its pixels."""

import ast
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

_LONGEST_ENTRY = 1 << 22


@dataclass(frozen=True)
class Metadata:
    task: str | None = None
    """It may be one that we cannot decode."""
    names: Sequence[str] = ()
    size: tuple[int, int] | None = None
    """The width and height that it was exported for."""
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    """As `Options` has them."""
    point_depth: int = 3
    anchors: Sequence[float] = ()
    is_ultralytics: bool = False


def _entry(entries: Mapping[str, Any], key: str, kind: Any) -> Any:
    """ONNX has each as the text of a Python value. One that is damaged is as good as absent."""
    value = entries.get(key)
    try:
        is_text = isinstance(value, str) and len(value) < _LONGEST_ENTRY
        return msgspec.convert(ast.literal_eval(value) if is_text else value, kind, strict=False)  # type: ignore[arg-type]
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError, msgspec.ValidationError):
        return None


def _names(entries: Mapping[str, Any]) -> list[str]:
    names = _entry(entries, "names", dict[int, str | int] | list[str | int]) or []
    return [str(names.get(at, at) if isinstance(names, dict) else names[at]) for at in range(len(names))]


def entries_in(text: bytes) -> Mapping[str, Any]:
    """Of the file that Ultralytics packs into a TFLite model: JSON, or in earlier releases a Python dictionary."""
    try:
        entries = json.loads(text)
    except (RecursionError, ValueError):
        entries = _entry({"": text.decode(errors="replace")}, "", dict[str, Any])
    return entries if isinstance(entries, dict) else {}


def of_entries(entries: Mapping[str, Any]) -> Metadata:
    """Ultralytics' keys, YOLOv5's, or RapidOCR's."""
    if isinstance(characters := entries.get("character"), str):
        return Metadata("text", characters.removesuffix("\n").split("\n"))
    is_ultralytics = entries.get("author") == "Ultralytics"
    if not (is_ultralytics or entries.keys() >= {"stride", "names"}):
        return Metadata()
    task = str(entries["task"]) if is_ultralytics and "task" in entries else None
    is_a_transformer = "rtdetr" in f"{entries.get('description')} {entries.get('head')}".lower().replace("-", "")
    fit = {"fit": "crop" if task == "classify" else "stretch" if is_a_transformer else "letterbox"}
    size, points = (_entry(entries, key, tuple[int, int]) for key in ("imgsz", "kpt_shape"))
    return Metadata(
        task=task,
        names=_names(entries),
        size=size and size[::-1],
        # YOLOv5's file does not say whether it is a classifier, which takes other pixels.
        preprocessing={"std": 255, **fit} if is_ultralytics else {},
        point_depth=2 if points and points[1] == 2 else 3,
        is_ultralytics=is_ultralytics,
    )
