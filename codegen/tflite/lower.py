"""From a quantized graph to builtin operators, with the source model's inputs and outputs."""

from collections.abc import Sequence
from dataclasses import replace

import tvm_vx.codegen.tflite.ops  # noqa: F401  Importing it fills the table.
from tvm_vx.codegen.tflite.builtins import Stored, constant, tensor
from tvm_vx.codegen.tflite.writer import WRITERS, Laid, Writer, in_order
from tvm_vx.errors import UnsupportedError
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.package.ports import Port
from tvm_vx.relay_passes.quantize.lower_per_channel import is_per_channel


def _check(graph: Graph) -> None:
    lacking = {
        node.origin.source: node
        for node in graph.nodes
        if node.name not in WRITERS and not node.is_a(ops.Input, ops.Constant)
    }
    if lacking:
        listed = "".join(f"\n  '{name}' ({node.origin.op_type}): {node.name}" for name, node in lacking.items())
        raise UnsupportedError(
            f"These nodes cannot be written as TFLite's builtin operators:{listed}\n"
            "Use --output-format c or tar, or end the model before them with --cut-after."
        )


def _of_the_input(graph: Graph, node: Node, port: Port) -> Stored:
    """Plain bytes that the model reads as codes get that format, so that nothing has to convert them."""
    read = {user.as_(ops.Coding).format if user.is_a(ops.Dequantize) else None for user in graph.users[node]}
    decoded = read.pop() if len(read) == 1 else None
    return port.format or (decoded if decoded and not decoded.is_float else port.dtype)


def _written(writer: Writer, node: Node) -> Laid:
    """In the node's own type, and with as many axes."""
    made = WRITERS[node.name](writer, node)
    laid = made if isinstance(made, Laid) else Laid(writer.emit.reshape(made, node.shape or (1,)), in_order(node.rank))
    if node.is_a(ops.Coding, ops.Movement) or node.dtype == "tuple":
        return laid
    return laid._replace(stored=writer.emit.convert(laid.stored, writer.stored(node)))


def _output(writer: Writer, node: Node, port: Port, taken: Sequence[Node]) -> Node:
    emit = writer.emit = writer.emit.at(node.origin)
    if node.is_const:
        x = replace(constant(node.value.reshape(node.shape or (1,)), port.dtype), format=port.format)
    else:
        x = writer.operand(node, stored=port.format or port.dtype)
    x = emit.reshape(x, port.shape)
    # An output is a tensor of its own, with its own name.
    if x.is_const or x.is_a(ops.Input) or x in taken:
        return emit.op("RESHAPE", x, constant(port.shape, "int32"))
    return x


def to_builtins(graph: Graph, inputs: Sequence[Port], outputs: Sequence[Port]) -> Graph:
    _check(graph)
    writer, parameters, results = Writer(graph, any(map(is_per_channel, graph.nodes))), [], list[Node]()
    for node, port in zip(graph.inputs, inputs):
        parameters.append(
            x := tensor(ops.Input(port.name), (), node.shape, _of_the_input(graph, node, port), node.origin)
        )
        writer.values[node] = Laid(writer.emit.at(node.origin).reshape(x, node.shape or (1,)), in_order(node.rank))
    for node in graph.nodes:
        if not node.is_a(ops.Input, ops.Constant):
            writer.emit = writer.emit.at(node.origin)
            writer.values[node] = _written(writer, node)
    for node, port in zip(graph.outputs, outputs):
        results.append(_output(writer, node, port, results))
    return Graph(tuple(parameters), tuple(results))
