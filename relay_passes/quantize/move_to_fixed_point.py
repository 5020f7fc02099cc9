"""Give 16-bit tensors the power-of-two scale that the NPU needs, as in TFLite's 16x8 models.

    add(a, b)[int16, scale 0.0003]      becomes      clip(add(a, b))[int16, scale 2 ** -11]

The new scale is up to twice as coarse, and the clip saturates where the old format did.
"""

from dataclasses import replace

from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.builders.rounding import tidy_rounding
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass


def _fixed_point(given: Format | None) -> Format | None:
    """None if it needs no other format, or can have none."""
    if given is None or given.dtype not in ("int16", "uint16") or given.axis is not None:
        return None
    return None if given.dtype == "int16" and given.fraction_bits is not None else Format.int16(*given.limits)


def move_to_fixed_point(graph: Graph) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        build, given = Builder(node.origin), node.format
        if given is None or (moved := _fixed_point(given)) is None:
            return None
        if node.is_const or node.is_a(ops.Dequantize):
            return build.rounded(node, moved)
        result = replace(node, format=moved)
        if node.copies_values and all(arg.format == given for arg in old.data_args):
            return result
        return build.clip(result, *given.limits).with_format(moved)

    return tidy_rounding(graph.rewrite(rule))


def MoveToFixedPoint() -> GraphPass:
    return GraphPass("MoveToFixedPoint", move_to_fixed_point)
