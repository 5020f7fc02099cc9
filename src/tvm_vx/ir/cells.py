"""One time step of each recurrent cell. `projected` is that step's `x @ W.T + bias`, made beforehand.

    LSTM   i, f, o = gate(z)    g = candidate(z)    c' = f * c + i * g    h' = o * squash(c')
    GRU    z, r = gate(...)     n = candidate(...)  h' = n + z * (h - n)
    RNN    h' = activation(projected + h @ R.T)

Each node has a role, by which the steps of a layer share their number formats.
"""

from dataclasses import dataclass

from tvm_vx.ir.activations import SIGMOID, TANH
from tvm_vx.ir.builder import Builder
from tvm_vx.ir.graph import Node
from tvm_vx.ir.recurrent import Cell, Weights

CELL_ROLE = "cell state"
_NORM_EPSILON = 1e-8


@dataclass(frozen=True)
class Step:
    """A builder for one step of one direction."""

    build: Builder

    def __getitem__(self, role: str) -> Builder:
        return self.build.role(f"{self.build.origin.role} {role}".strip())

    def clip(self, x: Node, limit: float | None, role: str) -> Node:
        return x if limit is None else self[role].clip(x, -limit, limit)


def shares_one_sigmoid(cell: Cell, weights: Weights) -> bool:
    """Whether all gates can go through one sigmoid, by tanh(x) = 2 * sigmoid(2 * x) - 1."""
    plain = weights.peepholes is None and weights.norm is None and cell.gate_clip is None
    real = all(each.is_const and each.format is None for each in (weights.input, weights.recurrent))
    return cell.is_lstm and plain and real and cell.activations[:2] == (SIGMOID, TANH)


def lstm_step(
    step: Step, cell: Cell, weights: Weights, sums: Node, state: Node, doubled: bool = False
) -> dict[str, Node]:
    """From the gates' summed inputs to each gate, "cell", "squashed" and "hidden".

    With `doubled`, the candidate's weights have been doubled and one sigmoid serves every gate.
    """
    names, size = cell.gates, state.shape[1]
    gate, candidate, squash = cell.activations

    def blocks(x: Node | None, letters: str, role: str) -> dict[str, Node]:
        if x is None:
            return {}
        return {
            name: step[f"{role} {name}"].slice(x, -1, at * size, at * size + size) for at, name in enumerate(letters)
        }

    inputs, peepholes = blocks(sums, names, "sum"), blocks(weights.peepholes, names[:-1], "peephole")
    gains, biases = blocks(weights.norm, names, "gain"), blocks(weights.bias, names, "bias")

    def activate(name: str, seen: Node) -> Node:
        build, x = step[f"gate {name}"], inputs[name]
        if name in peepholes:
            x = build.add(x, build.multiply(seen, peepholes[name]))
        if gains:
            x = build.multiply(build.normalize(x, [1], _NORM_EPSILON), gains[name])
            x = build.add(x, biases[name]) if biases else x
        return (candidate if name == "c" else gate)(build, step.clip(x, cell.gate_clip, f"gate {name}"))

    if doubled:
        gates = blocks(step["gates"].op("sigmoid", sums), names, "gate")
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
    hidden = step["hidden"].multiply(gates["o"], squashed)
    if weights.projection is not None:
        hidden = step["projection"].dense(hidden, weights.projection, weights.projection_bias)
        hidden = step.clip(hidden, cell.projection_clip, "projection")
    return gates | {"cell": state, "squashed": squashed, "hidden": hidden}


def gru_step(step: Step, cell: Cell, parts: list[Weights], projected: Node, hidden: Node) -> Node:
    """`parts` holds the recurrent weights whole, or split into the gates' and the candidate's."""
    gate, candidate = cell.activations
    size = hidden.shape[1]
    recurrent = step["recurrent"].dense(hidden, parts[0].recurrent, parts[0].recurrent_bias)
    sums = step["gates"].add(*(step["gates"].slice(x, 1, 0, 2 * size) for x in (projected, recurrent)))
    update, reset = step["gate"].split(gate(step["gates"], step.clip(sums, cell.gate_clip, "gates")), 1, 2)
    if cell.linear_before_reset:
        remembered = step["reset"].multiply(reset, step["reset"].slice(recurrent, 1, 2 * size, None))
    else:
        remembered = step["reset"].dense(step["reset"].multiply(reset, hidden), parts[1].recurrent)
    total = step["candidate"].add(step["candidate"].slice(projected, 1, 2 * size, None), remembered)
    proposed = candidate(step["candidate"], step.clip(total, cell.gate_clip, "candidate"))
    return step["hidden"].add(proposed, step["kept"].multiply(update, step["kept"].subtract(hidden, proposed)))
