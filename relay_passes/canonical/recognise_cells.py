"""Find LSTM cells that were exported gate by gate, and give them the form of an unrolled fused one.

    sigmoid(z[0]), sigmoid(z[1]), tanh(z[2]), sigmoid(z[3])
        becomes      s = sigmoid(z');  s[0], s[1], 2 * s[2] - 1, s[3]      where z' has its third block doubled

The cell state gets its role too, which keeps it out of uint8.
"""

from dataclasses import replace

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.cells import CELL_ROLE
from tvm_vx.ir.builders.weights import scale_outputs
from tvm_vx.ir.graph import Graph, Node, redirect
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.canonical.simplify import simplify

_DEEPEST_SUM = 6


def _scaled(graph: Graph, node: Node, gains: Array, depth: int = 0) -> Node | None:
    """`node * gains` with no new operator, if it is a sum of dense layers and constants."""
    if node.is_const:
        return const(node.value * gains)
    if node.format or node.shape[-1] != len(gains) or depth > _DEEPEST_SUM or (depth and not graph.used_once(node)):
        return None
    if node.is_a(ops.Dense):
        return None if node.args[1].format else scale_outputs(node, gains)
    if not node.is_a(ops.Add, ops.Reshape):
        return None
    args = [scaled for arg in node.args if (scaled := _scaled(graph, arg, gains, depth + 1))]
    return Builder(node.origin).like(node, *args) if len(args) == len(node.args) else None


def _one_sigmoid(graph: Graph, sums: Node) -> dict[Node, Node]:
    slices = graph.users[sums]
    if (
        len(slices) < 3
        or graph.is_output(sums)
        or not all(each.is_a(ops.Slice) and graph.used_once(each) for each in slices)
    ):
        return {}
    gates = [user for each in slices for user in graph.users[each]]
    if (
        len(gates) < len(slices)
        or {gate.operator for gate in gates} != {ops.Sigmoid(), ops.Tanh()}
        or any(gate.format for gate in gates)
    ):
        return {}
    gains, claims = np.ones(sums.shape[-1], np.float32), np.zeros(sums.shape[-1], int)
    for each, gate in zip(slices, gates):
        columns = list(each.as_(ops.Slice).ranges[-1])
        gains[columns] = 2 if gate.is_a(ops.Tanh) else 1
        claims[columns] += 1
    if claims.max() > 1 or (doubled := _scaled(graph, sums, gains)) is None:
        return {}
    squashed = Builder(gates[0].origin).op(ops.Sigmoid(), doubled)
    parts = {gate: each.with_args(squashed) for each, gate in zip(slices, gates)}
    return {
        gate: Builder(gate.origin).linear(part, 2, -1) if gate.is_a(ops.Tanh) else part for gate, part in parts.items()
    }


def _is_gated(node: Node) -> bool:
    sources = [arg.args[0] if arg.is_a(ops.Slice) else arg for arg in node.args]
    return node.is_a(ops.Multiply) and any(source.is_a(ops.Sigmoid) for source in sources)


def recognise_cells(graph: Graph) -> Graph:
    def name_state(node: Node, old: Node) -> Node | None:
        if not node.is_a(ops.Add) or CELL_ROLE in node.origin.role or not all(map(_is_gated, node.args)):
            return None
        if not any(user.is_a(ops.Tanh) for user in graph.users[old]):
            return None
        return replace(node, origin=replace(node.origin, role=f"{node.origin.role} {CELL_ROLE}".strip()))

    named = graph.rewrite(name_state)
    merged = {gate: new for node in named.nodes if node.rank for gate, new in _one_sigmoid(named, node).items()}
    return simplify(redirect(named, merged))


def RecogniseCells() -> GraphPass:
    return GraphPass("RecogniseCells", recognise_cells, opt_level=1)
