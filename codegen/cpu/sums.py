"""The arithmetic of a layer's sums: in float32, or on the integers of a layer whose operands have 8 bits."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from tvm import tirx

from tvm_vx.codegen.cpu import formulas
from tvm_vx.codegen.cpu.dots import Dot
from tvm_vx.codegen.cpu.formulas import number
from tvm_vx.codegen.cpu.loops import Buffer, Expr, blocks, least
from tvm_vx.codegen.cpu.store import exact_codes
from tvm_vx.codegen.cpu.values import Index, Values
from tvm_vx.formats import FP32, Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node
from tvm_vx.package.weights import Packing, Unpacking

Vectors = Callable[[Expr], Sequence[Expr]]
_BYTES = ("int8", "uint8")
_known_steps: WeakKeyDictionary[Node, Array | None] = WeakKeyDictionary()


@dataclass(frozen=True)
class Integers:
    """What an integer kernel depends on, beside the shapes."""

    dot: Dot
    x: Format
    lopsided: bool
    """The weights' steps do not fit the instruction. They are moved, and each window's sum takes that back."""

    @property
    def shift(self) -> int:
        """What is added to the input's steps so that they fit a signed element."""
        return self.x.as_uint8().zero_point - 128 if self.dot.element == "int8" else 0

    @property
    def offset(self) -> int:
        """How much more than its steps the instruction gets of each input."""
        return self.shift + 128 * self.dot.unsigned


def _zero_points(stored: Format, rank: int) -> Array:
    return np.reshape(stored.zero_points, (-1, *[1] * (rank - 1)))


def _steps(weights: Node) -> Array | None:
    """Each weight as a whole number of steps from zero. The steps of an unrolled layer all ask for the same."""
    if weights not in _known_steps:
        _known_steps[weights] = _counted_steps(weights)
    return _known_steps[weights]


def _counted_steps(weights: Node) -> Array | None:
    stored = weights.format
    if stored is None or stored.dtype not in _BYTES or stored.axis not in (None, 0):
        return None
    codes = exact_codes(weights)
    return None if codes is None else (codes - _zero_points(stored, weights.rank)).astype(np.int16)


def integers_of(layer: Node | None, dot: Dot) -> Integers | None:
    if layer is None or not layer.is_a(ops.Weighted):
        return None
    x = layer.args[0].format
    if x is None or x.dtype not in _BYTES or x.axis is not None or not 0 <= x.as_uint8().zero_point <= 255:
        return None
    if (steps := _steps(layer.args[1])) is None:
        return None
    if 255 * np.abs(steps).reshape(len(steps), -1).sum(1, dtype=np.int64).max() >= 2**31:
        return None
    lopsided = dot.element == "int8" and not -128 <= steps.min() <= steps.max() <= 127
    if dot.wider and (lopsided or steps.shape[1] < dot.run):
        return Integers(dot.wider, x, False)
    if dot.element == "int8" and steps.shape[1] == 1:  # A word would hold one product, as a plain int16 does.
        return Integers(Dot(), x, False)
    return Integers(dot, x, lopsided)


@dataclass(frozen=True)
class Filters:
    """Makes the table of a layer's weights."""

    packing: Packing
    integers: Integers | None = None

    def unpacking(self, layer: Node) -> Unpacking:
        stored = layer.args[1].format or FP32
        if self.integers is None:
            return Unpacking(stored, "float32", self.packing)
        zero = 128 * (stored.dtype == "uint8") if self.integers.lopsided else stored.zero_points
        return Unpacking(Format.of(stored.dtype, 1, zero, stored.axis), self.integers.dot.element, self.packing)

    def __call__(self, layer: Node) -> Array:
        weights = layer.args[1]
        if self.integers is None or weights.format is None:
            return self.packing.apply(weights.value.astype(np.float32, copy=False))
        return self.unpacking(layer).apply(weights.format.encode(weights.value))


def _each_channel(layer: Node, values: Sequence[float] | Array, dtype: str) -> Array:
    return np.broadcast_to(np.asarray(values).astype(dtype), layer.shape[1]).copy()


def _padded_bias(count: int, layer: Node) -> Array:
    return np.pad(layer.args[2].value.astype(np.float32), (0, count))


def _gains(x: Format, layer: Node) -> Array:
    assert layer.args[1].format is not None
    return _each_channel(layer, np.multiply(layer.args[1].format.scales, x.scale), "float32")


def _weight_shifts(layer: Node) -> Array:
    assert layer.args[1].format is not None
    return _each_channel(layer, np.subtract(layer.args[1].format.as_uint8().zero_points, 128), "int32")


def _corrections(integers: Integers, layer: Node) -> Array:
    """What the input's offset has added to each channel's sum."""
    steps, (outputs, inputs, *kernel) = _steps(layer.args[1]), layer.args[1].shape
    assert steps is not None
    totals = steps.reshape(outputs, -1).sum(1, dtype=np.int64)
    if integers.lopsided:  # The window's sum also took in the places that fill the last word.
        totals -= _weight_shifts(layer) * (-inputs % integers.dot.run) * math.prod(kernel)
    return _each_channel(layer, totals * integers.offset, "int32")


class RealSums:
    """A tile of sums is [row, vector, lane]: each row has a scalar factor, and each vector a factor in each lane."""

    run = 1
    spare = 0
    """How many more rows or vectors a tile needs, on the side of the channels."""
    converts = False
    integers: Integers | None = None

    def __init__(self, values: Values, layer: Node) -> None:
        self.values, self.layer = values, layer
        self.element = self.word = self.total = layer.dtype

    def fill(self) -> Expr:
        """The word that pads the input."""
        return formulas.lowest(self.word) if self.layer.is_a(ops.MaxPool2d) else number(0, self.word)

    def padding(self, dtype: str) -> Expr:
        """For one channel."""
        return self.fill()

    def taken(self, index: Index, dtype: str) -> Expr:
        """One element of the input."""
        return self.values.read(self.layer.args[0], index)

    def packed(self, place: Callable[[Expr], Index], word: Expr, channels: int) -> Expr:
        """One word of the input. `place` gives the index for a channel."""
        return self.taken(place(word), self.word)

    def filters(self, groups: int, width: int) -> Buffer:
        flipped = self.layer.is_a(ops.Conv2dTranspose)
        return self.values.table(self.layer, Filters(Packing(groups, width, self.run, flipped), self.integers))

    def start(self, channel: Expr, width: int) -> Expr:
        if self.layer.is_a(ops.Pool):
            return self.fill()
        return self._entry("bias", functools.partial(_padded_bias, width), channel)

    def _entry(self, name: str, make: Callable[[Node], Array], channel: Expr) -> Expr:
        return tirx.BufferLoad(self.values.table(self.layer, make, name), [channel])

    def ones(self) -> list[Expr]:
        """The factors of the spare rows or vectors."""
        return []

    def take_in(self, sums: Buffer, scalars: Sequence[Expr], vectors: Vectors, of_weights: bool) -> None:
        """`of_weights` says that the vectors are the weights, and the scalars the input."""
        code = self.values.code
        with code.vector(code.lanes) as lane:
            factors = [code.let(each) for each in vectors(lane)]
            for row, at in np.ndindex(len(scalars), len(factors)):
                self._add(sums, [row, at, lane], factors[at], scalars[row])

    def _add(self, sums: Buffer, index: Index, a: Expr, b: Expr) -> None:
        total = tirx.BufferLoad(sums, index)
        if self.layer.is_a(ops.Pool):
            total = tirx.Max(total, a) if self.layer.is_a(ops.MaxPool2d) else total + a
        else:
            total = a * b + total
        self.values.code.store(sums, index, total)

    def take_in_lanewise(self, sums: Buffer, rows: Sequence[Vectors], weights: Vectors) -> None:
        """For a depthwise layer, where each lane has its own input too."""
        with self.values.code.vector(self.values.code.lanes) as lane:
            factors = weights(lane)
            for row, inputs in enumerate(rows):
                for at, pair in enumerate(zip(inputs(lane), factors)):
                    self._add(sums, [row, at, lane], *pair)

    def result(self, total: Expr, channel: Expr, spare: Expr) -> Expr:
        return total


class IntegerSums(RealSums):
    """int32 may wrap on the way: `integers_of` has checked that each result fits."""

    converts = True
    integers: Integers

    def __init__(self, values: Values, layer: Node, integers: Integers) -> None:
        super().__init__(values, layer)
        self.integers, self._dot = integers, integers.dot
        self.run, self.word, self.total, self.spare = self._dot.run, self._dot.word, "int32", int(integers.lopsided)
        self.element = self._dot.element

    def fill(self) -> Expr:
        return self._as_taken(number(self._dot.repeated(self.integers.shift), self.word))

    def _as_taken(self, signed: Expr) -> Expr:
        return signed ^ number(self._dot.repeated(-128), self.word) if self._dot.unsigned else signed

    def _input_steps(self, index: Index) -> Expr:
        x, given = self.layer.args[0], self.integers.x
        if self.values.group.layout(x).codes == given:
            return tirx.Cast("int32", self.values.stored(x, index)) - given.zero_point
        zero, real = given.as_uint8().zero_point, self.values.read(x, index) * number(1 / given.scale)
        return tirx.Cast("int32", tirx.Min(tirx.Max(tirx.round(real), number(-zero)), number(255 - zero)))

    def padding(self, dtype: str) -> Expr:
        return tirx.Cast(dtype, number(self.integers.offset, "int32"))

    def taken(self, index: Index, dtype: str) -> Expr:
        return tirx.Cast(dtype, self._input_steps(index) + self.integers.offset)

    def packed(self, place: Callable[[Expr], Index], word: Expr, channels: int) -> Expr:
        shift, bits, parts = self.integers.shift, self._dot.bits, []
        for at in range(self.run):
            channel, steps = word * self.run + at, number(0, "int32")
            if at < channels:
                is_missing_at_last = (blocks(channels, self.run) - 1) * self.run + at >= channels
                steps = self._input_steps(place(least(channel, channels - 1) if is_missing_at_last else channel))
                steps = steps * least(channels - least(channel, channels), 1) if is_missing_at_last else steps
            code = steps + shift
            parts.append((code if at == self.run - 1 else code & (1 << bits) - 1) << bits * at)
        packed = functools.reduce(lambda low, high: low | high, parts)
        return self._as_taken(packed) if self.word == "int32" else tirx.Cast(self.word, packed)

    def start(self, channel: Expr, width: int) -> Expr:
        return number(0, "int32")

    def ones(self) -> list[Expr]:
        return [number(self._dot.repeated(1), self.word)] * self.spare

    def _whole(self, vectors: Vectors, count: int) -> list[Expr]:
        """An intrinsic takes whole vectors."""
        code = self.values.code
        words = code.scratch([count, code.lanes], self.word)
        with code.vector(code.lanes) as lane:
            for at, word in enumerate(vectors(lane)):
                code.store(words, [at, lane], word)
        return [tirx.BufferLoad(words, [at, tirx.Ramp(0, 1, code.lanes)]) for at in range(count)]

    def _add(self, sums: Buffer, index: Index, a: Expr, b: Expr) -> None:
        code = self.values.code
        whole = [*index, tirx.Ramp(0, 1, code.lanes)]
        code.store(sums, whole, self._dot.added(tirx.BufferLoad(sums, whole), a, b, code.lanes))

    def take_in(self, sums: Buffer, scalars: Sequence[Expr], vectors: Vectors, of_weights: bool) -> None:
        words = self._whole(vectors, int(sums.shape[1]))
        for row, at in np.ndindex(len(scalars), len(words)):
            operands = words[at], tirx.Broadcast(scalars[row], self.values.code.lanes)
            self._add(sums, [row, at], *operands[:: -1 if of_weights else 1])

    def take_in_lanewise(self, sums: Buffer, rows: Sequence[Vectors], weights: Vectors) -> None:
        factors = self._whole(weights, int(sums.shape[1]))
        for row, inputs in enumerate(rows):
            for at, pair in enumerate(zip(self._whole(inputs, len(factors)), factors)):
                self._add(sums, [row, at], *pair)

    def result(self, total: Expr, channel: Expr, spare: Expr) -> Expr:
        if self.integers.offset:
            total = total - self._entry("corrections", functools.partial(_corrections, self.integers), channel)
        if self.spare:
            total = total - self._entry("shifts", _weight_shifts, channel) * spare
        gain = self._entry("gains", functools.partial(_gains, self.integers.x), channel)
        return tirx.Cast("float32", total) * gain + self._entry("bias", functools.partial(_padded_bias, 0), channel)


def sums_for(values: Values, layer: Node, integers: Integers | None) -> RealSums:
    return IntegerSums(values, layer, integers) if integers else RealSums(values, layer)
