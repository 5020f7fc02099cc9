"""What a recurrent cell computes, and the builder for one of its time steps."""

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from tvm_vx.formats import Format

if TYPE_CHECKING:
    from tvm_vx.ir.builders.activations import Activation
    from tvm_vx.ir.builders.builder import Builder
    from tvm_vx.ir.graph import Node

CELL_ROLE = "cell state"


@dataclass(frozen=True)
class Cell:
    """What one direction computes at each step."""

    gates: str
    """One letter for each block of weight rows. "ifoc" is an LSTM; "ioc" and "foc" couple the missing gate
    to the other one; "zrh" is a GRU, and "h" a plain RNN."""
    activations: tuple["Activation", ...]
    """For an LSTM: of the gates, the candidate and the cell. For a GRU: of the gates and the candidate."""
    reverse: bool = False
    gate_clip: float | None = None
    cell_clip: float | None = None
    projection_clip: float | None = None
    linear_before_reset: bool = False
    hidden_format: Format | None = None
    cell_format: Format | None = None

    @property
    def is_lstm(self) -> bool:
        return "c" in self.gates

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_text(text: str) -> "Cell":
        from tvm_vx.ir.builders.activations import Activation  # Activations are built from operators, which hold cells.

        described = json.loads(text)
        described["activations"] = tuple(Activation(**each) for each in described["activations"])
        for name in ("hidden_format", "cell_format"):
            if stored := described[name]:
                described[name] = Format.of(stored["dtype"], stored["scales"], stored["zero_points"])
        return Cell(**described)


@dataclass(frozen=True)
class Step:
    """A builder for one step of one direction."""

    build: "Builder"

    def __getitem__(self, role: str) -> "Builder":
        return self.build.role(f"{self.build.origin.role} {role}".strip())

    def clip(self, x: "Node", limit: float | None, role: str) -> "Node":
        return x if limit is None else self[role].clip(x, -limit, limit)
