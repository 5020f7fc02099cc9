"""Recognise activations that were exported as several operators.

x * clip(x + 3, 0, 6) / 6   ->  hard_swish(x)          clip(a * x + b, 0, 1)   ->  hard_sigmoid(x)
x * sigmoid(x)              ->  silu(x)
"""

import math

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.canonical.simplify import simplify


def _hard_sigmoid(build: Builder, node: Node) -> Node | None:
    (ramp,), clip = node.args, node.as_(ops.Clip)
    line = ramp.operator
    if not isinstance(line, ops.Linear) or ramp.format or clip.low != 0 or clip.high not in (1, 6) or line.gain <= 0:
        return None
    if not math.isclose(line.offset, clip.high / 2):
        return None
    return build.linear(build.op(ops.HardSigmoid(line.gain / clip.high, 0.5), ramp.args[0]), clip.high)


def _gated(build: Builder, x: Node, gate: Node) -> Node | None:
    gain = 1.0
    if isinstance(line := gate.operator, ops.Linear) and not gate.format and not line.offset:
        gain, gate = line.gain, gate.args[0]
    if gate.format or gate.args != (x,):
        return None
    match gate.operator:
        case ops.Sigmoid():
            return build.linear(build.op(ops.Silu(), x), gain)
        case ops.HardSigmoid(alpha=alpha, beta=0.5) if math.isclose(alpha, 1 / 6, rel_tol=1e-6):
            return build.linear(build.op(ops.HardSwish(), x), gain)
    return None


def fuse_activations(graph: Graph) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        build, fused = Builder(node.origin), None
        if node.is_a(ops.Clip):
            fused = _hard_sigmoid(build, node)
        elif node.is_a(ops.Multiply):
            fused = _gated(build, *node.args) or _gated(build, *node.args[::-1])
        return fused and build.rounded(fused, node.format)

    return simplify(graph.rewrite(rule))


def FuseActivations() -> GraphPass:
    return GraphPass("FuseActivations", fuse_activations, opt_level=1)
