"""The choices that passes leave open. Rules give the defaults; the tuner searches the same options."""

from collections.abc import Collection, Mapping, Sequence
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
    offers: dict[Decision, OpenChoice] = field(default_factory=dict)
    """Every decision that the passes have come to."""

    def pick(self, knob: str, node: Node, options: Sequence[str], default: str) -> str:
        decision = (knob, describe(node))
        wanted = self.fixed.get(decision)
        chosen = wanted if wanted is not None and wanted in options else default
        offer = self.offers.setdefault(decision, OpenChoice(options, chosen, node))
        offer.weight += node.products // 256 + node.size + sum(arg.size for arg in node.args)
        return chosen


@dataclass
class ChoicesOfAPlan(Choices):
    """A saved plan keeps the directions of a recurrent layer as they were: apart, if it names a backward one."""

    tensors: Collection[str] = ()

    def pick(self, knob: str, node: Node, options: Sequence[str], default: str) -> str:
        start = f"{node.origin.source} | "
        roles = [name.removeprefix(start) for name in self.tensors if name.startswith(start)]
        if knob != "directions" or not roles:
            return super().pick(knob, node, options, default)
        return "apart" if any("backward" in role for role in roles) else "joined"
