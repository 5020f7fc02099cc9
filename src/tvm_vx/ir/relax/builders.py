"""Recurrent layers for people who write Relax. Call these inside a `BlockBuilder` function."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relax

from tvm_vx.errors import InputError
from tvm_vx.ir import recurrent_builders
from tvm_vx.ir.activations import Activation
from tvm_vx.ir.builder import Builder, const, parameter
from tvm_vx.ir.graph import Graph, Node, Origin
from tvm_vx.ir.relax.opaque import static_result
from tvm_vx.ir.relax.writer import FunctionWriter

Expr = Any


def _emit(kind: str, operands: Sequence[Expr | None], make: Callable[..., Sequence[Node]]) -> list[Expr]:
    if (builder := relax.BlockBuilder.current()) is None:
        raise InputError(f"{kind}() builds into the current function. Call it inside `with builder.function(...)`.")
    given: dict[Node, Expr] = {}

    def node(operand: Expr) -> Node:
        if isinstance(operand, tvm.ir.GenericConst):
            return const(operand.value.numpy())
        variable = operand if isinstance(operand, relax.Var) else builder.emit(operand)
        given[made := parameter("x", *static_result(variable.ty, f"an operand of {kind}"))] = variable
        return made

    build = Builder(Origin(str(builder.get_unique_name(kind)), kind))
    try:
        results = make(build, *(None if operand is None else node(operand) for operand in operands))
    except InputError as error:
        raise InputError(f"{kind}: {error}.") from None
    graph = Graph(tuple(given), tuple(results))
    writer = FunctionWriter(graph, builder=builder)
    writer.values |= given
    for each in graph.nodes:
        writer.write(each)
    return [writer.value(result) for result in results]


def _layer(
    kind: str, operands: Sequence[Expr | None], activations: Sequence[str | Activation] | None, **options: Any
) -> list[Expr]:
    functions = [Activation(each.lower()) if isinstance(each, str) else each for each in activations or ()]
    chosen = recurrent_builders.Options(activations=functions, **options)
    return _emit(kind, operands, lambda build, *nodes: recurrent_builders.onnx_layer(build, kind, chosen, *nodes))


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
    **options: Any,
) -> list[Expr]:
    """Y, Y_h and Y_c, as ONNX defines them. The options are `direction`, `batch_first`, `clip` and `input_forget`."""
    return _layer("lstm", (x, w, r, b, sequence_lens, initial_h, initial_c, p), activations, **options)


def gru(
    x: Expr,
    w: Expr,
    r: Expr,
    b: Expr | None = None,
    sequence_lens: Expr | None = None,
    initial_h: Expr | None = None,
    *,
    activations: Sequence[str | Activation] | None = None,
    **options: Any,
) -> list[Expr]:
    """Y and Y_h, as ONNX defines them. The options are `direction`, `batch_first`, `clip` and `linear_before_reset`."""
    return _layer("gru", (x, w, r, b, sequence_lens, initial_h), activations, **options)


def rnn(
    x: Expr,
    w: Expr,
    r: Expr,
    b: Expr | None = None,
    sequence_lens: Expr | None = None,
    initial_h: Expr | None = None,
    *,
    activations: Sequence[str | Activation] | None = None,
    **options: Any,
) -> list[Expr]:
    """Y and Y_h, as ONNX defines them. The options are `direction`, `batch_first` and `clip`."""
    return _layer("rnn", (x, w, r, b, sequence_lens, initial_h), activations, **options)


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
    return _emit(
        "lstm_block_cell", operands, lambda build, *nodes: recurrent_builders.block_cell(build, nodes, *options)
    )


def caffe_lstm(x: Expr, w: Expr, r: Expr, b: Expr | None = None) -> Expr:
    """[n, steps, 1, features] to [n, steps, 1, hidden]. The weights' rows hold the gates i, f, o and c."""
    return _emit("caffe_lstm", (x, w, r, b), lambda *given: [recurrent_builders.caffe_layer(*given)])[0]
