"""Fold a shortcut round a squeeze-and-excite gate into the gate, which has one value for each channel.

x + x * gate      becomes      x * (gate + 1)
"""

from functools import partial

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.choices import Choices
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass


def _widened(node: Node, x: Node, gate: Node) -> Node:
    build = Builder(node.origin)
    return build.multiply(x, build.linear(gate, 1, 1))


def fold_gates(graph: Graph, choices: Choices) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        for at in (0, 1) if node.is_a(ops.Add) and node.is_real and not node.format else ():
            x, gated = node.args[at], node.args[1 - at]
            if gated.is_a(ops.Multiply) and x in gated.args and not gated.format and graph.used_once(old.args[1 - at]):
                gate = gated.args[gated.args[0] is x]
                if gate.size < x.size == node.size and node.origin.step is None and not (gate.is_const or x.is_const):
                    return choices.either("gate", node, "folded", partial(_widened, node, x, gate), [x, gate])
        return None

    return graph.rewrite(rule)


def FoldGates(choices: Choices) -> GraphPass:
    return GraphPass("FoldGates", lambda graph: fold_gates(graph, choices), opt_level=2)
