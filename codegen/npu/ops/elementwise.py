"""Activations, arithmetic, comparisons and conversions."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tvm_vx.codegen.npu.graph import Tensor
from tvm_vx.codegen.npu.graph_builder import (
    LONGEST_TILE,
    MAX_RANK,
    REAL_DTYPES,
    Lowering,
    Refusal,
    blank,
    constant,
    float_for,
    is_index,
    lowers,
    merged_axes,
    merged_shape,
    npu_format,
    scalar,
    stored_format,
    tensor_in,
    with_short_axes,
    within_limit,
)
from tvm_vx.formats import FP16, FP32, Shape
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node
from tvm_vx.target.cost import rules

_Calls = dict[type[ops.Operator], str]
_UNARY: _Calls = {
    **{kind: kind.__name__ for kind in (ops.Abs, ops.Erf, ops.Exp, ops.Linear, ops.Log, ops.Relu, ops.Rsqrt)},
    **{
        kind: kind.__name__ for kind in (ops.HardSigmoid, ops.HardSwish, ops.LeakyRelu, ops.Sigmoid, ops.Sqrt, ops.Tanh)
    },
    ops.Elu: "Elu",
    ops.Mish: "Mish",
    ops.Negative: "Neg",
    ops.Silu: "Swish",
    ops.Softplus: "SoftRelu",
}
_STEPS: _Calls = {kind: kind.__name__ for kind in (ops.Ceil, ops.Floor, ops.Round, ops.Sign)}
_ARITHMETIC: _Calls = {ops.Add: "Add", ops.Divide: "Div", ops.Multiply: "Multiply", ops.Subtract: "Sub"}
# The only mixes of uint8 and int16 that the shader takes: two operands in any order, then the result.
_MIXES = (("uint8", "uint8", "int16"), ("int16", "uint8", "uint8"))
_SUM_MIXES = (*_MIXES, ("int16", "int16", "uint8"))
_NATIVE_MIXES: dict[type[ops.Operator], Sequence[tuple[str, str, str]]] = {
    ops.Add: _SUM_MIXES,
    ops.Multiply: _MIXES,
    ops.Subtract: _SUM_MIXES,
}
_ONE_TYPE: _Calls = {ops.Maximum: "Maximum", ops.Minimum: "Minimum", ops.Power: "Pow"}
_COMPARISONS: _Calls = {
    ops.Equal: "Equal",
    ops.Greater: "Greater",
    ops.GreaterEqual: "GreaterOrEqual",
    ops.Less: "Less",
    ops.LessEqual: "LessOrEqual",
    ops.NotEqual: "NotEqual",
}
_FLOATS = ("float16", "float32")
_TABLE_KNOTS_PER_OCTAVE = 8
_LARGEST_SAFE_ANGLE = 4
# A turn in two parts. The first has so few bits that its multiples are exact.
_TURN = (6.28125, 2 * math.pi - 6.28125)


def _real(lowering: Lowering, node: Node) -> Tensor:
    npu_format(node)
    return lowering.tensor(node)


def _as_image_if_long(lowering: Lowering, tensors: Sequence[Tensor], shape: Shape) -> tuple[list[Tensor], Shape]:
    def image(of: Shape) -> Shape:
        return (1, 1, *of[:-1], 1, of[-1])[-MAX_RANK:]

    if len(shape) >= MAX_RANK or max(shape) <= LONGEST_TILE or not lowering.chip.has_fault("long-rank-3"):
        return list(tensors), shape
    return [lowering.reshape(tensor, image(tensor.shape)) for tensor in tensors], image(shape)


def aligned(lowering: Lowering, tensors: Sequence[Tensor], shape: Shape) -> tuple[list[Tensor], Shape]:
    """Operands that broadcast to `shape`, and the result's shape, with as few axes as can be."""
    if max(shape, default=1) > (limit := lowering.longest_row):
        whole = with_short_axes(shape, (), limit)[0]
        owners = [axis for axis, extent in enumerate(shape) for _ in within_limit(extent, limit)]
        shapes = [[n if tensor.shape[axis] > 1 else 1 for n, axis in zip(whole, owners)] for tensor in tensors]
        tensors, shape = [*map(lowering.reshape, tensors, shapes)], whole
    is_gated = all(tensor.shape in (shape, (*shape[:2], 1, 1)) for tensor in tensors) and shape[:1] == (1,)
    is_large = not rules.sooner_on_the_shader(lowering.chip, math.prod(shape))
    if len(shape) == MAX_RANK and (all(tensor.shape == shape for tensor in tensors) or (is_gated and is_large)):
        return list(tensors), shape  # Left as images, the driver can keep them in its SRAM between layers.
    shape = shape or (1,)
    pattern = [tuple(tensor.shape[axis] == 1 for tensor in tensors) for axis in range(len(shape))]
    runs = merged_axes(pattern, lambda _: True, shape, limit)
    rows = (1,) * (len(runs) < 2 and lowering.chip.has_fault("one-axis-maximum"))
    operands = [lowering.reshape(tensor, rows + merged_shape(tensor.shape, runs)) for tensor in tensors]
    return _as_image_if_long(lowering, operands, rows + merged_shape(shape, runs))


def _apply(lowering: Lowering, call: str, x: Tensor, node: Node, **parameters: float) -> Tensor:
    result = npu_format(node)
    if call in ("Sigmoid", "Tanh") and x.dtype == "float32" and lowering.chip.has_fault("truncating-activations"):
        result = result if result.is_float else float_for([result])
    else:
        (x,), result = lowering.mixed([x], result)
    follows_a_sum = node.args[0].is_a(ops.Add) and lowering.chip.has_fault("reshaped-fused-relu")
    fuses = call == "Relu" and (node.args[0].is_a(ops.Weighted) or (follows_a_sum and max(x.shape) <= LONGEST_TILE))
    x = x if fuses else lowering.in_planes(x)
    return lowering.finish(lowering.emit(call, [x], tensor_in(result, x.shape), **parameters), node)


@lowers(*_UNARY)
def unary(lowering: Lowering, node: Node) -> Tensor:
    """A ReLU fuses with the convolution before it."""
    x = _real(lowering, node.args[0])
    if node.is_a(ops.Abs) and x.dtype != "uint8" and lowering.chip.has_fault("abs-table"):
        (x,), result = lowering.uniform([lowering.in_planes(x)], npu_format(node), _FLOATS)
        mirrored = lowering.emit("Linear", [x], x.like(x.shape), gain=-1.0, offset=0.0)
        return lowering.finish(lowering.emit("Maximum", [x, mirrored], tensor_in(result, x.shape)), node)
    return _apply(lowering, _UNARY[type(node.operator)], x, node, **node.operator.attributes)


def _cuts_corners(lowering: Lowering, x: Tensor, node: Node, corners: Sequence[float]) -> bool:
    """Whether a table would miss a clip's corners by more than the result's format does."""
    on_knots = all((2 * _TABLE_KNOTS_PER_OCTAVE * math.frexp(corner)[0]).is_integer() for corner in corners)
    exact = on_knots and x.dtype != "uint8"
    return not exact and npu_format(node).dtype != "uint8" and lowering.chip.has_fault("table-corners")


@lowers(ops.Clip)
def clip(lowering: Lowering, node: Node) -> Tensor:
    """Dropped where the number format already saturates at its limits."""
    x = _real(lowering, node.args[0])
    lowest, highest = (FP32 if x.dtype == "float32" else FP16 if x.format is None else x.format).limits
    bounds = node.as_(ops.Clip)
    low, high = max(bounds.low, min(lowest, bounds.high)), min(bounds.high, max(highest, bounds.low))
    corners = [bound for bound in (low, high) if lowest < bound < highest]
    if not _cuts_corners(lowering, x, node, corners):
        return _apply(lowering, "Clip", x, node, low=low, high=high)
    if stored_format(x) != npu_format(node):  # The corners may lie between the operand's codes, or beyond them.
        (x,), _ = lowering.uniform([x], npu_format(node), _FLOATS)
    x = lowering.in_planes(x)
    for call, bound, acts in (("Maximum", low, low > lowest), ("Minimum", high, high < highest)):
        if acts:
            x = lowering.emit(call, [x, scalar(bound, stored_format(x), x)], x.like(x.shape))
    return lowering.finish(x, node)


@lowers(ops.Cos, ops.Sin)
def sine(lowering: Lowering, node: Node) -> Tensor:
    """A cosine is a shifted sine, in fp32."""

    def linear(x: Tensor, gain: float, offset: float = 0.0) -> Tensor:
        return lowering.emit("Linear", [x], x.like(x.shape), gain=gain, offset=offset)

    x = _real(lowering, node.args[0])
    is_large = node.is_a(ops.Cos) or max(map(abs, stored_format(x).limits)) > _LARGEST_SAFE_ANGLE
    unwinds = is_large and lowering.chip.has_fault("large-sine")
    (x,), result = lowering.mixed([x], npu_format(node))
    if unwinds or node.is_a(ops.Cos):
        x, result = lowering.convert(_real(lowering, node.args[0]), FP32), FP32
    (x,), shape = _as_image_if_long(lowering, [x := lowering.in_planes(x)], x.shape)
    if unwinds:
        turns = lowering.emit("Round", [linear(x, 1 / sum(_TURN))], x.like(shape))
        for part in _TURN:
            x = lowering.emit("Sub", [x, linear(turns, part)], x.like(shape))
    x = linear(x, 1.0, np.pi / 2) if node.is_a(ops.Cos) else x
    return lowering.finish(lowering.emit("Sin", [x], tensor_in(result, shape)), node)


@lowers(*_STEPS)
def step(lowering: Lowering, node: Node) -> Tensor:
    """In floating point."""
    (x,), result = lowering.uniform([_real(lowering, node.args[0])], npu_format(node), _FLOATS)
    x = lowering.in_planes(x)
    return lowering.finish(lowering.emit(_STEPS[type(node.operator)], [x], tensor_in(result, x.shape)), node)


@lowers(ops.Convert)
def convert(lowering: Lowering, node: Node) -> Tensor:
    """Between any two number formats."""
    return lowering.finish(_real(lowering, node.args[0]), node)


@lowers(ops.Square)
def square(lowering: Lowering, node: Node) -> Tensor:
    """As a product: the driver's own comes from a coarse table."""
    if not lowering.chip.has_fault("square-table"):
        return _apply(lowering, "Square", _real(lowering, node.args[0]), node)
    return arithmetic(lowering, replace(node, operator=ops.Multiply(), args=node.args * 2))


@lowers(*_ARITHMETIC, *_ONE_TYPE)
def arithmetic(lowering: Lowering, node: Node) -> Tensor:
    """Broadcasts over at most 4 runs of axes."""
    operands, wanted = [_real(lowering, arg) for arg in node.args], npu_format(node)
    infinite = any(arg.is_const and np.isinf(arg.value).any() for arg in node.args)
    if infinite and lowering.chip.has_fault("infinite-operand"):
        raise Refusal("this chip aborts on an infinite operand", "Use a finite mask, such as -1e9.")
    kind, types = type(node.operator), (*sorted(each.dtype for each in operands), wanted.dtype)
    floats = kind in _NATIVE_MIXES and set(types) <= set(_FLOATS) and not lowering.chip.has_fault("mixed-floats")
    if floats or types in _NATIVE_MIXES.get(kind, ()):
        result = wanted
    elif kind in _NATIVE_MIXES:
        operands, result = lowering.mixed(operands, wanted)
    else:
        operands, result = lowering.uniform(operands, wanted, _FLOATS)
    operands, shape = aligned(lowering, operands, node.shape)
    return lowering.finish(lowering.emit((_ARITHMETIC | _ONE_TYPE)[kind], operands, tensor_in(result, shape)), node)


@lowers(ops.FloorDivide)
def floor_divide(lowering: Lowering, node: Node) -> Tensor:
    """In fp32; integers run on the CPU. A quotient past 4,096 can be off by one, unless the operands are whole."""
    operands = [lowering.convert(_real(lowering, arg), FP32) for arg in node.args]
    (a, b), shape = aligned(lowering, operands, node.shape)

    def call(name: str, *inputs: Tensor) -> Tensor:
        return lowering.emit(name, inputs, tensor_in(FP32, np.broadcast_shapes(*(x.shape for x in inputs))))

    # Veltkamp's split gives two halves of 12 bits, whose products are exact.
    spread = call("Multiply", b, constant(np.full([1] * len(shape), 2**12 + 1, np.float32), FP32))
    high = call("Sub", spread, call("Sub", spread, b))
    low, steps = call("Sub", b, high), []
    for _ in range(3):  # Long division, because a driver's quotient may have only 10 good bits.
        steps.append(step := call("Round", call("Div", a, b)))
        a = call("Sub", call("Sub", a, call("Multiply", step, high)), call("Multiply", step, low))
    quotient = call("Floor", call("Div", a, b))
    for step in steps:
        quotient = call("Add", quotient, step)
    return lowering.finish(quotient, node)


@lowers(*_COMPARISONS)
def compare(lowering: Lowering, node: Node) -> Tensor:
    """Of real numbers, in floating point."""
    operands = [_real(lowering, arg) for arg in node.args]
    if any(arg.is_const and not np.isfinite(arg.value).all() for arg in node.args):
        raise Refusal("it tests for infinity, which the NPU's formats do not keep")
    exact = FP16 if all(tensor.dtype == "float16" for tensor in operands) else FP32
    operands, shape = aligned(lowering, [lowering.convert(tensor, exact) for tensor in operands], node.shape)
    return lowering.finish(lowering.emit(_COMPARISONS[type(node.operator)], operands, Tensor(shape, "bool")), node)


@lowers(ops.LogicalAnd, ops.LogicalNot, ops.LogicalOr)
def logic(lowering: Lowering, node: Node) -> Tensor:
    """On booleans."""
    if any(arg.dtype != "bool" for arg in node.args):
        raise Refusal("its operands are not booleans")
    operands, shape = aligned(lowering, [lowering.tensor(arg) for arg in node.args], node.shape)
    return lowering.finish(lowering.emit(type(node.operator).__name__, operands, Tensor(shape, "bool")), node)


@lowers(ops.Where)
def select(lowering: Lowering, node: Node) -> Tensor:
    """Between real numbers, in floating point: the driver mixes up codes of different scales."""
    dtypes = _FLOATS if lowering.chip.has_fault("select-of-codes") else REAL_DTYPES
    values, result = lowering.uniform([_real(lowering, arg) for arg in node.args[1:]], npu_format(node), dtypes)
    operands, shape = aligned(lowering, [lowering.tensor(node.args[0]), *values], node.shape)
    return lowering.finish(lowering.emit("Select", operands, tensor_in(result, shape)), node)


@lowers(ops.Cast)
def cast(lowering: Lowering, node: Node) -> Tensor:
    """Between real numbers, booleans and int32."""
    (source,) = node.args
    kinds = ("int32" if is_index(source) else source.dtype, node.dtype)
    if not set(kinds) <= {"bool", "float32", "int32"}:
        raise Refusal(f"the NPU has no cast from {source.dtype} to {node.dtype}", "Use int32 or float32 here.")
    x = lowering.in_planes(lowering.tensor(source))
    if kinds[0] == "bool":
        working = stored_format(blank(node)) if node.format == FP16 else FP32
        one, zero = (scalar(value, working, x) for value in (1, 0))
        x = lowering.emit("Select", [x, one, zero], tensor_in(working, x.shape))
    elif kinds[0] == "float32":
        x = lowering.convert(x, FP32)
    elif kinds[1] != "int32":
        x = lowering.emit("Cast", [x], tensor_in(FP32, x.shape))
    if kinds[1] == "bool":
        x = lowering.emit("NotEqual", [x, scalar(0, FP32, x)], Tensor(x.shape, "bool"))
    elif kinds[1] == "int32" and x.dtype != "int32":
        x = lowering.emit("Cast", [x], Tensor(x.shape, "int32"))
    return lowering.finish(x, node)
