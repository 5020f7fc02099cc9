"""What stays in a graph's buffers from one run to the next: its state, and the inputs that were set once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package.manifest import Region
from tvm_vx.runtime.driver.process import Driver, GraphHandle


class SetOnce(np.ndarray):
    """An input that no one writes to, so a graph that has had it need not get it again."""


@dataclass(eq=False)
class InItsSlot:
    """Stands for a result that was left in the driver. NumPy fetches it, if it is asked to."""

    read: Callable[[int], Array]
    graph: GraphHandle
    slot: int

    def __array__(self, *_: Any, **__: Any) -> Array:
        return self.read(self.slot)


class Slots:
    def __init__(self, driver: Driver, graph: GraphHandle, region: Region, unread: Collection[int]) -> None:
        """`unread` are the slots of the outputs that only this graph's next run needs."""
        self._driver, self._graph, self._unread = driver, graph, unread
        self._kinds = [(each.shape, each.dtype) for each in (*region.inputs, *region.outputs)]
        self._set: Sequence[Any] = [None] * len(region.inputs)

    def _read(self, slot: int) -> Array:
        return self._driver.read(self._graph, slot, self._kinds[slot])

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        own = {slot: x for slot, x in enumerate(inputs) if isinstance(x, InItsSlot) and x.graph is self._graph}
        swapped = [(slot, x.slot) for slot, x in own.items() if x.slot != slot]
        sent = [None if slot in own or x is self._set[slot] else np.asarray(x) for slot, x in enumerate(inputs)]
        made = self._driver.run_in_slots(self._graph, sent, self._kinds[len(inputs) :], swapped, self._unread)
        for slot, each in own.items():
            each.slot = slot
        self._set = [x if isinstance(x, SetOnce) else None for x in inputs]
        outputs = range(len(inputs), len(self._kinds))
        return [made[slot] if slot in made else InItsSlot(self._read, self._graph, slot) for slot in outputs]
