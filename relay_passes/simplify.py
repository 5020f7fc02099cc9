"""Local clean-ups, repeated until none applies.

x * 2 + 1              ->  linear(x)               slice(concat(a, b))    ->  a slice of a or of b
minimum(relu(x), 6)    ->  clip(x)                 transpose(transpose)   ->  one transpose, or none
x * zeros, x + zeros   ->  zeros, x                equal nodes            ->  one node
"""

import math
from typing import Any

import numpy as np
import tvm

from tvm_vx.ir import operators
from tvm_vx.ir.builder import Builder, const
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import graph_pass
from tvm_vx.ir.rounding import tidy_rounding
from tvm_vx.ir.views import View, shortened

STEPPED = (*operators.COMPARISONS, "argmax", "argmin", "astype", "ceil", "floor", "round", "sign")
"""Operators whose result can jump when an operand moves by the least amount."""


def clip_limits(node: Node) -> tuple[float, float] | None:
    if node.op == "relu" and node.is_real:
        return 0.0, math.inf
    return (node["low"], node["high"]) if node.op == "clip" else None


def _uniform(node: Node) -> float | None:
    if not node.is_const or not node.size:
        return None
    first = float(node.value.flat[0])
    return first if math.isfinite(first) and (node.value == first).all() else None


def _with_scalar(node: Node, feeds_a_step: bool) -> Node | None:
    build, (a, b) = Builder(node.origin), node.args
    x, value = (b, _uniform(a)) if a.is_const else (a, _uniform(b))
    if value is None or x.shape != node.shape:
        return build.op("square", a) if node.op == "multiply" and a is b else None
    match node.op:
        case "add":
            return build.linear(x, 1, value)
        case "subtract":
            return build.linear(x, 1, -value) if x is a else build.linear(x, -1, value)
        case "multiply":
            return build.linear(x, value) if value else const(np.zeros(node.shape, np.float32))
        case "divide" if x is a and value and not feeds_a_step:
            return build.linear(x, 1 / value)
        case "maximum":
            return build.clip(x, value, math.inf)
        case "minimum":
            return build.clip(x, -math.inf, value)
        case "prelu" if x is a:
            return build.op("leakyrelu", x, alpha=value)
    return None


def _chained(node: Node) -> Node | None:
    """Two linear maps or two clips in a row, with no rounding of its own between them."""
    build, (inner,) = Builder(node.origin), node.args
    if node.op == "linear" and not node["gain"]:
        return const(np.full(node.shape, node["offset"], np.float32))
    if node.op == inner.op == "linear" and inner.format is None:
        gain, offset = node["gain"] * inner["gain"], node["gain"] * inner["offset"] + node["offset"]
        return build.linear(inner.args[0], 1 if math.isclose(gain, 1, rel_tol=1e-7) else gain, offset)
    outer_limits, inner_limits = clip_limits(node), clip_limits(inner)
    if outer_limits and inner_limits and inner.format in (None, node.format, inner.args[0].format):
        return build.clip(inner.args[0], *np.clip(inner_limits, *outer_limits))
    return inner if outer_limits == (-math.inf, math.inf) else None


def flat_range(node: Node) -> range | None:
    """Where a slice lies among its operand's elements, if it lies in one piece."""
    if node.op != "slice" or max(node["strides"]) > 1 or not operators.is_contiguous(node.args[0].shape, node.shape):
        return None
    first = int(np.ravel_multi_index(node["begin"], node.args[0].shape))
    return range(first, first + node.size)


def _slice_of_parts(node: Node) -> Node | None:
    build, (x,) = Builder(node.origin), node.args
    ranges = [*map(range, node["begin"], node["end"], node["strides"])]
    if x.op == "slice":
        outer = map(range, x["begin"], x["end"], x["strides"])
        return build.index(x.args[0], [a[b.start : b.stop : b.step] for a, b in zip(outer, ranges)])
    if x.op == "concat":
        axis, wanted, start = x["axis"], ranges[x["axis"]], 0
        for part in x.args:
            if start <= wanted[0] and wanted[-1] < start + part.shape[axis]:
                ranges[axis] = range(wanted.start - start, wanted.stop - start, wanted.step)
                return build.index(part, ranges)
            start += part.shape[axis]
    return None


def _piece_of_parts(node: Node) -> Node | None:
    """The same as `_slice_of_parts`, seen through reshapes."""
    view, wanted, start = View.of(node.args[0]), flat_range(node), 0
    joined = view.source
    if not wanted or view.moves_data or joined.op != "concat" or math.prod(joined.shape[: joined["axis"]]) > 1:
        return None
    for part in joined.args:
        if start <= wanted.start and wanted.stop <= start + part.size:
            build = Builder(node.origin)
            piece = build.slice(build.reshape(part, (-1,)), 0, wanted.start - start, wanted.stop - start)
            return build.reshape(piece, node.shape)
        start += part.size
    return None


def _simpler(node: Node, feeds_a_step: bool) -> Node | None:
    if node.op in operators.FORMULAS and all(arg.is_const for arg in node.args):
        return Builder(node.origin).op(node.op, *node.args, **node.attrs)
    if node.op in operators.VIEWS:
        return shortened(node)
    if node.op == "slice":
        return _slice_of_parts(node) or _piece_of_parts(node)
    if node.op == "tile" and node.shape == node.args[0].shape:
        return node.args[0]
    if not node.is_real or node.op not in operators.ELEMENTWISE or node.op == "where":
        return None
    return _chained(node) if node.op in operators.UNARY else _with_scalar(node, feeds_a_step)


def _simplify_once(graph: Graph) -> Graph:
    seen: dict[Any, Node] = {}

    def rule(node: Node, old: Node) -> Node | None:
        if node.op in ("input", "const", "relax", "call"):
            return None
        feeds_a_step = node.op == "divide" and any(user.op in STEPPED for user in graph.users[old])
        if (simpler := _simpler(node, feeds_a_step)) is not None and simpler is not node:
            return Builder(node.origin).rounded(simpler, node.format)
        return seen.setdefault((node.op, node.args, tuple(node.attrs.items()), node.format), node)

    return tidy_rounding(graph.rewrite(rule))


def simplify(graph: Graph) -> Graph:
    return graph.until_stable(_simplify_once)


def Simplify() -> tvm.transform.Pass:
    return graph_pass("Simplify", simplify)
