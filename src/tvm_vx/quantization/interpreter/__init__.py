"""Running a graph one node at a time, so that every tensor can be read, rounded or replaced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tvm_vx.codegen.cpu.fusion import rounding_of
from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.copies import flat_range
from tvm_vx.ir.analysis.lifetimes import ALIGNMENT, Life, aligned, places
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.quantization.interpreter.flat_kernels import rounding_step
from tvm_vx.quantization.interpreter.kernels import Kernels
from tvm_vx.quantization.interpreter.storage import Constant, Step, Storage, execute

Watchers = Mapping[Node, Callable[[], None]]
"""Each is called when its node has been computed, and may read that and its operands."""


def _bytes(node: Node) -> int:
    return node.size * np.dtype(node.dtype).itemsize


def _window(node: Node) -> slice | None:
    """The bytes of its operand that a slice is, if it can be used where it lies."""
    if not node.is_real or (place := flat_range(node)) is None or rounding_of(node):
        return None
    start, stop = (each * np.dtype(np.float32).itemsize for each in (place.start, place.stop))
    return None if start % ALIGNMENT or stop % ALIGNMENT else slice(start, stop)


def _is_the_same_data(node: Node) -> bool:
    return node.is_a(ops.Reshape, ops.Convert, ops.Item) and node.format in (None, node.args[0].format)


class Interpreter:
    def __init__(self, graph: Graph, kernels: Kernels, read_only: bool = False, reuse_buffers: bool = False) -> None:
        """If no tensor will be replaced, slices can share memory. They are most of an unrolled layer's nodes.

        With `reuse_buffers` it reuses a tensor's memory after its last reader. Only inputs, outputs and the tensors of
        unrolled layers outlast a run; the others are for watchers to see.
        """
        self.graph, self.kernels = graph, kernels
        self._storage: dict[Any, Storage] = {}
        self._windows = {node: window for node in graph.nodes if read_only and (window := _window(node))}
        self._owners: dict[Node, Node] = {}
        for node in graph.nodes:
            is_borrowed = node in self._windows or (_is_the_same_data(node) and not node.is_a(ops.Item))
            self._owners[node] = self._owners[node.args[0]] if is_borrowed else node
        self._lives = self._passing() if reuse_buffers else {}
        offsets, size = places(self._lives)
        for node, start in offsets.items():
            memory = kernels.memory(size)[start : start + aligned(_bytes(node))]
            self._storage[node] = Storage(node.shape, node.dtype, memory)
        self._rounded: dict[Node, Storage] = {}
        """What each node that rounds takes its values from."""
        self.steps: dict[Node, list[Step]] = {node: self._steps(node) for node in graph.nodes}
        self._program = self.watched({})

    def _passing(self) -> dict[Node, Life]:
        graph, owners = self.graph, self._owners
        unrolled = {node.origin.source for node in graph.nodes if node.origin.step is not None}
        stepping = (each for node in graph.nodes if node.origin.source in unrolled for each in (node, *node.args))
        lasting = {owners[node] for node in (*graph.outputs, *stepping)}
        lives: dict[Node, Life] = {}
        for at, node in enumerate(graph.nodes):
            lives |= {
                each: lives[each]._replace(last=at) for each in map(owners.__getitem__, node.args) if each in lives
            }
            is_computed = node.args and node.dtype != "tuple" and not node.is_a(ops.Item)
            if is_computed and owners[node] is node and node not in lasting:
                lives[node] = Life(at, at, _bytes(node))
        return lives

    def watched(self, watchers: Watchers) -> list[Step]:
        """A program for `run`."""
        program: list[Step] = []
        for node, steps in self.steps.items():
            program += [*steps, (watchers[node], ())] if node in watchers else steps
        return program

    def rounding_by(self, steps: Callable[[Node, Array, Array], Sequence[Step]]) -> list[Step]:
        """A program for `run`, with other steps from each unrounded tensor to its result."""
        program: list[Step] = []
        for node, own in self.steps.items():
            source = self._rounded.get(node)
            program += [*own[:-1], *steps(node, source.array, self[node])] if source else own
        return program

    def storage(self, node: Node) -> Storage:
        if node not in self._storage:
            self._storage[node] = Constant(node.value) if node.is_const else Storage(node.shape, node.dtype)
        return self._storage[node]

    def __getitem__(self, node: Node) -> Array:
        return self.storage(node).array

    def _steps(self, node: Node) -> list[Step]:
        if node.is_a(ops.Input, ops.Constant):
            return []
        if window := self._windows.get(node):
            self._storage[node] = Storage(node.shape, node.dtype, self.storage(node.args[0]).memory[window])
            return []
        if node.is_a(ops.Reshape, ops.Convert, ops.Item):
            source = (
                self._storage[node.args[0], node.as_(ops.Item).index]
                if node.is_a(ops.Item)
                else self.storage(node.args[0])
            )
            if _is_the_same_data(node):
                self._storage[node] = Storage(node.shape, node.dtype, source.memory)
                return []
            assert node.format is not None
            self._rounded[node] = Storage(node.shape, node.dtype, source.memory)
            return [rounding_step(self._rounded[node], node.format, self.storage(node))]
        operands = [self.storage(arg) for arg in node.args]
        if node.dtype == "tuple":
            results = [self._storage.setdefault((node, at), Storage(*each)) for at, each in enumerate(node.results)]
            return [self.kernels.compiled_step(node, operands, results)]
        steps = self.kernels.steps(node, operands, self.storage(node))
        if stored := rounding_of(node):
            self._rounded[node] = self.storage(node)
            steps.append(rounding_step(self.storage(node), stored, self.storage(node)))
        return steps

    def run(self, sample: Mapping[str, Array], program: Sequence[Step] | None = None) -> list[Array]:
        """The outputs, which the next run overwrites."""
        for node in self.graph.inputs:
            self[node][...] = sample[node.name]
        execute(self._program if program is None else program)
        return [self[node] for node in self.graph.outputs]


class InterpretedGraphs:
    """Runs the regions and the functions of a host program."""

    def __init__(self, graphs: Mapping[str, Graph]) -> None:
        kernels = Kernels()
        self._interpreters = {
            name: Interpreter(graph, kernels, read_only=True, reuse_buffers=True) for name, graph in graphs.items()
        }

    def run(self, name: str, inputs: Sequence[Array]) -> list[Array]:
        interpreter = self._interpreters[name]
        sample = {node.name: values for node, values in zip(interpreter.graph.inputs, inputs)}
        return [each.copy() for each in interpreter.run(sample)]

    def close(self) -> None:
        self._interpreters.clear()
