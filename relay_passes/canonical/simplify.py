"""Local clean-ups, repeated until none applies.

x * 2 + 1              ->  linear(x)               slice(concat(a, b))    ->  a slice of a or of b
minimum(relu(x), 6)    ->  clip(x)                 transpose(transpose)   ->  one transpose, or none
x * zeros, x + zeros   ->  zeros, x                equal nodes            ->  one node
"""

import functools
import math
from typing import Any
from weakref import WeakSet

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.analysis.copies import flat_range
from tvm_vx.ir.analysis.views import View, shortened
from tvm_vx.ir.builders.activations import clip_limits
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.rounding import tidy_rounding
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass

# Many passes end by simplifying, and most leave most graphs as they were.
_SIMPLEST: WeakSet[Graph] = WeakSet()


def _uniform(node: Node) -> float | None:
    if not node.is_const or not node.size:
        return None
    first = float(node.value.flat[0])
    return first if math.isfinite(first) and (node.value == first).all() else None


def _with_scalar(node: Node, feeds_a_step: bool) -> Node | None:
    build, (a, b) = Builder(node.origin), node.args
    x, value = (b, _uniform(a)) if a.is_const else (a, _uniform(b))
    if value is None or x.shape != node.shape:
        return build.op(ops.Square(), a) if node.is_a(ops.Multiply) and a is b else None
    match node.operator:
        case ops.Add():
            return build.linear(x, 1, value)
        case ops.Subtract():
            return build.linear(x, 1, -value) if x is a else build.linear(x, -1, value)
        case ops.Multiply():
            return build.linear(x, value) if value else const(np.zeros(node.shape, np.float32))
        case ops.Divide() if x is a and value and not feeds_a_step:
            return build.linear(x, 1 / value)
        case ops.Maximum():
            return build.clip(x, value, math.inf)
        case ops.Minimum():
            return build.clip(x, -math.inf, value)
        case ops.PRelu() if x is a:
            return build.op(ops.LeakyRelu(value), x)
    return None


def _chained(node: Node) -> Node | None:
    """Two linear maps or two clips in a row, with no rounding of its own between them."""
    build, (inner,) = Builder(node.origin), node.args
    outer, first = node.operator, inner.operator
    if isinstance(outer, ops.Linear) and not outer.gain:
        return const(np.full(node.shape, outer.offset, np.float32))
    if isinstance(outer, ops.Linear) and isinstance(first, ops.Linear) and inner.format is None:
        gain, offset = outer.gain * first.gain, outer.gain * first.offset + outer.offset
        return build.linear(inner.args[0], 1 if math.isclose(gain, 1, rel_tol=1e-7) else gain, offset)
    outer_limits, inner_limits = clip_limits(node), clip_limits(inner)
    if outer_limits and inner_limits and inner.format in (None, node.format, inner.args[0].format):
        return build.clip(inner.args[0], *np.clip(inner_limits, *outer_limits))
    return inner if outer_limits == (-math.inf, math.inf) else None


def _slice_of_parts(node: Node) -> Node | None:
    build, (x,), ranges = Builder(node.origin), node.args, node.as_(ops.Slice).ranges
    if isinstance(x.operator, ops.Slice):
        return build.index(x.args[0], [a[b.start : b.stop : b.step] for a, b in zip(x.operator.ranges, ranges)])
    if isinstance(x.operator, ops.Concat):
        axis = x.operator.axis
        wanted, start = ranges[axis], 0
        for part in x.args:
            if start <= wanted[0] and wanted[-1] < start + part.shape[axis]:
                ranges[axis] = range(wanted.start - start, wanted.stop - start, wanted.step)
                return build.index(part, ranges)
            start += part.shape[axis]
    return None


def _piece_of_parts(node: Node) -> Node | None:
    """The same as `_slice_of_parts`, seen through reshapes."""
    view, start = View.of(node.args[0]), 0
    joined = view.source
    if (
        not joined.is_a(ops.Concat)
        or view.moves_data
        or not (wanted := flat_range(node))
        or math.prod(joined.shape[: joined.as_(ops.AlongAxis).axis]) > 1
    ):
        return None
    for part in joined.args:
        if start <= wanted.start and wanted.stop <= start + part.size:
            build = Builder(node.origin)
            piece = build.slice(build.reshape(part, (-1,)), 0, wanted.start - start, wanted.stop - start)
            return build.reshape(piece, node.shape)
        start += part.size
    return None


def _simpler(node: Node, feeds_a_step: bool) -> Node | None:
    if node.operator.folds and all(arg.is_const for arg in node.args):
        return Builder(node.origin).op(node.operator, *node.args)
    if node.is_a(ops.Rearrangement):
        return shortened(node)
    if node.is_a(ops.Slice):
        return _slice_of_parts(node) or _piece_of_parts(node)
    if node.is_a(ops.Tile) and node.shape == node.args[0].shape:
        return node.args[0]
    if not node.is_real or not node.is_a(ops.Elementwise) or len(node.args) > 2:
        return None
    return _chained(node) if node.is_a(ops.Unary) else _with_scalar(node, feeds_a_step)


def _simplify_once(graph: Graph, settled: set[Node]) -> Graph:
    """`settled` has the nodes that earlier rounds could not simplify."""
    seen: dict[Any, Node] = {}

    def rule(node: Node, old: Node) -> Node | None:
        if node.is_a(ops.Input, ops.Constant, ops.Opaque, ops.RegionCall):
            return None
        if node not in settled:
            feeds_a_step = node.is_a(ops.Divide) and any(user.operator.stepped for user in graph.users[old])
            if (simpler := _simpler(node, feeds_a_step)) is not None and simpler is not node:
                return Builder(node.origin).rounded(simpler, node.format)
            if not feeds_a_step:
                settled.add(node)
        return seen.setdefault((node.operator, node.args, node.format), node)

    return tidy_rounding(graph.rewrite(rule))


def simplify(graph: Graph) -> Graph:
    if graph not in _SIMPLEST:
        graph = graph.until_stable(functools.partial(_simplify_once, settled=set()))
        _SIMPLEST.add(graph)
    return graph


def Simplify() -> GraphPass:
    return GraphPass("Simplify", simplify)
