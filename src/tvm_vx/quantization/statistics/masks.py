"""Additive masks, such as attention's. They never set a range, and work even if calibration saw no padding."""

from collections.abc import Iterator

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node, in_order
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.verification.measure.columns import LEAST_MASK, masked

_ADDS = (ops.Add, ops.Subtract, ops.Linear, ops.Movement)
_CARRIES_A_MASK = (*_ADDS, ops.Where, ops.Multiply, ops.Minimum, ops.Convert, ops.ReduceMax)
_MAKES_A_SWITCH = (ops.Movement, ops.Linear, ops.Multiply, ops.Cast, ops.Comparison, ops.LogicalNot)
_ADDED_MASK = -1e4


def _holds_a_mask(node: Node) -> bool:
    """A constant that is hugely negative wherever it is not small."""
    if not node.is_const or not node.is_real or not node.size or node.value.min() > -LEAST_MASK:
        return False
    return bool(masked(np.append(node.value.clip(-ops.FLOAT32_MAX).astype(np.float64), 1.0)).any())


def _writes_a_mask(node: Node) -> bool:
    if isinstance(line := node.operator, ops.Linear):  # m * -1e4, or (1 - m) * -1e4 multiplied out.
        ends = sorted((line.offset, line.gain + line.offset))
        return ends[0] <= -LEAST_MASK and abs(ends[1]) <= -1e-6 * ends[0]
    if isinstance(node.operator, ops.Pad):
        return node.operator.fill <= -LEAST_MASK
    return node.is_a(ops.Add, ops.Where, ops.Multiply, ops.Concat, ops.Weighted) and any(map(_holds_a_mask, node.args))


def _is_added_to_logits(graph: Graph, node: Node) -> bool:
    reached = graph.onwards([node], lambda each: each.is_a(*_ADDS))
    ends = [user for each in reached for user in graph.users[each] if user not in reached]
    is_added = any(each.is_a(ops.Add) for each in reached)
    return is_added and bool(ends) and all(end.is_a(ops.Softmax, ops.ReduceMax, ops.Exp) for end in ends)


class Masks:
    def __init__(self, graph: Graph, first: Sample) -> None:
        """The first sample tells an input that is a mask from one that holds logits."""
        given = {node: first[node.name] for node in graph.inputs if node.name in first and node.rank and node.size}
        self._added = [
            node
            for node, values in given.items()
            if node.is_real and ((values == 0) | (values <= -LEAST_MASK)).all() and _is_added_to_logits(graph, node)
        ]
        self.inputs = [node.name for node in self._added]
        """The inputs that are added to logits as they are."""
        writers = [node for node in graph.nodes if _writes_a_mask(node)]
        switches = [node for node in writers if node.is_a(ops.Linear, ops.Multiply)]
        switches += [node.args[0] for node in writers if node.is_a(ops.Where)]
        before = in_order(switches, stop=lambda node: not node.is_a(*_MAKES_A_SWITCH))
        self._switches = [node for node in before if node in given and np.isin(given[node], (0, 1)).all()]
        self.all_inputs = [node.name for node in (*self._added, *self._switches)]
        # A switch that is off by one step would leave a large part of the mask behind.
        switching = graph.onwards(self._switches, set(before).__contains__)
        self.tensors = switching | graph.onwards([*writers, *self._added], lambda node: node.is_a(*_CARRIES_A_MASK))
        """From what makes each mask to the softmax or the output that takes it."""

    def padded(self, sample: Sample, number: int) -> Iterator[Sample]:
        """For a sample with no padding, one with some: fewer positions share the attention, which widens ranges."""
        changed = {}
        for node in (*self._switches, *self._added):
            values = sample[node.name]
            if values.shape[-1] > 1 and (values == values.flat[0]).all():
                changed[node.name] = values = values.copy()
                kept = max(values.shape[-1] >> (1 + number % 3), 1)
                values[..., kept:] = _ADDED_MASK if node in self._added else not values.flat[0]
        yield from [sample | changed] if changed else ()
