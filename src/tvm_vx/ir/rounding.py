"""Turning quantize and dequantize pairs into formats on the nodes that they surround.

conv -> quantize(F) -> max_pool2d -> dequantize(F)      becomes      conv[F] -> max_pool2d[F]
"""

from dataclasses import replace

import numpy as np

from tvm_vx.ir import operators
from tvm_vx.ir.builder import Builder
from tvm_vx.ir.graph import Graph, Node


def _move_reals(node: Node) -> Node | None:
    """Data movement on codes becomes the same movement on their real values."""
    moved = operators.data_args(node)
    formats = {arg["format"] for arg in moved if arg.op == "quantize"}
    if len(formats) != 1 or not all(arg.op == "quantize" or arg.is_const for arg in moved):
        return None
    if (number_format := formats.pop()).axis is not None:
        return None
    build = Builder(node.origin)
    reals = [_cancel(build.op("dequantize", arg, format=number_format)) for arg in moved]
    fill = {"fill": float(number_format.decode(np.array(node["fill"])))} if node.op == "pad" else {}
    result = build.op(node.op, *reals, *node.args[len(moved) :], **{**node.attrs, **fill})
    return build.op("quantize", result, format=number_format)


def _decode_first(node: Node) -> Node | None:
    """Codes that come from outside are decoded before they are moved."""
    (moved,) = node.args
    if not operators.copies_values(moved) or moved.op == "pad" or node["format"].axis is not None:
        return None
    build = Builder(moved.origin)
    sources = operators.data_args(moved)
    reals = [build.op("dequantize", arg, format=node["format"]) for arg in sources]
    return build.op(moved.op, *reals, *moved.args[len(sources) :], **moved.attrs)


def _cancel(node: Node) -> Node:
    if node.op != "dequantize" or (codes := node.args[0]).op != "quantize":
        return node
    build, written, read = Builder(codes.origin), codes["format"], node["format"]
    real = build.rounded(codes.args[0], written)
    if written == read:
        return real
    if written.axis is not None or read.axis is not None:
        return node
    offset = (written.zero_point - read.zero_point) * read.scale
    return build.rounded(build.linear(real, read.scale / written.scale, offset), read)


def _tidy_once(graph: Graph) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        if node.op == "dequantize":
            return _decode_first(node) or _cancel(node)
        if node.op == "quantize":
            (x,), wanted = node.args, node["format"]
            if x.op == "dequantize" and x["format"] == wanted:
                return x.args[0]
            exact = x.format is not None and x.format.as_uint8() == wanted.as_uint8()
            return None if exact else node.with_args(Builder(node.origin).rounded(x, wanted))
        if node.op == "convert":
            return _absorb(node, old, graph)
        if node.op in operators.MOVEMENT or node.op == "max_pool2d":
            return _inherit(node) if node.is_real else _move_reals(node)
        return None

    return graph.rewrite(rule)


def _inherit(node: Node) -> Node | None:
    if node.format is not None or not operators.copies_values(node):
        return None
    formats = {arg.format for arg in operators.data_args(node)}
    shared = formats.pop()
    return node.with_format(shared) if shared and not formats and shared.axis is None else None


def _absorb(node: Node, old: Node, graph: Graph) -> Node | None:
    (x,) = node.args
    sole_user = graph.used_once(old.args[0]) and x.op == old.args[0].op != "convert"
    if node.format in (None, x.format):
        return x
    if x.is_const:
        return x.with_format(node.format)
    if not sole_user or x.format is not None or x.op in ("input", "item"):
        return None
    assert node.format is not None
    if node.format.axis is None and (operators.copies_values(x) or x.op in ("relu", "clip")):
        # Rounding commutes with these, so it moves up to the operator that makes the values.
        sources = operators.data_args(x)
        if all(arg.format is None for arg in sources) or x.op == "concat":
            rounded = [Builder(arg.origin).rounded(arg, node.format) for arg in sources]
            x = x.with_args(*rounded, *x.args[len(sources) :])
    return replace(x, format=node.format)


def tidy_rounding(graph: Graph) -> Graph:
    return graph.until_stable(_tidy_once)
