"""What an operator's writer works with: the table of writers, and each tensor as the file stores it.

A transpose is only noted, and is written where a reader needs another layout. So a run of convolutions, and all that
lies between them, keeps its channels last.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tvm_vx.codegen.tflite.builtins import CHANNELS_FIRST, REAL, Emitter, Stored, constant
from tvm_vx.formats import Format, Shape
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.views import permuted
from tvm_vx.ir.graph import Graph, Node

MOST_AXES = 4
"""Older runtimes broadcast, pad and slice no more, and nor does the NPU."""


class Laid(NamedTuple):
    """A node's value is `stored.transpose(axes)`."""

    stored: Node
    axes: Shape


Write = Callable[["Writer", Node], Laid | Node]
"""A bare result is in the node's own layout, or in any shape with the same order of elements."""
WRITERS: dict[str, Write] = {}


def writes(*operators: type[ops.Operator] | str) -> Callable[[Write], Write]:
    def register(write: Write) -> Write:
        WRITERS.update({each if isinstance(each, str) else each.op: write for each in operators})
        return write

    return register


def in_order(rank: int) -> Shape:
    return tuple(range(rank))


def has_8_bits(node: Node) -> bool:
    return node.is_real and node.format is not None and node.format.dtype == "uint8" and node.format.axis is None


def as_int8(stored: Format) -> Format:
    return replace(stored, dtype="int8", zero_points=tuple(zero - 128 for zero in stored.zero_points))


class Writer:
    def __init__(self, graph: Graph, is_signed: bool) -> None:
        """`is_signed` stores 8-bit tensors as int8, the only type that takes a scale for each channel."""
        self.graph, self.emit, self._is_signed = graph, Emitter(), is_signed
        self.values: dict[Node, Laid] = {}
        self.results: dict[Node, list[Node]] = {}
        """Of the nodes that have several."""

    def coded(self, stored: Format) -> Format:
        return as_int8(stored) if self._is_signed else stored

    def stored(self, node: Node) -> Stored:
        """Integers are int64, which no delegate takes: the NPU would compute on them as floats."""
        if node.format and has_8_bits(node):
            return self.coded(node.format)
        return REAL if node.dtype.startswith("float") else "bool" if node.dtype == "bool" else "int64"

    def layout(self, *nodes: Node) -> Shape:
        """The one in which the most of these nodes' data lies. An image's goes first among equals."""
        laid = [self.values[node] for node in nodes if not node.is_const]
        if not laid or nodes[0].rank > MOST_AXES:
            return in_order(nodes[0].rank)
        return max(
            (each.axes for each in laid),
            key=lambda axes: (sum(x.stored.size for x in laid if x.axes == axes), axes == CHANNELS_FIRST),
        )

    def _transposed(self, x: Node, axes: Sequence[int]) -> Node:
        final = [x.shape[axis] for axis in axes]
        if x.rank > MOST_AXES:
            shape, axes = permuted(x.shape, axes)
            x = self.emit.reshape(x, shape or (1,))
        while len(axes) > MOST_AXES:
            # The axis that belongs before the last one moves there, and the two then merge.
            order = [axis for axis in range(len(axes)) if axis != axes[-2]]
            order.insert(order.index(axes[-1]), axes[-2])
            x = self._transposed(x, order)
            shape, axes = permuted(x.shape, [order.index(axis) for axis in axes])
            x = self.emit.reshape(x, shape)
        return self.emit.reshape(self.emit.transpose(x, axes) if axes else x, final or (1,))

    def operand(self, node: Node, axes: Shape | None = None, stored: Stored | None = None) -> Node:
        """By default in its own layout and type. A scalar has one axis."""
        order = np.argsort(in_order(node.rank) if axes is None else axes).tolist()
        stored = stored or self.stored(node)
        if node.is_const:
            return constant(np.atleast_1d(node.value.transpose(order)), stored)
        x, own = self.values[node]
        # The narrower type is the one to move.
        x = self.emit.convert(x, stored) if isinstance(stored, Format) else x
        return self.emit.convert(self._transposed(x, [own[axis] for axis in order]), stored)
