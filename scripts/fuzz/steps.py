"""The steps that random graphs are made of."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from scripts.common.onnx_graphs import Net
from tvm_vx.formats import Array, Shape

_LARGEST_SEQUENCE = 1500
Value = tuple[str, Shape]
Made = tuple[str, Sequence[int]] | None


class Maker:
    """Each method adds one step on `x`, or returns None if `x` does not suit it."""

    def __init__(self, net: Net, values: list[Value], random: np.random.Generator, unit: float) -> None:
        """`unit` is the size of biases and other added constants."""
        self.net, self.values, self.random, self.unit = net, values, random, unit
        net.random = random

    def _int(self, low: int, high: int) -> int:
        return int(self.random.integers(low, high + 1))

    def _pick(self, options: Sequence[Any]) -> Any:
        return options[self._int(0, len(options) - 1)]

    def _window(self, shape: Shape) -> tuple[dict[str, Any], list[int]] | None:
        rank = len(shape) - 2
        kernel, strides = ([self._int(1, top) for _ in range(rank)] for top in (3, 2))
        pads = [self._int(0, size - 1) for size in kernel * 2]
        sizes = [(shape[2 + a] + pads[a] + pads[rank + a] - kernel[a]) // strides[a] + 1 for a in range(rank)]
        return (
            ({"kernel_shape": kernel, "strides": strides, "pads": pads}, sizes)
            if rank in (1, 2) and min(sizes) > 0
            else None
        )

    def _filters(self, channels: int) -> tuple[int, int]:
        groups = self._pick([1, 1, channels, *(n for n in (2, 3) if channels % n == 0)])
        return groups, groups * self._int(1, 2 if groups > 1 else 7)

    def _bias(self, outputs: int) -> Array:
        return self.net.weights(outputs, scale=0.3 * self.unit)

    def _gain(self) -> np.float32:
        return np.float32(self._pick([1] * 10 + [1e-3, 1e3]))

    def activation(self, x: str, shape: Shape) -> Made:
        names = "Relu Relu Sigmoid Tanh HardSwish HardSigmoid LeakyRelu Abs Neg Elu Softplus Softsign Erf Sin Gelu"
        return self.net.node(self._pick(names.split()), x), shape

    def clip(self, x: str, shape: Shape) -> Made:
        return self.net.Clip(x, *self._pick([(0.0, 6.0), (-1.0, 1.0), (-0.3, 2.0)])), shape

    def with_constant(self, x: str, shape: Shape) -> Made:
        size = [self._pick([1, extent]) for extent in shape]
        values = (self.random.uniform(0.5, 1.5, size) * self.random.choice([-1, 1], size)).astype(np.float32)
        kind = self._pick(["Add", "Mul", "Sub", "Div", "PRelu"])
        return self.net.node(kind, x, values * np.float32(self.unit if kind in ("Add", "Sub") else 1)), shape

    def with_scalar(self, x: str, shape: Shape) -> Made:
        kind = self._pick(["Add", "Add", "Sub", "Mul", "Max", "Min"])
        value = float(self.random.uniform(-1.5, 1.5) * (self._gain() if kind == "Mul" else self.unit))
        return self.net.node(kind, *[x, value][:: self._pick([1, -1])]), shape

    def with_itself(self, x: str, shape: Shape) -> Made:
        kind = self._pick(["Add", "Add", "Mul", "Mul", "Max", "Sum", "Pow"])
        return self.net.node(kind, x, *{"Pow": [2.0], "Sum": [x, x]}.get(kind, [x])), shape

    def chain(self, x: str, shape: Shape) -> Made:
        """Like operators in a row, which the driver may merge, on operands that come back."""
        kind = self._pick(["Add", "Add", "Add", "Sub", "Mul", "Max", "Min"])
        pool = [x, self._pick([name for name, other in self.values if other == shape])]
        for _ in range(self._int(2, 3)):
            other = self._pick([name for name in pool if name != x or kind != "Sub"] or [self.unit])
            pool.append(x := self.net.node(kind, *[x, other][:: self._pick([1, -1])]))
        return x, shape

    def combine(self, x: str, shape: Shape) -> Made:
        fitting = [
            name
            for name, other in self.values
            if len(other) == len(shape) and all(b in (1, a) for a, b in zip(shape, other))
        ]
        others = [name for name in fitting if name != x]
        operands = [x, self._pick(others or fitting)][:: self._pick([1, -1])]
        return self.net.node(self._pick(["Add", "Add", "Mul", "Max", "Min", *["Sub"] * bool(others)]), *operands), shape

    def convolution(self, x: str, shape: Shape) -> Made:
        if len(shape) < 3 or not (window := self._window(shape)):
            return None
        (attrs, sizes), (groups, outputs) = window, self._filters(shape[1])
        weights = self.net.weights(outputs, shape[1] // groups, *attrs["kernel_shape"]) * self._gain()
        return self.net.Conv(x, weights, self._bias(outputs), group=groups, **attrs), (
            shape[0],
            outputs,
            *sizes,
        )

    def branches(self, x: str, shape: Shape) -> Made:
        """Two convolutions side by side, joined and then activated, as in a detector's head."""
        if len(shape) not in (3, 4):
            return None
        counts = [self._int(1, 3) for _ in range(2)]
        parts = [self.net.Conv(x, self.net.weights(count, shape[1], *[1] * (len(shape) - 2))) for count in counts]
        return self.activation(self.net.Concat(*parts, axis=1), self._along(shape, 1, sum(counts)))

    def long_filter(self, x: str, shape: Shape) -> Made:
        """Around the largest kernels that the NN engines take."""
        if len(shape) not in (3, 4):
            return None
        axis, taps, outputs = self._int(0, len(shape) - 3), self._int(5, 20), self._int(1, 3)
        kernel = [taps if each == axis else 1 for each in range(len(shape) - 2)]
        pads = [size // 2 for size in kernel] + [(size - 1) // 2 for size in kernel]
        made = self.net.Conv(x, self.net.weights(outputs, shape[1], *kernel), self._bias(outputs), pads=pads)
        return made, (shape[0], outputs, *shape[2:])

    def dilated(self, x: str, shape: Shape) -> Made:
        if len(shape) != 4:
            return None
        groups, outputs = self._filters(shape[1])
        weights, step = self.net.weights(outputs, shape[1] // groups, 3, 2), self._int(2, 3)
        return self.net.Conv(x, weights, group=groups, dilations=[step, 2], pads=[step, 1, step, 1]), (
            shape[0],
            outputs,
            *shape[2:],
        )

    def transposed(self, x: str, shape: Shape) -> Made:
        if len(shape) < 3 or not (window := self._window(shape)):
            return None
        (attrs, _), (groups, outputs), rank = window, self._filters(shape[1]), len(shape) - 2
        spans = zip(shape[2:], attrs["strides"], attrs["kernel_shape"], attrs["pads"], attrs["pads"][rank:])
        sizes = [(size - 1) * stride + kernel - before - after for size, stride, kernel, before, after in spans]
        weights = self.net.weights(shape[1], outputs // groups, *attrs["kernel_shape"], scale=0.5)
        made = self.net.ConvTranspose(x, weights, self._bias(outputs), group=groups, **attrs)
        return made, (shape[0], outputs, *sizes)

    def pool(self, x: str, shape: Shape) -> Made:
        if len(shape) < 3 or not (window := self._window(shape)):
            return None
        kind, more = self._pick([("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})])
        return self.net.node(kind, x, **window[0], **more), (*shape[:2], *window[1])

    def dense(self, x: str, shape: Shape) -> Made:
        outputs = self._int(1, 13)
        return self.net.MatMul(x, self.net.weights(outputs, shape[-1]).T * self._gain()), (*shape[:-1], outputs)

    def recurrent(self, x: str, shape: Shape) -> Made:
        if len(shape) != 3 or shape[0] > 5 or math.prod(shape) > _LARGEST_SEQUENCE:
            return None
        (kind, gates), size = self._pick([("LSTM", 4), ("GRU", 3), ("RNN", 1)]), self._int(2, 7)
        direction, count = self._pick([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
        weights = [self.net.weights(count, gates * size, width, scale=width**-0.5) for width in (shape[2], size)]
        return self.net.node(kind, x, *weights, hidden_size=size, direction=direction), (
            shape[0],
            count,
            shape[1],
            size,
        )

    def reshape(self, x: str, shape: Shape) -> Made:
        left, sizes = math.prod(shape), []
        for _ in range(self._int(0, 3)):
            sizes.append(self._pick([n for n in range(1, min(left, 12) + 1) if left % n == 0]))
            left //= sizes[-1]
        return self.net.Reshape(x, [*sizes, left]), (*sizes, left)

    def transpose(self, x: str, shape: Shape) -> Made:
        axes = self.random.permutation(len(shape)).tolist()
        return self.net.Transpose(x, perm=axes), [shape[axis] for axis in axes]

    def _along(self, shape: Shape, axis: int, extent: int) -> Shape:
        return (*shape[:axis], extent, *shape[axis + 1 :])

    def slice(self, x: str, shape: Shape) -> Made:
        axis, step = self._int(0, len(shape) - 1), self._pick([1, 1, 1, 2])
        begin = self._int(0, shape[axis] - 1)
        end = self._int(begin + 1, shape[axis])
        return self.net.Slice(x, [begin], [end], [axis], [step]), self._along(shape, axis, len(range(begin, end, step)))

    def concat(self, x: str, shape: Shape) -> Made:
        axis = self._int(0, len(shape) - 1)
        fitting = [
            each
            for each in self.values
            if len(each[1]) == len(shape) and self._along(each[1], axis, 0) == self._along(shape, axis, 0)
        ]
        parts = [(x, shape), *(self._pick(fitting) for _ in range(self._int(1, 2)))]
        return self.net.Concat(*(name for name, _ in parts), axis=axis), self._along(
            shape, axis, sum(each[axis] for _, each in parts)
        )

    def pad(self, x: str, shape: Shape) -> Made:
        axis, mode = self._int(0, len(shape) - 1), self._pick(["constant", "constant", "edge"])
        amounts = [self._int(0, 2), self._int(0, 2)]
        return self.net.Pad(x, amounts, self._pick([0.0, 0.5 * self.unit]), [axis], mode=mode), self._along(
            shape, axis, shape[axis] + sum(amounts)
        )

    def gather(self, x: str, shape: Shape) -> Made:
        axis = self._int(0, len(shape) - 1)
        picks = self.random.integers(0, shape[axis], self._int(1, 5))
        return self.net.Gather(x, picks, axis=axis), self._along(shape, axis, len(picks))

    def reduce(self, x: str, shape: Shape) -> Made:
        axes = sorted({self._int(0, len(shape) - 1) for _ in range(2)})
        made = self.net.node(self._pick(["ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum"]), x, axes)
        return made, [1 if axis in axes else extent for axis, extent in enumerate(shape)]

    def softmax(self, x: str, shape: Shape) -> Made:
        if shape[-1] > 2 and self._int(0, 2) == 0:
            terms = (self.net.weights(shape[-1]) for _ in range(2))
            return self.net.LayerNormalization(x, *terms), shape
        return self.net.Softmax(x, axis=self._int(0, len(shape) - 1)), shape

    def resize(self, x: str, shape: Shape) -> Made:
        sizes = [*shape[:2], self._int(2, 9), self._int(2, 9)]
        mode, coordinates = self._pick(
            [("linear", "half_pixel"), ("linear", "align_corners"), ("nearest", "asymmetric")]
        )
        attrs = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
        return (self.net.Resize(x, None, None, sizes, **attrs), sizes) if len(shape) == 4 else None


_FAVOURED = ["convolution", "convolution", "combine", "activation", "slice", "dense"]
STEPS = [name for name in vars(Maker) if not name.startswith("_")] + _FAVOURED
