"""The fused LSTM and RNN operators. Their state lives in variable tensors."""

from dataclasses import dataclass, replace

from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.frontend.tflite.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders import windows
from tvm_vx.ir.builders.activations import SIGMOID, TANH
from tvm_vx.ir.builders.cells import Cell
from tvm_vx.ir.builders.recurrent import Direction, Weights, recurrent_layer
from tvm_vx.ir.graph import Node

# Where each gate's operands stand in TFLite's lists, and among the three peepholes.
_POSITION = {"i": 0, "f": 1, "c": 2, "o": 3}
_PEEPHOLE = {"i": 0, "f": 1, "o": 2}


@dataclass(frozen=True)
class _Slots:
    """The positions of one direction's inputs."""

    weights: int
    hidden: int
    cell: int | None = None
    norm: int | None = None


def _state(site: Site, index: int, width: int) -> Node:
    return site.build.reshape(site[index], (-1, width))


def _lstm(site: Site, slots: _Slots) -> Direction:
    first = slots.weights
    gates = "ifoc" if site.optional(first) is not None else "foc"

    def stacked(start: int | None, positions: dict[str, int] = _POSITION) -> Node | None:
        if start is None or site.optional(start + positions["f"]) is None:
            return None
        return site.build.concat([site[start + positions[gate]] for gate in gates if gate in positions], 0)

    inputs, recurrent = stacked(first), stacked(first + 4)
    assert slots.cell is not None
    if inputs is None or recurrent is None:
        raise UnsupportedError("it has no forget gate")
    weights = Weights(
        inputs,
        recurrent,
        stacked(first + 11),
        peepholes=stacked(first + 8, _PEEPHOLE),
        norm=stacked(slots.norm),
        projection=site.optional(first + 15),
        projection_bias=site.optional(first + 16),
        initial_hidden=_state(site, slots.hidden, recurrent.shape[1]),
        initial_cell=_state(site, slots.cell, inputs.shape[0] // len(gates)),
    )
    hidden_format, cell_format = site[slots.hidden].format, site[slots.cell].format
    # LiteRT's integer kernel uses tanh whatever the file says.
    activation = TANH if hidden_format else site.activation
    cell_clip, projection_clip = (max(site.option(name), 0) or None for name in ("CellClip", "ProjClip"))
    cell = Cell(gates, (SIGMOID, activation, activation), False, None, cell_clip, projection_clip)
    return replace(cell, hidden_format=hidden_format, cell_format=cell_format), weights


def _rnn(site: Site, slots: _Slots) -> Direction:
    inputs, recurrent, bias = (site[slots.weights + offset] for offset in range(3))
    hidden = _state(site, slots.hidden, recurrent.shape[1])
    return Cell("h", (site.activation,)), Weights(inputs, recurrent, bias, initial_hidden=hidden)


def _run(site: Site, x: Node, all_slots: list[_Slots]) -> list[Node]:
    """Each direction's outputs for `x`, all as [steps, batch, features]."""
    directions = [(_rnn if slots.cell is None else _lstm)(site, slots) for slots in all_slots]
    directions[1:] = [(replace(cell, reverse=True), weights) for cell, weights in directions[1:]]
    outputs = []
    for name, slots, direction in zip(("", "backward"), all_slots, directions):
        y, *states = recurrent_layer(site.build.role(name), x, [direction])
        for index, state in zip((slots.hidden, slots.cell), states):
            assert index is not None
            site.assign(index, state)
        outputs.append(site.build.squeeze(y, [1]))
    return outputs


def _sequence(site: Site, all_slots: list[_Slots]) -> list[Node]:
    def turned(x: Node) -> Node:
        return x if site.option("TimeMajor") else site.build.move_axis(x, 0, 1)

    return [turned(y) for y in _run(site, turned(site[0]), all_slots)]


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _sequence_lstm(site: Site) -> list[Node]:
    if site.option("DiagonalRecurrentTensors"):
        raise UnsupportedError("diagonal recurrent weights are not supported")
    return _sequence(site, [_Slots(1, 18, 19, 20)])


converts("UNIDIRECTIONAL_SEQUENCE_RNN")(lambda site: _sequence(site, [_Slots(1, 4)]))


@converts("LSTM", "RNN")
def _one_step(site: Site) -> Node:
    if site.op_type == "LSTM" and site.option("KernelType"):
        raise UnsupportedError("the basic LSTM kernel is not supported")
    slots = _Slots(1, 18, 19, 20) if site.op_type == "LSTM" else _Slots(1, 4)
    steps = site[0] if site[0].rank == 3 else site.build.unsqueeze(site[0], 0)
    (y,) = _run(site, steps, [slots])
    return y if site[0].rank == 3 else site.build.squeeze(y, [0])


@converts("BIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_RNN")
def _both_directions(site: Site) -> list[Node]:
    is_lstm = site.op_type.endswith("LSTM")
    if site.optional(39 if is_lstm else 9) is not None:
        raise UnsupportedError("an auxiliary input is not supported")
    outputs = _sequence(site, [_Slots(1, 35, 36), _Slots(18, 37, 38)] if is_lstm else [_Slots(1, 4), _Slots(5, 8)])
    return [site.build.concat(outputs, 2)] if site.option("MergeOutputs") else outputs


@converts("SVDF")
def _svdf(site: Site) -> Node:
    """Each filter keeps its latest responses to the input, and weighs them over time."""
    build, (filters, memory), rank = site.build, site[2].shape, site.option("Rank")
    if rank < 1 or filters % rank:
        raise InputError(f"its {filters} filters do not divide by its rank of {rank}")
    newest = build.rounded(build.role("features").dense(site[0], site[1]), site[4].format)
    earlier = build.slice(build.reshape(site[4], (-1, filters, memory)), 2, 1, None)
    site.assign(4, kept := build.concat([earlier, build.unsqueeze(newest, 2)], 2))
    image, weights = build.reshape(kept, (-1, filters, 1, memory)), build.reshape(site[2], (filters, 1, 1, memory))
    window = windows.Window((1, memory), (1, 1), (1, 1), (0, 0), (0, 0))
    responses = windows.convolution(build.role("time"), image, weights, None, window, filters)
    total = build.reduce(ops.ReduceSum, build.reshape(responses, (-1, filters // rank, rank)), [2], keep=False)
    return site.activated(total if site.optional(3) is None else build.add(total, site[3]))
