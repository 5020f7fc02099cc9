"""Dataclasses to and from JSON, by their annotations. A board has only NumPy, so no library can do this for it."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Union, get_args, get_origin, get_type_hints

_hints = functools.cache(get_type_hints)


def as_json(value: Any) -> Any:
    """A class may say otherwise with `to_json`."""
    if hasattr(value, "to_json"):
        return value.to_json()
    if dataclasses.is_dataclass(value):
        return {each.name: as_json(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    return [as_json(item) for item in value] if isinstance(value, (list, tuple)) else value


def _expect(value: Any, kinds: Any, where: str) -> None:
    if not isinstance(value, kinds):
        raise TypeError(f"'{where}' has the wrong type")


def from_json(kind: Any, value: Any, where: str = "") -> Any:
    """`value` as a `kind`, or a TypeError that says where it is none. A class may say otherwise with `from_json`."""
    container, parameters = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if container is Union:
        return None if value is None else from_json(parameters[0], value, where)
    if container in (list, tuple):
        _expect(value, list, where)
        return container(from_json(parameters[0], item, where) for item in value)
    if container is dict:
        _expect(value, dict, where)
        return {key: from_json(parameters[1], item, where) for key, item in value.items()}
    if kind in (bool, float, int, str):
        _expect(value, (int, float) if kind is float else kind, where)
        return value
    _expect(value, dict, where)
    if hasattr(kind, "from_json"):
        return kind.from_json(value)
    given = {name: hint for name, hint in _hints(kind).items() if name in value}
    return kind(**{name: from_json(hint, value[name], f"{where}.{name}".lstrip(".")) for name, hint in given.items()})
