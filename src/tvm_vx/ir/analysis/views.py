"""Chains of reshapes and transposes, understood as one rearrangement of one tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm_vx.formats import Array, Shape
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Node

Run = tuple[int, int]
"""A length, and the distance in the source between its elements."""


def _merged(runs: list[Run]) -> list[Run]:
    merged: list[Run] = []
    for length, stride in runs:
        if merged and merged[-1][1] == length * stride:
            merged[-1] = (merged[-1][0] * length, stride)
        elif length > 1:
            merged.append((length, stride))
    return merged


def _by_axis(runs: list[Run], shape: Shape) -> list[list[Run]] | None:
    """The runs that make up each axis of `shape`, if its axes cut them evenly."""
    remaining, axes = _merged(runs)[::-1], []
    for extent in shape:
        taken = []
        while extent > 1:
            length, stride = remaining.pop()
            if length % extent == 0 and length > extent:
                remaining.append((length // extent, stride))
                length, stride = extent, stride * (length // extent)
            if extent % length:
                return None
            taken.append((length, stride))
            extent //= length
        axes.append(taken)
    return axes


def permuted(shape: Shape, axes: Sequence[int]) -> tuple[Shape, Shape]:
    """The same transpose with the fewest axes: the source's shape, and the order."""
    runs = _merged([(shape[axis], math.prod(shape[axis + 1 :])) for axis in axes])
    stored = sorted(runs, key=lambda run: -run[1])
    return tuple(length for length, _ in stored), tuple(map(stored.index, runs))


@dataclass(frozen=True)
class View:
    source: Node
    chain: tuple[Node, ...]
    """From the first view of the source to the last."""
    runs: list[Run]

    @staticmethod
    def of(node: Node) -> "View":
        chain: list[Node] = []
        while node.is_a(ops.Rearrangement) and node.format == node.args[0].format:
            chain.insert(0, node)
            node = node.args[0]
        view = View(node, (), _merged([(node.size, 1)]))
        for link in chain:
            view = view._through(link)
        return view

    def _through(self, link: Node) -> "View":
        if link.is_a(ops.Reshape):
            return View(self.source, (*self.chain, link), self.runs)
        before = link.args[0]
        if (axes := _by_axis(self.runs, before.shape)) is None:
            return View(before, (), [(before.size, 1)])._through(link)
        return View(
            self.source,
            (*self.chain, link),
            _merged([run for axis in link.as_(ops.Transpose).axes for run in axes[axis]]),
        )

    @property
    def moves_data(self) -> bool:
        return len(self.runs) > 1

    def permutation(self) -> list[int] | None:
        """The transpose that ends this view, if a reshape and one transpose make it."""
        last = self.chain[-1]
        if last.is_a(ops.Transpose) and sum(link.is_a(ops.Transpose) for link in self.chain) == 1:
            return list(last.as_(ops.Transpose).axes)
        axes = _by_axis(self.runs, last.shape)
        if axes is None or any(len(runs) > 1 for runs in axes):
            return None
        strides = [math.inf]
        for runs in axes:
            strides.append(runs[0][1] if runs else strides[-1])
        stored = sorted(range(last.rank), key=lambda axis: -strides[axis + 1])
        return [stored.index(axis) for axis in range(last.rank)]

    def undo(self, values: Array) -> Array:
        """An array in the view's shape, rearranged into the source's."""
        for link in reversed(self.chain):
            move = link.operator
            values = (
                values.transpose(move.inverse)
                if isinstance(move, ops.Transpose)
                else values.reshape(link.args[0].shape)
            )
        return values

    def replay(self, source: Node) -> Node:
        """The same view of another tensor of the source's shape."""
        for link in self.chain:
            source = Builder(link.origin).op(link.operator, source)
        return source


def shortened(node: Node) -> Node:
    """`node` with the views that end in it as at most one transpose between two reshapes."""
    view = View.of(node)
    kinds = [type(link.operator) for link in view.chain]
    build = Builder(node.origin)
    if not view.moves_data:
        return (
            node
            if kinds in ([], [ops.Reshape]) and view.source.shape != node.shape
            else build.reshape(view.source, node.shape)
        )
    if kinds.count(ops.Transpose) == 1:
        return build.reshape(node.args[0].args[0], node.shape) if kinds[-2:] == [ops.Reshape] * 2 else node
    stored = sorted(view.runs, key=lambda run: -run[1])
    source = build.reshape(view.source, [length for length, _ in stored])
    return build.reshape(build.transpose(shortened(source), [stored.index(run) for run in view.runs]), node.shape)
