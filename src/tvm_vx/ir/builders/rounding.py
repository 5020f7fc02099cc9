"""Turning quantize and dequantize pairs into formats on the nodes that they surround.

conv -> quantize(F) -> max_pool2d -> dequantize(F)      becomes      conv[F] -> max_pool2d[F]
"""

from dataclasses import replace

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Graph, Node


def _move_reals(node: Node) -> Node | None:
    """Data movement on codes becomes the same movement on their real values."""
    moved = node.data_args
    formats = {arg.as_(ops.Coding).format for arg in moved if arg.is_a(ops.Quantize)}
    if len(formats) != 1 or not all(arg.is_a(ops.Quantize) or arg.is_const for arg in moved):
        return None
    if (number_format := formats.pop()).axis is not None:
        return None
    build = Builder(node.origin)
    reals = [_cancel(build.op(ops.Dequantize(number_format), arg)) for arg in moved]
    move = node.operator
    if isinstance(move, ops.Pad):
        move = replace(move, fill=float(number_format.decode(np.array(move.fill))))
    result = build.op(move, *reals, *node.args[len(moved) :])
    return build.op(ops.Quantize(number_format), result)


def _decode_first(node: Node) -> Node | None:
    """Codes that come from outside are decoded before they are moved."""
    (moved,) = node.args
    if not moved.copies_values or moved.is_a(ops.Pad) or node.as_(ops.Coding).format.axis is not None:
        return None
    build = Builder(moved.origin)
    sources = moved.data_args
    reals = [build.op(ops.Dequantize(node.as_(ops.Coding).format), arg) for arg in sources]
    return build.op(moved.operator, *reals, *moved.args[len(sources) :])


def _cancel(node: Node) -> Node:
    if not node.is_a(ops.Dequantize) or not (codes := node.args[0]).is_a(ops.Quantize):
        return node
    build, written, read = Builder(codes.origin), codes.as_(ops.Coding).format, node.as_(ops.Coding).format
    real = build.rounded(codes.args[0], written)
    if written == read:
        return real
    if written.axis is not None or read.axis is not None:
        return node
    offset = (written.zero_point - read.zero_point) * read.scale
    return build.rounded(build.linear(real, read.scale / written.scale, offset), read)


def _tidy_once(graph: Graph) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        if node.is_a(ops.Dequantize):
            return _decode_first(node) or _cancel(node)
        if node.is_a(ops.Quantize):
            (x,), wanted = node.args, node.as_(ops.Coding).format
            if x.is_a(ops.Dequantize) and x.as_(ops.Coding).format == wanted:
                return x.args[0]
            exact = x.format is not None and x.format.as_uint8() == wanted.as_uint8()
            return None if exact else node.with_args(Builder(node.origin).rounded(x, wanted))
        if node.is_a(ops.Convert):
            return _absorb(node, old, graph)
        if node.is_a(ops.Movement, ops.MaxPool2d):
            return _inherit(node) if node.is_real else _move_reals(node)
        return None

    return graph.rewrite(rule)


def _inherit(node: Node) -> Node | None:
    if node.format is not None or not node.copies_values:
        return None
    formats = {arg.format for arg in node.data_args}
    shared = formats.pop()
    return node.with_format(shared) if shared and not formats and shared.axis is None else None


def _absorb(node: Node, old: Node, graph: Graph) -> Node | None:
    (x,) = node.args
    sole_user = graph.used_once(old.args[0]) and x.op == old.args[0].op and not x.is_a(ops.Convert)
    if node.format in (None, x.format):
        return x
    if x.is_const:
        return x.with_format(node.format)
    if not sole_user or x.format is not None or x.is_a(ops.Input, ops.Item):
        return None
    assert node.format is not None
    if node.format.axis is None and (x.copies_values or x.is_a(ops.Relu, ops.Clip)):
        # Rounding commutes with these, so it moves up to the operator that makes the values.
        sources = x.data_args
        if all(arg.format is None for arg in sources) or x.is_a(ops.Concat):
            rounded = [Builder(arg.origin).rounded(arg, node.format) for arg in sources]
            x = x.with_args(*rounded, *x.args[len(sources) :])
    return replace(x, format=node.format)


def tidy_rounding(graph: Graph) -> Graph:
    return graph.until_stable(_tidy_once)
