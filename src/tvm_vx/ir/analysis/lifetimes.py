"""Giving tensors places in one block of memory, which those that are never needed at once can share."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

ALIGNMENT = 64
Key = TypeVar("Key", bound=Hashable)


class Life(NamedTuple):
    first: int
    last: int
    """The steps that write and that last read it."""
    size: int


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _in_first_gaps(lives: Mapping[Key, Life]) -> tuple[dict[Key, int], int]:
    offsets: dict[Key, int] = {}
    taken: list[tuple[int, int, int]] = []
    total = 0
    for key, life in sorted(lives.items(), key=lambda each: each[1].first):
        taken, start, size = [each for each in taken if each[2] >= life.first], 0, aligned(life.size)
        at = len(taken)
        for position, (begin, end, _) in enumerate(taken):
            if begin - start >= size:
                at = position
                break
            start = end
        taken.insert(at, (start, start + size, life.last))
        offsets[key], total = start, max(total, start + size)
    return offsets, total


def places(lives: Mapping[Key, Life]) -> tuple[dict[Key, int], int]:
    """Each one's offset in bytes, and the size of the block. Small ones stay out of large ones' gaps if that saves."""
    limit = max((life.size for life in lives.values()), default=0) / 4
    large, start = _in_first_gaps({key: life for key, life in lives.items() if life.size > limit})
    small, size = _in_first_gaps({key: life for key, life in lives.items() if life.size <= limit})
    apart = large | {key: start + offset for key, offset in small.items()}, start + size
    return min(_in_first_gaps(lives), apart, key=lambda each: each[1])
