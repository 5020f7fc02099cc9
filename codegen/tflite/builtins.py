"""Graphs of TFLite's builtin operators.

Their nodes are as a file stores them: `dtype` is that of the codes, a constant's `data` holds codes, and `format`
only says what the codes mean. Images have their channels last.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tvm_vx.formats import Array, Format, Shape
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node, Origin, items

Stored = Format | str
"""The format of codes, or else a plain type."""
REAL = "float32"
CHANNELS_LAST = (0, 2, 3, 1)
CHANNELS_FIRST = (0, 3, 1, 2)
CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
SAME, VALID = 0, 1
FUSED_RELU = 1


@dataclass(frozen=True)
class Builtin(ops.Several):
    """One that gives a tensor lists no results. Options have the names that the schema gives them."""

    name: str
    options: tuple[tuple[str, Any], ...] = ()
    op = "builtin"


def kind(node: Node) -> str:
    """The builtin's name. It is empty for an input, a constant or one result of several."""
    return node.operator.name if isinstance(node.operator, Builtin) else ""


def options(node: Node) -> dict[str, Any]:
    return dict(node.as_(Builtin).options)


def with_options(node: Node, **changed: Any) -> Node:
    return replace(node, operator=Builtin((), kind(node), tuple(sorted((options(node) | changed).items()))))


def stored_as(node: Node) -> Stored:
    return node.format or node.dtype


def tensor(operator: ops.Operator, args: Sequence[Node], shape: Sequence[int], stored: Stored, origin: Origin) -> Node:
    dtype, coding = (stored, None) if isinstance(stored, str) else (stored.dtype, stored)
    return Node(operator, tuple(args), tuple(map(int, shape)), dtype, origin, coding)


def constant(values: Any, stored: Stored) -> Node:
    """From real values."""
    data = np.asarray(values, stored) if isinstance(stored, str) else stored.encode(np.asarray(values))
    return replace(tensor(ops.Constant(), (), data.shape, stored, Origin()), data=data)


def ints(values: Any) -> Node:
    return constant(values, "int32")


def real_values(node: Node) -> Array:
    return node.format.decode(node.value) if node.format else node.value


def same_padding(extent: int, span: int, stride: int) -> tuple[int, int]:
    """What the padding `SAME` puts before an axis and after it."""
    total = max((math.ceil(extent / stride) - 1) * stride + span - extent, 0)
    return total // 2, total - total // 2


def spans(window: Node) -> Shape:
    """The rows and columns that a convolution or a pool covers."""
    given = options(window)
    if kind(window) not in CONVOLUTIONS:
        return given["filterHeight"], given["filterWidth"]
    dilation = given["dilationHFactor"], given["dilationWFactor"]
    return tuple((taps - 1) * step + 1 for taps, step in zip(window.args[1].shape[1:3], dilation))


def strides(window: Node) -> Shape:
    return options(window)["strideH"], options(window)["strideW"]


def padding(window: Node) -> Shape:
    """Top, left, bottom and right."""
    if options(window)["padding"] == VALID:
        return 0, 0, 0, 0
    rows, columns = map(same_padding, window.args[0].shape[1:3], spans(window), strides(window))
    return rows[0], columns[0], rows[1], columns[1]


def _moves_data(shape: Shape, axes: Sequence[int]) -> bool:
    long = [axis for axis in axes if shape[axis] > 1]
    return long != sorted(long)


@dataclass(frozen=True)
class Emitter:
    """Makes nodes. A reshape, a transpose or a conversion that two readers need is made once."""

    origin: Origin = field(default_factory=Origin)
    _shared: dict[Hashable, Node] = field(default_factory=dict)

    def at(self, origin: Origin) -> "Emitter":
        return replace(self, origin=origin)

    def op(
        self, name: str, *args: Node, shape: Sequence[int] | None = None, to: Stored | None = None, **given: Any
    ) -> Node:
        """The result is like the first operand, unless `shape` and `to` say otherwise."""
        operator = Builtin((), name, tuple(sorted(given.items())))
        return tensor(operator, args, args[0].shape if shape is None else shape, to or stored_as(args[0]), self.origin)

    def several(self, name: str, args: Sequence[Node], results: Sequence[ops.Result]) -> list[Node]:
        return items(Node(Builtin(results, name), tuple(args), (), "tuple", self.origin))

    def _once(self, key: Hashable, node: Node) -> Node:
        return self._shared.setdefault((kind(node), node.args[0], key), node)

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        shape = tuple(map(int, shape))
        if x.is_const:
            return replace(x, shape=shape, data=x.value.reshape(shape))
        x = x.args[0] if kind(x) == "RESHAPE" and shape != x.shape else x
        return x if shape == x.shape else self._once(shape, self.op("RESHAPE", x, ints(shape), shape=shape))

    def transpose(self, x: Node, axes: Sequence[int]) -> Node:
        shape = [x.shape[axis] for axis in axes]
        if x.is_const:
            return replace(x, shape=tuple(shape), data=x.value.transpose(axes))
        if not _moves_data(x.shape, axes):
            return self.reshape(x, shape)
        if kind(x) == "TRANSPOSE":
            return self.transpose(x.args[0], x.args[1].value[list(axes)].tolist())
        return self._once(tuple(axes), self.op("TRANSPOSE", x, ints(axes), shape=shape))

    def slice(self, x: Node, ranges: Sequence[range]) -> Node:
        bounds = ([each.start for each in ranges], [each[-1] + 1 for each in ranges], [each.step for each in ranges])
        return self.op("STRIDED_SLICE", x, *map(ints, bounds), shape=[*map(len, ranges)])

    def pad(self, x: Node, before: Sequence[int], after: Sequence[int]) -> Node:
        """With zeros."""
        if not (any(before) or any(after)):
            return x
        return self.op("PAD", x, ints([*zip(before, after)]), shape=np.sum([x.shape, before, after], 0))

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.op("CONCATENATION", *parts, shape=shape, axis=axis) if len(parts) > 1 else parts[0]

    def gather(self, x: Node, indices: Node, axis: int) -> Node:
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return self.op("GATHER", x, indices, shape=shape, axis=axis)

    def binary(self, name: str, a: Node, b: Node | float, to: Stored | None = None) -> Node:
        """A number is stored as the other operand is."""
        other = b if isinstance(b, Node) else constant(np.full((1,) * a.rank, b), stored_as(a))
        return self.op(name, a, other, shape=np.broadcast_shapes(a.shape, other.shape), to=to)

    def convolution(self, x: Node, weights: Node, bias: Array, to: Stored, depthwise: bool, **window: Any) -> Node:
        """`weights` are as TFLite lays them out. By default it has no stride, no dilation and no padding."""
        offsets = constant(bias, REAL)
        if x.format and weights.format:
            steps = np.float32(x.format.scale) * np.array(weights.format.scales, np.float32)
            offsets = constant(bias.astype(np.float64), Format.of("int32", steps, 0, 0))
        window = {"padding": VALID, "strideH": 1, "strideW": 1, "dilationHFactor": 1, "dilationWFactor": 1} | window
        window |= {"depthMultiplier": len(bias) // x.shape[3]} if depthwise else {}
        layer = self.op(CONVOLUTIONS[depthwise], x, weights, offsets, to=to, **window)
        return replace(layer, shape=(x.shape[0], *positions(layer), len(bias)))

    def convert(self, x: Node, wanted: Stored) -> Node:
        """The same real values."""
        if stored_as(x) == wanted:
            return x
        if x.is_const:
            return constant(real_values(x), wanted)
        if _is_exact(x):
            return self.convert(x.args[0], wanted)
        is_coded = isinstance(wanted, Format)
        recodes = isinstance(wanted, Format) and x.format and {x.dtype, wanted.dtype} <= {"uint8", "int8"}
        if recodes or (is_coded and x.dtype == REAL):
            return self._once(wanted, self.op("QUANTIZE", x, to=wanted))
        is_decoded = x.format is not None or x.dtype == "float16"
        if (is_coded or is_decoded) and wanted != REAL:
            return self.convert(self.convert(x, REAL), wanted)
        return self._once(wanted, self.op("DEQUANTIZE" if is_decoded else "CAST", x, to=wanted))


def _is_exact(x: Node) -> bool:
    """Whether it is a conversion that changes no value."""
    if kind(x) != "QUANTIZE" or not (x.format and x.args[0].format):
        return False
    return x.format.as_uint8() == x.args[0].format.as_uint8()


def positions(window: Node) -> Shape:
    """The rows and columns of its result."""
    top, left, bottom, right = padding(window)
    padded = np.add(window.args[0].shape[1:3], (top + bottom, left + right))
    return tuple(((padded - spans(window)) // strides(window) + 1).tolist())
