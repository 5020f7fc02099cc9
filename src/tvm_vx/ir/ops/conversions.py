"""Changing how values are stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax

from tvm_vx.formats import Array, Format
from tvm_vx.ir.ops.arithmetic import Math, Value
from tvm_vx.ir.ops.base import Expr
from tvm_vx.ir.ops.elementwise import Pointwise, Unary


def relax_const(value: Array) -> Expr:
    return relax.const(np.array(value, order="C"), value.dtype.name)


class Convert(Unary, op="convert"):
    """Only its node's format acts: it rounds the same real values to another grid."""

    def formula(self, m: Math, x: Value) -> Value:
        return x

    def to_relax(self, args: Sequence[Expr]) -> Expr:
        return args[0]


@dataclass(frozen=True)
class Cast(Unary, op="astype", relax="astype"):
    dtype: str
    stepped = True

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return self.dtype

    def formula(self, m: Math, x: Value) -> Value:
        return m.cast(x, self.dtype)


@dataclass(frozen=True)
class Coding(Pointwise):
    """Between real values and the codes of a format."""

    format: Format

    def _relax_parameters(self) -> dict[str, Any]:
        shape = () if self.format.axis is None else (-1,)
        return {
            "scale": relax_const(np.array(self.format.scales, np.float32).reshape(shape)),
            "zero_point": relax_const(np.array(self.format.zero_points, self.format.dtype).reshape(shape)),
            "axis": self.format.axis or 0,
        }


class Quantize(Coding, op="quantize", relax="quantize"):
    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return self.format.dtype

    def formula(self, m: Math, x: Value) -> Value:
        return m.encode(x, self.format)

    def to_relax(self, args: Sequence[Expr]) -> Expr:
        if self.format.is_float:
            return relax.op.astype(args[0], self.format.dtype)
        return relax.op.quantize(args[0], out_dtype=self.format.dtype, **self._relax_parameters())


class Dequantize(Coding, op="dequantize", relax="dequantize"):
    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return "float32"

    def formula(self, m: Math, codes: Value) -> Value:
        return m.decode(codes, self.format)

    def to_relax(self, args: Sequence[Expr]) -> Expr:
        if self.format.is_float:
            return relax.op.astype(args[0], "float32")
        return relax.op.dequantize(args[0], **self._relax_parameters())
