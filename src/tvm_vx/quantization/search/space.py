"""The plans that a graph can have on a chip, and what each option costs in noise and in cycles."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.activations import clip_limits
from tvm_vx.ir.graph import Node, in_order
from tvm_vx.quantization.evaluation.evaluator import Change, PlanEvaluator
from tvm_vx.quantization.plan import FULL_LEVELS, WIDE_LEVELS, LayerPlan, Plan, TensorPlan
from tvm_vx.quantization.rounding.offsets import NOISE_LEFT
from tvm_vx.quantization.rounding.weights import corrected, keeps_its_numbers, rounded_weights
from tvm_vx.quantization.search.learned_rounding import LearnedRounding
from tvm_vx.quantization.search.solver import EXACT, NARROWER_LEVELS, REQUANTIZED, WIDE, Decisions, PrecisionVariable
from tvm_vx.quantization.statistics.format_groups import FormatGroup, FormatGroups, finite
from tvm_vx.quantization.statistics.observation import Observed
from tvm_vx.relay_passes.quantize.lower_per_channel import exact_form, is_per_channel, requantized
from tvm_vx.target import Chip
from tvm_vx.target.cost import rules
from tvm_vx.target.cost.prices import board_of

_LARGEST_MEAN = 1e29
_ALIKE = 1.3
# The mean of fewer rows than this corrects nothing on other data, and is much like the data itself.
_ROWS_FOR_A_MEAN = 8
# In a layer, and in a model whose package is large enough to be compressed.
_MANY_WEIGHTS, _WEIGHTS_OF_A_LARGE_MODEL = 100_000, 2_000_000
_WEIGHTS_WORTH_A_NODE, _MOST_REPRICING_WORK = 4_000, 6_000


@dataclass(frozen=True)
class Exact:
    """What stays in fp32, whatever else is decided."""

    ties: frozenset[FormatGroup] = frozenset()
    layers: frozenset[str] = frozenset()


class Space:
    def __init__(
        self,
        ties: FormatGroups,
        observed: Observed,
        rounder: LearnedRounding,
        chip: Chip,
        requantize: bool,
        exact: Collection[Node],
    ) -> None:
        """The layers among `exact` stay in fp32."""
        self._ties, self._observed, self._rounder, self._chip = ties, observed, rounder, chip
        self.arrangement = Plan()
        self._noises: list[float] = []
        self._layer_plans: dict[tuple[str, str, int], LayerPlan] = {}
        self.layers: dict[str, list[Node]] = defaultdict(list)
        self._per_channel: dict[str, list[Node]] = defaultdict(list)
        for node, name in ties.names.items():
            if node.is_a(ops.Weighted) and not keeps_its_numbers(node):
                self.layers[name].append(node)
            elif is_per_channel(node) and requantize:
                self._per_channel[name].append(node)
        self._readers: dict[FormatGroup | None, list[str]] = defaultdict(list)
        for name, steps in self.layers.items():
            self._readers[self._tie(steps[0].args[0])].append(name)
        self.required = Exact(layers=frozenset(name for name, nodes in self.layers.items() if nodes[0] in exact))
        # An output's last layers make its scores or its logits, or cannot be told from those that do.
        self._last = set(
            in_order(ties.graph.outputs, stop=lambda node: node.is_a(ops.Weighted) or node.origin.step is not None)
        )
        owned = {tie: reader for tie in dict.fromkeys(ties.of.values()) if (reader := self._sole_reader(tie))}
        self.units = [
            PrecisionVariable(tie.names[0], tie)
            for tie in dict.fromkeys(ties.of.values())
            if not tie.pinned and tie not in owned
        ]
        inputs = {reader: tie for tie, reader in owned.items()}
        self.units += [PrecisionVariable(name, inputs.get(name), name) for name in (*self.layers, *self._per_channel)]

    def _tie(self, node: Node) -> FormatGroup | None:
        return self._ties.of.get(self._ties.names.get(node, ""))

    def _sole_reader(self, tie: FormatGroup) -> str | None:
        graph, members = self._ties.graph, set(tie.nodes)
        readers = {self._ties.names[user] for node in tie.nodes for user in graph.users[node] if user not in members}
        if tie.pinned or len(readers) != 1 or any(map(graph.is_output, tie.nodes)):
            return None
        (reader,) = readers
        return (
            reader
            if reader in self.layers and all(self._tie(each.args[0]) is tie for each in self.layers[reader])
            else None
        )

    def _input(self, name: str, precision: str) -> TensorPlan:
        """Layers that read like parts of one wide tensor take one range, and so share its conversion."""
        own, tie = self._own_input(name, precision), self._tie(self.layers[name][0].args[0])
        others = [self._own_input(each, precision) for each in self._readers[tie]] if tie and tie.pinned else []
        width = own.high - own.low
        alike = [own, *(each for each in others if width / _ALIKE <= each.high - each.low <= width * _ALIKE)]
        return TensorPlan(precision, min(each.low for each in alike), max(each.high for each in alike))

    def _own_input(self, name: str, precision: str) -> TensorPlan:
        sources = [layer.args[0] for layer in self.layers[name]]
        own = [self._ties.own.get(self._ties.names.get(x, "")) for x in sources]
        ranges = [
            tie.plan(precision) if tie else TensorPlan(precision, *finite(_known_range(x)))
            for tie, x in zip(own, sources)
        ]
        return TensorPlan(precision, min(each.low for each in ranges), max(each.high for each in ranges))

    def _layer_plan(self, name: str, precision: str, levels: int = FULL_LEVELS) -> LayerPlan:
        if (key := (name, precision, levels)) not in self._layer_plans:
            self._layer_plans[key] = self._new_layer_plan(*key)
        return self._layer_plans[key]

    def _new_layer_plan(self, name: str, precision: str, levels: int) -> LayerPlan:
        means, moments = self._observed.input_means[name], self._observed.neighbours[name]
        if precision != "uint8" or not (np.abs([*means, *moments]) < _LARGEST_MEAN).all():
            return LayerPlan(self._input(name, precision), levels)
        down, across = np.clip(moments[1:] / (moments[0] or 1), 0, 0.95).round(2).tolist()
        given = self._input(name, precision)
        plan = LayerPlan(given, levels, (), (down, across), self._rounder.rounding_offsets(name, given, levels))
        rows = self._observed.fitted_count * sum(step.args[0].size for step in self.layers[name]) // means.size
        return corrected(plan, self.layers[name], means.tolist()) if rows >= _ROWS_FOR_A_MEAN else plan

    def plan(
        self,
        decisions: Decisions,
        wide: str | None = None,
        exact: Exact | None = None,
        wide_levels: Mapping[str, int] | None = None,
    ) -> Plan:
        """`wide` forces the precision of every widened tensor."""
        plan = Plan(
            structure=self.arrangement.structure,
            arrangement=self.arrangement.arrangement,
            input_levels=self._observed.input_levels,
        )
        widened = {unit.tie for unit, choice in decisions.items() if choice == WIDE}
        exact, in_int16 = exact or self.required, {tie for tie in self._ties.of.values() if tie.offset}
        for unit, choice in decisions.items():
            if unit.layer in self.layers:
                precision = "fp32" if unit.layer in exact.layers else "int16" if choice == WIDE else "uint8"
                levels = choice if isinstance(choice, int) and precision == "uint8" else FULL_LEVELS
                levels = wide_levels.get(unit.layer, levels) if wide_levels and precision == "int16" else levels
                plan.layers[unit.layer] = self._layer_plan(unit.layer, precision, levels)
                in_int16 |= self._ties_at(layer.args[0] for layer in self.layers[unit.layer] if choice == WIDE)
            elif unit.layer and choice == REQUANTIZED:
                plan.per_channel[unit.layer] = REQUANTIZED
        if "int16" in board_of(self._chip.name).nn_matmuls:
            in_int16 |= self._ties_at(arg for node in self._ties.names if node.is_a(ops.Matmul) for arg in node.args)
        if not self._chip.writes_fp16:
            in_int16 |= self._ties_at(nodes[0] for nodes in self.layers.values())
        in_fp32 = exact.ties | self._ties_at(
            node for name in exact.layers for layer in self.layers[name] for node in (layer, layer.args[0])
        )
        for name, tie in self._ties.of.items():
            chosen = wide or ("int16" if tie in in_int16 else tie.floating)
            precision = (
                "fp32" if tie in in_fp32 else tie.widest if tie.pinned else chosen if tie in widened else "uint8"
            )
            by_nn = name in plan.layers and name not in exact.layers
            unwritten = precision == "fp32" or (precision == "fp16" and not self._chip.writes_fp16)
            plan.tensors[name] = self._widest_sums(name) if by_nn and unwritten else tie.plan(precision)
        return plan

    def _widest_sums(self, layer: str) -> TensorPlan:
        """The NN engine writes no fp32, on some chips no fp16, and the twin has to round as it does."""
        own = replace(self._ties.own[layer], exact=False)
        in_fp16 = own.floating == "fp16" and not own.offset and self._chip.writes_fp16
        return own.plan("fp16" if in_fp16 else "int16")

    def _ties_at(self, nodes: Iterable[Node]) -> set[FormatGroup]:
        return {tie for node in nodes if (tie := self._tie(node))}

    def uniform(self, choice: str | int) -> Decisions:
        """One choice for every unit that has it."""

        def possible(unit: PrecisionVariable) -> str | int:
            if unit.layer in self._per_channel:
                return WIDE
            return FULL_LEVELS if unit.layer and "int16" not in self._chip.convolutions else choice

        return {unit: possible(unit) for unit in self.units}

    def _changes(self, unit: PrecisionVariable) -> tuple[Change, Change]:
        """Rounding the unit's activations to uint8, and rounding its weights."""
        if unit.layer in self._per_channel:
            nodes = self._per_channel[unit.layer]
            _, weights, bias = requantized(nodes[0]).args
            return Change(), Change(weights=dict.fromkeys(nodes, (weights, bias)))
        stored = unit.tie.plan("uint8").format if unit.tie else None
        activations = Change(dict.fromkeys(unit.tie.nodes, stored) if unit.tie and stored else {})
        if unit.layer is None:
            return activations, Change()
        plan, nodes = self._layer_plan(unit.layer, "uint8"), self.layers[unit.layer]
        if unit.tie is None and (own := plan.input.format):
            activations = Change(input_roundings=dict.fromkeys(nodes, own))
        return activations, Change(weights=weights_under(nodes, plan))

    def _widening_cycles(self, unit: PrecisionVariable) -> float:
        graph, cycles = self._ties.graph, 0.0
        for node in unit.tie.nodes if unit.tie else ():
            if clip_limits(node):  # In uint8 it is free; otherwise only a convolution can take it in.
                cycles += 0 if node.args[0].is_a(ops.Weighted) else rules.wide_clip(node.size)
            elif not node.copies_values:
                cycles += rules.wide_result(node.size, len(graph.users[node]))
            elif not node.is_a(ops.Reshape):
                cycles += rules.wide_copy(node.size)
            cycles += sum(rules.wide_product(self._chip, x.products) for x in graph.users[node] if x.is_a(ops.Matmul))
            joins = [self._tie(user) for user in graph.users[node] if user.is_a(ops.Concat)]
            if any(tie and tie.pinned for tie in joins):  # It has to become wide there anyway.
                cycles -= rules.conversion(3 * node.size)
            sums = [each for each in (node, *graph.users[node]) if each.is_a(ops.Add) and each.rank == 4]
            cycles += sum(rules.wide_sum(each.size) for each in sums)
        for layer in self.layers.get(unit.layer or "", ()):
            cycles += rules.wide_layer(self._chip, layer.args[1].size, layer.products)
            if max(layer.as_(ops.Windowed).strides) > 1:
                cycles += rules.wide_stride(self._chip, layer.args[0].size)
            cycles += 0 if unit.tie else rules.conversion(layer.args[0].size)
        return cycles

    def _cycles_per_weight_bit(self, name: str) -> float:
        return sum(
            rules.weight_bit(self._chip, layer.args[1].size, layer.products)
            for layer in self.layers[name]
            if layer not in self._last
        )

    def measure(self, judge: PlanEvaluator, widening_weight: float, exact: Exact) -> None:
        """Give each unit its options."""
        noises = self._noises = self._noises or judge.sensitivities(
            [change for unit in self.units for change in self._changes(unit)]
        )
        for unit, activations, weights in zip(self.units, noises[::2], noises[1::2]):
            if unit.layer in self._per_channel:
                nodes = self._per_channel[unit.layer]
                rescaling = sum(rules.rescaling(node.size) for node in nodes)
                unit.options = {
                    WIDE: (0, rescaling / (2 if exact_form(nodes[0]) == "split" else 1)),
                    REQUANTIZED: (weights, 0),
                }
                continue
            if unit.layer in exact.layers or (unit.layer is None and unit.tie in exact.ties):
                unit.options = {WIDE: (0, 0)}
                continue
            unit.options = {FULL_LEVELS: (activations + weights, 0)}
            if unit.layer is None or "int16" in self._chip.convolutions:
                unit.options[WIDE] = (0, self._widening_cycles(unit) * widening_weight + 1)
            if unit.layer and (per_bit := self._cycles_per_weight_bit(unit.layer)):
                for levels in NARROWER_LEVELS:
                    ratio = FULL_LEVELS / levels
                    unit.options[levels] = (activations + weights * ratio**2, -per_bit * math.log2(ratio))

    def wide_levels(self, noise: float) -> dict[str, int]:
        """The fewest that large layers need in int16, if together they may add this noise. It follows `measure`."""
        weights = {name: steps[0].args[1].value for name, steps in self.layers.items()}
        weights = {name: each for name, each in weights.items() if each.size >= _MANY_WEIGHTS}
        total, found = sum(each.size for each in weights.values()), {}
        for unit, in_uint8 in zip(self.units, self._noises[1::2]):
            if unit.layer in weights and total >= _WEIGHTS_OF_A_LARGE_MODEL:
                ends = float(weights[unit.layer].min()), float(weights[unit.layer].max())
                span = 2**16 * Format.int16(*ends).scale / Format.uint8(*ends).scale
                allowed = noise * weights[unit.layer].size / total
                enough = (each for each in WIDE_LEVELS if in_uint8 / NOISE_LEFT * (span / each) ** 2 <= allowed)
                found[unit.layer] = next(enough, FULL_LEVELS)
        return found

    @property
    def tail(self) -> list[PrecisionVariable]:
        """The tensors from the last layers to the outputs."""
        return [unit for unit in self.units if unit.tie and not unit.layer and self._last.issuperset(unit.tie.nodes)]

    def can_be_repriced(self) -> bool:
        """Whether the graph is small enough to be lowered once for each unit."""
        nodes = self._ties.graph.nodes
        work = len(nodes) + sum(node.size for node in nodes if node.is_const) // _WEIGHTS_WORTH_A_NODE
        return len(self.units) * work <= _MOST_REPRICING_WORK

    def most_saved_by_narrowing(self) -> float:
        return sum(map(self._cycles_per_weight_bit, self.layers)) * math.log2(FULL_LEVELS / min(NARROWER_LEVELS))

    def cycles_in_uint8(self) -> float:
        nodes = [node for node in self._ties.names if not node.copies_values and not clip_limits(node)]
        layers = [(node.args[1].size, node.products) for node in nodes if node.is_a(ops.Weighted)]
        return rules.uint8_model(self._chip, layers, (node.size for node in nodes))

    def beyond_16_bits(self, judge: PlanEvaluator) -> list[PrecisionVariable]:
        """A unit for each tensor and layer that could go from its widest format to fp32."""
        wide, changes = self.plan(self.uniform(WIDE)), dict[PrecisionVariable, tuple[Change, float]]()
        for tie in dict.fromkeys(self._ties.of.values()):
            formats = {node: wide.tensors[self._ties.names[node]].format for node in tie.nodes}
            if rounded := {node: each for node, each in formats.items() if each and not node.is_a(ops.Weighted)}:
                cycles = sum(rules.wide_result(node.size, 1) for node in rounded)
                changes[PrecisionVariable(tie.names[0], tie)] = Change(rounded), cycles
        for name, nodes in self.layers.items():
            if given := wide.layers[name].input.format:
                stored = wide.tensors[name].format if name in wide.tensors else None
                weights = weights_under(nodes, wide.layers[name])
                change = Change(dict.fromkeys(nodes, stored) if stored else {}, dict.fromkeys(nodes, given), weights)
                changes[PrecisionVariable(name, layer=name)] = (
                    change,
                    sum(rules.float_layer(node.products) for node in nodes),
                )
        noises = judge.sensitivities([change for change, _ in changes.values()])
        for (unit, (_, cycles)), noise in zip(changes.items(), noises):
            unit.options = {WIDE: (noise, 0), EXACT: (0, cycles)}
        return list(changes)

    def exact(self, decisions: Decisions) -> Exact:
        """From decisions on the units of `beyond_16_bits`."""
        units = [unit for unit, choice in decisions.items() if choice == EXACT]
        layers = self.required.layers | {unit.layer for unit in units if unit.layer}
        return Exact(frozenset(unit.tie for unit in units if unit.tie), layers)


def _known_range(x: Node) -> tuple[float, float]:
    """Of a constant, or of a tensor that the source model quantized."""
    if x.is_const:
        return float(x.value.min()), float(x.value.max())
    return x.format.limits if x.format and x.format.axis is None else (0.0, 0.0)


def weights_under(steps: list[Node], plan: LayerPlan) -> dict[Node, tuple[Node, Node]]:
    """The rounded weights and bias of each time step of a layer."""
    rounded = {node.args[1]: node for node in steps}
    made = {weights: rounded_weights(node, plan.input.format, plan) for weights, node in rounded.items()}
    return {node: made[node.args[1]] for node in steps}
