"""Recognise activations that were exported as several operators.

x * clip(x + 3, 0, 6) / 6   ->  hard_swish(x)          clip(a * x + b, 0, 1)   ->  hard_sigmoid(x)
x * sigmoid(x)              ->  silu(x)
"""

import math

import tvm

from tvm_vx.ir.builder import Builder
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import graph_pass
from tvm_vx.relay_passes.simplify import simplify


def _hard_sigmoid(build: Builder, node: Node) -> Node | None:
    (ramp,), top = node.args, node["high"]
    if ramp.op != "linear" or ramp.format or node["low"] != 0 or top not in (1, 6) or ramp["gain"] <= 0:
        return None
    if not math.isclose(ramp["offset"], top / 2):
        return None
    return build.linear(build.op("hard_sigmoid", ramp.args[0], alpha=ramp["gain"] / top, beta=0.5), top)


def _gated(build: Builder, x: Node, gate: Node) -> Node | None:
    gain = 1.0
    if gate.op == "linear" and not gate.format and not gate["offset"]:
        gain, gate = gate["gain"], gate.args[0]
    if gate.format or gate.args != (x,):
        return None
    if gate.op == "sigmoid":
        return build.linear(build.op("silu", x), gain)
    if gate.op == "hard_sigmoid" and math.isclose(gate["alpha"], 1 / 6, rel_tol=1e-6) and gate["beta"] == 0.5:
        return build.linear(build.op("hard_swish", x), gain)
    return None


def fuse_activations(graph: Graph) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        build, fused = Builder(node.origin), None
        if node.op == "clip":
            fused = _hard_sigmoid(build, node)
        elif node.op == "multiply":
            fused = _gated(build, *node.args) or _gated(build, *node.args[::-1])
        return fused and build.rounded(fused, node.format)

    return simplify(graph.rewrite(rule))


def FuseActivations() -> tvm.transform.Pass:
    return graph_pass("FuseActivations", fuse_activations, opt_level=1)
