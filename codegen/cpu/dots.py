"""The instructions that add products of small integers to int32 lanes."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvm_vx.codegen.cpu.loops import Expr


@dataclass(frozen=True)
class Dot:
    element: str = "int16"
    run: int = 1
    """How many products go to one lane. Their operands share a word."""
    intrinsic: str | None = None
    """Without one, LLVM finds the widening multiply-add: `smlal` or `vmlal` on Arm."""
    unsigned: bool = False
    """Whether it takes the input's bytes as unsigned. The weights' are always signed."""
    wider: "Dot | None" = None
    """What is faster where the weights do not fit a byte, or the channels do not fill the words."""

    @property
    def word(self) -> str:
        return self.element if self.run == 1 else "int32"

    @property
    def bits(self) -> int:
        return np.iinfo(self.element).bits

    def repeated(self, value: int) -> int:
        """The word that holds `value` in every place."""
        return int(np.full(self.run, value, self.element).view(self.word)[0])

    def added(self, total: Expr, a: Expr, b: Expr, lanes: int) -> Expr:
        """`total` with the products of the input's words `a` and the weights' words `b`."""
        sums = f"int32x{lanes}"
        if self.intrinsic is None:
            return total + tirx.Cast(sums, a) * tirx.Cast(sums, b)
        a, b = (tirx.reinterpret(f"{self.element}x{lanes * self.run}", each) for each in (a, b))
        if self.element == "int8":
            return tirx.call_llvm_pure_intrin(sums, self.intrinsic, total, a, b)
        # With VNNI, LLVM joins the two into `vpdpwssd`.
        return total + tirx.call_llvm_pure_intrin(sums, self.intrinsic, a, b)


def dot_for(family: str, features: Collection[str], lanes: int) -> Dot:
    if family != "x86_64":
        architecture = "aarch64" if family == "aarch64" else "arm"
        return Dot("int8", 4, f"llvm.{architecture}.neon.sdot") if "dotprod" in features else Dot()
    # `pmaddubsw` would take twice as many, but it saturates.
    needed, name = {4: (None, "sse2.pmadd.wd"), 8: ("avx2", "avx2.pmadd.wd"), 16: ("avx512bw", "avx512.pmaddw.d.512")}[
        lanes
    ]
    pairs = Dot("int16", 2, f"llvm.x86.{name}") if needed is None or needed in features else Dot()
    has_bytes = "avx512vnni" in features and lanes == 16
    return Dot("int8", 4, "llvm.x86.avx512.vpdpbusd.512", unsigned=True, wider=pairs) if has_bytes else pairs
