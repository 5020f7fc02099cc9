"""Kernels in a row as one function. The virtual machine takes longer to call a small kernel than that takes to run."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from tvm_vx.codegen.cpu.loops import Buffer, Code, Expr
from tvm_vx.formats import Array
from tvm_vx.ir.analysis.lifetimes import Life, aligned, places

PRIVATE = "tvm_vx.private"
_STATUS = tvm.ir.PrimType("int32")


@dataclass(frozen=True)
class Link:
    callee: Any
    buffers: Sequence[Buffer]
    tensors: Sequence[Hashable]
    """What stands for each buffer. The last is written."""


def called_by_pointers(function: Any, name: str) -> Any:
    """A kernel as a chain calls it: with no checks, and never inlined."""
    pointers = [tirx.Var("pointer", each.data.ty) for each in function.params]
    body = tirx.stmt_seq(
        *(tirx.DeclBuffer(each, data=pointer) for each, pointer in zip(function.params, pointers)),
        tirx.AttrStmt(0, "compute_scope", tvm.ir.StringImm(f"{name}_loops"), function.body),
        tirx.Return(tirx.const(0, "int32")),
    )
    for key, value in (("device_id", 0), ("device_type", tvm.cpu().dlpack_device_type())):
        body = tirx.AttrStmt("default", key, tirx.const(value, "int32"), body)
    return tirx.PrimFunc(pointers, body, ret_type=_STATUS).with_attrs({"tirx.noalias": True, PRIVATE: True})


def gathered(tables: Mapping[Hashable, Array]) -> tuple[Array, dict[Hashable, int]]:
    """Small constants as one operand, and where each starts."""
    content, starts = bytearray(), {}
    for key, table in tables.items():
        starts[key] = len(content)
        content += table.tobytes().ljust(aligned(table.nbytes), b"\0")
    return np.frombuffer(content, np.uint8), starts


def _bytes(buffer: Buffer) -> int:
    return math.prod(map(int, buffer.shape)) * -(-tvm.DataType(str(buffer.dtype)).bits // 8)


def chain(links: Sequence[Link], parameters: Mapping[Hashable, Buffer], starts: Mapping[Hashable, int]) -> Any:
    """`starts` are those of `gathered`, whose block is the parameter None. Other tensors share scratch memory."""
    lives: dict[Hashable, Life] = {}
    for at, link in enumerate(links):
        lives |= {each: lives[each]._replace(last=at) for each in link.tensors if each in lives}
        if link.tensors[-1] not in parameters:
            lives[link.tensors[-1]] = Life(at, at, _bytes(link.buffers[-1]))
    (offsets, size), code = places(lives), Code(1)
    scratch, failed = code.scratch([tirx.const(max(size, 1), "int64")], "uint8"), code.scratch([1], "int32")

    def address(tensor: Hashable) -> Expr:
        if tensor in parameters:
            return parameters[tensor].data
        block, offset = (scratch, offsets[tensor]) if tensor in offsets else (parameters[None], starts[tensor])
        return tirx.address_of(tirx.BufferLoad(block, [tirx.const(offset, "int64")]))

    code.store(failed, [0], tirx.const(0, "int32"))
    for link in links:
        pointers = [tirx.reinterpret(each.data.ty, address(key)) for key, each in zip(link.tensors, link.buffers)]
        status = code.let(tvm.ir.Call(link.callee, pointers, ret_ty=_STATUS))
        code.store(failed, [0], tirx.BufferLoad(failed, [0]) | status)
    with code.when(tirx.NE(tirx.BufferLoad(failed, [0]), tirx.const(0, "int32"))):
        code.leave(-1)
    return code.function(list(parameters.values()))
