"""The choices that passes leave open. Cost or a rule gives the defaults; the tuner searches the same options."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tvm_vx.ir.graph import Node

Decision = tuple[str, str]
"""What is decided, and the description of the layers it is decided for."""
FOLDS = ("activation", "depthwise", "focus", "gate", "pointwise", "shuffle", "siblings", "sum")
"""Those that fold several operators into others, and so change what is rounded."""
STRUCTURAL = ("cells", "directions", *FOLDS)
"""The choices that are made before calibration, and so shape the graph that a plan names."""
GIVEN = "given"
_CLEAR_GAIN = 0.02
# These make tensors or weights share a scale, which may cost accuracy.
_GAINS = dict.fromkeys(("depthwise", "siblings", "sum"), 0.12)


def describe(node: Node) -> str:
    """Equal for layers that cost the same, in any model."""
    operands = " ".join(f"{arg.format.dtype if arg.format else arg.dtype}{list(arg.shape)}" for arg in node.args)
    attrs = " ".join(f"{name}={value}" for name, value in sorted(node.operator.attributes.items()))
    return f"{node.op} {operands} {attrs}".strip()


def _singled_out(node: Node) -> str:
    """For a layer that chooses otherwise than its equals, since it has other neighbours."""
    return f"{describe(node)} at {node.origin.source}"


@dataclass
class OpenChoice:
    options: Sequence[str]
    chosen: str
    example: Node
    weight: int = 0
    """A rough share of the model's cost, so that the heaviest layers are tuned first."""
    cycles: Mapping[str, float] = field(default_factory=dict)
    """Of each option, where cost has chosen."""


class Cycles(NamedTuple):
    likely: float
    cautious: float


Costs = Mapping[str, Cycles]
Price = Callable[[Sequence[Node], Sequence[Node]], Cycles]
"""Of computing some results from some operands."""
Form = Callable[[], Sequence[Node]]
"""Makes the results of one way to compute them."""


def _cheapest(costs: Costs, gain: float) -> str:
    """The first, unless another is clearly faster at cautious prices, and no slower at likely ones."""
    (first, given), *others = costs.items()
    faster = [name for name, cost in others if cost.cautious < (1 - gain) * given.cautious]
    faster = [name for name in faster if costs[name].likely <= given.likely]
    return min(faster, key=lambda name: sum(costs[name]), default=first)


@dataclass
class Choices:
    fixed: Mapping[Decision, str] = field(default_factory=dict)
    of_layers: dict[str, Mapping[str, str]] = field(default_factory=dict)
    """For a knob, the option of each layer that is named. It goes before `fixed`."""
    offers: dict[Decision, OpenChoice] = field(default_factory=dict)
    """Every decision that the passes have come to."""
    price: Price | None = None
    """Without it, a layer for which nothing is fixed stays as it is given."""
    usual: Mapping[str, str] = field(default_factory=dict)
    """For a knob, the option of every layer for which nothing else says one."""
    _taken: dict[tuple[str, str], str] = field(default_factory=dict)

    def _wanted(self, knob: str, node: Node, options: Sequence[str]) -> str | None:
        named = self.of_layers.get(knob, {}).get(node.origin.source)
        wanted = named or self.fixed.get((knob, _singled_out(node))) or self.fixed.get((knob, describe(node)))
        wanted = wanted or self.usual.get(knob)
        return wanted if wanted in options else None

    def pick(self, knob: str, node: Node, options: Sequence[str], default: str, costs: Costs | None = None) -> str:
        chosen = self._wanted(knob, node, options) or default
        offer = self.offers.setdefault((knob, describe(node)), OpenChoice(options, chosen, node))
        if offer.chosen != chosen:
            offer = self.offers.setdefault((knob, _singled_out(node)), OpenChoice(options, chosen, node))
        offer.cycles = offer.cycles or {option: cost.likely for option, cost in (costs or {}).items()}
        offer.weight += node.products // 256 + node.size + sum(arg.size for arg in node.args)
        self._taken[knob, node.origin.source] = chosen
        return chosen

    def cheapest(self, knob: str, node: Node, forms: Mapping[str, Form], operands: Sequence[Node]) -> Sequence[Node]:
        """The results of the form that is fixed for `node`, or else of the fastest. The first form is the given one."""
        options, made = list(forms), functools.cache(lambda name: forms[name]())
        # A plan names a layer by its source, so all of one source choose alike.
        usual = self._taken.get((knob, node.origin.source)) if knob in STRUCTURAL else None
        usual = self._wanted(knob, node, options) or (usual if usual in options else None)
        costs = None
        if usual is None and self.price and len(options) > 1:
            costs = {name: self.price(made(name), operands) for name in options}
            usual = _cheapest(costs, _GAINS.get(knob, _CLEAR_GAIN))
        return made(self.pick(knob, node, options, usual or options[0], costs))

    def either(self, knob: str, node: Node, name: str, other: Callable[[], Node], operands: Sequence[Node]) -> Node:
        """`node` as it is given, or in one other form."""
        return self.cheapest(knob, node, {GIVEN: lambda: [node], name: lambda: [other()]}, operands)[0]

    def taken(self, knob: str) -> dict[str, str]:
        """The option that each layer got, by its name."""
        return {layer: option for (each, layer), option in self._taken.items() if each == knob}

    @property
    def folds(self) -> dict[str, dict[str, str]]:
        """For each kind of fold, the layers that took another form than the given one."""
        found = {knob: {name: form for name, form in self.taken(knob).items() if form != GIVEN} for knob in FOLDS}
        return {knob: layers for knob, layers in found.items() if layers}
