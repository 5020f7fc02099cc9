"""What the graph says about how an output is read: its parts, which of them are scores, and what a mask fills."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node, in_order
from tvm_vx.verification.measure.columns import alike
from tvm_vx.verification.measure.rows import row_axes

SCORES = (ops.Sigmoid, ops.HardSigmoid, ops.Softmax)
_KEEPS_VALUES = (ops.Movement, ops.Coding, ops.Convert, ops.Cast)
_KEEPS_SCORES = (ops.Pool, ops.Resize2d, ops.ReduceMax, ops.ReduceMean)
# A longer concat is a sequence, whose steps are read alike.
_LONGEST_JOIN = 16
_MOST_PARTS = 64


@dataclass(frozen=True)
class Reading:
    """Both arrays broadcast over the tensor."""

    parts: Array
    scores: Array
    """Where the values are probabilities, which share one meaning however small some of them stay."""
    fills: tuple[float, ...] = ()
    """The constants that a `Where` writes over other values."""
    is_state: bool = False
    """The model reads it, not the user, so it is one part."""
    row_axis: int | None = None
    """Where it has rows that may come in any order."""


PLAIN = Reading(np.array(0), np.array(False))


def _crossed(*parts: Array) -> Array:
    """Elements that are in one part in each of these."""
    if len(varied := [each for each in parts if each.any()]) < 2:
        return varied[0] if varied else PLAIN.parts
    pairs = np.asarray(varied[0] * (varied[1].max() + 1) + varied[1])
    distinct, numbers = np.unique(pairs, return_inverse=True)
    return _crossed(numbers.reshape(pairs.shape), *varied[2:]) if len(distinct) <= _MOST_PARTS else PLAIN.parts


def _moved(node: Node, arrays: Sequence[Array]) -> Array:
    if all(each.ndim == 0 and each == arrays[0] for each in arrays):
        return arrays[0]
    if not all(arg.is_const for arg in node.args[len(arrays) :]):
        return np.zeros((), arrays[0].dtype)
    move = replace(node.operator, fill=0) if isinstance(node.operator, ops.Pad) else node.operator
    whole = [np.broadcast_to(each, arg.shape) for each, arg in zip(arrays, node.args)]
    return move.evaluate([*whole, *(arg.value for arg in node.args[len(arrays) :])])


def _of_movement(node: Node, given: Sequence[Reading]) -> Reading:
    parts = [each.parts for each in given]
    firsts = np.cumsum([0, *(each.max() + 1 for each in parts)])
    if len(given) <= _LONGEST_JOIN and firsts[-1] <= _MOST_PARTS:
        parts = [np.asarray(each + first) for each, first in zip(parts, firsts)]
    fills = tuple({fill for each in given for fill in each.fills})
    return Reading(_moved(node, parts), _moved(node, [each.scores for each in given]), fills)


def _of_node(node: Node, given: Sequence[Reading]) -> Reading:
    if node.is_a(ops.Movement):
        return _of_movement(node, given)
    if node.is_a(*_KEEPS_VALUES):
        return given[0]
    if node.is_a(*_KEEPS_SCORES):
        return Reading(PLAIN.parts, np.array(given[0].scores.all()))
    parts, constants = [each.parts for each in given], [arg.value for arg in node.args if arg.is_const]
    if node.is_a(ops.Where):
        condition, *branches = node.args
        fills = [float(arg.value.flat[0]) for arg in branches if arg.is_const and len(np.unique(arg.value)) == 1]
        picked = [condition.value.astype(int)] if condition.is_const else []
        return Reading(_crossed(*parts[1:], *picked), given[1].scores | given[2].scores, tuple(fills))
    scores = np.array(node.is_a(*SCORES))
    if node.is_a(ops.Multiply, ops.Divide) and constants:
        parts.append(alike(np.nan_to_num(np.abs(constants[0]), posinf=0).astype(np.float64)))
        scores = (given[0].scores | given[1].scores) & (constants[0] == 1)
    elif node.is_a(ops.Multiply, ops.Clip, ops.Sqrt):
        scores = np.asarray(np.all(np.broadcast_arrays(*(each.scores for each in given)), 0))
    return Reading(_crossed(*parts), scores)


def readings(graph: Graph, state: Collection[int] = ()) -> list[Reading]:
    """For each output. `state` holds the positions of those that are an input's next value."""

    def is_opaque(node: Node) -> bool:
        return not node.is_a(ops.Pointwise, ops.Movement, *_KEEPS_SCORES)

    found: dict[Node, Reading] = {}
    for node in in_order(graph.outputs, stop=is_opaque):
        if is_opaque(node):
            found[node] = replace(PLAIN, scores=np.array(node.is_a(*SCORES)))
        else:
            found[node] = _of_node(node, [found[arg] for arg in node.data_args])
    found |= {node: replace(found[node], row_axis=axis) for node, axis in row_axes(graph).items()}
    return [replace(PLAIN, is_state=True) if at in state else found[node] for at, node in enumerate(graph.outputs)]


def row_axes_in(read: Sequence[Reading]) -> dict[int, int]:
    return {at: each.row_axis for at, each in enumerate(read) if each.row_axis is not None}


@dataclass(frozen=True)
class Ranking:
    """The values among which an ArgMax or ArgMin output chooses."""

    values: Node
    axis: int
    order: Array
    """For each element of the output, which of the choices it is."""
    sign: int

    @staticmethod
    def of(output: Node) -> "Ranking | None":
        chain = []
        while output.is_a(ops.Rearrangement, ops.Cast, ops.Convert):
            chain.append(output.operator)
            output = output.args[0]
        if not isinstance(output.operator, ops.ArgExtreme):
            return None
        order = np.arange(output.size).reshape(output.shape)
        for move in reversed(chain):
            order = move.evaluate([order]) if isinstance(move, ops.Rearrangement) else order
        return Ranking(output.args[0], output.operator.axes[0], order.ravel(), 1 if output.is_a(ops.ArgMax) else -1)

    def rows(self, values: Array) -> Array:
        """[choices, candidates], with the best the largest."""
        rows = np.moveaxis(values.astype(np.float64), self.axis, -1).reshape(-1, values.shape[self.axis])
        return np.asarray(self.sign * rows[self.order])
