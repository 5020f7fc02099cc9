"""Drop an affine step that leaves every 8-bit code of an input as it is, and only reads it on another scale.

linear(dequantize(x))      becomes      dequantize(x), in the step's format
"""

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass

_CODES = np.arange(256, dtype=np.uint8)


def keep_codes(graph: Graph) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        if not node.is_a(ops.Linear, ops.Convert) or not (x := node.args[0]).is_a(ops.Dequantize):
            return None
        read, written = x.format, node.format
        if not (read and written and all(each.dtype == "uint8" and each.axis is None for each in (read, written))):
            return None
        keeps_them = (written.encode(node.operator.evaluate([read.decode(_CODES)])) == _CODES).all()
        is_private = graph.used_once(old.args[0]) and x.args[0].dtype == "uint8"
        return Builder(node.origin).op(ops.Dequantize(written), *x.args) if keeps_them and is_private else None

    return graph.rewrite(rule)


def KeepCodes() -> GraphPass:
    return GraphPass("KeepCodes", keep_codes, opt_level=2)
