"""The plan of one layer in each precision: its input's range, its weights' rounding and its bias's correction."""

from collections import defaultdict

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node, weights_key
from tvm_vx.quantization.plan import FULL_LEVELS, LayerPlan, TensorPlan
from tvm_vx.quantization.rounding.weights import corrected, keeps_its_numbers, rounded_weights
from tvm_vx.quantization.search.learned_rounding import LearnedRounding
from tvm_vx.quantization.statistics.format_groups import FormatGroup, FormatGroups, finite
from tvm_vx.quantization.statistics.observation import Observed

_LARGEST_MEAN = 1e29
_ALIKE = 1.3
# The mean of fewer rows than this corrects nothing on other data, and is much like the data itself.
_ROWS_FOR_A_MEAN = 8


def _known_range(x: Node) -> tuple[float, float]:
    """Of a constant, or of a tensor that the source model quantized."""
    if x.is_const:
        return float(x.value.min()), float(x.value.max())
    return x.format.limits if x.format and x.format.axis is None else (0.0, 0.0)


def _covering(ranges: list[TensorPlan]) -> TensorPlan:
    return TensorPlan(ranges[0].precision, min(each.low for each in ranges), max(each.high for each in ranges))


def weights_under(steps: list[Node], plan: LayerPlan) -> dict[Node, tuple[Node, Node]]:
    """The rounded weights and bias of each time step of a layer."""
    keys = {node: weights_key(node) for node in steps}
    examples = {key: node for node, key in keys.items()}
    made = {key: rounded_weights(node, plan.input.format, plan) for key, node in examples.items()}
    return {node: made[key] for node, key in keys.items()}


class LayerPlans:
    def __init__(self, groups: FormatGroups, observed: Observed, rounding: LearnedRounding) -> None:
        self._groups, self._observed, self._rounding = groups, observed, rounding
        self._known: dict[tuple[str, str, int], LayerPlan] = {}
        steps, self._readers = defaultdict(list), defaultdict[FormatGroup | None, list[str]](list)
        for node, name in groups.names.items():
            if node.is_a(ops.Weighted) and not keeps_its_numbers(node):
                steps[name].append(node)
        self.steps: dict[str, list[Node]] = dict(steps)
        """Each layer that a plan names, with its nodes. An unrolled one has a node for each time step."""
        for name, (first, *_) in self.steps.items():
            self._readers[groups.at(first.args[0])].append(name)

    def _own_input(self, name: str, precision: str) -> TensorPlan:
        sources = {self._groups.names.get(step.args[0], step): step.args[0] for step in self.steps[name]}
        ranges = []
        for key, x in sources.items():
            own = self._groups.own.get(key) if isinstance(key, str) else None
            ranges.append(own.plan(precision) if own else TensorPlan(precision, *finite(_known_range(x))))
        return _covering(ranges)

    def input_plan(self, name: str, precision: str) -> TensorPlan:
        """Layers that read like parts of one wide tensor take one range, and so share its conversion."""
        own, group = self._own_input(name, precision), self._groups.at(self.steps[name][0].args[0])
        others = [self._own_input(each, precision) for each in self._readers[group]] if group and group.pinned else []
        width = own.high - own.low
        return _covering([own, *(each for each in others if width / _ALIKE <= each.high - each.low <= width * _ALIKE)])

    def _new_plan(self, name: str, precision: str, levels: int) -> LayerPlan:
        means, moments = self._observed.input_means[name], self._observed.neighbours[name]
        given, steps = self.input_plan(name, precision), self.steps[name]
        if precision != "uint8" or not (np.abs([*means, *moments]) < _LARGEST_MEAN).all():
            return LayerPlan(given, levels)
        down, across = np.clip(moments[1:] / (moments[0] or 1), 0, 0.95).round(2).tolist()
        plan = LayerPlan(given, levels, (), (down, across), self._rounding.rounding_offsets(name, given, levels))
        rows = self._observed.fitted_count * sum(step.args[0].size for step in steps) // means.size
        return corrected(plan, steps, means.tolist()) if rows >= _ROWS_FOR_A_MEAN else plan

    def plan(self, name: str, precision: str, levels: int = FULL_LEVELS) -> LayerPlan:
        if (key := (name, precision, levels)) not in self._known:
            self._known[key] = self._new_plan(*key)
        return self._known[key]
