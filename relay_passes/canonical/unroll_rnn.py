"""Expand each recurrent layer into its time steps.

y = recurrent(x, W, R)      becomes      p = dense(x, W)                  once, for all steps
                                         h1 = cell(p[0] + dense(h0, R))   all gates in one dense
                                         ...
                                         y = concat(h1, h2, ...)
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.builders.activations import SIGMOID, TANH
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.cells import CELL_ROLE, Cell, Step
from tvm_vx.ir.builders.recurrent import Direction, Weights, unpack
from tvm_vx.ir.choices import Choices
from tvm_vx.ir.graph import Graph, Node, items
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.target.cost import rules

# A fused cell squashes its state before it is clipped. Past this, that changes the result by less than 1e-4.
_TANH_IS_FLAT = 5.0
_ALIGNED_SUMS = 32
_MOVES_TO_PART = 3


@dataclass
class _Unrolled:
    outputs: list[Node]
    """In the input's time order."""
    states: list[Node]


def _sum(build: Builder, a: Node | None, b: Node | None) -> Node | None:
    return build.add(a, b) if a is not None and b is not None else a or b


def _shares_one_sigmoid(cell: Cell, weights: Weights) -> bool:
    plain = weights.peepholes is None and weights.norm is None and cell.gate_clip is None
    real = all(each.is_const and each.format is None for each in (weights.input, weights.recurrent))
    return cell.is_lstm and plain and real and cell.activations[:2] == (SIGMOID, TANH)


def _has_a_fused_form(cell: Cell, weights: Weights) -> bool:
    usual = cell.gates in ("ifoc", "zrh") and cell.activations == (SIGMOID, TANH, TANH)[: 2 + cell.is_lstm]
    extras = (weights.peepholes, weights.norm, cell.gate_clip, cell.cell_format, cell.hidden_format)
    return usual and all(each is None for each in extras) and (cell.cell_clip or math.inf) >= _TANH_IS_FLAT


def _aligned(build: Builder, weights: Weights, gates: int) -> Weights:
    """With rows of zeros after each gate's, so that its sums start where the NPU can read them in place."""
    size = weights.input.shape[0] // gates
    if not (spare := -size % _ALIGNED_SUMS) or not weights.input.is_const or weights.input.format is not None:
        return weights

    def padded(x: Node) -> Node:
        blocks = build.pad(build.reshape(x, (gates, size, -1)), (0, 0, 0), (0, spare, 0))
        return build.reshape(blocks, (-1, *x.shape[1:]))

    return replace(weights, input=padded(weights.input), bias=weights.bias and padded(weights.bias))


def _prepare(build: Builder, cell: Cell, weights: Weights, doubled: bool) -> list[Weights]:
    """The weights in the form that each step takes."""
    rows = weights.input.shape[0]
    size = rows // len(cell.gates)
    if not cell.linear_before_reset:
        weights = replace(weights, bias=_sum(build, weights.bias, weights.recurrent_bias), recurrent_bias=None)
    if doubled:
        factors = np.where(np.arange(rows) < rows - size, 1, 2).astype(np.float32)
        weights = replace(
            weights,
            input=build.multiply(weights.input, factors[:, None]),
            recurrent=build.multiply(weights.recurrent, factors[:, None]),
            bias=weights.bias and build.multiply(weights.bias, factors),
        )
    if cell.gates == "zrh" and not cell.linear_before_reset:
        return [replace(weights, recurrent=part) for part in build.split(weights.recurrent, 0, [2 * size, size])]
    return [weights]


def _is_running(build: Builder, lengths: Node | None, time: int) -> Node | None:
    """For each sequence of the batch, whether it reaches past `time`; None if all do."""
    if lengths is None:
        return None
    running = build.op(ops.Greater(), lengths, time + 0.5)
    return None if running.is_const and running.value.all() else running


def _lstm_step(
    step: Step, cell: Cell, weights: Weights, args: list[Node], fused: bool, doubled: bool
) -> tuple[Node, Node]:
    optional = {"peepholes": weights.peepholes, "norm": weights.norm, "bias": weights.norm and weights.bias}
    extras = {name: operand for name, operand in optional.items() if operand is not None}
    operator = ops.LstmCell([(args[-1].shape, "float32")] * 2, cell, fused, tuple(extras), doubled)
    hidden, state = items(step.build.op(operator, *args, *extras.values()))
    if weights.projection is not None:
        hidden = step["projection"].dense(hidden, weights.projection, weights.projection_bias)
        hidden = step.clip(hidden, cell.projection_clip, "projection")
    return hidden, replace(state, origin=step[CELL_ROLE].origin, format=cell.cell_format)


def _gru_step(step: Step, cell: Cell, parts: list[Weights], projected: Node, hidden: Node, fused: bool) -> Node:
    """`parts` holds the recurrent weights whole, or split into the gates' and the candidate's."""
    recurrent = step["recurrent"].dense(hidden, parts[0].recurrent, parts[0].recurrent_bias)
    return step.build.op(
        ops.GruCell(cell, fused), hidden, projected, recurrent, *(part.recurrent for part in parts[1:])
    )


def _unroll(build: Builder, x: Node, direction: Direction, lengths: Node | None, fuse: bool) -> _Unrolled:
    cell, given = direction
    (steps, batch, _), layer = x.shape, Step(build)
    fused = fuse and _has_a_fused_form(cell, given)
    doubled = not fused and _shares_one_sigmoid(cell, given)
    parts = _prepare(build, cell, given, doubled)
    weights = _aligned(build, parts[0], len(cell.gates)) if fused and steps > batch == 1 else parts[0]
    rows = layer["input"].reshape(x, (steps * batch, -1))
    projected = layer["input"].dense(rows, weights.input, None if weights.norm else weights.bias)
    hidden = weights.initial_hidden or const(np.zeros((batch, given.recurrent.shape[1]), np.float32))
    state = weights.initial_cell or const(np.zeros((batch, given.input.shape[0] // len(cell.gates)), np.float32))
    state_at_first = np.abs(state.value).max() if state.is_const else math.inf
    is_carried, outputs = not hidden.is_const, []
    for position, time in enumerate(range(steps)[:: -1 if cell.reverse else 1]):
        step = Step(Builder(replace(build.origin, step=position)))
        now, new_state = step["step input"].slice(projected, 0, time * batch, time * batch + batch), state
        if cell.gates == "zrh":
            new = _gru_step(step, cell, parts, now, hidden, fused)
        else:
            recurrent = step["recurrent"].dense(hidden, weights.recurrent)
            if cell.is_lstm:
                # The state gains at most 1 a step.
                unclipped = fused and state_at_first + position + 1 <= (cell.cell_clip or 0)
                form = replace(cell, cell_clip=None) if unclipped else cell
                # A state port is wide. Under a role of its own, the last step does not widen the others.
                own = Step(step["carried"]) if fused and is_carried and position == steps - 1 > 0 else step
                new, new_state = _lstm_step(own, form, weights, [now, recurrent, state], fused, doubled)
            else:
                sums = step["sum"].add(now, recurrent)
                new = cell.activations[0](step["hidden"], step.clip(sums, cell.gate_clip, "sum"))
        output = new = step["hidden"].rounded(new, cell.hidden_format)
        if (running := _is_running(step["running"], lengths, time)) is not None:
            output = step["output"].op(ops.Where(), running, new, 0.0)
            new = step["held"].op(ops.Where(), running, new, hidden)
            new_state = step[f"held {CELL_ROLE}"].op(ops.Where(), running, new_state, state)
        hidden, state = new, new_state
        outputs.append(output)
    states = [hidden, state][: 1 + cell.is_lstm]
    if (started := _is_running(layer["running"], lengths, 0)) is not None:
        states = [layer["last"].op(ops.Where(), started, each, 0.0) for each in states]
    return _Unrolled(outputs[:: -1 if cell.reverse else 1], states)


def _can_join(directions: list[Direction], lengths: Node | None) -> bool:
    if len(directions) != 2 or lengths is not None:
        return False
    (forward, first), (backward, second) = directions
    simple = all(
        not (each.peepholes or each.norm or each.projection)
        and all(matrix.is_const and matrix.format is None for matrix in (each.input, each.recurrent))
        for each in (first, second)
    )
    return simple and not forward.reverse and replace(forward, reverse=True) == backward


def _unroll_joined(build: Builder, x: Node, directions: list[Direction], fuse: bool) -> _Unrolled:
    """Run both directions as one layer of twice the size, whose weights are block-diagonal."""
    cell, pair = directions[0][0], [weights for _, weights in directions]
    gates, (rows, size) = len(cell.gates), pair[0].recurrent.shape

    def by_gate(parts: list[Node]) -> Node:
        blocks = [build.reshape(part, (gates, size, -1)) for part in parts]
        return build.reshape(build.concat(blocks, 1), (2 * rows, *parts[0].shape[1:]))

    def diagonal(first: Node, second: Node) -> Node:
        width = first.shape[1]
        return by_gate([build.pad(first, (0, 0), (0, width)), build.pad(second, (0, width), (0, 0))])

    def filled(name: str, *shape: int) -> list[Node]:
        return [getattr(each, name) or const(np.zeros(shape, np.float32)) for each in pair]

    joined = Weights(
        diagonal(*filled("input")),
        diagonal(*filled("recurrent")),
        by_gate(filled("bias", rows)),
        by_gate(filled("recurrent_bias", rows)),
        initial_hidden=build.role("initial hidden").concat(filled("initial_hidden", x.shape[1], size), 1),
        initial_cell=build.role(f"initial {CELL_ROLE}").concat(filled("initial_cell", x.shape[1], size), 1),
    )
    return _unroll(build, build.concat([x, build.slice(x, 0, None, None, -1)], 2), (cell, joined), None, fuse)


def _parted_by_step(both: _Unrolled) -> list[Node]:
    """The joined directions' outputs, in the layer's order."""
    halves = [Builder(replace(each.origin, role="output")).split(each, 1, 2) for each in both.outputs]
    return [half for forward, backward in zip(halves, halves[::-1]) for half in (forward[0], backward[1])]


def _parted_at_once(build: Builder, both: _Unrolled) -> list[Node]:
    """The same in a few moves, where the NPU would copy each half of each step."""
    stacked = build.reshape(build.concat(both.outputs, 0), (len(both.outputs), 1, *both.outputs[0].shape))
    forward, backward = build.split(stacked, 3, 2)
    return [build.concat([forward, build.slice(backward, 0, None, None, -1)], 1)]


def _expand(layer: Node, choices: Choices | None, fuse: bool, parts_once: bool) -> list[Node]:
    build = Builder(layer.origin)
    x, directions, lengths = unpack(layer)
    if lengths is not None:
        lengths = build.role("lengths").astype(build.reshape(lengths, (-1, 1)), "float32")
    small = rules.joining_directions_pays(directions[0][1].recurrent.size) and x.shape[:2] > (1, 1) and x.shape[1] == 1
    if (
        choices is not None
        and _can_join(directions, lengths)
        and choices.pick("directions", layer, ("apart", "joined"), "joined" if small else "apart") == "joined"
    ):
        both = _unroll_joined(build, x, directions, fuse)
        is_unaligned = directions[0][1].recurrent.shape[1] % _ALIGNED_SUMS and len(both.outputs) > _MOVES_TO_PART
        in_time = _parted_at_once(build.role("joined"), both) if parts_once and is_unaligned else _parted_by_step(both)
        states = [build.role("last").split(each, 1, 2) for each in both.states]
    else:
        names = [""] if len(directions) == 1 else ["forward", "backward"]
        prefix = layer.origin.role
        runs = [
            _unroll(build.role(f"{prefix} {name}".strip()), x, each, lengths, fuse)
            for name, each in zip(names, directions)
        ]
        in_time = [output for outputs in zip(*(run.outputs for run in runs)) for output in outputs]
        states = [list(each) for each in zip(*(run.states for run in runs))]
    stacks = [in_time, *states]
    ends = [Step(build)[role] for role in ("outputs", "last hidden", f"last {CELL_ROLE}")]
    return [end.reshape(end.concat(stack, 0), shape) for end, stack, (shape, _) in zip(ends, stacks, layer.results)]


def _unroll_rnn(graph: Graph, choices: Choices | None, fuse: bool, parts_once: bool) -> Graph:
    expanded: dict[Node, list[Node]] = {}

    def rule(node: Node, _: Node) -> Node | None:
        if not node.is_a(ops.Item) or not (layer := node.args[0]).is_a(ops.Recurrent):
            return None
        if layer not in expanded:
            expanded[layer] = _expand(layer, choices, fuse, parts_once)
        return expanded[layer][node.as_(ops.Item).index]

    return graph.rewrite(rule)


def UnrollRNN(choices: Choices | None = None, fuse: bool = False, parts_once: bool = False) -> GraphPass:
    """With `choices`, the two directions of a small layer share each step's operations. With `parts_once`
    too, their outputs may be parted after the last step.

    With `fuse`, the usual cells will decompose into the NPU's gating calls.
    """
    return GraphPass("UnrollRNN", lambda graph: _unroll_rnn(graph, choices, fuse, parts_once))
