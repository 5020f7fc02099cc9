"""A model's CPU functions as lines of C, each a call of a kernel on numbered buffers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_vx.codegen.cpu.forms import for_cpu
from tvm_vx.codegen.cpu.fusion import Group, fuse
from tvm_vx.codegen.cpu.kernels import make_kernel
from tvm_vx.codegen.cpu.schedules import default_schedule
from tvm_vx.codegen.host.c_printer import NoCError, Printer
from tvm_vx.codegen.host.sorting import SORTS, sorting_kernel
from tvm_vx.codegen.host.stock_kernels import stock_kernel
from tvm_vx.codegen.npu.printer import comment_text
from tvm_vx.formats import Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Graph, Node

CONSTANTS = "vx_constants"
_ALIGNMENT = 16


def byte_count(shape: Sequence[int], dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def _rounded_by_channel(x: Node, stored: Format) -> Node:
    build, shape = Builder(x.origin), [-1 if axis == stored.axis else 1 for axis in range(x.rank)]
    scales, zeros = (np.reshape(each, shape).astype(np.float32) for each in (stored.scales, stored.zero_points))
    steps, codes = build.op(ops.Round(), build.op(ops.Divide(), x, scales)), np.iinfo(stored.dtype)
    held = build.op(ops.Minimum(), build.op(ops.Maximum(), steps, codes.min - zeros), codes.max - zeros)
    return build.multiply(held, scales)


def _with_rounding_apart(graph: Graph) -> Graph:
    """TVM's kernels do not round to a format, and ours not to a scale for each channel. Other nodes then follow."""

    def rule(node: Node, _: Node) -> Node | None:
        if node.format is None or node.is_const:
            return None
        if node.format.axis is not None:
            return _rounded_by_channel(node.with_format(None), node.format)
        if node.is_a(ops.Opaque):
            return Builder(node.origin).op(ops.Convert(), node.with_format(None)).with_format(node.format)
        return None

    return graph.rewrite(rule)


class CFunctions:
    def __init__(self) -> None:
        self._printer = Printer()
        self._values: dict[Any, int] = {}
        self._offsets: dict[bytes, int] = {}
        self._known: dict[Any, Any] = {}
        self.value_bytes: list[int] = []
        self.constants = bytearray()
        self.functions: dict[str, list[str]] = {}
        self.kernels: list[tuple[str, str]] = []
        """The declaration and the definition of each."""
        self.refusals: dict[Node, str] = {}
        """For a node that cannot be written in C, what it needs."""

    @property
    def helpers(self) -> list[str]:
        return list(self._printer.helpers.values())

    def new_value(self, size: int) -> int:
        self.value_bytes.append(size)
        return len(self.value_bytes) - 1

    def add(self, name: str, function: Graph, inputs: Sequence[int]) -> list[int]:
        """Writes a function that reads these buffers, and gives those of its results."""
        graph, lines = _with_rounding_apart(for_cpu(function)), self.functions.setdefault(name, [])
        self._values |= dict(zip(graph.inputs, inputs))
        groups = fuse(graph)
        inlined = {member for group in groups.values() for member in group.members} - set(groups)
        for node in graph.nodes:
            if node.is_const or node.is_a(ops.Input) or node in inlined:
                continue
            try:
                lines += self._computed(node, groups.get(node))
            except NoCError as error:
                self.refusals[node] = str(error)
                self._results(node)
        for node in dict.fromkeys(node for node in graph.outputs if node.is_const):
            lines.append(f"memcpy({self._results(node)[0]}, {self._constant(node.value)}, {node.value.nbytes});")
        return [self._values[node] for node in graph.outputs]

    def _constant(self, array: Array) -> str:
        if (content := np.ascontiguousarray(array).tobytes()) not in self._offsets:
            self._offsets[content] = len(self.constants)
            self.constants += content + bytes(_ALIGNMENT - len(content) % _ALIGNMENT)
        return f"{CONSTANTS} + {self._offsets[content]}"

    def _pointer(self, node: Node) -> str:
        return self._constant(node.value) if node.is_const else f"values[{self._values[node]}]"

    def _results(self, node: Node) -> list[str]:
        """New buffers for what a node makes."""
        made: dict[Any, ops.Result] = {node: (node.shape, node.dtype)}
        if node.dtype == "tuple":
            made = {(node, at): result for at, result in enumerate(node.results)}
        self._values |= {key: self.new_value(byte_count(*result)) for key, result in made.items()}
        return [f"values[{self._values[key]}]" for key in made]

    def _computed(self, node: Node, group: Group | None) -> list[str]:
        if group:
            kernel, operands = self._own_kernel(group)
        elif node.is_a(ops.Item):
            self._values[node] = self._values[node.args[0], node.as_(ops.Item).index]
            return []
        elif node.is_a(ops.Reshape) and not node.args[0].is_const:
            self._values[node] = self._values[node.args[0]]
            return []
        elif node.name in SORTS:
            kernel, operands = self._next_kernel, [self._pointer(node.args[0])]
            self.kernels.append(sorting_kernel(kernel, node))
        else:
            function, args = stock_kernel(node)
            kernel, operands = self._printed(function), [self._pointer(each) for each in args]
        arguments = ", ".join([*operands, *self._results(node)])
        return [f"{kernel}({arguments}); // '{comment_text(node.origin.source)}'"]

    @property
    def _next_kernel(self) -> str:
        return f"vx_kernel_{len(self.kernels)}"

    def _printed(self, function: Any) -> str:
        name = self._next_kernel
        self.kernels.append(self._printer.function(name, function))
        return name

    def _own_kernel(self, group: Group) -> tuple[str, list[str]]:
        if (signature := group.signature()) not in self._known:
            kernel = make_kernel(group, default_schedule(group.anchor, group.root.size, 1, threads=False), 1)
            self._known[signature] = self._printed(kernel.function), kernel.operands
        (name, operands), nodes = self._known[signature], group.nodes()
        return name, [
            self._constant(each.table(nodes[each.position])) if each.table else self._pointer(nodes[each.position])
            for each in operands
        ]
