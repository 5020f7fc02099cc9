"""Finding the cheapest mix of precisions that reaches an accuracy target.

Each tensor and layer has a few options, each with a measured noise and an estimated cost in cycles. For a
price of noise in cycles, each takes its cheapest option by itself. The price is then bisected, and every
plan that is tried is run on the samples.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tvm_vx.calibrate.sensitivity import Change, Judge
from tvm_vx.calibrate.statistics import Observed
from tvm_vx.calibrate.ties import Tie, Ties
from tvm_vx.ir import ops
from tvm_vx.ir.activations import clip_limits
from tvm_vx.ir.formats import keeps_its_numbers, rounded_weights
from tvm_vx.ir.graph import Node
from tvm_vx.ir.plan import FULL_LEVELS, LayerPlan, Plan, TensorPlan
from tvm_vx.relay_passes.lower_per_channel import exact_form, is_per_channel, requantized
from tvm_vx.target import Chip, costs

_NARROWER_LEVELS = (208, 170, 140, 114, 93, 76, 62, 50, 41, 33, 27, 22, 18, 15)
WIDE, REQUANTIZED = "wide", "requantize"


@dataclass(eq=False)
class Unit:
    """What takes one decision: a tie of tensors, a layer, or a layer with the tie that only it reads."""

    label: str
    tie: Tie | None = None
    layer: str | None = None
    options: dict[str | int, tuple[float, float]] = field(default_factory=dict)
    """The noise and the cycles of each: WIDE, REQUANTIZED, or uint8 with that many weight levels."""

    def choice(self, price: float, narrowing: bool) -> str | int:
        allowed = [key for key in self.options if narrowing or key not in _NARROWER_LEVELS]
        return min(allowed, key=lambda key: self.options[key][0] * price + self.options[key][1])


Decisions = Mapping[Unit, str | int]


class Space:
    """The plans that a graph can have on a chip."""

    def __init__(self, ties: Ties, observed: Observed, chip: Chip, requantize: bool) -> None:
        self._ties, self._observed, self._chip = ties, observed, chip
        self._noises: list[float] = []
        self.layers: dict[str, list[Node]] = defaultdict(list)
        self._per_channel: dict[str, list[Node]] = defaultdict(list)
        for node, name in ties.names.items():
            if node.is_a(ops.Weighted) and not keeps_its_numbers(node):
                self.layers[name].append(node)
            elif is_per_channel(node) and requantize:
                self._per_channel[name].append(node)
        owned = {tie: reader for tie in dict.fromkeys(ties.of.values()) if (reader := self._sole_reader(tie))}
        self.units = [
            Unit(tie.names[0], tie) for tie in dict.fromkeys(ties.of.values()) if not tie.pinned and tie not in owned
        ]
        inputs = {reader: tie for tie, reader in owned.items()}
        self.units += [Unit(name, inputs.get(name), name) for name in (*self.layers, *self._per_channel)]

    def _tie(self, node: Node) -> Tie | None:
        return self._ties.of.get(self._ties.names.get(node, ""))

    def _sole_reader(self, tie: Tie) -> str | None:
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
        sources = [layer.args[0] for layer in self.layers[name]]
        own = [self._ties.own.get(self._ties.names.get(x, "")) for x in sources]
        ranges = [
            tie.plan(precision) if tie else TensorPlan(precision, *_known_range(x)) for tie, x in zip(own, sources)
        ]
        return TensorPlan(precision, min(each.low for each in ranges), max(each.high for each in ranges))

    def _layer_plan(self, name: str, precision: str, levels: int = FULL_LEVELS) -> LayerPlan:
        means, moments = self._observed.input_means[name], self._observed.neighbours[name]
        if precision != "uint8" or not np.isfinite([*means, *moments]).all():
            return LayerPlan(self._input(name, precision), levels)
        down, across = np.clip(moments[1:] / (moments[0] or 1), 0, 0.95).round(2).tolist()
        return LayerPlan(
            self._input(name, precision), levels, tuple(float(f"{mean:.4g}") for mean in means), (down, across)
        )

    def plan(self, decisions: Decisions, wide: str | None = None) -> Plan:
        """`wide` forces the precision of every widened tensor."""
        plan, widened = Plan(), {unit.tie for unit, choice in decisions.items() if choice == WIDE}
        in_int16 = set()
        for unit, choice in decisions.items():
            if unit.layer in self.layers:
                precision = "int16" if choice == WIDE else "uint8"
                plan.layers[unit.layer] = self._layer_plan(
                    unit.layer, precision, choice if isinstance(choice, int) else FULL_LEVELS
                )
                in_int16 |= {self._tie(layer.args[0]) for layer in self.layers[unit.layer] if choice == WIDE}
            elif unit.layer and choice == REQUANTIZED:
                plan.per_channel[unit.layer] = REQUANTIZED
        if "float16" not in self._chip.convolutions["uint8"]:
            in_int16 |= {self._ties.of.get(name) for name in self.layers}
        for name, tie in self._ties.of.items():
            chosen = wide or ("int16" if tie in in_int16 else tie.floating)
            plan.tensors[name] = tie.plan(tie.floating if tie.pinned else chosen if tie in widened else "uint8")
        return plan

    def uniform(self, choice: str | int) -> Decisions:
        """One choice for every unit that has it."""

        def possible(unit: Unit) -> str | int:
            if unit.layer in self._per_channel:
                return WIDE
            return FULL_LEVELS if unit.layer and "int16" not in self._chip.convolutions else choice

        return {unit: possible(unit) for unit in self.units}

    def _changes(self, unit: Unit) -> tuple[Change, Change]:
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
        rounded = {node.args[1]: node for node in nodes}
        made = {weights: rounded_weights(node, plan.input.format, plan) for weights, node in rounded.items()}
        return activations, Change(weights={node: made[node.args[1]] for node in nodes})

    def _widening_cycles(self, unit: Unit) -> float:
        graph, cycles = self._ties.graph, 0.0
        for node in unit.tie.nodes if unit.tie else ():
            if clip_limits(node):  # In uint8 it is free; otherwise only a convolution can take it in.
                cycles += 0 if node.args[0].is_a(ops.Weighted) else costs.wide_clip(node.size)
            elif not node.copies_values:
                cycles += costs.wide_result(node.size, len(graph.users[node]))
            elif not node.is_a(ops.Reshape):
                cycles += costs.wide_copy(node.size)
        for layer in self.layers.get(unit.layer or "", ()):
            cycles += costs.wide_layer(self._chip, layer.args[1].size, layer.products)
            cycles += 0 if unit.tie else costs.conversion(layer.args[0].size)
        return cycles

    def _cycles_per_weight_bit(self, name: str) -> float:
        return sum(costs.weight_bit(self._chip, layer.args[1].size, layer.products) for layer in self.layers[name])

    def measure(self, judge: Judge, widening_weight: float) -> None:
        """Give each unit its options."""
        noises = self._noises = self._noises or judge.sensitivities(
            [change for unit in self.units for change in self._changes(unit)]
        )
        for unit, activations, weights in zip(self.units, noises[::2], noises[1::2]):
            if unit.layer in self._per_channel:
                nodes = self._per_channel[unit.layer]
                rescaling = sum(costs.rescaling(node.size) for node in nodes)
                unit.options = {
                    WIDE: (0, rescaling / (2 if exact_form(nodes[0]) == "split" else 1)),
                    REQUANTIZED: (weights, 0),
                }
                continue
            unit.options = {FULL_LEVELS: (activations + weights, 0)}
            if unit.layer is None or "int16" in self._chip.convolutions:
                unit.options[WIDE] = (0, self._widening_cycles(unit) * widening_weight + 1)
            if unit.layer and (per_bit := self._cycles_per_weight_bit(unit.layer)):
                for levels in _NARROWER_LEVELS:
                    ratio = FULL_LEVELS / levels
                    unit.options[levels] = (activations + weights * ratio**2, -per_bit * math.log2(ratio))

    def can_narrow(self) -> bool:
        return any(map(self._cycles_per_weight_bit, self.layers))


def _known_range(x: Node) -> tuple[float, float]:
    """Of a constant, or of a tensor that the source model quantized."""
    if x.is_const:
        return float(x.value.min()), float(x.value.max())
    return x.format.limits if x.format and x.format.axis is None else (0.0, 0.0)


def cycles_of(decisions: Decisions) -> float:
    return sum(unit.options[choice][1] for unit, choice in decisions.items())


def cheapest(
    units: Sequence[Unit], narrowing: bool, passes: Callable[[Decisions], bool], rounds: int
) -> Decisions | None:
    """The cheapest decisions along the price of noise that pass, or None if not even the most accurate do."""
    prices = {0.0}
    for unit in units:
        ordered = sorted(value for key, value in unit.options.items() if narrowing or key not in _NARROWER_LEVELS)
        for at, (noise, cycles) in enumerate(ordered):
            steps = ordered[at + 1 :] if at == 0 else ordered[at + 1 : at + 2]
            prices |= {
                1.001 * (cycles - other) / (more - noise) for more, other in steps if more > noise and cycles > other
            }
    ladder: list[Decisions] = []
    for price in sorted(prices):
        if (decisions := {unit: unit.choice(price, narrowing) for unit in units}) not in ladder[-1:]:
            ladder.append(decisions)
    ladder.append({unit: min(unit.options, key=lambda key: (unit.options[key][0], key != WIDE)) for unit in units})
    failing, passing, undoings = -1, len(ladder), rounds // 2
    while passing - failing > 1 and (rounds > 0 or passing == len(ladder)):
        middle, rounds = (failing + passing) // 2, rounds - 1
        failing, passing = (failing, middle) if passes(ladder[middle]) else (middle, passing)
    if passing == len(ladder):
        return None
    # The last step may have bought more than was needed, so see whether an earlier, dearer one can go.
    best = ladder[passing]
    widened = [unit for unit in units if best[unit] == WIDE and FULL_LEVELS in unit.options]
    noise = sum(unit.options[choice][0] for unit, choice in best.items())
    affordable = [unit for unit in widened if unit.options[FULL_LEVELS][0] < noise]
    for unit in sorted(affordable, key=lambda unit: -unit.options[WIDE][1])[:undoings]:
        if passes(trimmed := {**best, unit: FULL_LEVELS}):
            best = trimmed
    return best
