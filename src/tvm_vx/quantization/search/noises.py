"""Measuring: the noise that each choice of each variable adds to the outputs."""

import enum
from collections.abc import Mapping, Sequence

from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node, in_order
from tvm_vx.quantization.evaluation.evaluator import PlanEvaluator
from tvm_vx.quantization.evaluation.sensitivity import Change, sensitivities
from tvm_vx.quantization.plan import FULL_LEVELS, NARROWER_LEVELS, WIDE_LEVELS, Plan
from tvm_vx.quantization.rounding.offsets import NOISE_LEFT
from tvm_vx.quantization.search.layers import weights_under
from tvm_vx.quantization.search.space import EXACT, NARROW, REQUANTIZED, WIDE, Choice, PrecisionVariable, Space
from tvm_vx.relay_passes.quantize.lower_per_channel import requantized

Options = Mapping[PrecisionVariable, Mapping[Choice, float]]
"""The noise of each choice that is open to a variable."""


class Fp32(enum.Enum):
    """What may be in fp32. A layer then runs on the shader, where nobody has published what a product costs."""

    NOTHING, TENSORS, LAYERS = enum.auto(), enum.auto(), enum.auto()


# In a layer, and in a model whose package is large enough to be compressed.
_MANY_WEIGHTS, _WEIGHTS_OF_A_LARGE_MODEL = 100_000, 2_000_000
# Reading fewer weights than this takes less time than starting the layer.
_WEIGHTS_WORTH_NARROWING = 4_096


def changes_under(space: Space, plan: Plan) -> list[Change]:
    """For each variable, all the rounding that `plan` gives it. A layer's result counts as the layer's."""
    changes = []
    for variable in space.variables:
        change, layer = Change(), plan.layers.get(variable.layer or "")
        for node in variable.group.nodes if variable.group else ():
            if (stored := plan.tensors[space.groups.names[node]].format) and not node.is_a(ops.Weighted):
                change.roundings[node] = stored
        if variable.layer and layer and (given := layer.input.format):
            steps, result = space.layers.steps[variable.layer], plan.tensors.get(variable.layer)
            change.roundings |= dict.fromkeys(steps, result.format) if result and result.format else {}
            change.input_roundings, change.weights = dict.fromkeys(steps, given), weights_under(steps, layer)
        changes.append(change)
    return changes


def narrowable_layers(space: Space) -> list[str]:
    """An output's last layers make its scores or its logits, or cannot be told from those that do."""

    def ends_the_tail(node: Node) -> bool:
        return node.is_a(ops.Weighted) or node.origin.step is not None

    last = set(in_order(space.groups.graph.outputs, stop=ends_the_tail))
    return [
        name
        for name, steps in space.layers.steps.items()
        if space.chip.compresses_weights and steps[0].args[1].size >= _WEIGHTS_WORTH_NARROWING
        if not last.issuperset(steps)
    ]


class Noises:
    def __init__(self, space: Space, evaluator: PlanEvaluator) -> None:
        self._space, self._evaluator = space, evaluator
        self._in_8_bits: dict[PrecisionVariable, tuple[float, float]] = {}
        """Of each variable's activations, and of its weights."""
        self._in_16_bits: dict[PrecisionVariable, float] = {}

    def _narrow_changes(self, variable: PrecisionVariable) -> tuple[Change, Change]:
        """Rounding its activations to uint8, and rounding its weights."""
        space, group = self._space, variable.group
        if variable.layer in space.per_channel:
            steps = space.per_channel[variable.layer]
            _, weights, bias = requantized(steps[0]).args
            return Change(), Change(weights=dict.fromkeys(steps, (weights, bias)))
        if NARROW not in variable.choices:
            return Change(), Change()
        stored = group.plan("uint8").format if group else None
        activations = Change(dict.fromkeys(group.nodes, stored) if group and stored else {})
        if variable.layer is None:
            return activations, Change()
        plan, steps = space.layers.plan(variable.layer, "uint8"), space.layers.steps[variable.layer]
        if group is None and (own := plan.input.format):
            activations = Change(input_roundings=dict.fromkeys(steps, own))
        return activations, Change(weights=weights_under(steps, plan))

    def _measure(self, with_fp32: bool) -> None:
        """What is still missing, in one go, since the passes back through the graph take most of the time."""
        space = self._space
        narrow = [] if self._in_8_bits else [x for variable in space.variables for x in self._narrow_changes(variable)]
        wide = changes_under(space, space.plan(space.uniform(WIDE))) if with_fp32 and not self._in_16_bits else []
        if narrow or wide:
            noises = sensitivities(self._evaluator, [*narrow, *wide])
            self._in_8_bits |= zip(space.variables, zip(noises[: len(narrow) : 2], noises[1 : len(narrow) : 2]))
            self._in_16_bits |= zip(space.variables, noises[len(narrow) :])

    def options(self, fp32: Fp32, narrowed: Sequence[str] = ()) -> Options:
        """Without fp32, 16 bits count as exact. The `narrowed` layers may have fewer levels."""
        self._measure(with_fp32 := fp32 is not Fp32.NOTHING)
        found = {}
        for variable, (activations, weights) in self._in_8_bits.items():
            wide = self._in_16_bits[variable] if with_fp32 else 0.0
            noises: dict[Choice, float] = {NARROW: wide + activations + weights, REQUANTIZED: weights, WIDE: wide}
            if (wide > 0 and (fp32 is Fp32.LAYERS or variable.layer is None)) or variable.choices == (EXACT,):
                noises[EXACT] = 0.0
            found[variable] = {choice: noises[choice] for choice in variable.choices if choice in noises}
            for levels in NARROWER_LEVELS if variable.layer in narrowed and NARROW in variable.choices else ():
                found[variable][levels] = wide + activations + weights * (FULL_LEVELS / levels) ** 2
        return found

    def wide_levels(self, noise: float) -> dict[str, int]:
        """The fewest that large layers need in int16, if together they may add this noise."""
        weights = {name: steps[0].args[1].value for name, steps in self._space.layers.steps.items()}
        weights = {name: each for name, each in weights.items() if each.size >= _MANY_WEIGHTS}
        total, found = sum(each.size for each in weights.values()), {}
        if total < _WEIGHTS_OF_A_LARGE_MODEL:
            return {}
        self._measure(with_fp32=False)
        for variable, (_, in_uint8) in self._in_8_bits.items():
            if variable.layer in weights:
                own = weights[variable.layer]
                ends = float(own.min()), float(own.max())
                span = 2**16 * Format.int16(*ends).scale / Format.uint8(*ends).scale
                allowed = noise * own.size / total
                enough = (each for each in WIDE_LEVELS if in_uint8 / NOISE_LEFT * (span / each) ** 2 <= allowed)
                found[variable.layer] = next(enough, FULL_LEVELS)
        return found
