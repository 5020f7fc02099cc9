"""The operators that this project adds to Relax, as `relax.vx.*`. Importing this registers them."""

import json
from typing import Any

import tvm
from tvm import relax

from tvm_vx.ir import ops
from tvm_vx.ir.relax.opaque import static_result
from tvm_vx.ir.relax.writer import emit_nodes

KINDS = {
    f"relax.{kind.relax_name}": kind for kind in ops.OPERATORS.values() if kind.relax_name.startswith(ops.OWN_NAMESPACE)
}


def operator_of(call: Any) -> ops.Operator:
    return KINDS[str(call.op.name)].from_json(json.loads(str(call.attrs["json"])))


def _infer_type(call: Any, _: Any) -> Any:
    if isinstance(operator := operator_of(call), ops.Several):
        return relax.TupleType([relax.TensorType(*result) for result in operator.results])
    shapes, dtypes = zip(*(static_result(arg.ty, f"an operand of {operator.op}") for arg in call.args))
    return relax.TensorType(operator.result_shape(shapes), operator.result_dtype(dtypes))


def _legalize(builder: Any, call: Any) -> Any:
    if not isinstance(operator := operator_of(call), ops.Composite):
        return operator.in_stock_relax(list(call.args))
    results = emit_nodes(builder, operator.op, call.args, lambda build, *args: operator.decompose(build, args))
    return relax.Tuple(results) if isinstance(operator, ops.Several) else results[0]


for _name in KINDS:
    tvm.get_global_func("ir.RegisterOp")(_name, "An operator of tvm-vx")
    tvm.ir.register_op_attr(_name, "FInferType", _infer_type)
    tvm.ir.register_op_attr(_name, "FLegalize", _legalize)
    tvm.ir.register_op_attr(_name, "FPurity", True)
