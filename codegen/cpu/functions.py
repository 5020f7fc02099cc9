"""A graph as a Relax function that calls our kernels."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from tvm_vx.codegen.cpu.chains import Link, called_by_pointers, chain, gathered
from tvm_vx.codegen.cpu.forms import for_cpu
from tvm_vx.codegen.cpu.fusion import Group, is_view
from tvm_vx.codegen.cpu.kernels import Kernel, make_kernel
from tvm_vx.codegen.cpu.layouts import laid_out
from tvm_vx.codegen.cpu.loops import Buffer
from tvm_vx.codegen.cpu.machine import Machine
from tvm_vx.codegen.cpu.schedules import Schedule, layer_name, schedule_for
from tvm_vx.codegen.cpu.store import WeightStore
from tvm_vx.codegen.cpu.sums import Filters, integers_of
from tvm_vx.codegen.cpu.values import Operand
from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import parameter
from tvm_vx.ir.graph import Graph, Node, Origin, items, tuple_node
from tvm_vx.ir.relax.calls import TirCall
from tvm_vx.ir.relax.opaque import relax_type
from tvm_vx.ir.relax.writer import FunctionWriter
from tvm_vx.package.weights import Unpacking

_CALL_TIR, _CALL_PURE = tvm.ir.Op.get("relax.call_tir"), tvm.ir.Op.get("relax.call_pure_packed")
_NARROW = ("uint8", "int8", "int16", "float16")
_INNER = "_inner"
"""Ends the name of a kernel in a chain. The chain is named after its first."""
_LONGEST_CHAIN = 256
_SMALL_TABLE_BYTES = 4096


@dataclass
class KernelModule:
    machine: Machine
    schedules: Mapping[str, Schedule]
    store: WeightStore | None = None
    builder: Any = field(default_factory=relax.BlockBuilder)
    callees: dict[str, Any] = field(default_factory=dict)
    kernels: dict[Any, tuple[Any, Kernel]] = field(default_factory=dict)
    tables: dict[Any, Any] = field(default_factory=dict)
    """A small array, a Relax constant, or the number of a table in the store."""

    def kernel(self, group: Group) -> tuple[Any, Kernel]:
        anchor, lanes, integers = group.anchor, self.machine.lanes, integers_of(group.anchor, self.machine.dot)
        if (signature := (group.signature(), integers)) not in self.kernels:
            tuned = self.schedules.get(layer_name(group, bool(integers))) if anchor and self.schedules else None
            kernel = make_kernel(group, tuned or schedule_for(group, lanes), lanes, integers)
            name = f"{(anchor or group.root).op}_{len(self.kernels)}"
            function = called_by_pointers(kernel.function, name)
            self.kernels[signature] = self.builder.add_func(function, name + _INNER), kernel
        return self.kernels[signature]

    def _made(self, operand: Operand, node: Node) -> Any:
        number = None
        if self.store and isinstance(operand.table, Filters):
            number = self.store.number(node.args[1], operand.table.unpacking(node))
        elif self.store and operand.table is None and (node.is_real or node.dtype in _NARROW):
            number = self.store.number(node, Unpacking(node.format or Format(node.dtype), node.dtype))
        if number is not None:
            return number
        table = operand.table(node) if operand.table else node.value
        return table if table.nbytes <= _SMALL_TABLE_BYTES else ops.relax_const(table)

    def table(self, operand: Operand, node: Node) -> Hashable:
        """Its key in `tables`. The steps of an unrolled layer share their packed weights."""
        if (key := (id(operand), *node.args[1:]) if node.args[1:] else (node,)) not in self.tables:
            self.tables[key] = self._made(operand, node)
        return key

    def function(self, graph: Graph, is_region: bool = False, as_tuple: bool = True) -> Any:
        return _Function(self, for_cpu(graph), is_region).written(as_tuple)


def _like(buffer: Buffer) -> Node:
    return parameter("tensor", tuple(map(int, buffer.shape)), str(buffer.dtype))


class _Function:
    """Kernels wait in a chain until something else needs one of their results."""

    def __init__(self, module: KernelModule, graph: Graph, is_region: bool) -> None:
        self._module, self._graph, self._groups = module, graph, laid_out(graph, module.machine, is_region)
        self._weights = relax.Var("weights", relax.AnyType())
        self._writer = FunctionWriter(graph, module.callees, passed_on=[self._weights] * bool(module.store))
        self._links: list[Link] = []
        self._waiting: dict[Node, Node] = {}
        """The chain's results and the views of them, each with the result whose memory it is."""
        fused = {member for group in self._groups.values() for member in group.members}
        self._steps = [node for node in graph.nodes if node in self._groups or node not in fused]
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for node in self._steps:
            for each in self._groups[node].operands if node in self._groups else node.args:
                self._readers[each].append(node)

    def _value(self, tensor: Hashable, buffer: Buffer) -> Any:
        if isinstance(tensor, Node):
            return self._writer.value(tensor)
        if not isinstance(table := self._module.tables[tensor], int):
            return table
        args = [relax.ExternFunc("vm.builtin.tuple_getitem"), self._weights, tirx.IntImm("int64", table)]
        return self._writer.bind(relax.Call(_CALL_PURE, args, ty_args=[relax_type(like := _like(buffer))]), like)

    def _call(self, callee: Any, arguments: list[Any], results: Mapping[Node, Buffer]) -> None:
        writer, likes = self._writer, [_like(each) for each in results.values()]
        several = ops.Several([(each.shape, each.dtype) for each in likes])
        whole = likes[0] if len(likes) == 1 else tuple_node(several, (), Origin())
        made = writer.bind(relax.Call(_CALL_TIR, [callee, relax.Tuple(arguments)], ty_args=[relax_type(whole)]), whole)
        for at, (node, item) in enumerate(zip(results, items(whole))):
            value = made if item is whole else writer.bind(relax.TupleGetItem(made, at), item)
            writer.values[node] = writer.rounded(value, node) if _is_per_channel(node) else value

    def _call_chain(self, wanted: set[Node]) -> None:
        buffers = {tensor: each for link in reversed(self._links) for tensor, each in zip(link.tensors, link.buffers)}
        tables, outside = self._module.tables, [each for each in buffers if each not in self._waiting]
        block, starts = gathered({key: tables[key] for key in outside if isinstance(tables.get(key), np.ndarray)})
        given: dict[Hashable, Any] = {each: self._value(each, buffers[each]) for each in outside if each not in starts}
        given |= {None: ops.relax_const(block)} if starts else {}
        results = {node: link.buffers[-1] for link in self._links if (node := link.tensors[-1]) in wanted}
        shapes = {key: (tuple(map(int, each.ty.shape)), str(each.ty.dtype)) for key, each in given.items()}
        shapes |= {node: (each.shape, each.dtype) for node, each in results.items()}
        function = chain(self._links, {key: tirx.decl_buffer(*each) for key, each in shapes.items()}, starts)
        name = self._links[0].callee.name_hint.removesuffix(_INNER)
        self._call(self._module.builder.add_func(function, name), list(given.values()), results)

    def _flush(self) -> None:
        waiting, is_output = self._waiting, self._graph.is_output
        wanted = [node for node in waiting if is_output(node) or not all(x in waiting for x in self._readers[node])]
        if waiting:
            self._call_chain({waiting[node] for node in wanted})
        for node in wanted:
            if waiting[node] is not node:
                self._write_view(node, waiting[node])
        self._links, self._waiting = [], {}

    def _link(self, group: Group) -> None:
        (callee, kernel), nodes, tensors = self._module.kernel(group), group.nodes(), list[Hashable]()
        for operand in kernel.operands:
            is_table = (node := nodes[operand.position]).is_const or operand.table is not None
            tensors.append(self._module.table(operand, node) if is_table else self._waiting.get(node, node))
        self._links.append(Link(callee, list(kernel.function.params), [*tensors, group.root]))
        self._waiting[group.root] = group.root
        if len(self._links) == _LONGEST_CHAIN or _is_per_channel(group.root):
            self._flush()

    def _write_view(self, node: Node, source: Node) -> None:
        self._writer.values[node] = self._writer.bind(node.operator.to_relax([self._writer.value(source)]), node)

    def _write(self, node: Node) -> None:
        """What has no kernel of ours."""
        module, writer = self._module, self._writer
        if is_view(node):
            self._write_view(node, node.args[0])
        else:
            if node.is_a(ops.RegionCall) and node.name not in module.callees:
                region = module.function(node.as_(ops.RegionCall).graph, is_region=True)
                module.callees[node.name] = module.builder.add_func(region, node.name)
            if isinstance(called := node.operator, TirCall):
                module.builder.update_func(called.call.args[0], called.callee)
            writer.write(node)

    def written(self, as_tuple: bool) -> Any:
        for node in self._steps:
            if node in self._groups:
                self._link(self._groups[node])
            elif is_view(node) and node.args[0] in self._waiting:
                self._waiting[node] = self._waiting[node.args[0]]
            else:
                if any(arg in self._waiting for arg in node.args):
                    self._flush()
                self._write(node)
        self._flush()
        return self._writer.finish(self._graph.outputs, as_tuple)


def _is_per_channel(node: Node) -> bool:
    return node.format is not None and node.format.axis is not None
