"""Inputs that never vary in the calibration data. They set no range, for themselves or for what follows from them."""

from collections.abc import Collection

from tvm_vx.errors import InputError
from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.runtime.inputs.samples import Sample

# More values than this show a range by themselves, even if every sample has the same.
_FEW_VALUES = 8


class Unvaried:
    def __init__(self, first: Sample) -> None:
        self._first: dict[str, Array] = {name: values.copy() for name, values in first.items() if values.size}
        self._given, self._count = set(self._first), 0

    def add(self, sample: Sample) -> None:
        self._first = {name: x for name, x in self._first.items() if name in sample and (sample[name] == x).all()}
        self._count += 1

    def names(self, excused: Collection[str]) -> list[str]:
        """`excused` are masks, state and the like, which have their ranges from elsewhere."""
        uniform = [name for name, x in self._first.items() if (x == x.flat[0]).all()]
        few = [name for name, x in self._first.items() if x.size <= _FEW_VALUES and self._count > 1]
        judged = self._given.difference(excused)
        if judged and judged.issubset(uniform) and any(self._first[name].size > 1 for name in judged):
            name = min(judged)
            value = self._first[name].flat[0] + 0
            raise InputError(
                f"--calibration: every value of '{name}' is {value:g}, which says nothing about "
                "its range. Give real samples."
            )
        return sorted(judged.intersection([*uniform, *few]))


def following(graph: Graph, name: str) -> set[Node]:
    """The real tensors whose size depends on an input. An integer that only compares or picks sets none."""
    starts = [node for node in graph.inputs if node.name == name]
    reached = graph.onwards(starts, lambda node: node.dtype != "bool" and not node.is_a(ops.ArgExtreme, ops.Take))
    reached = graph.onwards(reached, lambda node: node.is_real and not reached.isdisjoint(node.data_args))
    return graph.onwards([node for node in reached if node.is_real], lambda node: node.is_real or node.dtype == "tuple")
