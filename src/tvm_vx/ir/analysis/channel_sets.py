"""Tensors whose channels belong together: layers make them, layers read them, and nothing between mixes them.

Such channels can change their order, or their scale, with no change to the model's result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node

Carried = Callable[[Node], Sequence[Node]]
"""The operands whose channels a node carries on. None for a node that mixes them or is unknown."""
IsLayer = Callable[[Node], bool]
"""Whether a node's weights can take up a change of the channels."""


@dataclass
class ChannelSet:
    makers: list[Node] = field(default_factory=list)
    tensors: list[Node] = field(default_factory=list)
    """The makers' results, and all that is computed from them channel by channel."""
    readers: list[Node] = field(default_factory=list)


def is_float_layer(node: Node) -> bool:
    return node.is_a(ops.Weighted) and not (node.format or node.args[1].format) and node.origin.step is None


def is_depthwise(node: Node) -> bool:
    return node.is_a(ops.Conv2d) and 1 < node.as_(ops.Conv2d).groups == node.args[0].shape[1] == node.shape[1]


def is_pointwise(node: Node) -> bool:
    """Whether it is a convolution that mixes the channels of each pixel, and nothing else."""
    return node.operator == ops.Conv2d() and node.args[1].shape[2:] == (1, 1)


def moves_pixels(node: Node) -> bool:
    """Whether it copies or averages values inside each channel."""
    match node.operator:
        case ops.Reshape() | ops.Slice():
            return node.shape[:2] == node.args[0].shape[:2]
        case ops.Pad():
            return node.copies_values and node.shape[:2] == node.args[0].shape[:2]
        case ops.ReduceMean(axes=axes) | ops.ReduceMax(axes=axes):
            return min(axes) > 1
        case ops.Take(axis=axis):
            return axis > 1
    return node.is_a(ops.Pool, ops.Resize2d)


def _set_around(graph: Graph, first: Node, carried: Carried, is_layer: IsLayer, seen: set[Node]) -> ChannelSet | None:
    members, readers, pending, closed = {first}, set[Node](), [first], True
    while pending:
        node = pending.pop()
        onwards = [user for user in graph.users[node] if node in carried(user)]
        others = [user for user in graph.users[node] if user not in onwards]
        closed &= bool(carried(node) or is_layer(node)) and all(map(is_layer, others))
        closed &= not graph.is_output(node) and node.shape[1:2] == first.shape[1:2]
        closed &= node.format is None or first.format is not None
        readers.update(others)
        pending += (fresh := {*onwards, *carried(node)} - members)
        members |= fresh
    seen |= members
    tensors = sorted(members, key=graph.position)
    makers = [node for node in tensors if not carried(node)]
    return ChannelSet(makers, tensors, sorted(readers, key=graph.position)) if closed else None


def channel_sets(graph: Graph, carried: Carried, is_layer: IsLayer = is_float_layer) -> list[ChannelSet]:
    seen: set[Node] = set()
    starts = (node for node in graph.nodes if is_layer(node) and node.shape[1] > 1 and node not in seen)
    return [found for node in starts if (found := _set_around(graph, node, carried, is_layer, seen))]
