"""Move int8 tensors to uint8, exactly: the codes and the zero point both grow by 128.

    conv(x[int8], w[int8])[int8]      becomes      conv(x[uint8], w[uint8])[uint8]

The NN engine takes int8 only between two shader conversions. Per-channel weights keep their codes for
`LowerPerChannel`.
"""

from dataclasses import replace

from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.builders.rounding import tidy_rounding
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass


def move_to_uint8(graph: Graph) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        if node.is_a(ops.Cast) and node.is_real and node.args[0].is_a(ops.Input) and node.args[0].dtype == "uint8":
            build = Builder(node.origin)  # Bytes that the model casts are codes with a step of one.
            return build.rounded(
                build.op(ops.Dequantize(Format("uint8")), *node.args), node.format and node.format.as_uint8()
            )
        if node.format is None or node.format.dtype != "int8" or node.format.axis is not None:
            return None
        moved = node.format.as_uint8()
        return Builder(node.origin).rounded(node, moved) if node.is_a(ops.Dequantize) else replace(node, format=moved)

    return tidy_rounding(graph.rewrite(rule))


def MoveToUint8() -> GraphPass:
    return GraphPass("MoveToUint8", move_to_uint8)
