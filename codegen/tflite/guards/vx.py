"""Keeping the vendor's driver from its faults under the VX delegate, which sets none of the flags that cure them.

`target/delegates.toml` says what each fault is. Most concern views: a slice or a concat along the outermost axis moves
nothing, and the driver then loses track of who writes what. So only the views of ordinary image networks are kept.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import IntEnum
from functools import partial

import numpy as np

from tvm_vx.codegen.npu.graph import Operation, Tensor
from tvm_vx.codegen.npu.ops.movement import around
from tvm_vx.codegen.npu.workarounds.fusion_barriers import Neighbours, needs_a_barrier
from tvm_vx.codegen.tflite.builtins import REAL, Emitter, constant, ints, kind, options, real_values, stored_as
from tvm_vx.codegen.tflite.guards.operands import Cure, Reading, with_cures
from tvm_vx.codegen.tflite.npu_graphs import IN_ANY_LAYOUT, Translation
from tvm_vx.codegen.tflite.partitions import partitions, why_declined
from tvm_vx.ir.analysis.views import permuted
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.target import Chip
from tvm_vx.target.delegates import Delegate

_FOLLOWED = ("Add", "Conv2d", "Multiply", "Relu", "Sigmoid")
"""The calls through whose views the driver's software pipelining finds its way."""
_FUSED = ("Add", "DataConvert", "Div", "Multiply", "Relu", "Sigmoid", "Sub")
# A copy can call for another. After this many rounds they only chase each other.
_MOST_ROUNDS = 6
_NARROWEST_ROW_BYTES = 3


class Caution(IntEnum):
    """Each is slower than the last, and is for a graph in which the simulator has shown a fault with that."""

    RULES, NO_VIEWS, COPIES = range(3)


def _ends(x: Node) -> tuple[float, float]:
    """The least and the greatest value that it can hold."""
    held = np.finfo(REAL) if x.dtype == REAL else np.iinfo(x.dtype)
    return x.format.limits if x.format else (float(held.min), float(held.max))


def _copy(x: Node) -> Node:
    """By an operator that the driver merges with nothing."""
    emit = Emitter(x.origin)
    rows = emit.reshape(x, (1, x.size)) if x.rank < 2 else x
    if x.dtype == "bool":
        return emit.reshape(emit.binary("LOGICAL_AND", rows, True), x.shape)
    return emit.reshape(emit.binary("MAXIMUM", rows, _ends(x)[0]), x.shape)


def _is_a_copy(node: Node | None) -> bool:
    return node is not None and kind(node) in ("LOGICAL_AND", "MAXIMUM", "MINIMUM")


def _is_copied(graph: Graph, x: Node) -> bool:
    if x.rank < 2 and kind(x) == "RESHAPE" and graph.used_once(x):
        x = x.args[0]
    return _is_a_copy(x) and graph.used_once(x)


def _has_one_axis(node: Node) -> bool:
    """And could as well have two."""
    is_elementwise = kind(node) in IN_ANY_LAYOUT or kind(node) in ("CONCATENATION", "LEAKY_RELU", "STRIDED_SLICE")
    return node.rank == 1 and is_elementwise


def _with_two_axes(node: Node) -> Node:
    emit, name = Emitter(node.origin), kind(node)
    if name == "STRIDED_SLICE":
        kept = range(*(int(each.value[0]) for each in node.args[1:]))
        return emit.reshape(
            emit.slice(emit.reshape(node.args[0], (1, node.args[0].size)), [range(1), kept]), node.shape
        )
    rows = [emit.reshape(x, (1, x.size)) for x in node.args]
    lifted = emit.concat(rows, 1) if name == "CONCATENATION" else replace(node.with_args(*rows), shape=(1, node.size))
    return emit.reshape(lifted, node.shape)


def _with_fewer_axes(transpose: Node) -> Node:
    emit, x = Emitter(transpose.origin), transpose.args[0]
    shape, axes = permuted(x.shape, transpose.args[1].value.tolist())
    return emit.reshape(emit.transpose(emit.reshape(x, shape), axes), transpose.shape)


def _with_an_axis_behind(gather: Node) -> Node:
    emit, (x, indices) = Emitter(gather.origin), gather.args
    return emit.reshape(emit.gather(emit.reshape(x, (x.size // x.shape[-1], x.shape[-1], 1)), indices, 1), gather.shape)


def _with_a_stride(node: Node, axis: int) -> Node:
    """Along an axis of which it keeps one element."""
    steps = node.args[3].value.copy()
    steps[axis] = 2
    return node.with_args(*node.args[:3], ints(steps))


def _through_columns(node: Node) -> Node:
    """A concat of rows that are transposed first."""
    emit, outer = Emitter(node.origin), math.prod(node.shape[: options(node)["axis"]])
    columns = [emit.transpose(emit.reshape(x, (outer, x.size // outer)), (1, 0)) for x in node.args]
    return emit.reshape(emit.transpose(emit.concat(columns, 0), (1, 0)), node.shape)


def _without_constant_parts(node: Node) -> Node:
    """Their places get any value, and are then clamped to the constants."""
    emit, axis, stored = Emitter(node.origin), options(node)["axis"], stored_as(node)
    is_computed = np.concatenate([np.full(x.shape[axis], not x.is_const) for x in node.args])
    joined = emit.concat([x for x in node.args if not x.is_const], axis)
    rows = emit.reshape(joined, around(joined.shape, axis))
    spread = emit.reshape(emit.gather(rows, ints(np.maximum(is_computed.cumsum() - 1, 0)), 1), node.shape)
    for name, end in zip(("MAXIMUM", "MINIMUM"), _ends(node)):
        bounds = np.concatenate([real_values(x) if x.is_const else np.full(x.shape, end) for x in node.args], axis)
        spread = emit.binary(name, spread, constant(bounds, stored))
    return spread


def _long_axes(tensor: Tensor) -> list[int]:
    return [axis for axis, extent in enumerate(tensor.shape) if extent > 1]


def _is_a_reshape(call: Operation) -> bool:
    if call.call != "Transpose":
        return call.call == "Reshape"
    moved = [axis for axis in call.parameters["axes"] if call.inputs[0].shape[axis] > 1]
    return moved == sorted(moved)


def _is_a_view(call: Operation) -> bool:
    """Of a concat or a slice."""
    x, result = call.inputs[0], call.outputs[0]
    if call.call == "Concat":
        return math.prod(result.shape[: call.parameters["axis"]]) == 1
    if call.call != "StridedSlice" or max(call.parameters["strides"]) > 1:
        return False
    inner = min(_long_axes(x), default=0) + 1
    return x.shape[inner:] == result.shape[inner:]


class _Hazards:
    """Of one partition, as the driver gets it."""

    def __init__(self, calls: Translation, chip: Chip, is_cautious: bool) -> None:
        self._calls, self._chip, self._is_cautious, graph = calls, chip, is_cautious, calls.graph
        self._neighbours = Neighbours(graph.operations)
        self._makers = {x: call for call in graph.operations for x in call.outputs}
        self._turns = {x: turn for turn, x in enumerate(self._makers)}
        self._readers = defaultdict[Tensor, list[Operation]](list)
        for call in graph.operations:
            for x in call.inputs:
                self._readers[x].append(call)

    def _maker(self, x: Tensor) -> str:
        call = self._makers.get(x)
        return "" if call is None else "Reshape" if _is_a_reshape(call) else call.call

    def _base(self, x: Tensor, *also: str) -> Tensor:
        return self._base(self._makers[x].inputs[0], *also) if self._maker(x) in ("Reshape", *also) else x

    def _is_shared(self, x: Tensor) -> bool:
        return len(set(self._readers[x])) > 1

    def _is_followed(self, x: Tensor, *also: str) -> bool:
        """Whether only an image's ordinary layers read it."""
        return (
            len(x.shape) == 4
            and x.format is not None
            and all(
                not _is_a_reshape(call) and (call.call in (*_FOLLOWED, *also) or self._is_a_followed_view(call))
                for call in self._readers[x]
            )
        )

    def _is_a_followed_view(self, call: Operation) -> bool:
        also = ("Transpose",) * (call.call == "Concat")
        return (
            _is_a_view(call)
            and call.outputs[0] not in self._calls.graph.outputs
            and self._is_followed(call.outputs[0], *also)
        )

    def _has_followed_makers(self, x: Tensor) -> bool:
        if self._maker(x) in ("Concat", "StridedSlice"):
            return all(map(self._has_followed_makers, self._makers[x].inputs))
        return self._maker(x) in _FOLLOWED

    def _is_lost(self, view: Operation) -> bool:
        is_unfollowed = view.call == "StridedSlice" and not self._has_followed_makers(view.inputs[0])
        return _is_a_view(view) and (self._is_cautious or is_unfollowed or not self._is_a_followed_view(view))

    def _is_a_private_copy(self, x: Tensor) -> bool:
        is_copied = x in self._makers and _is_a_copy(self._calls.nodes.get(self._makers[x]))
        return is_copied and len(self._readers[x]) == 1 and x not in self._calls.graph.outputs

    def _cannot_lie_in(self, concat: Operation, at: int) -> bool:
        """Any concat places its parts inside its result."""
        x = concat.inputs[at]
        if self._is_lost(concat):
            return not self._is_a_private_copy(x)
        places = [
            (call, n) for call in self._readers[x] if call.call == "Concat" for n, y in enumerate(call.inputs) if y is x
        ]
        is_borrowed = self._maker(x) in ("", "Reshape", "Resize") or x in self._calls.graph.outputs
        is_hidden = self._maker(x) == "Conv2d" and any(call.call == "Conv2d" for call in self._readers[x])
        is_late = any(self._turns.get(y, -1) < self._turns.get(x, -1) for y in concat.inputs[at + 1 :])
        return is_borrowed or is_hidden or is_late or places[0] != (concat, at)

    def _would_hide(self, call: Operation, x: Tensor) -> bool:
        """Whether the call may be fused with what makes `x`, although a call that pipelining misses reads it too."""
        others = {each.call for each in self._readers[x] if each is not call}
        is_fusable = call.call in _FUSED and self._maker(x) in (*_FUSED, "Conv2d")
        return is_fusable and bool(others) and others.isdisjoint((*_FUSED, "Conv2d"))

    def _joins_phases(self, concat: Operation) -> bool:
        makers = [self._makers.get(x) for x in concat.inputs]
        return all(call and call.call == "StridedSlice" and max(call.parameters["strides"]) > 1 for call in makers)

    def _merges_transposes(self, call: Operation) -> bool:
        x, is_shared = call.inputs[0], False
        while self._maker(x) in ("Reshape", "StridedSlice"):
            x, is_shared = (
                self._makers[x].inputs[0],
                is_shared or len(self._readers[x]) > 1 or self._maker(x) != "Reshape",
            )
        return (
            call.call == "Transpose"
            and not _is_a_reshape(call)
            and self._maker(x) == "Transpose"
            and (is_shared or len(self._readers[x]) > 1)
        )

    def _repeats_a_reshape(self, call: Operation, at: int) -> bool:
        return self._maker(call.inputs[at]) == "Reshape" and call.inputs[at] in call.inputs[:at]

    def _has_a_shared_alias(self, x: Tensor) -> bool:
        """Whether several calls read it through a transpose that moves nothing."""
        aliases = [call.outputs[0] for call in self._readers[x] if call.call == "Transpose" and _is_a_reshape(call)]
        return any(self._is_shared(alias) or self._has_a_shared_alias(alias) for alias in aliases)

    def _needs_a_copy(self, call: Operation, at: int) -> bool:
        x, is_a_copy = call.inputs[at], _is_a_copy(self._calls.nodes.get(call))
        reads_a_lost_slice = self._maker(x) == "StridedSlice" and self._is_lost(self._makers[x]) and not is_a_copy
        return x.data is None and (
            reads_a_lost_slice
            or (call.call == "Concat" and self._cannot_lie_in(call, at))
            or (call.call == "StridedSlice" and self._is_lost(call))
            or (call.call == "DataConvert" == self._maker(self._base(x)))
            or (call.call == "Pool2d" and self._maker(self._base(x, "Transpose")) == "Pad")
            or (_is_a_reshape(call) and self._is_shared(x))
            or (call.call == "Concat" and at == 0 and self._joins_phases(call))
            or self._repeats_a_reshape(call, at)
            or self._merges_transposes(call)
            or self._would_hide(call, x)
            or (not is_a_copy and needs_a_barrier(self._neighbours, call, at, self._chip))
        )

    def rewrites(self) -> Iterator[tuple[Node, Callable[[Node], Node]]]:
        for call, node in self._calls.nodes.items():
            if call.call == "Reshape" and self._has_a_shared_alias(call.outputs[0]):
                yield node, _copy
            if call.call == "StridedSlice" and self._is_lost(call):
                single = [
                    axis for axis, (n, has) in enumerate(zip(node.shape, node.args[0].shape)) if n == 1 and has > 1
                ]
                yield from ((node, partial(_with_a_stride, axis=axis)) for axis in single[:1])
            if (
                call.call == "Concat"
                and self._is_lost(call)
                and node.dtype != "bool"
                and any(x.is_const for x in node.args)
            ):
                yield node, _without_constant_parts
            if call.call == "Concat" and not _is_a_view(call):
                outer = math.prod(call.outputs[0].shape[: call.parameters["axis"]])
                if min(part.byte_size for part in call.inputs) < _NARROWEST_ROW_BYTES * outer:
                    yield node, _through_columns

    def readings(self) -> Iterator[Reading]:
        for call in self._calls.graph.operations:
            for at in range(len(call.inputs)):
                if (call, at) in self._calls.readings and self._needs_a_copy(call, at):
                    yield self._calls.readings[call, at]

    def unwritten(self, graph: Graph) -> Iterator[Node]:
        """The outputs that need a copy: they share their memory with something that is read inside, or is a view."""
        inside = set(self._calls.nodes.values())
        for node, x in self._calls.results.items():
            is_read, each = not inside.isdisjoint(graph.users[node]), node
            while kind(each) in ("RESHAPE", "TRANSPOSE") and (each := each.args[0]) in inside:
                is_read |= not graph.used_once(each)
            base = self._base(x)
            if (
                is_read
                or base not in self._makers
                or (self._maker(base) == "StridedSlice" and _is_a_view(self._makers[base]))
            ):
                yield node


def _step(graph: Graph, chip: Chip, is_cautious: bool) -> Graph:
    assert chip.delegate is not None
    found = [
        (each, _Hazards(Translation(each), chip, is_cautious))
        for each in partitions(graph, chip.delegate)
        if each.is_delegated
    ]
    if changed := dict(pair for _, hazards in found for pair in hazards.rewrites()):
        return graph.rewrite(lambda node, old: changed[old](node) if old in changed else None)
    cures: dict[Reading, Cure] = {}
    for partition, hazards in found:
        inside, leaving = set(partition.nodes), set(hazards.unwritten(graph))
        for reader, at in hazards.readings():
            if reader is None:
                leaving.add(partition.outputs[at])
            else:
                cures[reader, at] = _copy
        for x in leaving:
            for reader in (*(user for user in graph.users[x] if user not in inside), None):
                cures |= {
                    (reader, at): _copy for at, y in enumerate(reader.args if reader else graph.outputs) if y is x
                }
    # What the driver then sees is not always apart from all else, but a second copy would change nothing.
    operands = {(reader, at): (reader.args if reader else graph.outputs)[at] for reader, at in cures}
    cures = {at: cure for at, cure in cures.items() if not _is_copied(graph, operands[at])}
    return with_cures(graph, cures) if cures else graph


def _with_copies_everywhere(graph: Graph, delegate: Delegate) -> Graph:
    """No two operators then meet, so the driver can merge none."""
    taken = [node for node in graph.nodes if kind(node) and not why_declined(node, delegate) and not _is_a_copy(node)]
    readings = [(node, at) for node in taken for at, x in enumerate(node.args) if kind(x) and x.dtype != "int32"]
    return with_cures(graph, dict.fromkeys(readings, _copy))


def guarded(graph: Graph, chip: Chip, caution: Caution = Caution.RULES) -> Graph:
    assert chip.delegate is not None
    delegate = chip.delegate

    def lifted(node: Node, _: Node) -> Node | None:
        if not kind(node) or why_declined(node, delegate):
            return None
        if kind(node) == "GATHER" and node.format and options(node)["axis"] == node.args[0].rank - 1:
            return _with_an_axis_behind(node)
        if kind(node) == "TRANSPOSE" and node.rank == 4 and node.args[1].value[0]:
            return _with_fewer_axes(node)
        return _with_two_axes(node) if _has_one_axis(node) else None

    graph = (
        _with_copies_everywhere(graph.rewrite(lifted), delegate) if caution is Caution.COPIES else graph.rewrite(lifted)
    )
    for _ in range(_MOST_ROUNDS):
        if graph is (graph := _step(graph, chip, caution > Caution.RULES)):
            break
    return graph
