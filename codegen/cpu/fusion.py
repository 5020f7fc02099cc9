"""Grouping nodes into kernels: at most one loop-heavy anchor, with the elementwise work around it."""

from dataclasses import dataclass, field
from typing import Any

from tvm_vx.codegen.cpu.formulas import FORMULAS
from tvm_vx.formats import Format
from tvm_vx.ir import operators
from tvm_vx.ir.graph import Graph, Node, in_order

ANCHORS = (*operators.WEIGHTED, *operators.POOLS, *operators.REDUCTIONS, "matmul", "softmax")
_INDEXING = ("flip", "pad", "reshape", "slice", "take", "tile", "transpose")
_LARGEST_GROUP = 48


def is_view(node: Node) -> bool:
    """A reshape that does more than add or drop unit axes. Inside a kernel it would cost divisions."""
    return node.op == "reshape" and [e for e in node.shape if e > 1] != [e for e in node.args[0].shape if e > 1]


def has_kernel(node: Node) -> bool:
    if node.op in ("quantize", "dequantize"):
        return node["format"].axis is None
    return node.op in FORMULAS or node.op in (*ANCHORS, *_INDEXING, "concat", "resize2d")


def rounding_of(node: Node) -> Format | None:
    """The format that a node's values have to be rounded to, unless they are in it already."""
    inherited = operators.copies_values(node) and all(arg.format == node.format for arg in operators.data_args(node))
    return None if inherited or node.op == "dequantize" else node.format


@dataclass
class Group:
    root: Node
    members: set[Node] = field(default_factory=set)
    anchor: Node | None = None
    rounds: bool = True
    as_the_npu: bool = False
    """It is part of a region's twin, and so has no subnormal numbers in fp16."""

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
            attrs = (node["strides"],) if node.is_time_slice else tuple(node.attrs.items())
            return node.op, node.shape, attrs, self.rounding(node), tuple(position[arg] for arg in node.args)

        return self.as_the_npu, *map(entry, nodes)

    def rounding(self, node: Node) -> Format | None:
        return rounding_of(node) if self.rounds and node.format and node.format.axis is None else None


def alone(node: Node) -> Group:
    """A group of one node, whose kernel does not round."""
    return Group(node, {node}, node if node.op in ANCHORS else None, rounds=False)


def _keeps_position(user: Node, node: Node) -> bool:
    return user.size == node.size and (user.op in FORMULAS or user.op == "reshape")


def fuse(graph: Graph, as_the_npu: bool = False) -> dict[Node, Group]:
    """The group of each node whose value is stored. Views and opaque nodes have none."""
    groups: dict[Node, Group] = {}
    homes: dict[Node, list[Group]] = {}
    aligned: set[Node] = set()  # Read only at the position that the group is writing.
    feeds_loops: set[Node] = set()  # Read inside an anchor's loops, perhaps many times.
    for node in reversed(graph.nodes):
        if not has_kernel(node) or is_view(node):
            continue
        users = graph.users[node]
        readers = list({id(home): home for user in users for home in homes.get(user, ())}.values())
        inside = not graph.is_output(node) and all(user in homes for user in users)
        inside = inside and not (node.format and node.format.axis is not None)
        looped = any(user.op in ANCHORS or user.op == "resize2d" or user in feeds_loops for user in users)
        in_place = all(user in aligned and _keeps_position(user, node) for user in users)
        single = inside and len(readers) == 1 and len(readers[0].members) < _LARGEST_GROUP
        if node.op in ANCHORS:
            joins = single and in_place and readers[0].anchor is None
        elif node.op in ("reshape", "slice"):
            joins = inside
        elif node.op in _INDEXING:
            joins = single and not looped
        else:
            once = all(user.size <= node.size or user.op == "concat" for user in users)
            # Left outside a concat or a transpose, elementwise work can still join the layer that feeds it.
            better_before = not in_place and any(arg.op in ANCHORS for arg in node.args)
            joins = single and once and not looped and not better_before and node.op != "concat"
        if not joins:
            readers = [groups.setdefault(node, Group(node, as_the_npu=as_the_npu))]
        homes[node] = readers
        if not joins or (in_place and len(readers) == 1):
            aligned.add(node)
        if joins and looped:
            feeds_loops.add(node)
        for group in readers:
            group.members.add(node)
            group.anchor = node if node.op in ANCHORS else group.anchor
    return groups
