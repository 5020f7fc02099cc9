"""Compiling graphs for the CPU: fused kernels, called from TVM's virtual machine."""

from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from tvm_vx.codegen.cpu.chains import PRIVATE
from tvm_vx.codegen.cpu.functions import KernelModule
from tvm_vx.codegen.cpu.fusion import alone
from tvm_vx.codegen.cpu.kernels import make_kernel
from tvm_vx.codegen.cpu.machine import Machine
from tvm_vx.codegen.cpu.schedules import Schedule, default_schedule
from tvm_vx.codegen.cpu.store import WeightStore
from tvm_vx.errors import UnsupportedError, first_line
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, parameter
from tvm_vx.ir.graph import Graph
from tvm_vx.ir.relax import own_ops
from tvm_vx.ir.relax.opaque import relax_type, static_result


def _without_scope_pragma(statement: Any) -> Any:
    """TVM's scatters hold one, which its own LLVM target ignores with a warning on stderr."""
    return statement.body if statement.attr_key == "pragma_scope" else statement


@tvm.transform.module_pass(opt_level=0, name="LowerKernels")
def _lower_kernels(module: tvm.IRModule, _: Any) -> tvm.IRModule:
    """Our kernels need three passes, and TVM's simplifier would inline every `let` in them."""
    functions = {
        name: function.without_attr("global_symbol") if PRIVATE in function.attrs else function
        for name, function in module.functions_items()
    }
    theirs = {name: function for name, function in functions.items() if function.attrs.get("s_tir")}
    ours = tvm.IRModule({name: function for name, function in functions.items() if name not in theirs})
    passes = tvm.tirx.transform
    steps = [passes.FlattenBuffer(), passes.VectorizeLoop(True), passes.MakePackedAPI()]
    lowered = tvm.transform.Sequential(steps)(ours)
    if theirs:
        cleaning = tvm.tirx.AttrStmt, _without_scope_pragma
        theirs = {name: each.with_body(tvm_ffi.structural_map(each.body, cleaning)) for name, each in theirs.items()}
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


def build_functions(
    graphs: Mapping[str, Graph],
    machine: Machine,
    schedules: Mapping[str, Schedule] | None = None,
    store: WeightStore | None = None,
) -> Any:
    """An executable with a function for each graph, which returns a tuple.

    With `store`, each takes the store's tables after the graph's inputs.
    """
    module = KernelModule(machine, schedules or {}, store)
    for name, graph in graphs.items():
        module.builder.add_func(module.function(graph).with_attr("global_symbol", name), name)
    try:
        return relax.build(
            module.builder.get(), machine.target, relax_pipeline=relax_lowering(), tir_pipeline=TIR_PIPELINE
        )
    except (RuntimeError, TypeError, ValueError) as error:
        nodes = (node for graph in graphs.values() for node in graph.nodes)
        opaque = sorted({f"'{node.origin.source}' ({node.name})" for node in nodes if node.is_a(ops.Opaque)})
        if not opaque:
            raise
        raise UnsupportedError(f"TVM cannot compile {', '.join(opaque)} for the CPU: {first_line(error)}") from error


def build(graph: Graph, machine: Machine, schedules: Mapping[str, Schedule] | None = None) -> Any:
    """An executable whose `main` is this graph, with its weights inside."""
    return build_functions({"main": graph}, machine, schedules)


def with_kernels_compiled(module: tvm.IRModule, machine: Machine) -> tvm.IRModule:
    """For a lowered module that goes on through TVM's own TIR pipeline, which cannot lower chains."""
    kernels = {name: each for name, each in module.functions_items() if isinstance(each, tvm.tirx.PrimFunc)}
    if not any(PRIVATE in kernel.attrs for kernel in kernels.values()):
        return module
    result, compiled = module.clone(), tvm.tirx.build(tvm.IRModule(kernels), machine.target, pipeline=TIR_PIPELINE)
    for name, kernel in kernels.items():
        if PRIVATE in kernel.attrs:
            del result[name]
        else:
            result[name] = relax.ExternFunc(str(kernel.attrs["global_symbol"]))
    others = result.attrs["external_mods"] if result.attrs and "external_mods" in result.attrs else ()
    return result.with_attr("external_mods", [*others, compiled])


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
