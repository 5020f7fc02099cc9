"""Products, convolutions, pooling and resizing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import relax

from tvm_vx.formats import Array, Shape
from tvm_vx.ir.ops.base import Expr, Operator, broadcast_shape, common_dtype, require


class Windowed(Operator):
    """Slides a window over an image. A subclass makes attributes of those of these that it can vary."""

    strides: Sequence[int] = (1, 1)
    padding: Sequence[int] = (0, 0, 0, 0)
    """Top, left, bottom, right."""
    dilation: Sequence[int] = (1, 1)
    groups: int = 1
    folds = False

    def _positions(self, x: Shape, kernel: Sequence[int]) -> Shape:
        require(min(*self.strides, *self.dilation, *kernel) > 0, "strides, dilations and kernels must be positive")
        spans = [self.dilation[axis] * (kernel[axis] - 1) + 1 for axis in (0, 1)]
        padded = [x[2 + axis] + self.padding[axis] + self.padding[2 + axis] for axis in (0, 1)]
        require(min(np.subtract(padded, spans)) >= 0, f"a window of {spans} does not fit an input of {padded}")
        return tuple((padded[axis] - spans[axis]) // self.strides[axis] + 1 for axis in (0, 1))

    def taps(self, image: Array, kernel: Sequence[int], sizes: Shape) -> Iterator[tuple[int, int, Array]]:
        """For each tap of the kernel, its row, its column and a view of the pixels that it meets."""
        for row, column in np.ndindex(*kernel):
            met = image[:, :, row * self.dilation[0] :: self.strides[0], column * self.dilation[1] :: self.strides[1]]
            yield row, column, met[:, :, : sizes[0], : sizes[1]]

    def padded_taps(self, x: Array, kernel: Sequence[int], fill: float = 0) -> Iterator[tuple[int, int, Array]]:
        padded = np.pad(x, [(0, 0), (0, 0), self.padding[::2], self.padding[1::2]], constant_values=fill)
        return self.taps(padded, kernel, self._positions(x.shape, kernel))


class Weighted(Windowed):
    """Takes an input, constant weights with the output channels first, and a constant bias.

    Its Relax form is the product alone, of the input and the weights in Relax's layout.
    """

    def _check(self, shapes: Sequence[Shape]) -> None:
        (x, weights, bias), groups = shapes, self.groups
        require(len(x) == len(weights), f"the input is {list(x)} but the weights are {list(weights)}")
        taken = weights[1] * groups
        require(x[1] == taken, f"the input has {x[1]} channels but the weights take {taken}")
        require(weights[0] % groups == 0, f"{weights[0]} outputs do not divide into {groups} groups")
        require(bias == weights[:1], f"there are {weights[0]} outputs but the bias is {list(bias)}")

    def products(self, shapes: Sequence[Shape], result: Shape) -> int:
        return math.prod(result) // result[1] * math.prod(shapes[1])


class Dense(Weighted, op="dense", relax="matmul"):
    folds = True

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        self._check(shapes)
        return shapes[0][0], shapes[1][0]

    def evaluate(self, values: Sequence[Array]) -> Array:
        x, weights, bias = values
        return np.asarray(x @ weights.T + bias)


@dataclass(frozen=True)
class Convolution(Weighted):
    strides: Sequence[int] = (1, 1)
    padding: Sequence[int] = (0, 0, 0, 0)
    dilation: Sequence[int] = (1, 1)
    groups: int = 1

    def _mixed(self, pixels: Array, tap: Array) -> Array:
        """Each output channel's sum over the input channels of its group."""
        batch, _, height, width = pixels.shape
        sums = tap.reshape(self.groups, -1, tap.shape[1]) @ pixels.reshape(batch, self.groups, -1, height * width)
        return np.asarray(sums.reshape(batch, -1, height, width))


class Conv2d(Convolution, op="conv2d", relax="nn.conv2d"):
    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        self._check(shapes)
        return shapes[0][0], shapes[1][0], *self._positions(shapes[0], shapes[1][2:])

    def evaluate(self, values: Sequence[Array]) -> Array:
        x, weights, bias = values
        taps = self.padded_taps(x, weights.shape[2:])
        return sum((self._mixed(met, weights[:, :, row, column]) for row, column, met in taps), bias[:, None, None])


class Conv2dTranspose(Convolution, op="conv2d_transpose", relax="nn.conv2d_transpose"):
    """Padding crops the result. A negative amount at the end adds outputs that hold only the bias."""

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        self._check(shapes)
        require(min(*self.strides, *self.dilation) > 0, "strides and dilations must be positive")
        (x, weights, _), cropped = shapes, np.add(self.padding[:2], self.padding[2:])
        full = np.subtract(x[2:], 1) * self.strides + np.subtract(weights[2:], 1) * self.dilation + 1
        return x[0], weights[0], *(full - cropped).tolist()

    def products(self, shapes: Sequence[Shape], result: Shape) -> int:
        return super().products(shapes, shapes[0])

    def evaluate(self, values: Sequence[Array]) -> Array:
        (x, weights, bias), (top, left, bottom, right) = values, self.padding
        batch, channels, height, width = self.result_shape([each.shape for each in values])
        full = np.zeros((batch, channels, top + height + max(bottom, 0), left + width + max(right, 0)), x.dtype)
        for row, column, met in self.taps(full, weights.shape[2:], x.shape[2:]):
            met += self._mixed(x, weights[:, :, row, column])
        return np.asarray(full[:, :, top : top + height, left : left + width] + bias[:, None, None])

    def to_relax(self, args: Sequence[Expr]) -> Expr:
        kept, extra = [max(amount, 0) for amount in self.padding], [max(-amount, 0) for amount in self.padding[2:]]
        return relax.op.nn.conv2d_transpose(*args, self.strides, kept, extra, self.dilation, self.groups)


class Matmul(Operator, op="matmul", relax="matmul"):
    """Of two tensors of [batch, rows, columns]."""

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        a, b = shapes
        require(a[-1] == b[-2], f"cannot multiply {list(a)} by {list(b)}")
        return *broadcast_shape(a[:-2], b[:-2]), a[-2], b[-1]

    def result_dtype(self, dtypes: Sequence[str]) -> str:
        return common_dtype(*dtypes)

    def products(self, shapes: Sequence[Shape], result: Shape) -> int:
        return math.prod(result) * shapes[0][-1]

    def evaluate(self, values: Sequence[Array]) -> Array:
        return np.asarray(values[0] @ values[1])


@dataclass(frozen=True)
class Pool(Windowed):
    kernel: Sequence[int]
    strides: Sequence[int] = (1, 1)
    padding: Sequence[int] = (0, 0, 0, 0)

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return *shapes[0][:2], *self._positions(shapes[0], self.kernel)


class MaxPool2d(Pool, op="max_pool2d", relax="nn.max_pool2d"):
    @property
    def copies_values(self) -> bool:
        return True

    def evaluate(self, values: Sequence[Array]) -> Array:
        lowest = -math.inf if values[0].dtype.kind == "f" else np.iinfo(values[0].dtype).min
        return np.asarray(np.max([met for _, _, met in self.padded_taps(values[0], self.kernel, lowest)], 0))

    def to_relax(self, args: Sequence[Expr]) -> Expr:
        return relax.op.nn.max_pool2d(args[0], self.kernel, self.strides, self.padding)


@dataclass(frozen=True)
class AvgPool2d(Pool, op="avg_pool2d", relax="nn.avg_pool2d"):
    count_pad: bool = False

    def window_sizes(self, x: Shape) -> Array:
        """What each pixel of the result divides its sum by."""
        counts = []
        for axis, (has, made) in enumerate(zip(x[2:], self._positions(x, self.kernel))):
            starts = np.arange(made) * self.strides[axis] - self.padding[axis]
            ends = starts + self.kernel[axis]
            counts.append(ends - starts if self.count_pad else np.minimum(ends, has) - np.maximum(starts, 0))
        return np.maximum(np.outer(*counts), 1).astype(np.float32)

    def evaluate(self, values: Sequence[Array]) -> Array:
        (x,) = values
        return np.asarray(sum(met for _, _, met in self.padded_taps(x, self.kernel)) / self.window_sizes(x.shape))

    def to_relax(self, args: Sequence[Expr]) -> Expr:
        window = self.kernel, self.strides, self.padding
        return relax.op.nn.avg_pool2d(args[0], *window, count_include_pad=self.count_pad)


@dataclass(frozen=True)
class Resize2d(Operator, op="resize2d", relax="image.resize2d"):
    """Bilinear."""

    size: Sequence[int]
    coordinates: str
    """half_pixel, align_corners or asymmetric."""
    folds = False

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return *shapes[0][:2], *self.size

    def sampling(self, before: int, after: int) -> tuple[float, float]:
        """The step and the shift from an output's position to where it lies in the input."""
        step = (before - 1) / max(after - 1, 1) if self.coordinates == "align_corners" else before / after
        return step, (step - 1) / 2 if self.coordinates == "half_pixel" else 0

    def mixings(self, x: Shape) -> tuple[Array, Array]:
        """For rows and for columns, how much of each of the input's goes into each of the result's."""

        def mixing(before: int, after: int) -> Array:
            step, shift = self.sampling(before, after)
            positions = np.clip(np.arange(after) * step + shift, 0, before - 1)
            return np.maximum(1 - np.abs(positions[:, None] - np.arange(before)), 0)

        return mixing(x[2], self.size[0]), mixing(x[3], self.size[1])

    def evaluate(self, values: Sequence[Array]) -> Array:
        rows, columns = (each.astype(values[0].dtype) for each in self.mixings(values[0].shape))
        return np.asarray(rows @ values[0] @ columns.T)

    def to_relax(self, args: Sequence[Expr]) -> Expr:
        return relax.op.image.resize2d(args[0], self.size, coordinate_transformation_mode=self.coordinates)
