"""One inference as lines of C: calls of kernels and of precompiled graphs, on numbered buffers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvm_vx.codegen.cpu.forms import for_cpu
from tvm_vx.codegen.cpu.fusion import Group, fuse
from tvm_vx.codegen.cpu.kernels import make_kernel
from tvm_vx.codegen.cpu.schedules import default_schedule
from tvm_vx.codegen.host.c_printer import NoCError, Printer
from tvm_vx.codegen.host.stock_kernels import stock_kernel
from tvm_vx.codegen.npu.printer import comment_text
from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Graph, Node

CONSTANTS = "vx_constants"
_ALIGNMENT = 16
_ON_THE_HOST = -1


def _bytes(result: Node | ops.Result) -> int:
    shape, dtype = (result.shape, result.dtype) if isinstance(result, Node) else result[:2]
    return int(np.prod(shape)) * np.dtype(dtype).itemsize


def _with_rounding_apart(graph: Graph) -> Graph:
    """TVM's kernels do not round to a format, so one of ours follows each that should."""

    def rule(node: Node, _: Node) -> Node | None:
        if not (node.is_a(ops.Opaque) and node.format):
            return None
        return Builder(node.origin).op(ops.Convert(), node.with_format(None)).with_format(node.format)

    return graph.rewrite(rule)


class Program:
    """`state` pairs the positions of an output and its input, with whether their formats are alike."""

    def __init__(self, main: Graph, regions: Sequence[str], state: Mapping[tuple[int, int], bool]) -> None:
        self._graph = graph = _with_rounding_apart(for_cpu(main))
        self._regions, self._printer = list(regions), Printer()
        self._values: dict[Any, int] = {}
        self._offsets: dict[bytes, int] = {}
        self._kernels: dict[Any, Any] = {}
        self._in_the_graph: set[tuple[Node, int]] = set()
        self.value_bytes: list[int] = []
        self.constants = bytearray()
        self.lines: list[str] = []
        self.functions: list[tuple[str, str]] = []
        """Each kernel's declaration and definition."""
        self.refusals: dict[Node, str] = {}
        """For a node that cannot be written in C, what it needs."""
        self.inputs = [self._new_value(node, _bytes(node)) for node in graph.inputs]
        self.states = [self._state(output, given, alike) for (output, given), alike in state.items()]
        groups = fuse(graph)
        fused = {member for group in groups.values() for member in group.members}
        for node in graph.nodes:
            if not (node.is_const or node.is_a(ops.Input) or (node in fused and node not in groups)):
                try:
                    self._compute(node, groups.get(node))
                except NoCError as error:
                    self.refusals[node] = str(error)
                    self._new_value(node, 0)
        self.outputs = [self._output(node) for node in graph.outputs]

    @property
    def helpers(self) -> list[str]:
        return list(self._printer.helpers.values())

    def _new_value(self, key: Any, size: int) -> int:
        self._values[key] = len(self.value_bytes)
        self.value_bytes.append(size)
        return self._values[key]

    def _state(self, output: int, given: int, alike: bool) -> tuple[int, ...]:
        """A row of `vx_state`."""
        graph = self._graph
        made, taken = graph.outputs[output], graph.inputs[given]
        calls = Counter(node.name for node in graph.nodes if node.is_a(ops.RegionCall))
        call = made.args[0] if made.is_a(ops.Item) else None
        is_private = not graph.users[made] and graph.outputs.count(made) == 1 and not graph.is_output(taken)
        if call is None or calls[call.name] != 1 or not (alike and is_private and list(graph.users[taken]) == [call]):
            return given, output, _ON_THE_HOST, 0, 0, self._new_value(("spare", given), _bytes(taken))
        slots = call.args.index(taken), len(call.args) + made.as_(ops.Item).index
        self._in_the_graph |= {(call, slot) for slot in slots}
        return given, output, self._regions.index(call.name), *slots, 0

    def _constant(self, array: Array) -> str:
        if (content := np.ascontiguousarray(array).tobytes()) not in self._offsets:
            self._offsets[content] = len(self.constants)
            self.constants += content + bytes(_ALIGNMENT - len(content) % _ALIGNMENT)
        return f"{CONSTANTS} + {self._offsets[content]}"

    def _pointer(self, node: Node) -> str:
        return self._constant(node.value) if node.is_const else f"values[{self._values[node]}]"

    def _output(self, node: Node) -> int:
        if node.is_const:
            value = self._new_value(("constant", node), _bytes(node))
            self.lines.append(f"memcpy(values[{value}], {self._pointer(node)}, {_bytes(node)});")
            return value
        return self._values[node]

    def _compute(self, node: Node, group: Group | None) -> None:
        if node.format and node.format.axis is not None:
            raise NoCError("a scale for each channel")
        if group:
            self._call_kernel(node, *self._own_kernel(group))
        elif node.is_a(ops.RegionCall):
            self._call_region(node)
        elif node.is_a(ops.Item):
            self._values[node] = self._values.get((node.args[0], node.as_(ops.Item).index), 0)
        elif node.is_a(ops.Reshape) and not node.args[0].is_const:
            self._values[node] = self._values[node.args[0]]
        else:
            function, operands = stock_kernel(node)
            self._call_kernel(node, self._printed(function), [self._pointer(each) for each in operands])

    def _printed(self, function: Any) -> str:
        name = f"vx_kernel_{len(self.functions)}"
        self.functions.append(self._printer.function(name, function))
        return name

    def _own_kernel(self, group: Group) -> tuple[str, list[str]]:
        if (signature := group.signature()) not in self._kernels:
            kernel = make_kernel(group, default_schedule(group.anchor, group.root.size, 1, threads=False), 1)
            self._kernels[signature] = self._printed(kernel.function), kernel.operands
        (name, operands), nodes = self._kernels[signature], group.nodes()
        return name, [
            self._constant(each.table(nodes[each.position])) if each.table else self._pointer(nodes[each.position])
            for each in operands
        ]

    def _call_kernel(self, node: Node, name: str, operands: list[str]) -> None:
        self._new_value(node, _bytes(node))
        source = comment_text(node.origin.source)
        self.lines.append(f"{name}({', '.join([*operands, self._pointer(node)])}); // '{source}'")

    def _call_region(self, node: Node) -> None:
        graph = f"graphs[{self._regions.index(node.name)}]"
        for slot, arg in enumerate(node.args):
            if (node, slot) not in self._in_the_graph:
                self.lines.append(f"if (vx_board_write({graph}, {slot}, {self._pointer(arg)})) return 1;")
        self.lines.append(f"if (vx_board_run({graph})) return 1;")
        for at, result in enumerate(node.results):
            value, slot = self._new_value((node, at), _bytes(result)), len(node.args) + at
            if (node, slot) not in self._in_the_graph:
                self.lines.append(f"if (vx_board_read({graph}, {slot}, values[{value}])) return 1;")
