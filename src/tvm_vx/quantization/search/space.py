"""The plans that a graph can have on a chip: its variables, and the plan that follows from a choice for each."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node
from tvm_vx.quantization.plan import FULL_LEVELS, Plan, TensorPlan
from tvm_vx.quantization.rounding.weights import keeps_its_numbers
from tvm_vx.quantization.search.layers import LayerPlans
from tvm_vx.quantization.statistics.format_groups import FormatGroup, FormatGroups
from tvm_vx.relay_passes.quantize.lower_per_channel import is_per_channel
from tvm_vx.target import Chip
from tvm_vx.target.cost.prices import board_of

NARROW, WIDE, EXACT, REQUANTIZED = FULL_LEVELS, "wide", "exact", "requantize"
Choice = str | int
"""uint8 with weights on so many levels, WIDE for 16 bits, or EXACT for fp32.

A quantized model's per-channel layer is WIDE as it was given, or else REQUANTIZED.
"""


@dataclass(frozen=True, eq=False)
class PrecisionVariable:
    """What takes one decision: a group of tensors, a layer, or a layer with the group that only it reads."""

    group: FormatGroup | None
    layer: str | None
    choices: tuple[Choice, ...]
    """The least accurate first. Fewer levels are not listed."""


Decisions = Mapping[PrecisionVariable, Choice]


class Space:
    def __init__(
        self,
        groups: FormatGroups,
        layers: LayerPlans,
        blank: Plan,
        chip: Chip,
        requantize: bool,
        exact: Collection[Node],
    ) -> None:
        """`blank` has all of a plan that is no precision. The layers among `exact` stay in fp32."""
        self.groups, self.layers, self.chip, self._blank, self._exact = groups, layers, chip, blank, exact
        self.per_channel: dict[str, list[Node]] = defaultdict(list)
        for node, name in groups.names.items():
            if requantize and is_per_channel(node) and keeps_its_numbers(node):
                self.per_channel[name].append(node)
        self.variables = self._variables()
        self._of_group = {each.group: each for each in self.variables if each.group}
        self._of_layer = {each.layer: each for each in self.variables if each.layer}
        self._readers = self._layers_at(operand=True)
        self._writers = self._layers_at(operand=False)
        self._always_int16 = self._groups_for_int16()

    def _sole_reader(self, group: FormatGroup) -> str | None:
        graph, members = self.groups.graph, set(group.nodes)
        readers = {self.groups.names[user] for node in members for user in graph.users[node] if user not in members}
        if group.pinned or len(readers) != 1 or any(map(graph.is_output, members)):
            return None
        (reader,) = readers
        steps = self.layers.steps.get(reader, ())
        return reader if steps and all(self.groups.at(step.args[0]) is group for step in steps) else None

    def _layer_choices(self, name: str) -> tuple[Choice, ...]:
        steps = self.layers.steps[name]
        inputs = (self.groups.own.get(self.groups.names.get(step.args[0], "")) for step in steps)
        if steps[0] in self._exact or any(each and each.unbounded for each in inputs):
            return (EXACT,)
        if delegate := self.chip.delegate:
            # A layer in fp32 would run on the shader, or on Teflon's CPU, where only a dense one may.
            return (NARROW, EXACT) if delegate.limits and steps[0].is_a(ops.Dense) else (NARROW,)
        return (NARROW, WIDE, EXACT) if "int16" in self.chip.convolutions else (NARROW, EXACT)

    def _variables(self) -> list[PrecisionVariable]:
        readers = {group: self._sole_reader(group) for group in dict.fromkeys(self.groups.of.values())}
        owned = {reader: group for group, reader in readers.items() if reader}
        variables = [
            PrecisionVariable(group, None, (WIDE, EXACT) if group.pinned else (NARROW, WIDE, EXACT))
            for group, reader in readers.items()
            if reader is None
        ]
        variables += [PrecisionVariable(owned.get(name), name, self._layer_choices(name)) for name in self.layers.steps]
        return variables + [PrecisionVariable(None, name, (REQUANTIZED, WIDE)) for name in self.per_channel]

    def _layers_at(self, operand: bool) -> dict[FormatGroup | None, list[PrecisionVariable]]:
        """For each group, the layers that read it, or else those that write it."""
        found = defaultdict(list)
        for name, steps in self.layers.steps.items():
            for group in dict.fromkeys(self.groups.at(step.args[0] if operand else step) for step in steps):
                found[group].append(self._of_layer[name])
        return found

    def _groups_for_int16(self) -> set[FormatGroup | None]:
        """Those that are int16 in 16 bits, whatever reads them."""
        found: set[FormatGroup | None] = {group for group in self._of_group if group.offset}
        if "int16" in board_of(self.chip.name).nn_matmuls:
            found |= {self.groups.at(arg) for node in self.groups.names if node.is_a(ops.Matmul) for arg in node.args}
        if not self.chip.writes_fp16:
            found |= {self.groups.at(steps[0]) for steps in self.layers.steps.values()}
        return found

    def deciding(self, nodes: Iterable[Node]) -> list[PrecisionVariable]:
        """The variables on which these nodes' formats depend."""
        found: list[PrecisionVariable] = []
        for node in nodes:
            if group := self.groups.at(node):
                found += [self._of_group[group], *self._readers[group], *self._writers[group]]
            if (name := self.groups.names.get(node)) in self._of_layer:
                found.append(self._of_layer[name])
        return list(dict.fromkeys(found))

    def _group_precision(self, group: FormatGroup, decisions: Decisions, wide: str | None) -> str:
        own = decisions[self._of_group[group]]
        of_readers = [decisions[each] for each in self._readers[group]]
        if own == EXACT or EXACT in of_readers or any(decisions[each] == EXACT for each in self._writers[group]):
            return "fp32"
        if self.chip.delegate and (group.pinned or own == WIDE):
            return "fp32"
        if group.pinned:
            return group.widest
        if own != WIDE:
            return "uint8"
        return wide or ("int16" if group in self._always_int16 or WIDE in of_readers else group.floating)

    def tensor_plan(self, name: str, decisions: Decisions, wide: str | None = None) -> TensorPlan:
        group = self.groups.of[name]
        precision = self._group_precision(group, decisions, wide)
        by_nn = name in self.layers.steps and decisions[self._of_layer[name]] != EXACT
        if by_nn and precision == "fp32" and self.chip.delegate:
            return self.groups.own[name].plan("uint8")
        if by_nn and (precision == "fp32" or (precision == "fp16" and not self.chip.writes_fp16)):
            # The NN engine writes no fp32, on some chips no fp16, and the twin has to round as it does.
            group = replace(self.groups.own[name], exact=False)
            precision = "fp16" if group.floating == "fp16" and not group.offset and self.chip.writes_fp16 else "int16"
        return group.plan(precision)

    def layer_choice(self, name: str, decisions: Decisions) -> Choice | None:
        return decisions[self._of_layer[name]] if name in self._of_layer else None

    @staticmethod
    def precision_and_levels(choice: Choice) -> tuple[str, int]:
        if isinstance(choice, int):
            return "uint8", choice
        return "int16" if choice == WIDE else "fp32", FULL_LEVELS

    def plan(self, decisions: Decisions, wide: str | None = None, wide_levels: Mapping[str, int] | None = None) -> Plan:
        """`wide` forces the precision of every widened tensor. `wide_levels` are for int16 weights."""
        layers = {}
        for name in self.layers.steps:
            precision, levels = self.precision_and_levels(decisions[self._of_layer[name]])
            levels = (wide_levels or {}).get(name, levels) if precision == "int16" else levels
            layers[name] = self.layers.plan(name, precision, levels)
        return replace(
            self._blank,
            tensors={name: self.tensor_plan(name, decisions, wide) for name in self.groups.of},
            layers=layers,
            per_channel={name: REQUANTIZED for name in self.per_channel if decisions[self._of_layer[name]] != WIDE},
        )

    def uniform(self, choice: Choice) -> Decisions:
        """One choice for every variable that has it. The others keep their numbers, in as few bits as they can."""

        def nearest(variable: PrecisionVariable) -> Choice:
            if choice in variable.choices:
                return choice
            return WIDE if WIDE in variable.choices else variable.choices[0]

        return {variable: nearest(variable) for variable in self.variables}
