"""Tensors whose length along one axis depends on the data. Each is padded to its bound, and a scalar has its length."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from tvm_vx.errors import UnsupportedError
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Node, in_order

_REFUSAL = "it works along an axis whose length depends on the data"


class Length(NamedTuple):
    axis: int
    value: Node


def _after_reshape(before: Node, after: Node, axis: int) -> int | None:
    old, new = ([(math.prod(x.shape[:at]), extent) for at, extent in enumerate(x.shape)] for x in (before, after))
    return new.index(old[axis]) if old[axis] in new else None


class Lengths:
    def __init__(self) -> None:
        self._known: dict[Node, Length | None] = {}
        self._any = False

    def of(self, node: Node) -> Length | None:
        return self._known.get(node)

    def set(self, node: Node, length: Length | None) -> Node:
        self._any = True
        for each in in_order([node, *(length[1:] if length else ())], stop=self._known.__contains__):
            self._known.setdefault(each, None)
        self._known[node] = length
        return node

    def _taken(self, node: Node, axis: int) -> Length | None:
        indices, (own, picking) = node.args[1], map(self.of, node.args)
        if picking and (own is None or own.axis == axis):
            return picking._replace(axis=axis + picking.axis)
        if own and not picking and own.axis != axis:
            return own._replace(axis=own.axis + (indices.rank - 1) * (own.axis > axis))
        if not picking and not indices.is_const:
            return None
        raise UnsupportedError(_REFUSAL)

    def _derived(self, node: Node, may_shorten: bool) -> Length | None:
        if not (given := {length for arg in node.args if (length := self.of(arg))}):
            return None
        x, length = node.args[0], next(iter(given))
        whole = [arg for arg in node.args if not self.of(arg)]
        match node.operator:
            case ops.Take(axis=axis):
                return self._taken(node, axis)
            case _ if len(given) > 1:
                pass
            case ops.Transpose(axes=axes):
                return length._replace(axis=axes.index(length.axis))
            case ops.Reshape() if (moved := _after_reshape(x, node, length.axis)) is not None:
                return length._replace(axis=moved)
            case ops.Slice() if node.shape[length.axis] == x.shape[length.axis]:
                return length
            case ops.Slice(ranges=ranges) if may_shorten and ranges[length.axis] == range(node.shape[length.axis]):
                return length._replace(
                    value=Builder(node.origin).op(ops.Minimum(), length.value, node.shape[length.axis])
                )
            case ops.AlongAxis(axis=axis) if axis != length.axis and not whole:
                return length
            case ops.Reduction(axes=axes) if length.axis not in axes:
                return length
            case ops.Elementwise() if all(arg.shape[length.axis] == 1 for arg in whole):
                return length
            case ops.Opaque(name="relax.floor_mod"):
                return length
            case ops.Opaque(name="relax.gather_nd") if whole == [x] and length.axis < node.args[1].rank - 1:
                return length
        raise UnsupportedError(_REFUSAL)

    def follow(self, results: Iterable[Node], may_shorten: bool) -> None:
        """Through the nodes that one operator has made. Only a slice from the start `may_shorten`."""
        for node in in_order(results, stop=self._known.__contains__) if self._any else ():
            if node not in self._known:
                self._known[node] = self._derived(node, may_shorten)
