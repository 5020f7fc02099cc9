"""A recurrent layer, and one time step of each of its cells.

    LSTM   i, f, o = gate(z)    g = candidate(z)    c' = f * c + i * g    h' = o * squash(c')
    GRU    z, r = gate(...)     n = candidate(...)  h' = n + z * (h - n)

A cell decomposes into the NPU's gating calls where it is `fused`, and otherwise into plain arithmetic. Each node has
a role, by which the steps of a layer share their number formats.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tvm_vx.formats import Shape
from tvm_vx.ir.builders.cells import CELL_ROLE, Cell, Step
from tvm_vx.ir.ops.base import Expr, Several
from tvm_vx.ir.ops.composite import Composite
from tvm_vx.ir.ops.elementwise import Sigmoid
from tvm_vx.ir.ops.gates import GatedOutput, GatedSum

if TYPE_CHECKING:
    from tvm_vx.ir.builders.builder import Builder
    from tvm_vx.ir.graph import Node

_NORM_EPSILON = 1e-8


@dataclass(frozen=True)
class Recurrent(Several, op="recurrent", relax="vx.recurrent"):
    """A whole layer. `UnrollRNN` gives it its meaning, as cells and dense layers."""

    operands: Sequence[str]
    """What each operand is: "x", "lengths", or a field of `Weights` with its direction's number."""
    cells: Sequence[Cell]

    def in_stock_relax(self, args: Sequence[Expr]) -> Expr:
        raise ValueError("A recurrent layer has to be unrolled first: apply tvm_vx.relay_passes.UnrollRNN().")

    def to_json(self) -> dict[str, Any]:
        return self.attributes | {"cells": [cell.to_text() for cell in self.cells]}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return cls(content["results"], content["operands"], [*map(Cell.from_text, content["cells"])])


@dataclass(frozen=True)
class TimeStep(Composite):
    cell: Cell
    fused: bool = False
    folds = False

    def _sums(self, step: Step, given: "Node", recurrent: "Node", size: int) -> dict[str, list["Node"]]:
        """Each gate's share of the input's sums and, where they reach that far, of the recurrent ones."""
        shares = (("input", given, given.shape[1] // len(self.cell.gates)), ("recurrent", recurrent, size))
        return {
            name: [
                step[f"{kind} {name}"].slice(x, 1, at * pitch, at * pitch + size)
                for kind, x, pitch in shares
                if at * pitch < x.shape[1]
            ]
            for at, name in enumerate(self.cell.gates)
        }

    def to_json(self) -> dict[str, Any]:
        return self.attributes | {"cell": self.cell.to_text()}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        fields: dict[str, Any] = {**content, "cell": Cell.from_text(content["cell"])}
        return cls(**fields)


@dataclass(frozen=True)
class LstmCell(TimeStep, Several, op="lstm_cell", relax="vx.lstm_cell"):
    """From the input's sums, the recurrent sums and the cell state to the hidden state and the next cell state."""

    extras: Sequence[str] = ()
    """Which further operands follow: "peepholes", and the "norm" gains with their "bias"."""
    doubled: bool = False
    """The candidate's sums have been doubled, and one sigmoid serves every gate: tanh(x) = 2 * sigmoid(2x) - 1."""

    def decompose(self, build: "Builder", args: Sequence["Node"]) -> list["Node"]:
        (given, recurrent, state, *more), step = args, Step(build)
        if self.fused:
            sums = self._sums(step, given, recurrent, state.shape[1])
            state = step[CELL_ROLE].op(GatedSum(), state, *sums["f"], *sums["c"], *sums["i"])
            hidden = step["hidden"].op(GatedOutput(), state, *sums["o"])
            return [hidden, step.clip(state, self.cell.cell_clip, CELL_ROLE)]
        made = self.parts(step, [step["sum"].add(given, recurrent), state, *more])
        return [made["hidden"], made["cell"]]

    def parts(self, step: Step, args: Sequence["Node"]) -> dict[str, "Node"]:
        """From the whole sums, the cell state and the extras to each gate, "cell", "squashed" and "hidden"."""
        (sums, state, *more), cell = args, self.cell
        names, size, extras = cell.gates, state.shape[1], dict(zip(self.extras, more))
        gate, candidate, squash = cell.activations

        def blocks(x: "Node | None", letters: str, role: str) -> dict[str, "Node"]:
            if x is None:
                return {}
            return {
                name: step[f"{role} {name}"].slice(x, -1, at * size, at * size + size)
                for at, name in enumerate(letters)
            }

        inputs, peepholes = blocks(sums, names, "sum"), blocks(extras.get("peepholes"), names[:-1], "peephole")
        gains, biases = blocks(extras.get("norm"), names, "gain"), blocks(extras.get("bias"), names, "bias")

        def activate(name: str, seen: "Node") -> "Node":
            build, x = step[f"gate {name}"], inputs[name]
            if name in peepholes:
                x = build.add(x, build.multiply(seen, peepholes[name]))
            if gains:
                x = build.multiply(build.normalize(x, [1], _NORM_EPSILON), gains[name])
                x = build.add(x, biases[name]) if biases else x
            return (candidate if name == "c" else gate)(build, step.clip(x, cell.gate_clip, f"gate {name}"))

        if self.doubled:
            gates = blocks(step["gates"].op(Sigmoid(), sums), names, "gate")
            gates["c"] = step["candidate"].linear(gates["c"], 2, -1)
        elif peepholes or gains:
            gates = {name: activate(name, state) for name in names if name != "o"}
        else:
            leading = step.clip(step["gates"].slice(sums, 1, 0, -size), cell.gate_clip, "gates")
            gates = blocks(gate(step["gates"], leading), names[:-1], "gate") | {"c": activate("c", state)}
        for missing, present in ("if", "fi"):
            if missing not in gates:
                gates[missing] = step["coupled gate"].linear(gates[present], -1, 1)
        kept, added = step["kept"].multiply(gates["f"], state), step["added"].multiply(gates["i"], gates["c"])
        state = step.clip(step[CELL_ROLE].add(kept, added), cell.cell_clip, CELL_ROLE)
        state = step[CELL_ROLE].rounded(state, cell.cell_format, fresh=True)
        if "o" not in gates:
            gates["o"] = activate("o", state)
        squashed = squash(step["squashed"], state)
        return gates | {"cell": state, "squashed": squashed, "hidden": step["hidden"].multiply(gates["o"], squashed)}


class GruCell(TimeStep, op="gru_cell", relax="vx.gru_cell"):
    """From the hidden state, the input's sums and the recurrent sums to the next hidden state.

    Without `linear_before_reset`, the recurrent sums are the gates' alone and the candidate's weights follow.
    """

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0]

    def decompose(self, build: "Builder", args: Sequence["Node"]) -> list["Node"]:
        (hidden, projected, recurrent, *weights), cell, step = args, self.cell, Step(build)
        (gate, candidate), size = cell.activations, hidden.shape[1]
        if self.fused:
            return [self._fused(step, args)]
        sums = step["gates"].add(*(step["gates"].slice(x, 1, 0, 2 * size) for x in (projected, recurrent)))
        update, reset = step["gate"].split(gate(step["gates"], step.clip(sums, cell.gate_clip, "gates")), 1, 2)
        if cell.linear_before_reset:
            remembered = step["reset"].multiply(reset, step["reset"].slice(recurrent, 1, 2 * size, None))
        else:
            remembered = step["reset"].dense(step["reset"].multiply(reset, hidden), weights[0])
        total = step["candidate"].add(step["candidate"].slice(projected, 1, 2 * size, None), remembered)
        proposed = candidate(step["candidate"], step.clip(total, cell.gate_clip, "candidate"))
        return [step["hidden"].add(proposed, step["kept"].multiply(update, step["kept"].subtract(hidden, proposed)))]

    def _fused(self, step: Step, args: Sequence["Node"]) -> "Node":
        hidden, projected, recurrent, *weights = args
        sums, nothing = self._sums(step, projected, recurrent, hidden.shape[1]), np.zeros(hidden.shape, np.float32)
        # With no candidate, a gated sum is a product with a gate.
        remembered = step["reset"].op(GatedSum(), hidden if weights else sums["h"][1], *sums["r"], nothing, nothing)
        remembered = step["reset"].dense(remembered, weights[0]) if weights else remembered
        return step["hidden"].op(GatedSum(), hidden, *sums["z"], sums["h"][0], remembered)
