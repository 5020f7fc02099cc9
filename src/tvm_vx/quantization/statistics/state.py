"""State that adds up from frame to frame. In 16 bits a slow average stalls, and a counter stops or saturates."""

import functools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node, in_order
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.statistics.counters import counters, counting_tensors
from tvm_vx.quantization.statistics.observation import Numbered

_SUMS = (ops.Add, ops.Subtract, ops.Linear, ops.GatedSum)
_CARRIES_STATE = (
    *_SUMS,
    ops.Movement,
    ops.Multiply,
    ops.Divide,
    ops.Where,
    ops.Maximum,
    ops.Minimum,
    ops.Clip,
    ops.Relu,
)
_BOUNDING = (ops.Sigmoid, ops.HardSigmoid, ops.Softmax, ops.Tanh, ops.GatedOutput, ops.Sin, ops.Cos)
_GROWTH = 1.25


def _way(graph: Graph, given: Node, made: Node) -> set[Node]:
    reached = graph.onwards([given], lambda node: node.is_a(*_CARRIES_STATE))
    return reached.intersection(in_order([made], stop=lambda node: node not in reached))


def accumulating_tensors(graph: Graph, carried: Mapping[Node, Node]) -> set[Node]:
    """The ways from a state input to its next value that add to it, with no layer or squashing in between."""
    ways = (_way(graph, given, made) for given, made in carried.items())
    return {node for way in ways if any(each.is_a(*_SUMS) for each in way) for node in way}


def _grows(peaks: Sequence[float]) -> bool:
    records = np.maximum.accumulate(peaks)[len(peaks) // 2 :]
    return bool(len(records) > 2 and records[-1] > _GROWTH * records[0] and np.mean(np.diff(records) > 0) > 0.75)


def growing_tensors(reference: Interpreter, accumulating: Collection[Node], frames: Sequence[Numbered]) -> set[Node]:
    """What had not stopped growing with the state when the calibration stream ended."""
    graph, samples = reference.graph, [sample for _, sample in sorted(frames, key=lambda each: each[0])]
    states = [node for node in graph.inputs if node in accumulating]
    starts = [node for node in states if _grows([np.abs(each[node.name]).max(initial=0) for each in samples])]
    peaks: dict[Node, list[float]] = {node: [] for node in graph.onwards(starts, lambda node: node.is_real)}

    def take_in(node: Node) -> None:
        peaks[node].append(np.abs(reference[node]).max(initial=0))

    program = reference.watched({node: functools.partial(take_in, node) for node in peaks})
    for sample in samples if peaks else ():
        reference.run(sample, program)
    return graph.onwards(starts, lambda node: node in peaks and not node.is_a(*_BOUNDING) and _grows(peaks[node]))


def unbounded_tensors(reference: Interpreter, carried: Mapping[Node, Node], frames: Sequence[Numbered]) -> set[Node]:
    """State that adds up, what grows with it or follows from a counter, and the layers that read those."""
    graph = reference.graph
    adding = accumulating_tensors(graph, carried)
    changing = growing_tensors(reference, adding, frames)
    changing |= counting_tensors(graph, counters(graph, carried), changing.intersection(graph.inputs))
    return adding | changing | {user for node in changing for user in graph.users[node] if user.is_a(ops.Weighted)}
