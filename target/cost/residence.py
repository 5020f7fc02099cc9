"""Which tensors the driver keeps on the chip, by rules that were read from its schedules.

A chain of NN and TP calls with no branch is run in tiles if one of its tensors is too large for the SRAM. Any other
tensor stays there if it fits beside those that are needed meanwhile.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tvm_vx.target.cost.graph import CONVOLUTIONS, MOVES, Graph, Tensor, buffers, is_view

# The driver often fails to find room for a chain's tiles, and then leaves the whole chain in DDR.
_TILES_FOR_EACH_SRAM, _SHARE_LEFT_BY_TILING = 1.0, 0.4
# What a piece meets outside it is unknown, so each end has the share of DDR that is usual for its size. A large image
# mostly stays between a convolution and its table, and goes to DDR before the next convolution. A call that ends a
# chain makes the one on its other side pay too.
_LARGE, _MIDDLING = 1 / 2, 1 / 6
_AFTER_A_CONVOLUTION, _BEFORE_A_CONVOLUTION, _AT_A_CHAINS_END, _OF_A_MIDDLING = 0.4, 0.9, 1.3, 0.2


def leaves_at_a_branch(tensor: Tensor, sram_bytes: int) -> bool:
    """Whether it goes to DDR if it has several readers or writers."""
    return tensor.byte_size > _MIDDLING * sram_bytes


def _places(graph: Graph) -> dict[Tensor, Tensor]:
    """The tensor whose memory each one uses. A concat's parts lie inside its result."""
    owners, wholes = buffers(graph), dict[Tensor, Tensor]()
    for call in reversed(graph.operations):
        if call.call == "Concat" and is_view(call):
            whole = wholes.get(call.outputs[0], call.outputs[0])
            wholes |= {owners[part]: whole for part in call.inputs if part in owners}
    return {tensor: wholes.get(owner, owner) for tensor, owner in owners.items()}


class Residence:
    def __init__(self, graph: Graph, engines: Sequence[str | None], sram_bytes: int) -> None:
        """A call with no engine costs nothing of its own."""
        self._calls, self._engines, self._sram, self._places = graph.operations, engines, sram_bytes, _places(graph)
        self._uses: dict[Tensor, list[int]] = defaultdict(list)
        for at, call in enumerate(self._calls):
            for tensor in (*call.inputs, *call.outputs) if engines[at] else ():
                if tensor in self._places:
                    self._uses[self._places[tensor]].append(at)
        self._shares = {self._places.get(tensor, tensor): 1.0 for tensor in (*graph.inputs, *graph.outputs)}
        self.tiles = [1] * len(self._calls)
        """For each call."""
        if not graph.outputs:
            self._leave_open()
        self._tile_chains()
        self._fill()

    def _can_be_tiled(self, at: int) -> bool:
        return self._engines[at] != "SH" and self._calls[at].call not in MOVES

    def _leave_open(self) -> None:
        """For a piece of a graph."""
        working = [call for call, engine in zip(self._calls, self._engines) if engine]
        made = {self._places[tensor] for call in working for tensor in call.outputs}
        read = {self._places.get(tensor) for call in working for tensor in call.inputs}
        for place, uses in self._uses.items():
            if place in self._shares or (place in made and place in read):
                continue
            if place.byte_size <= _LARGE * self._sram:
                self._shares[place] = _OF_A_MIDDLING * (place.byte_size > _MIDDLING * self._sram)
            elif len(uses) > 1 or not self._can_be_tiled(uses[0]):
                self._shares[place] = 1 + (_AT_A_CHAINS_END - 1) / len(uses)
            elif (self._calls[uses[0]].call in CONVOLUTIONS) == (place in made):
                self._shares[place] = _AFTER_A_CONVOLUTION
            else:
                self._shares[place] = _BEFORE_A_CONVOLUTION

    def _tile_chains(self) -> None:
        chains: dict[int, list[Tensor]] = {}
        for place, uses in self._uses.items():
            is_whole = all(place.shape == self._calls[at].outputs[0].shape for at in uses[:1])
            if place not in self._shares and len(uses) == 2 and is_whole and all(map(self._can_be_tiled, uses)):
                chains[uses[1]] = [*chains.pop(uses[0], []), place]
        for links in chains.values():
            if max(place.byte_size for place in links) > self._sram:
                self._shares |= dict.fromkeys(links, _SHARE_LEFT_BY_TILING)
                tiles = math.ceil(_TILES_FOR_EACH_SRAM * sum(place.byte_size for place in links) / self._sram)
                for at in (at for place in links for at in self._uses[place]):
                    self.tiles[at] = tiles

    def _fill(self) -> None:
        """The shortest lives first."""
        taken = np.zeros(len(self._calls), np.int64)
        for place, uses in sorted(self._uses.items(), key=lambda each: (each[1][-1] - each[1][0], each[1][0])):
            if place not in self._shares:
                meanwhile = taken[uses[0] : uses[-1] + 1]
                self._shares[place] = float(meanwhile.max() + place.byte_size > self._sram)
                meanwhile += place.byte_size * (not self._shares[place])

    def ddr_bytes(self, tensor: Tensor) -> float:
        """For reading or writing a computed tensor once."""
        return tensor.byte_size * self._shares[self._places[tensor]]
