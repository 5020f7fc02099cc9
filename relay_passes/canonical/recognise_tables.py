"""Find activations that the NPU has as one table, however they were exported.

    (a * x + b) * clip(a * x + b + 3, 0, 6)      becomes      6 * hard_swish(a * x + b)
    x * tanh(log(1 + exp(x)))                    becomes      mish(x)

The affine steps that are left fold into the layers around. Where a model rounds between the operators, they become a
table only if that gives each of the 256 codes the same result, to a step.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tvm_vx.formats import Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.activations import clip_limits
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.choices import GIVEN, Choices
from tvm_vx.ir.graph import Graph, Node, in_order
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.relay_passes.canonical.simplify import simplify

_TABLE = "table"
_OF_CODES = (ops.Silu(), ops.HardSwish(), ops.HardSigmoid(1 / 6, 0.5), ops.Mish(), ops.Gelu(False))
_MOST_OPERATORS = 6


class _Line(NamedTuple):
    """`gain * x + offset`."""

    x: Node
    gain: float = 1.0
    offset: float = 0.0

    @staticmethod
    def of(node: Node) -> "_Line":
        if node.format or not node.is_a(ops.Linear, ops.Negative):
            return _Line(node)
        line = node.operator
        return _Line.of(node.args[0]).then(*((line.gain, line.offset) if isinstance(line, ops.Linear) else (-1.0,)))

    def then(self, gain: float, offset: float = 0.0) -> "_Line":
        return _Line(self.x, gain * self.gain, gain * self.offset + offset)

    def over(self, other: "_Line") -> float | None:
        """Their ratio, if it is the same for all x."""
        if self.x is not other.x or not other.gain:
            return None
        ratio = self.gain / other.gain
        is_alike = math.isclose(
            self.offset, ratio * other.offset, rel_tol=1e-6, abs_tol=1e-6 * min(abs(ratio), abs(self.gain))
        )
        return ratio if is_alike else None

    def node(self, build: Builder) -> Node:
        gain = 1 if math.isclose(self.gain, 1, rel_tol=1e-6) else self.gain
        return build.linear(self.x, gain, self.offset)


def _operand(node: Node | None, kind: type[ops.Operator]) -> Node | None:
    return node.args[0] if node and node.is_a(kind) and not node.format else None


def _exponent_in(node: Node | None) -> Node | None:
    """The x of `1 + exp(x)`."""
    return _operand(line.x, ops.Exp) if node and (line := _Line.of(node))[1:] == (1, 1) else None


def _gate(node: Node) -> tuple[ops.Operator, _Line, float] | None:
    """A table f, its operand z and a factor k, such that `z * node` is `k * f(z)`."""
    gate, gain, offset = _Line.of(node)
    if gate.format or not gate.args:
        return None
    given = _Line.of(gate.args[0])
    if isinstance(clip := gate.operator, ops.Clip) and 0 < (width := clip.high - clip.low) < math.inf:
        starts_at_zero = math.isclose(gain * clip.low, -offset, rel_tol=1e-6)
        return (
            (ops.HardSwish(), given.then(6 / width, -6 * clip.low / width - 3), gain * width)
            if starts_at_zero
            else None
        )
    if offset:
        return None
    if isinstance(ramp := gate.operator, ops.HardSigmoid):
        return ops.HardSwish(), given.then(6 * ramp.alpha, 6 * ramp.beta - 3), gain
    if gate.is_a(ops.Sigmoid):
        return ops.Silu(), given, gain
    softened = _operand(gate, ops.Tanh)
    x = _operand(softened, ops.Softplus) or _exponent_in(_operand(softened, ops.Log))
    return (ops.Mish(), _Line.of(x), gain) if x else None


def _gated(build: Builder, value: Node, gate: tuple[ops.Operator, _Line, float] | None) -> Node | None:
    if gate is None or (ratio := (line := _Line.of(value)).over(gate[1])) is None:
        return None
    # From the value, whose offset has not been through the gate's arithmetic.
    return _Line(build.op(gate[0], line.then(1 / ratio).node(build)), ratio * gate[2]).node(build) if ratio else None


def _elu(build: Builder, above: Node, below: Node) -> Node | None:
    x, (power, gain, offset) = _operand(above, ops.Relu), _Line.of(below)
    clipped = _operand(power, ops.Exp)
    if not (x and clipped and gain == -offset > 0 and clip_limits(clipped) == (-math.inf, 0)):
        return None
    return build.op(ops.Elu(gain), x) if _operand(clipped, ops.Clip) is x else None


def _of_reals(node: Node) -> Node | None:
    build = Builder(node.origin)
    if isinstance(ramp := node.operator, ops.HardSigmoid) and (line := _Line.of(node.args[0])).x is not node.args[0]:
        return build.op(ops.HardSigmoid(*line.then(ramp.alpha, ramp.beta)[1:]), line.x) if line.gain > 0 else None
    if node.is_a(ops.Divide) and (exponent := _exponent_in(node.args[1])):
        return _gated(build, node.args[0], (ops.Silu(), _Line.of(exponent).then(-1), 1))
    for a, b in (node.args, node.args[::-1]) if node.is_a(ops.Multiply, ops.Add) else ():
        if found := _gated(build, a, _gate(b)) if node.is_a(ops.Multiply) else _elu(build, a, b):
            return found
    return None


def _has_8_bit_codes(node: Node) -> bool:
    return node.format is not None and node.format.as_uint8().dtype == "uint8" and node.format.axis is None


def _spellings(node: Node) -> Iterator[tuple[Node, list[Node]]]:
    """Each tensor that `node` is a function of alone, with the operators in between. The farthest comes first."""
    chain = [node]
    while len(chain) <= _MOST_OPERATORS and chain[-1].is_a(ops.Elementwise):
        chain.append(next((arg for arg in chain[-1].args if not arg.is_const), chain[-1]))
    for x in filter(_has_8_bit_codes, chain[:0:-1]):
        reached = in_order([node], stop=lambda each, x=x: each is x or not each.is_a(ops.Elementwise))  # type: ignore[misc]
        between = [each for each in reached if each is not x and not (each.is_const and each.size == 1)]
        if len(between) > 1 and all(each.is_a(ops.Elementwise) and each.shape == x.shape for each in between):
            yield x, between


def _of_codes(node: Node) -> Node | None:
    if not (node.is_a(ops.Multiply, ops.Linear) and _has_8_bit_codes(node)):
        return None
    for x, between in _spellings(node):
        assert x.format is not None and node.format is not None
        values: dict[Node, Array] = {x: x.format.as_uint8().decode(np.arange(256, dtype=np.uint8))}
        for each in between:
            made = each.operator.evaluate([arg.value.ravel() if arg.is_const else values[arg] for arg in each.args])
            values[each] = each.format.round(made) if each.format and each.format.axis is None else made
        for table in _OF_CODES:
            if _steps_apart(node.format, table.evaluate([values[x]]), values[node]) <= 1:
                return Builder(node.origin).op(table, x)
    return None


def _steps_apart(stored: Format, a: Array, b: Array) -> int:
    return int(np.abs(stored.encode(a).astype(int) - stored.encode(b)).max())


def recognise_tables(graph: Graph, choices: Choices | None = None) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        if not node.is_real or not node.is_a(ops.Elementwise) or not (table := _of_reals(node) or _of_codes(node)):
            return None
        usual = _TABLE if choices is None or choices.price else GIVEN
        is_taken = (choices or Choices()).pick("activation", node, (GIVEN, _TABLE), usual) == _TABLE
        return Builder(node.origin).rounded(table, node.format) if is_taken else None

    with np.errstate(all="ignore"):
        return simplify(graph.rewrite(rule))


def RecogniseTables(choices: Choices | None = None) -> GraphPass:
    return GraphPass("RecogniseTables", lambda graph: recognise_tables(graph, choices), opt_level=2)
