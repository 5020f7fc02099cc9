"""Recurrent layers in the forms that ONNX, TensorFlow and Caffe define, all on the same cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.errors import InputError, choices_hint
from tvm_vx.ir import ops
from tvm_vx.ir.builders.activations import SIGMOID, TANH, Activation
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.builders.cells import Cell, Step
from tvm_vx.ir.builders.recurrent import Weights, recurrent_layer, reorder_gates
from tvm_vx.ir.graph import Node

_ONNX_GATES = {"lstm": "iofc", "gru": "zrh", "rnn": "h"}
_ACTIVATIONS = {"lstm": (SIGMOID, TANH, TANH), "gru": (SIGMOID, TANH), "rnn": (TANH,)}
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class Options:
    """ONNX's attributes of LSTM, GRU and RNN."""

    direction: str = "forward"
    batch_first: bool = False
    activations: Sequence[Activation] | None = None
    clip: float | None = None
    input_forget: bool = False
    linear_before_reset: bool = False


def _expect(name: str, operand: Node | None, shape: Sequence[int], because: str) -> None:
    if operand is not None and list(operand.shape) != list(shape):
        raise InputError(f"{name} is {list(operand.shape)}, but {because} needs {list(shape)}")


def onnx_layer(
    build: Builder,
    kind: str,
    options: Options,
    x: Node,
    w: Node,
    r: Node,
    b: Node | None = None,
    lengths: Node | None = None,
    initial_h: Node | None = None,
    initial_c: Node | None = None,
    p: Node | None = None,
) -> list[Node]:
    """Y, Y_h and, for an LSTM, Y_c, from operands in ONNX's shapes and gate order."""
    if options.direction not in _REVERSED:
        raise InputError(
            f"the direction '{options.direction}' is unknown. {choices_hint(options.direction, _REVERSED)}"
        )
    if (x.rank, r.rank) != (3, 3):
        raise InputError(f"X and R need 3 axes each, but they are {list(x.shape)} and {list(r.shape)}")
    if options.batch_first:
        x = build.move_axis(x, 0, 1)
    stored, count, size = _ONNX_GATES[kind], len(_REVERSED[options.direction]), r.shape[2]
    rows, (_, batch, features) = len(stored) * size, x.shape
    layer = f"a {options.direction} {kind.upper()} with {features} features, {size} hidden units and a batch of {batch}"
    state_shape = (batch, count, size) if options.batch_first else (count, batch, size)
    expected = {"W": (count, rows, features), "R": (count, rows, size), "B": (count, 2 * rows), "P": (count, 3 * size)}
    for (name, shape), operand in zip(expected.items(), (w, r, b, p)):
        _expect(name, operand, shape, layer)
    _expect("initial_h", initial_h, state_shape, layer)
    _expect("initial_c", initial_c, state_shape, layer)
    each = len(_ACTIVATIONS[kind])
    functions = list(options.activations or _ACTIVATIONS[kind] * count)
    # ONNX's default for an RNN lists two functions whatever the direction.
    if len(functions) != each * count and not (kind == "rnn" and len(functions) == 2):
        raise InputError(f"it has {len(functions)} activations, but {layer} needs {each * count}")
    gates = {"lstm": "ioc" if options.input_forget else "ifoc"}.get(kind, stored)

    def direction(index: int, reverse: bool) -> tuple[Cell, Weights]:
        def part(operand: Node, axis: int = 0) -> Node:
            return build.take(operand, np.array(index), axis)

        def ordered(operand: Node) -> Node:
            return reorder_gates(build, operand, stored, gates)

        biases: Sequence[Node | None] = [ordered(half) for half in build.split(part(b), 0, 2)] if b else [None, None]
        states = [state and part(state, int(options.batch_first)) for state in (initial_h, initial_c)]
        weights = Weights(
            ordered(part(w)),
            ordered(part(r)),
            biases[0],
            biases[1],
            peepholes=p and reorder_gates(build, part(p), "iof", gates[:-1]),
            initial_hidden=states[0],
            initial_cell=states[1],
        )
        chosen = tuple(functions[index * each : index * each + each])
        return Cell(gates, chosen, reverse, options.clip, linear_before_reset=options.linear_before_reset), weights

    directions = [direction(*pair) for pair in enumerate(_REVERSED[options.direction])]
    y, *states = recurrent_layer(build, x, directions, lengths)
    if options.batch_first:
        return [build.move_axis(y, 2, 0), *(build.move_axis(state, 1, 0) for state in states)]
    return [y, *states]


def block_cell(
    build: Builder, operands: Sequence[Node], forget_bias: float, cell_clip: float, use_peephole: bool
) -> list[Node]:
    """TensorFlow's LSTMBlockCell: i, cs, f, o, ci, co and h from x, c, h, w, wci, wcf, wco and b."""
    x, c, h, w, *peepholes, b = operands
    if (x.rank, c.rank) != (2, 2):
        raise InputError(f"x and cs_prev need 2 axes each, but they are {list(x.shape)} and {list(c.shape)}")
    (batch, features), size = x.shape, c.shape[1]
    shapes = [(batch, size), (batch, size), (features + size, 4 * size), (size,), (size,), (size,), (4 * size,)]
    for name, operand, shape in zip(("cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b"), operands[1:], shapes):
        _expect(name, operand, shape, f"a batch of {batch} with {features} features and {size} cells")
    rows = reorder_gates(build, build.transpose(w, (1, 0)), "icfo", "ifoc")
    bias = build.add(reorder_gates(build, b, "icfo", "ifoc"), np.repeat([0, forget_bias, 0, 0], size))
    sums = build.dense(build.concat([x, h], 1), rows, bias)
    cell = Cell("ifoc", _ACTIVATIONS["lstm"], cell_clip=cell_clip if cell_clip > 0 else None)
    extras = {"peepholes": build.concat(peepholes, 0)} if use_peephole else {}
    made = ops.LstmCell((), cell, extras=tuple(extras)).parts(Step(build), [sums, c, *extras.values()])
    return [made[name] for name in ("i", "cell", "f", "o", "c", "squashed", "hidden")]


def caffe_layer(build: Builder, x: Node, w: Node, r: Node, b: Node | None) -> Node:
    """[n, steps, 1, features] to [n, steps, 1, hidden], with Caffe's gate order: i, f, o, c."""
    if x.rank != 4 or x.shape[2] != 1:
        raise InputError(f"the input is {list(x.shape)}, but a Caffe LSTM needs [n, steps, 1, features]")
    in_time = build.move_axis(build.squeeze(x, [2]), 0, 1)
    y, *_ = recurrent_layer(build, in_time, [(Cell("ifoc", _ACTIVATIONS["lstm"]), Weights(w, r, b))])
    return build.move_axis(y, 2, 0)
