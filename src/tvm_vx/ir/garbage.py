"""When memory is freed: Python's garbage collector should not walk a large graph again and again."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

from tvm_vx.ir.graph import Graph

# New objects between collections, then collections between those of each older generation.
_THRESHOLDS = (50_000, 20, 20)
_MANY_VALUES = 10_000_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Nodes form no cycles, so they are freed without it."""
    before = gc.get_threshold()
    gc.set_threshold(*_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def give_back_memory(graph: Graph) -> None:
    """glibc keeps what was freed between blocks that are still in use, and later large blocks would come on top."""
    if sum(node.size for node in graph.nodes) > _MANY_VALUES:
        gc.collect()
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
