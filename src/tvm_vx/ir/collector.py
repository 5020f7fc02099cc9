"""Keeping Python's garbage collector from walking a large graph again and again."""

import contextlib
import gc
from collections.abc import Iterator

# New objects between collections, then collections between those of each older generation.
_THRESHOLDS = (50_000, 20, 20)


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Nodes form no cycles, so they are freed without it."""
    before = gc.get_threshold()
    gc.set_threshold(*_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*before)
