"""A kernel's TIR as a C99 function, with no vectors and no threads."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_OPERATORS = {
    **{"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Mod": "%", "And": "&&", "Or": "||"},
    **{"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="},
    **{"RShift": ">>", "BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^"},
}
_HELPERS = {
    "Min": "a < b ? a : b",
    "Max": "a > b ? a : b",
    "FloorDiv": "a / b - (a % b != 0 && (a < 0) != (b < 0))",
    "FloorMod": "a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0)",
    "LShift": "(uint64_t)a << b",
}
_MATH = {
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf", "exp", "fabs", "floor"),
    *("fmod", "log", "log1p", "nearbyint", "pow", "sin", "sinh", "sqrt", "tan", "tanh", "trunc"),
}
_RENAMED = {"round": "nearbyint"}
# A thread's stack can be as small as 128 kB.
_MOST_ON_THE_STACK = 1024


class NoCError(Exception):
    """Says what has no form in C."""


def c_type(dtype: str) -> str:
    """fp16 is held as its bits."""
    special = {"bool": "uint8_t", "float16": "uint16_t", "float32": "float", "float64": "double"}
    if dtype not in special and not dtype.removeprefix("u").removeprefix("int").isdigit():
        raise NoCError(f"the type {dtype}")
    return special.get(dtype, f"{dtype}_t")


def real_literal(value: float, dtype: str = "float32") -> str:
    if dtype == "float16":
        return str(np.float16(value).view(np.uint16))
    if not math.isfinite(value):
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return f"{np.format_float_scientific(np.float32(value), trim='0')}f" if dtype == "float32" else repr(float(value))


def _integer_literal(value: int, dtype: str) -> str:
    if dtype == "int64":
        return "INT64_MIN" if value == -(2**63) else f"INT64_C({value})"
    return "INT32_MIN" if value == -(2**31) else f"{value}u" if dtype in ("uint32", "uint64") else str(value)


class Printer:
    """Prints functions, and collects the small ones that they call."""

    def __init__(self) -> None:
        self.helpers: dict[str, str] = {}
        self._names: dict[Any, str] = {}

    def function(self, name: str, kernel: Any) -> tuple[str, str]:
        """Its declaration and its definition. It takes a pointer to each buffer, and writes the last."""
        self._names = {}
        qualifiers = ["const "] * (len(kernel.params) - 1) + [""]
        pairs = list(zip(qualifiers, kernel.params))
        head = f"void {name}({', '.join(f'{const}void* p{at}' for at, (const, _) in enumerate(pairs))})"
        typed = [
            f"  {const}{c_type(str(buffer.dtype))}* restrict {self._new(buffer, 'b')} = p{at};"
            for at, (const, buffer) in enumerate(pairs)
        ]
        return f"{head};", "\n".join([f"{head} {{", *typed, *self._block(kernel.body), "}"])

    def _new(self, variable: Any, prefix: str) -> str:
        return self._names.setdefault(variable, f"{prefix}{len(self._names)}")

    def _block(self, body: Any) -> list[str]:
        return [f"  {line}" for line in self._statement(body)]

    def _statement(self, node: Any) -> Iterator[str]:
        match kind := type(node).__name__:
            case "SeqStmt":
                for each in node.seq:
                    yield from self._statement(each)
            case "For" if node.step is None:
                at, first = self._new(node.loop_var, "i"), self._value(node.min)
                end = self._value(node.min + node.extent)
                yield f"for ({c_type(str(node.loop_var.ty))} {at} = {first}; {at} < {end}; ++{at}) {{"
                yield from (*self._block(node.body), "}")
            case "IfThenElse":
                yield from (f"if ({self._value(node.condition)}) {{", *self._block(node.then_case))
                yield from ("}",) if node.else_case is None else ("} else {", *self._block(node.else_case), "}")
            case "AttrStmt" if node.attr_key in ("extern_scope", "pragma_scope"):
                yield from self._statement(node.body)
            case "Bind":
                value = self._value(node.value)
                yield f"const {c_type(str(node.var.ty))} {self._new(node.var, 't')} = {value};"
            case "AllocBuffer":
                size = max(math.prod(int(extent) for extent in node.buffer.shape), 1)
                declared = f"{c_type(str(node.buffer.dtype))} {self._new(node.buffer, 's')}[{size}]"
                yield f"static {declared};" if size > _MOST_ON_THE_STACK else f"{declared};"
            case "BufferStore":
                yield f"{self._element(node.buffer, node.indices)} = {self._value(node.value)};"
            case "Evaluate" if type(node.value).__name__ == "IntImm":
                pass
            case _:
                raise NoCError(f"a call into TVM's runtime ({kind})")

    def _element(self, buffer: Any, indices: Sequence[Any]) -> str:
        shape = [int(extent) for extent in buffer.shape]
        terms = ((self._value(at), math.prod(shape[axis + 1 :])) for axis, at in enumerate(indices))
        place = " + ".join(at if step == 1 else f"{at} * {step}" for at, step in terms if at != "0")
        return f"{self._names[buffer]}[{place or 0}]"

    def _helper(self, name: str, result: str, operands: Sequence[Any], body: str) -> str:
        dtype = str(operands[0].ty)
        parameters = ", ".join(f"{c_type(dtype)} {letter}" for letter, _ in zip("ab", operands))
        name = f"{name}_{dtype}"
        self.helpers[name] = f"static inline {c_type(result)} {name}({parameters}) {{ {body} }}"
        return f"{name}({', '.join(map(self._value, operands))})"

    def _value(self, node: Any) -> str:
        kind, dtype = type(node).__name__, str(node.ty)
        if kind in (*_OPERATORS, *_HELPERS) and str(node.a.ty) == "float16":
            raise NoCError("arithmetic in fp16")
        match kind:
            case "Var":
                return self._names[node]
            case "IntImm":
                return _integer_literal(int(node.value), dtype)
            case "FloatImm":
                return real_literal(node.value, dtype)
            case "TensorLoad":
                return self._element(node.source, node.indices)
            case "Not":
                return f"(!{self._value(node.a)})"
            case "BitwiseNot":
                return f"(!{self._value(node.a)})" if dtype == "bool" else f"({c_type(dtype)})~{self._value(node.a)}"
            case "Select":
                return self._choice(node.condition, node.true_value, node.false_value)
            case "Cast":
                return self._cast(self._value(node.value), str(node.value.ty), dtype)
            case "Call":
                return self._call(node, dtype)
            case _ if kind in _HELPERS:
                return self._helper(kind.lower(), dtype, [node.a, node.b], f"return {_HELPERS[kind]};")
            case _ if kind in _OPERATORS:
                text = f"({self._value(node.a)} {_OPERATORS[kind]} {self._value(node.b)})"
                is_widened_by_c = dtype in ("int8", "uint8", "int16", "uint16")
                return f"({c_type(dtype)}){text}" if is_widened_by_c else text
        raise NoCError(f"the expression {kind}")

    def _choice(self, *parts: Any) -> str:
        return "({} ? {} : {})".format(*map(self._value, parts))

    def _cast(self, value: str, before: str, after: str) -> str:
        real = f"vx_from_half({value})" if before == "float16" else value
        if after == "bool":
            return f"({real} != 0)"
        return f"vx_to_half({real})" if after == "float16" else f"({c_type(after)})({real})"

    def _call(self, node: Any, dtype: str) -> str:
        name, operands = str(node.op.name).rpartition(".")[2], list(node.args)
        name = _RENAMED.get(name, name)
        if name == "if_then_else":
            return self._choice(*operands)
        if name == "reinterpret":
            body = f"{c_type(dtype)} b; memcpy(&b, &a, sizeof b); return b;"
            return self._helper(f"{dtype}_from_bits", dtype, operands, body)
        if str(operands[0].ty) not in ("float32", "float64") or name not in (*_MATH, "isnan"):
            raise NoCError(f"the function {name}")
        arguments = ", ".join(map(self._value, operands))
        return f"(isnan({arguments}) != 0)" if name == "isnan" else f"{name}{'f' * (dtype == 'float32')}({arguments})"
