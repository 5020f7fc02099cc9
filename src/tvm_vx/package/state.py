"""State: what a model's outputs hand to its inputs, from one sample to the next."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.package.ports import Port


def feeds_of(state: Mapping[str, str], outputs: Iterable[Port]) -> dict[str, int]:
    """For each state input, the position of the output that is its next value. `state` names inputs by outputs."""
    return {state[port.name]: at for at, port in enumerate(outputs) if port.name in state}


class State:
    def __init__(self, starts: Mapping[str, Array], feeds: Mapping[str, Any]) -> None:
        """`feeds` says where each input's next value is among the outputs: by a position, or by a name."""
        self.starts, self._feeds = dict(starts), feeds
        self.values = self.starts

    @staticmethod
    def of(inputs: Iterable[Port], feeds: Mapping[str, Any]) -> State:
        """Only what is among `inputs` is carried."""
        starts = {port.name: port.start() for port in inputs if port.name in feeds}
        return State(starts, {name: feeds[name] for name in starts})

    def reset(self) -> None:
        self.values = self.starts

    def completed(self, sample: Mapping[str, Array]) -> dict[str, Array]:
        """What a sample gives goes before what is carried."""
        return {**self.values, **sample}

    def advance(self, outputs: Any) -> None:
        self.values = {name: np.array(outputs[place]) for name, place in self._feeds.items()}
