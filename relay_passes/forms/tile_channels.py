"""Take a few channels at a time through the layers that keep channels apart, so that they stay in SRAM.

    depthwise(relu(conv(x)))      becomes      concat(the same for the first channels, the same for the next, ...)

The wide images inside an inverted residual block then never exist as a whole. No number changes.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.analysis.channel_sets import is_depthwise
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.choices import GIVEN, Choices, Form
from tvm_vx.ir.graph import Graph, Node, in_order, redirect
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.target import Chip
from tvm_vx.target.cost.prices import board_of

# A tile's largest image takes one of these shares of the SRAM.
_SHARES = {"halves": 2.3, "quarters": 4.0}
_MOST_TILES = 24


def _keeps_channels_apart(node: Node) -> bool:
    if node.rank != 4 or node.shape[0] > 1 or not node.format or node.format.axis is not None:
        return False
    if node.is_a(ops.Slice):
        return node.shape[2:] == node.args[0].shape[2:] and node.as_(ops.Slice).strides[1] == 1
    if node.is_a(ops.Elementwise):
        return [arg.shape for arg in node.args if not arg.is_const] == [node.shape]
    is_one_plane = node.is_a(ops.Conv2d) and node.shape[1] == node.args[0].shape[1] == 1
    return node.is_a(ops.Pool) or node.operator == ops.Concat(1) or is_depthwise(node) or is_one_plane


def _is_a_full_layer(node: Node) -> bool:
    return node.is_a(ops.Conv2d) and node.as_(ops.Conv2d).groups == 1 and not _keeps_channels_apart(node)


def _images(node: Node) -> list[Node]:
    return [arg for arg in node.args if not arg.is_const]


def _plane_bytes(node: Node) -> int:
    return math.prod(node.shape[2:]) * np.dtype(node.format.dtype if node.format else node.dtype).itemsize


def _is_a_wide_sum(node: Node) -> bool:
    """With its rescaling it counts as one layer. The driver takes the two through SRAM by rows."""
    formats = node.format, *(arg.format for arg in node.args[:1])
    return node.is_a(ops.Conv2d) and [each and np.dtype(each.dtype).itemsize for each in formats] == [2, 1]


@dataclass(frozen=True)
class _Stretch:
    """All that only `result` needs, back to the full layers that make its channels."""

    result: Node
    inside: set[Node]

    @property
    def operands(self) -> list[Node]:
        nodes = in_order([self.result], stop=lambda node: node not in self.inside)
        return [node for node in nodes if node not in self.inside and not node.is_const]

    def _seams(self, node: Node) -> set[int]:
        """The channels at which any concat on the way starts a part."""
        if node not in self.inside or _is_a_full_layer(node):
            return {0}
        if node.is_a(ops.Concat):
            starts = np.cumsum([0, *(part.shape[1] for part in node.args)]).tolist()
            return {start + seam for start, part in zip(starts, node.args) for seam in self._seams(part)}
        skipped = node.as_(ops.Slice).begin[1] if node.is_a(ops.Slice) else 0
        return {0} | {seam - skipped for seam in self._seams(_images(node)[0]) if 0 < seam - skipped < node.shape[1]}

    def _tile(self, node: Node, start: int, stop: int) -> Node:
        """These channels, which lie between two seams."""
        build = Builder(node.origin if node in self.inside else self.result.origin)
        if node not in self.inside:
            return build.slice(node, 1, start, stop) if node.shape[1] > 1 or not node.is_const else node
        if node.is_a(ops.Slice):
            skipped = node.as_(ops.Slice).begin[1]
            return self._tile(node.args[0], start + skipped, stop + skipped)
        for part in node.args if node.is_a(ops.Concat) else ():
            if start < part.shape[1]:
                return self._tile(part, start, stop)
            start, stop = start - part.shape[1], stop - part.shape[1]
        operator, shape = node.operator, (1, stop - start, *node.shape[2:])
        if not isinstance(operator, ops.Conv2d):
            return replace(node, shape=shape, args=tuple(self._tile(arg, start, stop) for arg in node.args))
        x = node.args[0] if _is_a_full_layer(node) else self._tile(node.args[0], start, stop)
        operator = operator if _is_a_full_layer(node) else replace(operator, groups=stop - start)
        filters = (build.slice(each, 0, start, stop) for each in node.args[1:])
        return replace(node, operator=operator, shape=shape, args=(x, *filters))

    def tiles(self, most_bytes: float) -> list[tuple[int, int]]:
        widest = max(int(most_bytes // max(map(_plane_bytes, self.inside))), 1)
        ends = [0]
        for start, stop in itertools.pairwise([*sorted(self._seams(self.result)), self.result.shape[1]]):
            ends += np.linspace(start, stop, math.ceil((stop - start) / widest) + 1).round().astype(int).tolist()[1:]
        return list(itertools.pairwise(ends))

    def tiled(self, tiles: Sequence[tuple[int, int]]) -> list[Node]:
        return [Builder(self.result.origin).concat([self._tile(self.result, *each) for each in tiles], 1)]


def _stretches(graph: Graph) -> Iterator[_Stretch]:
    owners: dict[Node, Node] = {}
    for node in reversed(graph.nodes):
        if node.is_const or not (_keeps_channels_apart(node) or _is_a_full_layer(node)):
            continue
        readers = {None if _is_a_full_layer(user) else owners.get(user) for user in graph.users[node]}
        owner = readers.pop() if len(readers) == 1 and not graph.is_output(node) else None
        owners[node] = owner or node
    members: dict[Node, set[Node]] = {}
    for node, owner in owners.items():
        members.setdefault(owner, set()).add(node)
    for result, inside in members.items():
        layers = [node for node in inside if not (node.is_a(ops.Movement) or _is_a_wide_sum(node))]
        if len(layers) > 1 and result.origin.step is None:
            yield _Stretch(result, inside)


def tile_channels(graph: Graph, chip: Chip, choices: Choices) -> Graph:
    replacements: dict[Node, Node] = {}
    sram_bytes = board_of(chip.name).sram_bytes
    for stretch in _stretches(graph):
        if 2 * max(_plane_bytes(node) * node.shape[1] for node in stretch.inside) <= sram_bytes:
            continue
        forms: dict[str, Form] = {GIVEN: partial(list, [stretch.result])}
        for name, share in _SHARES.items():
            if 1 < len(tiles := stretch.tiles(sram_bytes / share)) <= _MOST_TILES:
                forms[name] = partial(stretch.tiled, tiles)
        if len(forms) > 1:
            (made,) = choices.cheapest("tiles", stretch.result, forms, stretch.operands)
            replacements |= {} if made is stretch.result else {stretch.result: made}
    return redirect(graph, replacements)


def TileChannels(chip: Chip, choices: Choices) -> GraphPass:
    return GraphPass("TileChannels", lambda graph: tile_channels(graph, chip, choices), opt_level=2)
