"""The bytes that the NPU's driver holds for a graph."""

import itertools

from tvm_vx.target.cost.graph import Graph, Tensor, buffers


def memory_bytes(graph: Graph) -> int:
    """Constants, inputs and outputs, and the most that the tensors between them need at one time.

    It errs high: the driver compresses weights, and keeps small tensors on the chip.
    """
    owners, first_use, last_use = buffers(graph), dict[Tensor, int](), dict[Tensor, int]()
    constants = {tensor for call in graph.operations for tensor in call.inputs if tensor.data is not None}
    ports = {owners.get(tensor, tensor) for tensor in (*graph.inputs, *graph.outputs)}
    for at, call in enumerate(graph.operations):
        for tensor in (*call.inputs, *call.outputs):
            if tensor in owners and owners[tensor] not in ports:
                first_use.setdefault(owners[tensor], at)
                last_use[owners[tensor]] = at
    changes = [0] * (len(graph.operations) + 1)
    for tensor, at in first_use.items():
        changes[at] += tensor.byte_size
        changes[last_use[tensor] + 1] -= tensor.byte_size
    return sum(tensor.byte_size for tensor in constants | ports) + max(itertools.accumulate(changes))
