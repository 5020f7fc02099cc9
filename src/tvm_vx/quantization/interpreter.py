"""Running a graph one node at a time, so that every tensor can be read, rounded or replaced."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm

from tvm_vx.codegen.cpu import build
from tvm_vx.codegen.cpu.fusion import Group, alone, has_kernel, rounding_of
from tvm_vx.codegen.cpu.kernels import Kernel, make_kernel, rounding_kernel
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.codegen.cpu.schedules import default_schedule
from tvm_vx.formats import Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.copies import flat_range
from tvm_vx.ir.analysis.lifetimes import ALIGNMENT, Life, aligned, places
from tvm_vx.ir.builders.builder import parameter
from tvm_vx.ir.graph import Graph, Node, items, weights_key
from tvm_vx.target import Host

Step = tuple[Callable[..., Any], tuple[Any, ...]]
Watchers = Mapping[Node, Callable[[], None]]
"""Each is called when its node has been computed, and may read that and its operands."""


def _block(size: int) -> Array:
    raw = np.zeros(size + 2 * ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][: aligned(size)]


def _bytes(node: Node) -> int:
    return node.size * np.dtype(node.dtype).itemsize


class Storage:
    """Memory that NumPy and TVM both see, padded to whole vectors."""

    def __init__(self, shape: Sequence[int], dtype: str, memory: Array | None = None) -> None:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self.memory = memory = _block(size) if memory is None else memory
        self.array: Array = memory[:size].view(dtype).reshape(shape)
        self.tensor = tvm.runtime.from_dlpack(self.array)

    @staticmethod
    def holding(values: Array) -> "Storage":
        storage = Storage(values.shape, values.dtype.name)
        storage.array[...] = values
        return storage

    @functools.cached_property
    def vectors(self) -> Any:
        return tvm.runtime.from_dlpack(self.memory.view(np.float32).reshape(-1, machine_for(Host()).lanes))


def _compiled(functions: Sequence[Any]) -> list[Any]:
    named = {f"kernel{at}": each.with_attr("global_symbol", f"kernel{at}") for at, each in enumerate(functions)}
    module = tvm.tirx.build(tvm.IRModule(named), machine_for(Host()).target, pipeline=build.TIR_PIPELINE)
    return [module[name] for name in named]


@functools.cache
def _rounder(half: bool) -> Any:
    return _compiled([rounding_kernel(machine_for(Host()).lanes, half)])[0]


@functools.lru_cache(4096)
def _grid(stored: Format) -> Any:
    ends = (0.0, 0.0) if stored.is_float else np.divide(stored.limits, stored.scale).round()
    return Storage.holding(np.array([stored.scale, *ends], np.float32)).tensor


def rounding_step(source: Storage, stored: Format, result: Storage) -> Step:
    if stored.axis is not None or stored.dtype == "float32":
        return lambda: np.copyto(result.array, stored.round(source.array)), ()
    return _rounder(stored.is_float), (source.vectors, _grid(stored), result.vectors)


def execute(steps: Sequence[Step]) -> None:
    for function, arguments in steps:
        function(*arguments)


class Kernels:
    """Compiled kernels and working memory, shared by the interpreters of one model's variants."""

    def __init__(self) -> None:
        self._known: dict[Any, tuple[Kernel, Any]] = {}
        self._opaque: dict[Any, Any] = {}
        self._memory = _block(0)

    def memory(self, size: int) -> Array:
        if size > len(self._memory):
            self._memory = _block(2 * size)  # Room for later variants costs nothing until it is written.
        return self._memory

    def free_memory(self) -> None:
        self._memory = _block(0)

    def prepare(self, groups: Sequence[Group]) -> list[tuple[Kernel, Any]]:
        lanes, signatures = machine_for(Host()).lanes, [group.signature() for group in groups]
        new = {key: group for key, group in zip(signatures, groups) if key not in self._known}
        made = [
            make_kernel(each, default_schedule(each.anchor, 0, lanes, threads=False), lanes) for each in new.values()
        ]
        if made:
            self._known |= dict(zip(new, zip(made, _compiled([kernel.function for kernel in made]))))
        return [self._known[key] for key in signatures]

    def opaque(self, node: Node) -> Any:
        if (key := (node.operator, tuple(arg.shape for arg in node.args))) not in self._opaque:
            inputs = tuple(parameter(f"x{at}", arg.shape, arg.dtype) for at, arg in enumerate(node.args))
            graph = Graph(inputs, tuple(items(node.with_args(*inputs).with_format(None))))
            self._opaque[key] = tvm.relax.VirtualMachine(build.build(graph, machine_for(Host())), tvm.cpu())["main"]
        return self._opaque[key]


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

        A frugal one reuses a tensor's memory after its last reader. Only inputs, outputs and the tensors of
        unrolled layers outlast a run; the others are for watchers to see.
        """
        self.graph, self._kernels = graph, kernels
        self._storage: dict[Any, Storage] = {}
        self._tables: dict[Any, Any] = {}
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
        computed = [
            node
            for node in graph.nodes
            if node not in self._windows and has_kernel(node) and not node.is_a(ops.Concat, ops.Convert, ops.Reshape)
        ]
        groups = [alone(node) for node in computed]
        self._bound = dict(zip(computed, zip(groups, kernels.prepare(groups))))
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

    def at_risk(self, position: int, changed: Iterable[Node]) -> list[Array]:
        """What has to be put back after a run from this node on, in which `changed` were written over."""
        alive = [node for node, life in self._lives.items() if life.first < position <= life.last]
        owners = [self._owners[node] for node in changed]
        earlier = [node for node in owners if node not in self._lives and (self.graph.position(node) < position)]
        return [self[node] for node in (*alive, *earlier, *self.graph.inputs)]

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
            self._storage[node] = Storage.holding(node.value) if node.is_const else Storage(node.shape, node.dtype)
        return self._storage[node]

    def __getitem__(self, node: Node) -> Array:
        return self.storage(node).array

    def kernel_step(self, node: Node, operands: Sequence[Node | Storage] | None = None, tables: Any = None) -> Step:
        """The call that computes `node` before its rounding. For other operands, `tables` keeps what is packed."""
        tables = self._tables if tables is None else tables
        group, (kernel, function) = self._bound[node]
        swapped = dict(zip(node.args, operands or node.args))
        variant = node.with_args(
            *(new if isinstance(new, Node) else old for old, new in zip(node.args, operands or node.args))
        )
        nodes, arguments = group.nodes(), []
        for operand in kernel.operands:
            if operand.table is None:
                given = swapped[nodes[operand.position]]
                arguments.append((self.storage(given) if isinstance(given, Node) else given).tensor)
                continue
            key = (id(operand), *weights_key(variant)) if variant.args[1:] else variant
            if key not in self._tables and key not in tables:
                tables[key] = Storage.holding(operand.table(variant)).tensor
            arguments.append(tables[key] if key in tables else self._tables[key])
        return function, (*arguments, self.storage(node).tensor)

    def _opaque_step(self, node: Node) -> Step:
        function, inputs = self._kernels.opaque(node), [self.storage(arg).tensor for arg in node.args]
        if node.dtype == "tuple":
            results = [self._storage.setdefault((node, at), Storage(*each)) for at, each in enumerate(node.results)]
        else:
            results = [self.storage(node)]

        def call() -> None:
            for storage, made in zip(results, function(*inputs)):
                storage.array[...] = made.numpy()

        return call, ()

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
        if node.is_a(ops.Concat):  # A kernel for a thousand time steps would take minutes to compile.
            steps: list[Step] = [
                (np.concatenate, ([self[arg] for arg in node.args], node.as_(ops.AlongAxis).axis, self[node]))
            ]
        else:
            steps = [self.kernel_step(node) if node in self._bound else self._opaque_step(node)]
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
