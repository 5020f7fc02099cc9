"""The operators that this project adds to Relax, as `relax.vx.*`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relax, te, topi

_FORMULAS = {
    "hard_sigmoid": lambda x, alpha, beta: topi.clip(x * alpha + beta, 0.0, 1.0),
    "hard_swish": lambda x: x * topi.clip(x * (1 / 6) + 0.5, 0.0, 1.0),
    "linear": lambda x, gain, offset: x * gain + offset,
    "prelu": lambda x, slope: topi.maximum(x, 0.0) + topi.minimum(x, 0.0) * slope,
}
NAMES = (*_FORMULAS, "recurrent")
PREFIX = "relax.vx."


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def attributes(call: Any) -> dict[str, Any]:
    return {name: _tuples(value) for name, value in json.loads(str(call.attrs["json"])).items()}


def make(name: str, args: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    return relax.Call(tvm.ir.Op.get(PREFIX + name), args, {"json": json.dumps(dict(attrs))})


def _infer_type(call: Any, _: Any) -> Any:
    if results := attributes(call).get("results"):
        return relax.TupleType([relax.TensorType(*result) for result in results])
    return call.args[0].ty


def _legalize(builder: Any, call: Any) -> Any:
    name = call.op.name.removeprefix(PREFIX)
    if name == "recurrent":
        raise ValueError("A recurrent layer has to be unrolled first: apply tvm_vx.relay_passes.UnrollRNN().")

    def formula(*tensors: te.Tensor) -> te.Tensor:
        return _FORMULAS[name](*tensors, **attributes(call))  # type: ignore[operator]

    return builder.call_te(formula, *call.args, primfunc_name_hint=name)


for _name in NAMES:
    tvm.get_global_func("ir.RegisterOp")(PREFIX + _name, "An operator of tvm-vx")
    tvm.ir.register_op_attr(PREFIX + _name, "FInferType", _infer_type)
    tvm.ir.register_op_attr(PREFIX + _name, "FLegalize", _legalize)
    tvm.ir.register_op_attr(PREFIX + _name, "FPurity", True)
