"""Relax's sorts in plain C. TVM leaves them to its runtime, which a project does not have."""

import math

from tvm_vx.codegen import templates
from tvm_vx.codegen.host.c_printer import NoCError, c_type
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node

SORTS = ("relax.argsort", "relax.sort", "relax.topk")
_GIVES = {"relax.argsort": "indices", "relax.sort": "values"}


def sorting_kernel(name: str, node: Node) -> tuple[str, str]:
    """Its declaration and its definition. Equal values keep their order."""
    (x,), settings = node.args, node.as_(ops.Opaque).call.attrs
    if x.dtype == "float16":
        raise NoCError("arithmetic in fp16")
    axis, gives = int(settings.axis) % x.rank, _GIVES.get(node.name) or str(settings.ret_type)
    results = node.results if node.dtype == "tuple" else [(node.shape, node.dtype)]
    roles = ["values", "indices"] if gives == "both" else [gives]
    head = f"void {name}(const void* given, {', '.join(f'void* {role}' for role in roles)})"
    body = templates.render(
        "runtime/sort.c",
        type=c_type(x.dtype),
        result_types={role: c_type(dtype) for role, (_, dtype) in zip(roles, results)},
        outer=math.prod(x.shape[:axis]),
        length=x.shape[axis],
        inner=math.prod(x.shape[axis + 1 :]),
        kept=results[0][0][axis],
        before=">" if (settings.largest if node.name == "relax.topk" else settings.descending) else "<",
    )
    return f"{head};", f"{head} {{\n{body}}}"
