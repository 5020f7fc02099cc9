"""The values that an integer input may have, where it picks a table's row or a cache's place.

Past them the source runtime raises an error, and a compiled model would wrap round or write nowhere.
"""

from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node

PLACE = "place"
"""The role of the nodes that compare a position with every place in a cache."""
IN_RANGE = "in range"
"""The role of a gather whose computed indices cannot leave their axis, and of the nodes that make them."""


def _extent(user: Node, index: Node) -> int | None:
    if user.is_a(ops.Take) and user.args[1] is index and user.args[0].is_const:
        return user.args[0].shape[user.as_(ops.Take).axis]
    return user.shape[0] if user.origin.role == PLACE and user.is_a(ops.Subtract) and user.rank == 2 else None


def _passed_on(user: Node, index: Node) -> tuple[int, int] | None:
    """The least and the most that is added to every value on its way through this node."""
    if user.is_a(ops.Add) and (other := user.args[user.args[0] is index]).is_const and not user.is_real:
        return int(other.value.min()), int(other.value.max())
    keeps_all = user.is_a(ops.Reshape, ops.Transpose) or (user.is_a(ops.Cast) and user.dtype != "bool")
    return (0, 0) if keeps_all else None


def index_limits(graph: Graph, given: Node) -> tuple[int, int] | None:
    ends, pending = [], [(given, 0, 0)]
    while pending:
        index, least, most = pending.pop()
        for user in graph.users[index]:
            if extent := _extent(user, index):
                ends.append((-extent - least, extent - 1 - most))
            elif added := _passed_on(user, index):
                pending.append((user, least + added[0], most + added[1]))
    return (max(low for low, _ in ends), min(high for _, high in ends)) if ends else None
