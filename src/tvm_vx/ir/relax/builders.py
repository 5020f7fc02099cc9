"""Recurrent layers for people who write Relax. Call these inside a `BlockBuilder` function."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax

from tvm_vx.errors import InputError
from tvm_vx.ir.builders import recurrent_layers
from tvm_vx.ir.builders.activations import Activation
from tvm_vx.ir.graph import Node
from tvm_vx.ir.relax.writer import emit_nodes

Expr = Any


def _emit(kind: str, operands: Sequence[Expr | None], make: Callable[..., Sequence[Node]]) -> list[Expr]:
    if (builder := relax.BlockBuilder.current()) is None:
        raise InputError(f"{kind}() builds into the current function. Call it inside `with builder.function(...)`.")
    try:
        return emit_nodes(builder, kind, operands, make)
    except InputError as error:
        raise InputError(f"{kind}: {error}.") from None


def _functions(activations: Sequence[str | Activation] | None) -> list[Activation]:
    return [Activation(each.lower()) if isinstance(each, str) else each for each in activations or ()]


def _layer(kind: str, operands: Sequence[Expr | None], options: recurrent_layers.Options) -> list[Expr]:
    return _emit(kind, operands, lambda build, *nodes: recurrent_layers.onnx_layer(build, kind, options, *nodes))


def lstm(
    x: Expr,
    w: Expr,
    r: Expr,
    b: Expr | None = None,
    sequence_lens: Expr | None = None,
    initial_h: Expr | None = None,
    initial_c: Expr | None = None,
    p: Expr | None = None,
    *,
    activations: Sequence[str | Activation] | None = None,
    direction: str = "forward",
    batch_first: bool = False,
    clip: float | None = None,
    input_forget: bool = False,
    linear_before_reset: bool = False,
) -> list[Expr]:
    """Y, Y_h and Y_c, as ONNX defines them. `linear_before_reset` concerns only a GRU."""
    options = recurrent_layers.Options(
        direction, batch_first, _functions(activations), clip, input_forget, linear_before_reset
    )
    return _layer("lstm", (x, w, r, b, sequence_lens, initial_h, initial_c, p), options)


def gru(
    x: Expr,
    w: Expr,
    r: Expr,
    b: Expr | None = None,
    sequence_lens: Expr | None = None,
    initial_h: Expr | None = None,
    *,
    activations: Sequence[str | Activation] | None = None,
    direction: str = "forward",
    batch_first: bool = False,
    clip: float | None = None,
    input_forget: bool = False,
    linear_before_reset: bool = False,
) -> list[Expr]:
    """Y and Y_h, as ONNX defines them. `input_forget` concerns only an LSTM."""
    options = recurrent_layers.Options(
        direction, batch_first, _functions(activations), clip, input_forget, linear_before_reset
    )
    return _layer("gru", (x, w, r, b, sequence_lens, initial_h), options)


def rnn(
    x: Expr,
    w: Expr,
    r: Expr,
    b: Expr | None = None,
    sequence_lens: Expr | None = None,
    initial_h: Expr | None = None,
    *,
    activations: Sequence[str | Activation] | None = None,
    direction: str = "forward",
    batch_first: bool = False,
    clip: float | None = None,
    input_forget: bool = False,
    linear_before_reset: bool = False,
) -> list[Expr]:
    """Y and Y_h, as ONNX defines them. The last two options concern only an LSTM and a GRU."""
    options = recurrent_layers.Options(
        direction, batch_first, _functions(activations), clip, input_forget, linear_before_reset
    )
    return _layer("rnn", (x, w, r, b, sequence_lens, initial_h), options)


def lstm_block_cell(
    x: Expr,
    cs_prev: Expr,
    h_prev: Expr,
    w: Expr,
    wci: Expr,
    wcf: Expr,
    wco: Expr,
    b: Expr,
    *,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> list[Expr]:
    """TensorFlow's LSTMBlockCell, with its defaults: i, cs, f, o, ci, co and h."""
    options = forget_bias, cell_clip, use_peephole
    operands = x, cs_prev, h_prev, w, wci, wcf, wco, b
    return _emit("lstm_block_cell", operands, lambda build, *nodes: recurrent_layers.block_cell(build, nodes, *options))


def caffe_lstm(x: Expr, w: Expr, r: Expr, b: Expr | None = None) -> Expr:
    """[n, steps, 1, features] to [n, steps, 1, hidden]. The weights' rows hold the gates i, f, o and c."""
    return _emit("caffe_lstm", (x, w, r, b), lambda *given: [recurrent_layers.caffe_layer(*given)])[0]
