"""Compiling graphs for the CPU: fused kernels, called from TVM's virtual machine."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import tvm
from tvm import relax

from tvm_vx.codegen.cpu.fusion import Group, alone, fuse, is_view, rounding_of
from tvm_vx.codegen.cpu.kernels import Kernel, make_kernel
from tvm_vx.codegen.cpu.machine import Machine
from tvm_vx.codegen.cpu.schedules import Schedule, default_schedule
from tvm_vx.codegen.cpu.store import WeightStore, exact_codes
from tvm_vx.codegen.cpu.sums import Filters, Integers, integers_of
from tvm_vx.codegen.cpu.values import Operand
from tvm_vx.errors import UnsupportedError, first_line
from tvm_vx.formats import Format
from tvm_vx.ir import ops
from tvm_vx.ir.builder import Builder, parameter
from tvm_vx.ir.choices import describe
from tvm_vx.ir.decomposition import decomposed
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax import own_ops
from tvm_vx.ir.relax.calls import TirCall
from tvm_vx.ir.relax.opaque import relax_type, static_result
from tvm_vx.ir.relax.writer import FunctionWriter
from tvm_vx.relay_passes.lower_deconv import subpixel
from tvm_vx.runtime.weights import Unpacking

_WIDEST_CONCAT = 32
_NARROW = ("uint8", "int8", "int16", "float16")


def layer_name(layer: Node, integers: Integers | None = None) -> str:
    """How tuning records name a layer. The CPU computes it in float32 or in 8 bits, whatever the formats."""
    return describe(layer.with_args(*(replace(arg, format=None) for arg in layer.args))) + " int8" * bool(integers)


def _narrowed(build: Builder, parts: list[Node], axis: int) -> Node:
    while len(parts) > _WIDEST_CONCAT:
        parts = [build.concat(parts[at : at + _WIDEST_CONCAT], axis) for at in range(0, len(parts), _WIDEST_CONCAT)]
    return build.concat(parts, axis)


def for_cpu(graph: Graph) -> Graph:
    tables: dict[Node, Node | None] = {}

    def taken_as_codes(node: Node) -> Node | None:
        """An embedding table stays as small as its format makes it."""
        table, picks = node.args
        if table.format is None or table.format.axis is not None:
            return None
        if table not in tables:
            codes = exact_codes(table)
            tables[table] = (
                None if codes is None else Node(ops.Constant(), (), codes.shape, codes.dtype.name, data=codes)
            )
        if (narrow := tables[table]) is None:
            return None
        taken = Node(node.operator, (narrow, picks), node.shape, narrow.dtype, node.origin)
        real = Node(ops.Dequantize(table.format), (taken,), node.shape, node.dtype, node.origin, table.format)
        return Builder(node.origin).rounded(real, node.format)

    def rule(node: Node, _: Node) -> Node | None:
        if node.is_a(ops.Take) and node.args[0].is_const:
            return taken_as_codes(node)
        if node.is_a(ops.Concat) and len(node.args) > _WIDEST_CONCAT:
            return _narrowed(Builder(node.origin), list(node.args), node.as_(ops.AlongAxis).axis).with_format(
                node.format
            )
        if is_view(node) and rounding_of(node):  # A view has no kernel to round in.
            return Builder(node.origin).rounded(node.with_format(None), node.format)
        return subpixel(node) if node.is_a(ops.Conv2dTranspose) else None

    return decomposed(graph, keep=[ops.Gelu.op]).rewrite(rule)


@dataclass
class KernelModule:
    machine: Machine
    schedules: Mapping[str, Schedule]
    offloaded: bool = False
    store: WeightStore | None = None
    builder: Any = field(default_factory=relax.BlockBuilder)
    callees: dict[str, Any] = field(default_factory=dict)
    kernels: dict[Any, tuple[Any, Kernel]] = field(default_factory=dict)
    tables: dict[Any, Any] = field(default_factory=dict)

    def _kernel(self, group: Group) -> tuple[Any, Kernel]:
        anchor, lanes, integers = group.anchor, self.machine.lanes, integers_of(group.anchor, self.machine.dot)
        if (signature := (group.signature(), integers)) not in self.kernels:
            tuned = self.schedules.get(layer_name(anchor, integers)) if anchor and self.schedules else None
            kernel = make_kernel(group, tuned or default_schedule(anchor, group.root.size, lanes), lanes, integers)
            variable = self.builder.add_func(kernel.function, f"{(anchor or group.root).op}_{len(self.kernels)}")
            self.kernels[signature] = variable, kernel
        return self.kernels[signature]

    def _table(self, operand: Operand, node: Node) -> Any:
        """A constant, or the number of a table in the store."""
        number = None
        if self.store and isinstance(operand.table, Filters):
            number = self.store.number(node.args[1], operand.table.unpacking(node))
        elif self.store and operand.table is None and (node.is_real or node.dtype in _NARROW):
            number = self.store.number(node, Unpacking(node.format or Format(node.dtype), node.dtype))
        return ops.relax_const(operand.table(node) if operand.table else node.value) if number is None else number

    def _arguments(self, group: Group, kernel: Kernel, writer: FunctionWriter, stored: Any) -> Iterator[Any]:
        nodes = group.nodes()
        for operand, buffer in zip(kernel.operands, kernel.function.params):
            node = nodes[operand.position]
            if operand.table is None and not node.is_const:
                yield writer.value(node)
                continue
            # The steps of an unrolled layer share their packed weights.
            key = (id(operand), *node.args[1:]) if node.args[1:] else node
            if key not in self.tables:
                self.tables[key] = self._table(operand, node)
            if isinstance(table := self.tables[key], int):
                like = parameter("table", tuple(map(int, buffer.shape)), str(buffer.dtype))
                args = [relax.ExternFunc("vm.builtin.tuple_getitem"), stored, tvm.tirx.IntImm("int64", table)]
                table = writer.bind(relax.Call(_CALL_PURE, args, ty_args=[relax_type(like)]), like)
            yield table

    def function(self, graph: Graph, is_region: bool = False, as_tuple: bool = True) -> Any:
        graph = for_cpu(graph)
        stored = relax.Var("weights", relax.AnyType())
        groups, writer = (
            fuse(graph, is_region),
            FunctionWriter(graph, self.callees, passed_on=[stored] * bool(self.store)),
        )
        fused = {member for group in groups.values() for member in group.members}
        for node in graph.nodes:
            if node in groups:
                variable, kernel = self._kernel(groups[node])
                args = relax.Tuple(list(self._arguments(groups[node], kernel, writer, stored)))
                call = relax.Call(tvm.ir.Op.get("relax.call_tir"), [variable, args], ty_args=[relax_type(node)])
                result = writer.bind(call, node)
                per_channel = node.format is not None and node.format.axis is not None
                writer.values[node] = writer.rounded(result, node) if per_channel else result
            elif node.is_a(ops.RegionCall) and self.offloaded:
                args = relax.Tuple([writer.value(arg) for arg in node.args])
                call = relax.Call(_CALL_PACKED, [relax.ExternFunc(node.name), args], ty_args=[relax_type(node)])
                writer.values[node] = writer.bind(call, node)
            elif node not in fused:
                if node.is_a(ops.RegionCall) and node.name not in self.callees:
                    region = self.function(node.as_(ops.RegionCall).graph, is_region=True)
                    self.callees[node.name] = self.builder.add_func(region, node.name)
                if isinstance(called := node.operator, TirCall):
                    self.builder.update_func(called.call.args[0], called.callee)
                plain = node.with_format(None) if is_view(node) else node
                writer.write(plain)
                if plain is not node:
                    writer.values[node] = writer.values[plain]
        return writer.finish(graph.outputs, as_tuple)


_CALL_PURE = tvm.ir.Op.get("relax.call_pure_packed")
_CALL_PACKED = tvm.ir.Op.get("relax.call_dps_packed")


@tvm.transform.module_pass(opt_level=0, name="LowerKernels")
def _lower_kernels(module: tvm.IRModule, _: Any) -> tvm.IRModule:
    """Our kernels need three passes, and TVM's simplifier would inline every `let` in them."""
    functions = dict(module.functions_items())
    theirs = {name: function for name, function in functions.items() if function.attrs.get("s_tir")}
    ours = tvm.IRModule({name: function for name, function in functions.items() if name not in theirs})
    passes = tvm.tirx.transform
    steps = [passes.FlattenBuffer(), passes.VectorizeLoop(True), passes.MakePackedAPI()]
    lowered = tvm.transform.Sequential(steps)(ours)
    if theirs:
        lowered.update(tvm.tirx.get_tir_pipeline("s_tir")[0](tvm.IRModule(theirs)))
    return lowered


TIR_PIPELINE = "tvm_vx"
tvm.tirx.register_tir_pipeline(TIR_PIPELINE, lambda: (_lower_kernels, *tvm.tirx.get_tir_pipeline("s_tir")[1:]))


def relax_lowering() -> Any:
    passes = relax.transform
    return tvm.transform.Sequential(
        [
            relax.backend.DispatchSampling(),
            relax.backend.DispatchSortScan(),
            passes.LegalizeOps(skip_ops=["relax.reshape"]),
            passes.ToNonDataflow(),
            passes.RemovePurityChecking(),
            passes.CallTIRRewrite(),
            passes.StaticPlanBlockMemory(),
            passes.LowerAllocTensor(),
            passes.KillAfterLastUse(),
            passes.LowerRuntimeBuiltin(),
            passes.ComputePrimValue(),
            passes.VMShapeLower(),
            passes.AttachGlobalSymbol(),
        ]
    )


def build(
    graph: Graph,
    machine: Machine,
    schedules: Mapping[str, Schedule] | None = None,
    offloaded: bool = False,
    store: WeightStore | None = None,
) -> Any:
    """An executable whose `main` returns a tuple. With `offloaded`, regions are calls to functions of their names.

    With `store`, `main` takes the store's tables after the graph's inputs.
    """
    module = KernelModule(machine, schedules or {}, offloaded, store)
    module.builder.add_func(module.function(graph).with_attr("global_symbol", "main"), "main")
    try:
        return relax.build(
            module.builder.get(), machine.target, relax_pipeline=relax_lowering(), tir_pipeline=TIR_PIPELINE
        )
    except (RuntimeError, TypeError, ValueError) as error:
        opaque = sorted({f"'{node.origin.source}' ({node.name})" for node in graph.nodes if node.is_a(ops.Opaque)})
        if not opaque:
            raise
        raise UnsupportedError(f"TVM cannot compile {', '.join(opaque)} for the CPU: {first_line(error)}") from error


def _legalize_selection(builder: Any, call: Any) -> Any:
    """Stock Relax has nothing to spell these out in, so `tvm.compile` gets our kernel."""
    operands = [parameter(f"x{at}", *static_result(arg.ty, "an operand")) for at, arg in enumerate(call.args)]
    group = alone(node := Builder().op(own_ops.operator_of(call), *operands))
    kernel = make_kernel(group, default_schedule(node, node.size, 1, threads=False), 1)
    args = [call.args[operands.index(group.nodes()[each.position])] for each in kernel.operands]
    # TVM's own pipeline expects a root block.
    root = tvm.s_tir.SBlockRealize([], True, tvm.s_tir.SBlock([], [], [], "root", kernel.function.body))
    return relax.call_tir(builder.add_func(kernel.function.with_body(root), node.op), args, relax_type(node))


for _name, _kind in own_ops.KINDS.items():
    if issubclass(_kind, ops.Selection):
        tvm.ir.register_op_attr(_name, "FLegalize", _legalize_selection, level=11)
