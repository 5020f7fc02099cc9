"""Kernels that take a tensor of any size as one row, so that each is compiled once."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from tvm_vx.codegen.cpu import build, formulas
from tvm_vx.codegen.cpu.loops import Buffer, Code, Expr
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.formats import FP16, Format
from tvm_vx.ir import ops
from tvm_vx.quantization.interpreter.storage import Step, Storage, lanes
from tvm_vx.target import Host


def any_length(name: str, dtype: str = "float32") -> Buffer:
    return tirx.decl_buffer((tirx.Var(f"{name}_length", "int32"),), dtype, name)


def compiled(function: Any) -> Any:
    module = tvm.IRModule({"kernel": function.with_attr("global_symbol", "kernel")})
    with tvm.transform.PassContext():  # A caller's settings are not meant for this.
        return tvm.tirx.build(module, machine_for(Host()).target, pipeline=build.TIR_PIPELINE)["kernel"]


def _elementwise(code: Code, operands: list[Buffer], formula: Callable[..., Expr], *tables: Buffer) -> Any:
    """It takes the operands, the tables and the result, which may be an operand."""
    result = any_length("result")
    with code.loop(result.shape[0] // code.lanes) as block, code.vector(code.lanes) as lane:
        at = block * code.lanes + lane
        code.store(result, [at], formula(*(code.let(tirx.BufferLoad(each, [at])) for each in operands)))
    return compiled(code.function([*operands, *tables, result]).without_attr("tirx.noalias"))


@functools.cache
def formula_kernel(operator: ops.Pointwise, operands: int) -> Any:
    code = Code(lanes())
    formula = functools.partial(operator.formula, formulas.KernelMath(code))
    return _elementwise(code, [any_length(f"x{at}") for at in range(operands)], formula)


@functools.cache
def _to_fp16() -> Any:
    code = Code(lanes())
    return _elementwise(code, [any_length("x")], lambda x: formulas.flushed(code.let(formulas.rounded(x, FP16))))


@functools.cache
def _to_a_grid() -> Any:
    code, grid = Code(lanes()), any_length("grid")
    scale, low, high = (code.let(tirx.BufferLoad(grid, [at])) for at in range(3))
    return _elementwise(code, [any_length("x")], lambda x: formulas.steps(x, scale, low, high) * scale, grid)


@functools.lru_cache(4096)
def _grid(stored: Format) -> Any:
    ends = np.divide(stored.limits, stored.scale).round()
    return Storage.holding(np.array([stored.scale, *ends], np.float32)).flat


def rounding_step(source: Storage, stored: Format, result: Storage) -> Step:
    if stored.axis is not None or stored.dtype == "float32":
        return lambda: np.copyto(result.array, stored.round(source.array)), ()
    if stored.is_float:
        return _to_fp16(), (source.flat, result.flat)
    return _to_a_grid(), (source.flat, _grid(stored), result.flat)
