"""Let operators write a concat's parts where they are next read.

    slice(silu(x))                becomes      silu(slice(x))
    transpose(concat(a, b))       becomes      concat(transpose(a), transpose(b))

A slice of channels is free to read, but one that goes into a concat is copied: a table can be that copy. A concat is
free only along the outermost axis.
"""

import math
from collections.abc import Sequence
from functools import partial

from tvm_vx.ir import ops
from tvm_vx.ir.analysis.copies import copies
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.choices import GIVEN, Choices, Form
from tvm_vx.ir.graph import Graph, Node, redirect
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.canonical.simplify import simplify


def _is_parted(graph: Graph, table: Node) -> bool:
    """Whether only slices read it, which cost nothing but for a concat."""
    parts = graph.users[table]
    are_views = all(part.is_a(ops.Slice) and not copies(part) and part.format == table.format for part in parts)
    is_joined = any(user.is_a(ops.Concat) for part in parts for user in graph.users[part])
    return are_views and is_joined and not graph.is_output(table) and sum(part.size for part in parts) <= table.size


def _slices_first(graph: Graph, choices: Choices) -> Graph:
    replacements = {}
    for table in graph.nodes:
        if table.is_a(ops.Unary) and table.rank == 4 and table.origin.step is None and _is_parted(graph, table):
            if table.args[0].is_a(ops.Weighted) and table.is_a(ops.Relu):
                continue  # It fuses with its layer.
            if choices.pick("slices", table, (GIVEN, "first"), "first" if choices.price else GIVEN) == "first":
                for part in graph.users[table]:
                    sliced = Builder(table.args[0].origin).op(part.operator, table.args[0])
                    replacements[part] = Builder(table.origin).like(table, sliced)
    return redirect(graph, replacements)


def _transposed_parts(node: Node) -> Sequence[Node]:
    build, (joined,), axes = Builder(node.origin), node.args, node.as_(ops.Transpose).axes
    axis = list(axes).index(joined.as_(ops.Concat).axis)
    return [build.concat([build.transpose(part, axes) for part in joined.args], axis)]


def _transposes_first(graph: Graph, choices: Choices) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        if not node.is_a(ops.Transpose) or not (joined := node.args[0]).is_a(ops.Concat):
            return None
        axis = list(node.as_(ops.Transpose).axes).index(joined.as_(ops.Concat).axis)
        is_plain = {part.format for part in joined.args} == {node.format} and graph.used_once(old.args[0])
        if not is_plain or math.prod(node.shape[:axis]) > 1 or node.origin.step is not None:
            return None
        forms: dict[str, Form] = {GIVEN: lambda: [node], "first": partial(_transposed_parts, node)}
        return choices.cheapest("transposes", node, forms, [part for part in joined.args if not part.is_const])[0]

    return graph.rewrite(rule)


def write_in_place(graph: Graph, choices: Choices) -> Graph:
    changed = _transposes_first(_slices_first(graph, choices), choices)
    return graph if changed is graph else simplify(changed)


def WriteInPlace(choices: Choices) -> GraphPass:
    return GraphPass("WriteInPlace", lambda graph: write_in_place(graph, choices), opt_level=2)
