"""Grouping nodes into kernels: at most one loop-heavy anchor, with the elementwise work around it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node, in_order

ANCHORS = (ops.Weighted, ops.Pool, ops.Reduction, ops.Matmul, ops.Selection, ops.Softmax, ops.Resize2d)
_INDEXING = (ops.Flip, ops.Pad, ops.Reshape, ops.Slice, ops.Take, ops.Tile, ops.Transpose)
_LARGEST_GROUP = 48
Item = TypeVar("Item")


def is_view(node: Node) -> bool:
    """A reshape that does more than add or drop unit axes. Inside a kernel it would cost divisions."""
    return node.is_a(ops.Reshape) and [e for e in node.shape if e > 1] != [e for e in node.args[0].shape if e > 1]


def has_kernel(node: Node) -> bool:
    if node.is_a(ops.Quantize, ops.Dequantize):
        return node.as_(ops.Coding).format.axis is None
    return node.is_a(*ANCHORS, ops.Pointwise, ops.Movement)


def rounding_of(node: Node) -> Format | None:
    """The format that a node's values have to be rounded to, unless they are in it already."""
    inherited = node.copies_values and all(arg.format == node.format for arg in node.data_args)
    return None if inherited or node.is_a(ops.Dequantize) else node.format


@dataclass(frozen=True)
class Layout:
    """Of a tensor that only kernels read."""

    channels_last: bool = False
    codes: Format | None = None
    """It is stored as the codes of this format, not as their values."""

    def ordered(self, index: Sequence[Item]) -> list[Item]:
        return [index[0], *index[2:], index[1]] if self.channels_last else list(index)


_PLAIN = Layout()


@dataclass
class Group:
    root: Node
    members: set[Node] = field(default_factory=set)
    anchor: Node | None = None
    rounds: bool = True
    as_the_npu: bool = False
    """It is part of a region's twin, and so has no subnormal numbers in fp16."""
    layouts: dict[Node, Layout] = field(default_factory=dict)
    lanes: str | None = None
    """What its vectors should hold, given those layouts."""

    def layout(self, node: Node) -> Layout:
        return self.layouts.get(node, _PLAIN)

    def reads_channels_last(self, node: Node) -> bool:
        """For the anchor's input, which may be a slice of what is stored."""
        while node in self.members and node.is_a(ops.Slice):
            node = node.args[0]
        return self.layout(node).channels_last

    @property
    def operands(self) -> list[Node]:
        return [node for node in self.nodes() if node not in self.members]

    def nodes(self) -> list[Node]:
        """The members and what they read, operands first."""
        return in_order([self.root], stop=lambda node: node not in self.members)

    def signature(self) -> tuple[Any, ...]:
        """Equal for groups that one compiled kernel can serve."""
        nodes = self.nodes()
        position = {node: at for at, node in enumerate(nodes)}

        def entry(node: Node) -> tuple[Any, ...]:
            if node not in self.members:
                return node.shape, node.dtype
            operator = node.as_(ops.Slice).strides if node.is_time_slice else node.operator
            return operator, node.shape, self.rounding(node), tuple(position[arg] for arg in node.args)

        layouts = sorted((position[node], layout) for node, layout in self.layouts.items())
        return self.as_the_npu, self.lanes, *layouts, *map(entry, nodes)

    def rounding(self, node: Node) -> Format | None:
        return rounding_of(node) if self.rounds and node.format and node.format.axis is None else None


def alone(node: Node) -> Group:
    """A group of one node, whose kernel does not round."""
    return Group(node, {node}, node if node.is_a(*ANCHORS) else None, rounds=False)


def _keeps_position(user: Node, node: Node) -> bool:
    return user.size == node.size and user.is_a(ops.Pointwise, ops.Reshape)


class _Fusion:
    """Goes from the outputs back. Each node joins the groups that read it, or starts one of its own."""

    def __init__(self, graph: Graph, as_the_npu: bool) -> None:
        self._graph, self._as_the_npu = graph, as_the_npu
        self.groups: dict[Node, Group] = {}
        self._homes: dict[Node, list[Group]] = {}
        self._aligned: set[Node] = set()
        """Read only at the position that the group is writing."""
        self._feeds_loops: set[Node] = set()
        """Read inside an anchor's loops, perhaps many times."""

    def _readers(self, node: Node) -> list[Group]:
        homes = (home for user in self._graph.users[node] for home in self._homes.get(user, ()))
        return list({id(home): home for home in homes}.values())

    def _needs_no_storage(self, node: Node) -> bool:
        is_per_channel = node.format is not None and node.format.axis is not None
        only_kernels_read_it = all(user in self._homes for user in self._graph.users[node])
        return only_kernels_read_it and not is_per_channel and not self._graph.is_output(node)

    def _is_read_in_loops(self, node: Node) -> bool:
        return any(user.is_a(*ANCHORS) or user in self._feeds_loops for user in self._graph.users[node])

    def _is_read_in_place(self, node: Node) -> bool:
        return all(user in self._aligned and _keeps_position(user, node) for user in self._graph.users[node])

    def _joins(self, node: Node, readers: list[Group]) -> bool:
        if not self._needs_no_storage(node):
            return False
        if node.is_a(ops.Reshape, ops.Slice):  # They cost nothing, so each reader can have its own.
            return True
        if len(readers) != 1 or len(readers[0].members) >= _LARGEST_GROUP:
            return False
        if node.is_a(*ANCHORS):
            return readers[0].anchor is None and self._is_read_in_place(node)
        if self._is_read_in_loops(node) or node.is_a(ops.Concat):
            return False
        if node.is_a(*_INDEXING):
            return True
        is_read_once = all(user.size <= node.size or user.is_a(ops.Concat) for user in self._graph.users[node])
        # Left outside a concat or a transpose, elementwise work can still join the layer that feeds it.
        suits_its_layer = not self._is_read_in_place(node) and any(arg.is_a(*ANCHORS) for arg in node.args)
        return is_read_once and not suits_its_layer

    def place(self, node: Node) -> None:
        homes = self._readers(node)
        if self._joins(node, homes):
            if len(homes) == 1 and self._is_read_in_place(node):
                self._aligned.add(node)
            if self._is_read_in_loops(node):
                self._feeds_loops.add(node)
        else:
            self.groups[node] = Group(node, as_the_npu=self._as_the_npu)
            homes = [self.groups[node]]
            self._aligned.add(node)
        self._homes[node] = homes
        for group in homes:
            group.members.add(node)
            if node.is_a(*ANCHORS):
                group.anchor = node


def fuse(graph: Graph, as_the_npu: bool = False) -> dict[Node, Group]:
    """The group of each node whose value is stored. Views and opaque nodes have none."""
    fusion = _Fusion(graph, as_the_npu)
    for node in reversed(graph.nodes):
        if has_kernel(node) and not is_view(node):
            fusion.place(node)
    return fusion.groups
