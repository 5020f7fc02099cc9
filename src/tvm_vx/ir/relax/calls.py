"""Calls between the functions of a module, which a graph has no node for."""

from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import relax

from tvm_vx.errors import UnsupportedError, first_line
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node


@dataclass(frozen=True)
class TirCall(ops.Opaque):
    """A `call_tir` that carries its callee, so that it can be compiled away from its module."""

    callee: Any


def is_offloaded(function: Any) -> bool:
    return bool(function.attrs) and "Codegen" in function.attrs


def with_callees(graph: Graph, module: tvm.IRModule) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        if not isinstance(opaque := node.operator, ops.Opaque) or not opaque.call.args:
            return None
        if not isinstance(variable := opaque.call.args[0], tvm.ir.GlobalVar):
            return None
        return replace(node, operator=TirCall(opaque.results, opaque.name, opaque.call, module[variable]))

    return graph.rewrite(rule)


def inlined(function: Any, module: tvm.IRModule) -> Any:
    """`function` with the bodies of the Relax functions that it calls, apart from those that are offloaded."""
    others = {
        variable: each
        for variable, each in module.functions_items()
        if isinstance(each, relax.Function) and not is_offloaded(each) and not each.same_as(function)
    }
    try:
        return function.inline_functions(others) if others else function
    except (RuntimeError, ValueError) as error:
        raise UnsupportedError(f"the functions that it calls cannot be inlined ({first_line(error)})") from error


def without_composites(function: Any) -> Any:
    """A function of `MergeCompositeFunctions`, with the operators of each pattern spelled out."""
    plain = relax.Function(function.params, function.body, function.ret_ty).with_attr("global_symbol", "main")
    module = relax.transform.LambdaLift()(tvm.IRModule({"main": plain}))
    return inlined(module["main"], module)


def matched_function(match: Any) -> Any:
    """What a pattern has matched, as a function of what it reads."""
    bindings, parameters = dict(match.matched_bindings.items()), dict[Any, Any]()

    def spelled(expr: Any) -> Any:
        if isinstance(expr, relax.Call):
            return relax.Call(expr.op, [spelled(arg) for arg in expr.args], expr.attrs, expr.ty_args)
        if isinstance(expr, relax.Tuple):
            return relax.Tuple([spelled(field) for field in expr.fields])
        if not isinstance(expr, relax.Var):
            return expr
        if expr in bindings:
            return spelled(bindings[expr])
        return parameters.setdefault(expr, relax.Var(f"x{len(parameters)}", expr.ty))

    body = spelled(match.matched_expr)
    return relax.BlockBuilder().normalize(relax.Function(list(parameters.values()), body, match.matched_expr.ty))
