"""Running a graph one node at a time, so that every tensor can be read, rounded or replaced."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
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
from tvm_vx.ir.builder import parameter
from tvm_vx.ir.copies import flat_range
from tvm_vx.ir.graph import Graph, Node, items, weights_key
from tvm_vx.target import Host

Step = tuple[Callable[..., Any], tuple[Any, ...]]
_ALIGNMENT = 64


class Storage:
    """Memory that NumPy and TVM both see, padded to whole vectors."""

    def __init__(self, shape: Sequence[int], dtype: str, memory: Array | None = None) -> None:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if memory is None:
            raw = np.zeros(size + 2 * _ALIGNMENT, np.uint8)
            memory = raw[-raw.ctypes.data % _ALIGNMENT :][: -(-size // _ALIGNMENT) * _ALIGNMENT]
        self.memory = memory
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
    """Compiled kernels, shared by the interpreters of one model's variants."""

    def __init__(self) -> None:
        self._known: dict[Any, tuple[Kernel, Any]] = {}
        self._opaque: dict[Any, Any] = {}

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
    return None if start % _ALIGNMENT or stop % _ALIGNMENT else slice(start, stop)


class Interpreter:
    def __init__(self, graph: Graph, kernels: Kernels, read_only: bool = False) -> None:
        """If no tensor will be replaced, slices can share memory. They are most of an unrolled layer's nodes."""
        self.graph, self._kernels = graph, kernels
        self._storage: dict[Any, Storage] = {}
        self._tables: dict[Any, Any] = {}
        self._windows = {node: window for node in graph.nodes if read_only and (window := _window(node))}
        computed = [
            node
            for node in graph.nodes
            if node not in self._windows and has_kernel(node) and not node.is_a(ops.Concat, ops.Convert, ops.Reshape)
        ]
        groups = [alone(node) for node in computed]
        self._bound = dict(zip(computed, zip(groups, kernels.prepare(groups))))
        self.steps: dict[Node, list[Step]] = {node: self._steps(node) for node in graph.nodes}
        self._program = [step for steps in self.steps.values() for step in steps]

    def storage(self, node: Node) -> Storage:
        if node not in self._storage:
            self._storage[node] = Storage.holding(node.value) if node.is_const else Storage(node.shape, node.dtype)
        return self._storage[node]

    def __getitem__(self, node: Node) -> Array:
        return self.storage(node).array

    def kernel_step(
        self, node: Node, operands: Sequence[Node | Storage] | None = None, result: Storage | None = None
    ) -> Step:
        """The call that computes `node` before its rounding, perhaps from other operands or to another place."""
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
            if key not in self._tables:
                self._tables[key] = Storage.holding(operand.table(variant)).tensor
            arguments.append(self._tables[key])
        return function, (*arguments, (result or self.storage(node)).tensor)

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
            if node.format in (None, node.args[0].format):
                self._storage[node] = Storage(node.shape, node.dtype, source.memory)
                return []
            assert node.format is not None
            return [rounding_step(Storage(node.shape, node.dtype, source.memory), node.format, self.storage(node))]
        if node.is_a(ops.Concat):  # A kernel for a thousand time steps would take minutes to compile.
            steps: list[Step] = [
                (np.concatenate, ([self[arg] for arg in node.args], node.as_(ops.AlongAxis).axis, self[node]))
            ]
        else:
            steps = [self.kernel_step(node) if node in self._bound else self._opaque_step(node)]
        if stored := rounding_of(node):
            steps.append(rounding_step(self.storage(node), stored, self.storage(node)))
        return steps

    def run(self, sample: Mapping[str, Array]) -> list[Array]:
        """The outputs, which the next run overwrites."""
        for node in self.graph.inputs:
            self[node][...] = sample[node.name]
        execute(self._program)
        return [self[node] for node in self.graph.outputs]
