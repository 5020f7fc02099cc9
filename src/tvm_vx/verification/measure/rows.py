"""Outputs whose rows a TopK chose. Near ties change their order, and at the last places which rows they are."""

from collections.abc import Mapping, Sequence

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.postprocessing import inner_choices
from tvm_vx.ir.graph import Graph, Node

_OTHER_ROWS = 0.1
"""The share of the last rows that others may have replaced."""


def row_axes(graph: Graph) -> dict[Node, int]:
    """For each output that has such rows, their axis."""
    found: dict[Node, int] = {}
    for chooser in inner_choices(graph):
        count, after = int(chooser.as_(ops.Opaque).call.attrs.k), graph.onwards([chooser], lambda _: True)
        found |= {node: node.shape.index(count) for node in graph.outputs if node in after and count in node.shape}
    return found


def in_expected_order(expected: Sequence[Array], got: Sequence[Array], axes: Mapping[int, int]) -> list[Array]:
    """`axes` is by the output's position. A row that was chosen in place of one of the last counts as that one."""
    ordered = list(got)
    for count in {expected[at].shape[axis] for at, axis in axes.items()}:
        from scipy import optimize, spatial  # It takes a third of a second to load, and few models need it.

        own = {at: axis for at, axis in axes.items() if expected[at].shape[axis] == count}
        theirs, ours = (
            np.hstack(
                [
                    np.moveaxis(side[at], axis, 0).reshape(count, -1) / (expected[at].std() or 1)
                    for at, axis in own.items()
                ]
            )
            for side in (expected, got)
        )
        # Being one of the last rows, and having no match, costs nothing.
        distances, spare = (
            np.nan_to_num(spatial.distance.cdist(theirs, ours), nan=1e30, posinf=1e30),
            int(_OTHER_ROWS * count),
        )
        costs = np.pad(distances, (0, spare))
        costs[: count - 3 * spare, count:] = np.inf
        matches = optimize.linear_sum_assignment(costs)[1][:count]
        for at, axis in own.items():
            both = np.concatenate([got[at], expected[at]], axis)
            ordered[at] = both.take(np.where(matches < count, matches, count + np.arange(count)), axis)
    return ordered
