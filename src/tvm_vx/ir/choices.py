"""The choices that passes leave open. Rules give the defaults; the tuner searches the same options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tvm_vx.ir.graph import Node

Decision = tuple[str, str]
"""What is decided, and the description of the layers it is decided for."""
STRUCTURAL = ("cells", "directions")
"""The choices that are made before calibration, and so shape the graph that a plan names."""


def describe(node: Node) -> str:
    """Equal for layers that cost the same, in any model."""
    operands = " ".join(f"{arg.format.dtype if arg.format else arg.dtype}{list(arg.shape)}" for arg in node.args)
    attrs = " ".join(f"{name}={value}" for name, value in sorted(node.operator.attributes.items()))
    return f"{node.op} {operands} {attrs}".strip()


@dataclass
class OpenChoice:
    options: Sequence[str]
    chosen: str
    example: Node
    weight: int = 0
    """A rough share of the model's cost, so that the heaviest layers are tuned first."""


@dataclass
class Choices:
    fixed: Mapping[Decision, str] = field(default_factory=dict)
    of_layers: dict[str, Mapping[str, str]] = field(default_factory=dict)
    """For a knob, the option of each layer that is named. It goes before `fixed`."""
    offers: dict[Decision, OpenChoice] = field(default_factory=dict)
    """Every decision that the passes have come to."""
    _taken: dict[tuple[str, str], str] = field(default_factory=dict)

    def pick(self, knob: str, node: Node, options: Sequence[str], default: str) -> str:
        decision = (knob, describe(node))
        wanted = self.of_layers.get(knob, {}).get(node.origin.source) or self.fixed.get(decision)
        chosen = wanted if wanted is not None and wanted in options else default
        offer = self.offers.setdefault(decision, OpenChoice(options, chosen, node))
        offer.weight += node.products // 256 + node.size + sum(arg.size for arg in node.args)
        self._taken[knob, node.origin.source] = chosen
        return chosen

    def taken(self, knob: str) -> dict[str, str]:
        """The option that each layer got, by its name."""
        return {layer: option for (each, layer), option in self._taken.items() if each == knob}
