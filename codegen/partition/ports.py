"""Leaving the conversion of inputs and outputs to the host, so that compiled code sees only the NPU's formats."""

from collections.abc import Sequence
from dataclasses import replace

from tvm_vx.codegen.npu.graph_builder import Refusal, is_index, npu_format
from tvm_vx.formats import FP32, Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, parameter
from tvm_vx.ir.graph import Graph, Node, redirect
from tvm_vx.package.ports import Port


def _storable(node: Node) -> Format | None:
    try:
        return npu_format(node)
    except Refusal:
        return None


def _first_real(graph: Graph, port: Port, node: Node) -> Node:
    """The end of the conversions that an input goes through before anything else reads it."""
    while graph.used_once(node) and graph.users[node]:
        (user,) = graph.users[node]
        decodes = user.is_a(ops.Dequantize) and (node.dtype == "float16" or user.as_(ops.Coding).format == port.format)
        widens = user.is_a(ops.Cast) and user.is_real and node.is_a(ops.Input)
        exact = node.format is None or (user.format is not None and node.format.as_uint8() == user.format.as_uint8())
        rounds = user.is_a(ops.Convert) and (exact or (port.format is not None and node.is_a(ops.Dequantize)))
        if not decodes and not (((widens and node.dtype.startswith("float")) or rounds) and _storable(user)):
            break
        node = user
    return node


def _cast_last(output: Node) -> Node:
    """With its cast to float16 or float64 after any reshapes."""
    if not output.is_a(ops.Rearrangement) or output.is_real or not output.dtype.startswith("float"):
        return output
    if not (cast := _cast_last(output.args[0])).is_a(ops.Cast) or not cast.args[0].is_real:
        return output
    return Builder(cast.origin).astype(Builder(output.origin).op(output.operator, cast.args[0]), output.dtype)


def peel_ports(
    graph: Graph, inputs: Sequence[Port], outputs: Sequence[Port], widening: bool = False
) -> tuple[Graph, list[Port], list[Port]]:
    """With `widening`, the NPU itself takes and gives what the user does: fp32, or the same 8-bit codes as uint8."""

    def users_format(port: Port) -> Format:
        return port.format.as_uint8() if port.format else FP32

    def is_widened(port: Port, real: Node) -> bool:
        is_real = real.is_real and (real.format or port.format) is not None
        return widening and is_real and (real.format or FP32).as_uint8() != users_format(port)

    parameters, new_inputs, replacements = [], [], {}
    for port, node in zip(inputs, graph.inputs):
        head = _first_real(graph, port, node)
        if is_widened(port, head):
            port = replace(port, stored=(given := users_format(port)))
            node = parameter(port.name, port.shape, given.dtype)
            real = node if given == FP32 else Builder(node.origin).op(ops.Dequantize(given), node)
            replacements[head] = Builder(node.origin).op(ops.Convert(), real).with_format(head.format)
        elif head is not node and (stored := _storable(head)):
            port, node = replace(port, stored=stored), parameter(port.name, port.shape, stored.dtype)
            replacements[head] = node if stored == FP32 else Builder(node.origin).op(ops.Dequantize(stored), node)
        parameters.append(node)
        new_inputs.append(port)
    results, new_outputs = [], []
    for port, node in zip(outputs, map(_cast_last, graph.outputs)):
        encodes = node.is_a(ops.Quantize) and (node.as_(ops.Coding).format == port.format or node.dtype == "float16")
        narrows = node.is_a(ops.Cast) and node.dtype.startswith("float") and not node.is_real
        real = node.args[0] if encodes or narrows else node
        if encodes and real.is_a(ops.Convert) and not _storable(real):
            real = real.args[0]  # The host rounds to a format that the NPU lacks.
        if is_widened(port, real):
            real = Builder(real.origin).op(ops.Convert(), real).with_format(port.format and users_format(port))
        if node.dtype == "int64" and is_index(node):
            port, node = replace(port, stored=Format("int32")), Builder(node.origin).astype(node, "int32")
        elif (stored := _storable(real)) and (stored != FP32 or real is not node) and not real.is_const:
            port = replace(port, stored=stored)
            node = real if stored == FP32 else Builder(real.origin).op(ops.Quantize(stored), real)
        results.append(node)
        new_outputs.append(port)
    return redirect(Graph(tuple(parameters), tuple(results)), replacements), new_inputs, new_outputs
