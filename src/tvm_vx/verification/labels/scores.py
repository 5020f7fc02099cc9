"""What every kind of labels gives, and finding each photo's entry among them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeVar

from tvm_vx.errors import InputError
from tvm_vx.files import PathLike
from tvm_vx.package.decoders.results import Object, Thresholds

Entry = TypeVar("Entry")


@dataclass(frozen=True)
class LabelledScore:
    metric: str
    source: float
    package: float


class Labels:
    thresholds = Thresholds(0.0)

    def add(self, at: int, size: tuple[int, int], sides: Sequence[Sequence[Object]]) -> None:
        """A photo's number and size, and what the source and the package find in it."""
        raise NotImplementedError

    def scores(self) -> list[LabelledScore]:
        """The first one leads."""
        raise NotImplementedError


def _parts(path: PathLike) -> list[str]:
    """From its stem up."""
    whole = PurePosixPath(str(path).replace("\\", "/").lower())
    return [whole.stem, *reversed(whole.parts[:-1])]


def by_photo(photos: Sequence[Path], entries: Iterable[tuple[PathLike, Entry]], where: PathLike) -> list[Entry | None]:
    """Each photo's entry has its name, and of several, the one that shares the most folders with it."""
    named, found = defaultdict(list), list[Entry | None]()
    for path, entry in entries:
        named[_parts(path)[0]].append((_parts(path), entry))
    for photo in photos:
        own = _parts(photo.absolute())
        ranked = [([*map(str.__eq__, own, parts), False].index(False), entry) for parts, entry in named[own[0]]]
        best = [entry for shared, entry in ranked if shared == max(each for each, _ in ranked)]
        if any(entry != best[0] for entry in best):
            raise InputError(f"'{where}' has several labels for the photo '{photo}'. Keep one.")
        found.append(best[0] if best else None)
    return found


def for_every_photo(photos: Sequence[Path], entries: Iterable[tuple[PathLike, Entry]], where: PathLike) -> list[Entry]:
    found = by_photo(photos, entries, where)
    if missing := [photo for photo, entry in zip(photos, found) if entry is None]:
        raise InputError(
            f"'{where}' has no label for {len(missing)} of the {len(photos)} photos, such as '{missing[0]}'. "
            "Add them, or leave those photos out."
        )
    return [entry for entry in found if entry is not None]


def plain(name: str) -> str:
    return " ".join(name.lower().replace("_", " ").split())
