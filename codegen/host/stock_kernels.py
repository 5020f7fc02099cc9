"""Plain loops for a Relax operator that tvm-vx has no kernel of its own for."""

from typing import Any

import tvm
from tvm import relax, s_tir, tirx

from tvm_vx.codegen.host.c_printer import NoCError
from tvm_vx.ir.builders.builder import const, parameter
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import module_of


def stock_kernel(node: Node) -> tuple[Any, list[Node]]:
    """TVM's own kernel for the node, and the operands that it takes."""
    operands = [parameter(f"x{at}", arg.shape, arg.dtype) for at, arg in enumerate(node.args)]
    if node.dtype == "tuple":
        raise NoCError("TVM's runtime, for its several results")
    single = Graph(tuple(operands), (node.with_args(*operands).with_format(None),))
    module = relax.transform.LegalizeOps()(module_of(single))
    main = module["main"]
    calls = [each.value for block in main.body.blocks for each in block.bindings if isinstance(each.value, relax.Call)]
    if len(calls) != 1 or calls[0].op != tvm.ir.Op.get("relax.call_tir"):
        raise NoCError("TVM's runtime")
    callee, arguments = calls[0].args[:2]
    steps = [
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerOpaqueBlock(),
    ]
    lowered = tvm.transform.Sequential(steps)(tvm.IRModule({"kernel": module[callee]}))["kernel"]
    assert isinstance(lowered, tirx.PrimFunc)
    given = dict(zip(main.params, node.args))
    return lowered, [
        given[each] if isinstance(each, relax.Var) else const(each.value.numpy()) for each in arguments.fields
    ]
