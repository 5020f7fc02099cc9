"""Finding the call at which the driver fails on a graph, by asking it about shorter graphs."""

import bisect
from collections.abc import Callable, Hashable, Sequence

from tvm_vx.codegen.npu.graph import NpuGraph, Operation, Tensor, needed

_VIEWS = ("Reshape", "Slice")


def _graph_of(calls: Sequence[Operation]) -> NpuGraph:
    """Its outputs are the results that no later work reads. A view is no work, and cannot end a graph."""
    read: set[Tensor] = set()
    outputs: list[Tensor] = []
    for call in reversed(calls):
        if call.call not in _VIEWS:
            outputs += [tensor for tensor in call.outputs if tensor not in read]
        if call.call not in _VIEWS or read.intersection(call.outputs):
            read.update(call.inputs)
    kept = needed(calls, outputs)
    made = {tensor for call in kept for tensor in call.outputs}
    operands = (tensor for call in kept for tensor in call.inputs)
    inputs = dict.fromkeys(tensor for tensor in operands if tensor not in made and tensor.data is None)
    return NpuGraph(list(inputs), outputs[::-1], kept)


def _signature(call: Operation) -> Hashable:
    tensors = tuple((tensor.shape, tensor.dtype, tensor.data is None) for tensor in (*call.inputs, *call.outputs))
    return call.call, tensors, repr(call.parameters)


def failing_calls(graph: NpuGraph, fails: Callable[[NpuGraph], bool]) -> list[Operation]:
    """The call that ends the shortest failing start of a graph. If it fails alone, every call like it follows."""
    calls = graph.operations
    ends = [at for at, call in enumerate(calls) if call.call not in _VIEWS] or [len(calls) - 1]
    # The whole graph is known to fail, so its last call needs no trial.
    first = bisect.bisect_left(ends[:-1], True, key=lambda end: fails(_graph_of(calls[: end + 1])))
    culprit = calls[ends[first]]
    if culprit.call in _VIEWS or not fails(_graph_of([culprit])):
        return [culprit]
    return [culprit, *(call for call in calls if call is not culprit and _signature(call) == _signature(culprit))]
