"""Keeping Teflon from what it would take and get wrong. `target/delegates.toml` says what each fault is.

An operator that it must not take is spelled in others, which it leaves to the CPU. Then the partitions are followed as
Teflon lays them out, and a copy is put wherever it would lose track of a tensor.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tvm_vx.codegen.tflite import builtins
from tvm_vx.codegen.tflite.builtins import CONVOLUTIONS, REAL, SAME, Emitter, constant, ints, kind, stored_as
from tvm_vx.codegen.tflite.guards.operands import Cure, Reading, with_cures
from tvm_vx.codegen.tflite.partitions import Partition, partitions, why_declined
from tvm_vx.errors import UnsupportedError
from tvm_vx.formats import Format
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.target.delegates import Delegate, Limits

_SHARING_MEMORY = ("ADD", "CONCATENATION")


def _is_an_image(node: Node, limits: Limits) -> bool:
    is_coded = node.dtype == "uint8" and node.format is not None and not node.is_const
    return is_coded and node.rank == 4 and node.shape[0] == 1 and max(node.shape) <= limits.longest_axis


def _is_safe(node: Node, limits: Limits) -> bool:
    name, operands = kind(node), node.args if kind(node) in _SHARING_MEMORY else node.args[:1]
    if not all(_is_an_image(each, limits) for each in (node, *operands)):
        return False
    if name == "ADD":
        return all(each.shape == node.shape for each in operands)
    if name == "PAD":
        return not node.args[1].value[3].any()
    return name in (*CONVOLUTIONS, "LOGISTIC", "RELU") or (
        name == "CONCATENATION" and len(operands) <= limits.most_parts
    )


def _in_shape(emit: Emitter, x: Node, shape: tuple[int, ...]) -> Node:
    """With axes of one element taken away and added."""
    if x.is_const or x.shape == shape:
        return emit.reshape(x, shape)
    while kind(x) in ("EXPAND_DIMS", "SQUEEZE"):
        x = x.args[0]
    if 1 in x.shape and x.shape != shape:
        units = [axis for axis, extent in enumerate(x.shape) if extent == 1]
        x = emit.op("SQUEEZE", x, shape=[extent for extent in x.shape if extent > 1], squeezeDims=units)
    for axis in [axis for axis, extent in enumerate(shape) if extent == 1] if x.shape != shape else ():
        x = emit.op("EXPAND_DIMS", x, ints([axis]), shape=(*x.shape[:axis], 1, *x.shape[axis:]))
    return x


def _shared_length(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def _reshape(emit: Emitter, node: Node) -> Node:
    """The axes that change are gathered, while the others lie behind them."""
    x = node.args[0]
    if [n for n in x.shape if n > 1] == [n for n in node.shape if n > 1]:
        return _in_shape(emit, x, node.shape)
    front = _shared_length(x.shape, node.shape)
    back = _shared_length(x.shape[front:][::-1], node.shape[front:][::-1])
    old, new = x.shape[front : x.rank - back], node.shape[front : node.rank - back]
    places = np.stack(np.unravel_index(np.arange(math.prod(old)).reshape(new), old), -1)

    def order(changing: int) -> list[int]:
        return [*range(front, front + changing), *range(front), *range(front + changing, front + changing + back)]

    moved = emit.transpose(x, order(len(old)))
    moved = _in_shape(emit, moved.args[0], moved.shape) if kind(moved) == "RESHAPE" else moved
    gathered = emit.op("GATHER_ND", moved, ints(places), shape=(*new, *moved.shape[len(old) :]))
    result = emit.transpose(gathered, np.argsort(order(len(new))).tolist())
    return _in_shape(emit, gathered, node.shape) if kind(result) == "RESHAPE" else result


def _with_another_axis(emit: Emitter, node: Node) -> Node:
    """Teflon knows a transpose and a concat by the numbers of their axes."""
    parts = [_in_shape(emit, x, (1, *x.shape)) for x in (node.args[:1] if kind(node) == "TRANSPOSE" else node.args)]
    if kind(node) == "TRANSPOSE":
        return _in_shape(emit, emit.transpose(parts[0], [0, *node.args[1].value + 1]), node.shape)
    return _in_shape(emit, emit.concat(parts, 4), node.shape)


def _sum(emit: Emitter, node: Node) -> Node:
    terms = []
    for x in node.args:
        x = emit.convert(x, REAL if node.format else node.dtype)
        terms.append(
            x if x.shape == node.shape else emit.op("TILE", x, ints(np.divide(node.shape, x.shape)), shape=node.shape)
        )
    if kind(node) == "SUB":
        terms[1] = emit.op("NEG", terms[1])
    total = emit.op("ADD_N", *(emit.convert(x, "int32" if x.dtype == "int64" else x.dtype) for x in terms))
    return emit.convert(total, stored_as(node))


def _logistic(emit: Emitter, node: Node) -> Node:
    power = emit.op("EXP", emit.op("NEG", emit.convert(node.args[0], REAL)))
    one = constant(np.ones((1,) * node.rank), REAL)
    return emit.convert(emit.binary("DIV", one, emit.binary("ADD", power, one)), stored_as(node))


def _convolution(node: Node) -> Node:
    """A dilation along an axis of one tap changes nothing, and Teflon takes no dilated layer."""
    if 1 not in (taps := node.args[1].shape[1:3]):
        raise UnsupportedError(
            f"The layer '{node.origin.source}' is {node.dtype} of {list(node.shape)}, and Teflon would take it and get "
            "it wrong: it computes only on one image in 8 bits. Use --delegate vx, or --output-format c."
        )
    return builtins.with_options(node, **{("dilationHFactor", "dilationWFactor")[taps.index(1)]: 2})


def _for_the_cpu(node: Node) -> Node:
    emit, name, x = Emitter(node.origin), kind(node), node.args[0]
    if name in CONVOLUTIONS:
        return _convolution(node)
    if name in ("CONCATENATION", "TRANSPOSE"):
        return _with_another_axis(emit, node)
    if name == "PAD":
        return emit.op("PADV2", *node.args, constant(0, stored_as(x)), shape=node.shape)
    if name in ("ABS", "RELU"):
        return emit.binary("MAXIMUM", x, emit.op("NEG", x) if name == "ABS" else 0)
    return {"ADD": _sum, "LOGISTIC": _logistic, "RESHAPE": _reshape, "SUB": _sum}[name](emit, node)


def _with_three_taps(layer: Node) -> Node:
    x, weights, bias = layer.args
    assert weights.format is not None
    codes = np.pad(weights.value, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=weights.format.zero_point)
    return builtins.with_options(
        layer.with_args(x, replace(weights, shape=codes.shape, data=codes), bias), padding=SAME
    )


def _copy(x: Node) -> Node:
    """On the NPU, with its channels first."""
    ones = constant(np.ones((1, 1, 1, x.shape[3])), Format.uint8(0, 1))
    return _with_three_taps(Emitter(x.origin).convolution(x, ones, np.zeros(x.shape[3]), stored_as(x), depthwise=True))


def _through_two_rows(x: Node) -> Node:
    emit = Emitter(x.origin)
    return emit.slice(emit.pad(x, (0,) * 4, (0, *(int(n == 1) for n in x.shape[1:3]), 0)), [*map(range, x.shape)])


def _has_one_layout(x: Node) -> bool:
    return x.shape[3] == 1 or x.shape[1:3] == (1, 1)


def _hazards(graph: Graph, partition: Partition) -> Iterator[tuple[Reading, Cure]]:
    channels_first, places = set[Node](), defaultdict[Node, list[Reading]](list)
    for node in partition.nodes:
        name, turned = kind(node), [x in channels_first or _has_one_layout(x) for x in node.args if not x.is_const]
        if name in (*CONVOLUTIONS, "CONCATENATION") or any(x in channels_first for x in node.args):
            channels_first.add(node)
        if name == "ADD" and any(turned):
            yield from (((node, at), _copy) for at, is_turned in enumerate(turned) if not is_turned)
        for at, x in enumerate(node.args if name in _SHARING_MEMORY else ()):
            if name == "ADD" or x in channels_first:  # A concat gives any other a transposed copy.
                places[x].append((node, at))
    for x, readings in places.items():
        yield from ((reading, _copy) for reading in readings[kind(x) != "CONCATENATION" :])
    inside = set(partition.nodes)
    for x in partition.outputs:
        is_turned = x in channels_first and not _has_one_layout(x)
        is_read_inside = not inside.isdisjoint(graph.users[x]) and (is_turned or x in places)
        cure = _through_two_rows if is_turned and 1 in x.shape[1:3] else _copy if is_read_inside else None
        for reader in [*(user for user in graph.users[x] if user not in inside), None] if cure else ():
            operands = reader.args if reader else graph.outputs
            yield from (((reader, at), cure) for at, each in enumerate(operands) if each is x and cure)


def _unturned_pads(graph: Graph, delegate: Delegate) -> set[Node]:
    """Those that read a tensor as it came from the CPU."""
    found = set()
    for partition in partitions(graph, delegate):
        layers = [node for node in partition.nodes if kind(node) in (*CONVOLUTIONS, "CONCATENATION")]
        turned = graph.onwards(layers, set(partition.nodes).__contains__)
        found |= {
            node for node in partition.nodes if kind(node) == "PAD" and node not in turned and partition.is_delegated
        }
    return found


def hazards(graph: Graph, delegate: Delegate) -> dict[Reading, Cure]:
    return {at: cure for each in partitions(graph, delegate) if each.is_delegated for at, cure in _hazards(graph, each)}


def guarded(graph: Graph, delegate: Delegate) -> Graph:
    limits = delegate.limits
    assert limits is not None

    def rule(node: Node, _: Node) -> Node | None:
        if not kind(node) or why_declined(node, delegate):
            return None
        if not _is_safe(node, limits):
            return _for_the_cpu(node)
        return _with_three_taps(node) if kind(node) == "DEPTHWISE_CONV_2D" and node.args[1].shape[1] == 1 else None

    def step(graph: Graph) -> Graph:
        if pads := _unturned_pads(graph, delegate):
            return graph.rewrite(lambda node, old: _for_the_cpu(node) if old in pads else None)
        cures = hazards(graph, delegate)
        leaving = {at: cure for at, cure in cures.items() if at[0] is None or kind(at[0]) not in _SHARING_MEMORY}
        return with_cures(graph, leaving or cures, are_shared=bool(leaving)) if cures else graph

    # Reshapes go first, because their transposes cancel with those around them.
    graph = graph.rewrite(lambda node, old: rule(node, old) if kind(node) == "RESHAPE" else None)
    return graph.rewrite(rule).until_stable(step)
