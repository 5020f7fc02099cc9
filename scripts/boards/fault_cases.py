"""The reproducers of the faults in `target/faults.toml`, which `survey_faults.py` runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from scripts.common.onnx_graphs import Net
from tvm_vx.codegen.npu.graph import NpuGraph, Operation, Tensor
from tvm_vx.formats import FP16, FP16_SMALLEST, FP32, Array, Format, Shape

_UINT8, _INT16 = Format.uint8(-2, 2), Format.int16(-2, 2)


def _tensor(number_format: Format, shape: Shape) -> Tensor:
    return Tensor(shape, number_format.dtype, None if number_format.is_float else number_format)


def _constant(number_format: Format, values: Array) -> Tensor:
    return replace(_tensor(number_format, values.shape), data=number_format.encode(values))


class RawGraph:
    """An NPU graph written call by call, with random inputs and the real values that its outputs should have."""

    def __init__(self) -> None:
        self.graph, self._random = NpuGraph(), np.random.default_rng(0)
        self.inputs: list[Array] = []
        self.expected: list[Array] = []

    def input(self, number_format: Format, *shape: int, peak: float = 1) -> tuple[Tensor, Array]:
        self.graph.inputs.append(tensor := _tensor(number_format, shape))
        self.inputs.append(number_format.encode(self._random.uniform(-peak, peak, shape)))
        return tensor, number_format.decode(self.inputs[-1])

    def call(self, name: str, *inputs: Tensor, result: Shape | None = None, **parameters: Any) -> Tensor:
        """Its result has the first input's format, and by default its shape."""
        output = inputs[0].like(result or inputs[0].shape)
        self.graph.operations.append(Operation(name, list(inputs), [output], parameters))
        return output

    def rows(self, x: Tensor, start: int, count: int) -> Tensor:
        shape, rank = (count, *x.shape[1:]), len(x.shape)
        return self.call("Slice", x, result=shape, rank=rank, start=[start] + [0] * (rank - 1), length=shape)

    def pointwise(self, x: Tensor, values: Array, channels: int) -> tuple[Tensor, Array]:
        """A 1x1 convolution of codes with random weights, and its result for these values of `x`."""
        assert x.format is not None
        weights = x.format.round(self._random.uniform(-1, 1, (channels, x.shape[1])) / np.sqrt(x.shape[1]))
        bias_format = Format.of("int32" if x.dtype == "uint8" else "int64", x.format.scale**2)
        constants = _constant(x.format, weights[..., None, None]), _constant(bias_format, np.zeros(channels))
        window: dict[str, Any] = {"padding": (0, 0, 0, 0), "strides": (1, 1), "dilation": (1, 1), "multiplier": 0}
        result = self.call("Conv2d", x, *constants, result=(x.shape[0], channels, *x.shape[2:]), **window)
        return result, np.einsum("oi,nihw->nohw", weights, values.reshape(x.shape))

    def output(self, tensor: Tensor, expected: Array) -> None:
        self.graph.outputs.append(tensor)
        self.expected.append(expected)


@dataclass(frozen=True)
class ModelCase:
    """An ONNX model, compared with onnxruntime. For a rule that a lowering asks for by name."""

    make: Callable[[Net], str | Sequence[str]]
    precision: str = "uint8"
    floor_db: float = 25
    """A result under this is wrong."""
    hidden_by: Sequence[str] = ()
    """Other faults whose rules also keep this one away, and so are left out of both runs."""
    scale: float = 1
    """Of the inputs."""


@dataclass(frozen=True)
class GraphCase:
    """Raw calls, compared with a formula. For a rule that is kept before the lowerings, with no way round it."""

    make: Callable[[RawGraph, bool], None]
    """Told whether to follow the rule."""
    floor_db: float = 25


@dataclass(frozen=True)
class SettingCase:
    """Raw calls, compared with a formula. For a setting that generated code forces on the driver."""

    make: Callable[[RawGraph], None]
    header_edit: tuple[str, str]
    """A piece of `vx_region.h`, and the text that leaves the driver's default in its place."""
    floor_db: float = 25
    repeats: int = 1
    environment: Mapping[str, str] = field(default_factory=dict)


Case = ModelCase | GraphCase | SettingCase


def _without_flag(flag: str) -> tuple[str, str]:
    return "size_t found =", f'if (option == "{flag}:") continue;\nsize_t found ='


def _layer_on_each_row(raw: RawGraph) -> None:
    x, values = raw.input(_UINT8, 3, 64)
    positive, image = raw.call("Relu", x), (1, 64, 1, 1)
    for row in range(3):
        part = raw.call("Reshape", raw.rows(positive, row, 1), result=image, shape=image)
        raw.output(*raw.pointwise(part, np.maximum(values[row], 0), 8))


def _layer_on_one_pixel(raw: RawGraph) -> None:
    raw.output(*raw.pointwise(*raw.input(_INT16, 1, 64, 1, 1), 40))


def _transpose_read_by_two_more(raw: RawGraph) -> None:
    x, values = raw.input(_UINT8, 8, 4)
    turned = raw.call("Transpose", x, result=(4, 8), axes=(1, 0))
    for _ in range(2):
        back = raw.call("Transpose", turned, result=(8, 4), axes=(1, 0))
        raw.output(raw.call("Linear", back, gain=1.0, offset=0.0), values)


def _maximum(raw: RawGraph) -> None:
    """Unlike `Add` or `Linear`, it takes up another kernel each time it is built."""
    (x, first), (y, second) = raw.input(FP16, 4, 8), raw.input(FP16, 4, 8)
    raw.output(raw.call("Maximum", x, y), np.maximum(first, second))


def _unit_pool_with_two_readers(raw: RawGraph, with_rule: bool) -> None:
    x, values = raw.input(_UINT8, 1, 2, 4, 5)
    window: dict[str, Any] = {"type": "AVG", "padding": (0, 0, 0, 0), "kernel": (1, 1), "strides": (1, 1)}
    pooled = x if with_rule else raw.call("Pool2d", x, **window)
    raw.output(*raw.pointwise(pooled, values, 3))
    raw.output(raw.call("Relu", pooled), np.maximum(values, 0))


def _sum_with_a_zero_gain(raw: RawGraph, with_rule: bool) -> None:
    x, values = raw.input(FP16, 4, 8)
    half = _constant(FP16, np.full(x.shape, 0.5)) if with_rule else raw.call("Linear", x, gain=0.0, offset=0.5)
    raw.output(raw.call("Add", half, x), values + 0.5)


def _tiny_values_scaled_up(raw: RawGraph, with_rule: bool) -> None:
    x, values = raw.input(FP32 if with_rule else FP16, 4, 8, peak=FP16_SMALLEST / 2)
    raw.output(raw.call("Linear", x, gain=1024.0, offset=0.0), values * 1024)


def _uint8(net: Net, x: str, scale: float, zero_point: int = 128) -> Any:
    return net.DequantizeLinear(net.QuantizeLinear(x, scale, np.uint8(zero_point)), scale, np.uint8(zero_point))


def _int16(net: Net, x: str, scale: float = 2.0**-12) -> Any:
    return net.DequantizeLinear(net.QuantizeLinear(x, scale, np.int16(0)), scale, np.int16(0))


def _select_between_scales(net: Net) -> Any:
    choices = _uint8(net, net.input(4, 8), 1 / 32), _uint8(net, net.input(4, 8), 1 / 16, 100)
    return _uint8(net, net.Where(net.Greater(net.input(4, 8), 0.0), *choices), 1 / 20, 90)


def _output_between_two_conversions(net: Net) -> list[str]:
    """A cosine is computed in fp32, so each one stands between two conversions."""
    y = net.Cos(net.input(4, 8))
    return [net.Reshape(y, [2, 16]), net.Cos(y)]


def _output_read_by_a_convolution(net: Net) -> list[str]:
    """Large enough that the slice is no gather."""
    cut = net.Slice(net.Tanh(net.input(2, 1, 40, 40)), [0], [39], [2])
    return [cut, net.Conv(cut, net.weights(3, 1, 2, 2))]


def _concat_plus_a_shared_summand(net: Net) -> Any:
    x = net.input(1, 4, 6, 6)
    first, second, shared, other = (net.Conv(x, net.weights(count, 4, 1, 1)) for count in (5, 3, 8, 8))
    joined = net.Concat(net.Tanh(first), net.Sigmoid(second), axis=1)
    return net.Mul(net.Add(joined, shared), net.Add(other, shared))


def _three_times_a_square(net: Net) -> Any:
    x = net.input(1, 1, 6, 8)
    square = net.Mul(x, x)
    return net.Add(net.Add(square, square), square)


def _average_of_padded_rows(net: Net) -> Any:
    return net.AveragePool(net.input(1, 3, 7, 5), kernel_shape=[2, 1], pads=[1, 0, 1, 0], count_include_pad=1)


def _large_plus_small(net: Net) -> Any:
    x = net.input(2, 4, 2, 3)
    return net.Add(net.Mul(x, np.float32(2**15)), net.Neg(x))


def _offset_for_each_row(net: Net) -> Any:
    """There are as many rows as channels."""
    return net.Add(net.Conv(net.input(1, 4, 4, 4), net.weights(4, 4, 1, 1)), net.weights(4, 1, scale=1))


def _scalar_added_to_a_slice(raw: RawGraph, with_rule: bool) -> None:
    """In a model, the pass Simplify makes a `Linear` of a single constant."""
    y, values = raw.pointwise(*raw.input(_UINT8, 1, 4, 3, 4), 4)
    part = raw.rows(raw.call("Reshape", y, result=(4, 12), shape=(4, 12)), 1, 2)
    part = raw.call("Linear", part, gain=1.0, offset=0.0) if with_rule else part
    raw.output(raw.call("Add", part, _constant(_UINT8, np.full((1, 1), 0.5))), values.reshape(4, 12)[1:3] + 0.5)


def _codes(net: Net, values: Array) -> Any:
    return net.DequantizeLinear(np.rint(values * 64 + 128).astype(np.uint8), 1 / 64, np.uint8(128))


def _relu_of_one_mostly_negative_value(net: Net) -> list[str]:
    mostly_negative = net.Add(net.input(1, 1), -1.2)
    return [net.Relu(mostly_negative), mostly_negative]


def _sigmoid_of_two_branches(net: Net) -> Any:
    x = net.input(1, 2, 7, 4)
    return net.Sigmoid(
        net.Concat(net.Conv(x, net.weights(2, 2, 1, 1)), net.Conv(x, net.weights(2, 2, 3, 3), pads=[1] * 4), axis=1)
    )


def _rounded(net: Net, x: str, step: float, zero_point: int = 0) -> str:
    encoding = np.float32(step), np.uint8(zero_point)
    return str(net.DequantizeLinear(net.QuantizeLinear(x, *encoding), *encoding))


def _sum_of_dead_branches(net: Net) -> str:
    x, y = (_rounded(net, net.input(1, 80, 8, 8), 0.04, 128) for _ in range(2))
    dead = _rounded(net, net.Mul(x, y), 3e-35), _rounded(net, net.Mul(y, y), 1e-35)
    return _rounded(net, net.Sub(x, _rounded(net, net.Add(*dead), 0.02)), 0.04, 128)


def _gated_flat_image(net: Net) -> str:
    image = net.Conv(net.input(1, 64, 2, 3), net.weights(96, 64, 1, 1))
    return str(net.Mul(net.Reshape(image, [96, 6]), net.input(96, 6)))


def _joined_directions(net: Net) -> Any:
    parts = (net.Reshape(net.Transpose(net.input(2, 33, 4), perm=[1, 0, 2]), [1, 33, 8]) for _ in range(2))
    return net.Tanh(net.Concat(*parts, axis=2))


def _stacked_caches(net: Net) -> Any:
    """Two layers each add a row to their cache and read it, and the caches leave as one tensor."""
    x, caches = net.input(3, 1, 64), []
    for _ in range(2):
        caches.append(net.Concat(net.input(3, 31, 64), x, axis=1))
        read = net.ReduceMax(net.Mul(caches[-1], net.Sin(x)), [1])
        x = net.Add(net.Mul(net.Tanh(read), net.Exp(net.Neg(read))), x)
    return [net.Concat(*(net.Unsqueeze(cache, [0]) for cache in caches), axis=0), x]


def _uint8_to_int16(net: Net, sizes: Shape, kernel: Shape, **window: Any) -> Any:
    x = _uint8(net, net.input(1, 1, *sizes), 1 / 32)
    return _int16(net, net.Conv(x, _codes(net, net.weights(2, 1, *kernel, scale=0.5)), **window))


def _long_convolution_to_fp32(net: Net) -> Any:
    x = _uint8(net, net.input(1, 2, 17_000), 1 / 32)
    return net.Conv(x, _codes(net, net.weights(2, 2, 3, scale=0.5)), pads=[1, 1])


def _hard_swish_over_its_operand(net: Net) -> Any:
    x = net.input(8, 32)
    return net.Where(net.Greater(net.HardSwish(x), x), x, net.Neg(x))


def _deep_depthwise(net: Net) -> Any:
    x = _uint8(net, net.input(1, 4100, 1, 2), 1 / 32)
    return _int16(net, net.Conv(x, _codes(net, net.weights(8200, 1, 1, 3, scale=0.5)), group=4100, pads=[0, 1, 0, 2]))


def _widened_and_rectified(net: Net) -> Any:
    x = _uint8(net, net.input(1, 16, 8, 8), 1 / 32)
    return _int16(net, net.Relu(_int16(net, net.Conv(x, _codes(net, net.weights(16, 16, 1, 1))))))


def _narrowed_and_summed(net: Net) -> Any:
    y = net.Conv(_int16(net, net.input(1, 16, 8, 8)), _int16(net, net.Identity(net.weights(16, 16, 1, 1)), 2.0**-14))
    return _uint8(net, net.Add(_uint8(net, y, 1 / 24), _uint8(net, net.input(1, 16, 8, 8), 1 / 24)), 1 / 16)


def _finer_sum(net: Net) -> Any:
    weights = (_int16(net, net.Identity(net.weights(16, 16, 1, 1)), 2.0**-14) for _ in range(2))
    terms = [_int16(net, net.Conv(_int16(net, net.input(1, 16, 8, 8)), each), 2.0**-11) for each in weights]
    return _int16(net, net.Add(*terms))


def _less_a_convolution(net: Net) -> Any:
    return net.Sub(net.input(1, 16, 8, 8), net.Conv(net.input(1, 16, 8, 8), net.weights(16, 16, 1, 1)))


def _rectified_sum(net: Net) -> Any:
    first, second, third = (net.input(1, 16, 8, 8) for _ in range(3))
    return net.Relu(net.Add(net.Max(first, second), third))


CASES: dict[str, list[Case]] = {
    "software-pipelining": [SettingCase(_layer_on_each_row, _without_flag("-swPipeline"))],
    "fc-on-tp": [
        # Fresh heap memory is often zero, which hides the fault. This has glibc fill it.
        SettingCase(_layer_on_one_pixel, _without_flag("-conv2fc"), environment={"MALLOC_PERTURB_": "85"})
    ],
    "merged-transposes": [SettingCase(_transpose_read_by_two_more, _without_flag("-mergeTranspose"))],
    "kernel-count": [SettingCase(_maximum, ('setenv("VIV_VX_DYNAMIC_KERNEL_COUNT"', "//"), repeats=1100)],
    "mixed-types": [
        ModelCase(
            lambda net: _uint8(net, net.Add(_uint8(net, net.input(4, 8), 1 / 32), net.input(4, 8)), 0.04), "fp32"
        ),
        ModelCase(
            lambda net: _uint8(net, net.Mul(_int16(net, net.input(4, 8)), _int16(net, net.input(4, 8))), 1 / 16), "fp32"
        ),
    ],
    "chained-conversions": [ModelCase(_output_between_two_conversions, hidden_by=["unwritten-output"])],
    "select-of-codes": [ModelCase(_select_between_scales, "fp32", floor_db=38)],
    "int16-average-pool": [
        ModelCase(
            lambda net: net.AveragePool(net.input(1, 2, 10, 10), kernel_shape=[3, 3], count_include_pad=1),
            "int16",
            floor_db=62,
        )
    ],
    "grouped-batch": [ModelCase(lambda net: net.Conv(net.input(2, 4, 5, 5), net.weights(6, 2, 3, 3), group=2), "fp32")],
    "strided-slice": [ModelCase(lambda net: net.Slice(net.input(6, 10), [1], [10], [1], [3]))],
    "fusion-across-slice": [
        ModelCase(lambda net: net.Relu(net.Slice(net.Add(net.input(7, 2, 7), net.input(7, 2, 7)), [6], [7])), "fp16")
    ],
    "unwritten-output": [
        ModelCase(lambda net: [y := net.Conv(net.input(1, 2, 4, 5), net.weights(3, 2, 4, 5)), net.HardSwish(y)]),
        ModelCase(_output_read_by_a_convolution),
    ],
    "one-axis-maximum": [ModelCase(lambda net: net.Max(net.input(40), net.input(40)))],
    "reductions": [ModelCase(lambda net: net.ReduceMax(net.input(1, 2, 4, 5), [3]))],
    "abs-table": [ModelCase(lambda net: net.Abs(net.Mul(net.input(1, 64), 0.05)), "fp16", floor_db=50)],
    "unit-average-pool": [GraphCase(_unit_pool_with_two_readers)],
    "zero-gain": [GraphCase(_sum_with_a_zero_gain)],
    "flat-pool": [
        ModelCase(lambda net: net.MaxPool(net.input(1, 4, 10, 1), kernel_shape=[3, 1], pads=[1, 0, 0, 0]), floor_db=35)
    ],
    "narrow-concat-part": [
        ModelCase(lambda net: net.Sin(net.Concat(net.Abs(net.input(600, 4)), net.Neg(net.input(600, 1)), axis=1)))
    ],
    "square-table": [ModelCase(lambda net: net.Pow(_int16(net, net.input(8, 8), 2.0**-13), 2.0), "int16", floor_db=74)],
    "fp16-subnormals": [GraphCase(_tiny_values_scaled_up)],
    "fp32-tables": [
        ModelCase(lambda net: net.Sqrt(net.Exp(net.input(4, 8))), "fp32", floor_db=100),
        ModelCase(lambda net: net.Div(net.input(4, 8), net.input(4, 8)), "fp32", floor_db=100),
        ModelCase(lambda net: net.Softmax(net.input(4, 8)), "fp32", floor_db=100),
    ],
    "small-tanh": [ModelCase(lambda net: net.Tanh(net.Mul(net.input(4, 8), 1e-7)), "fp32")],
    "softplus-range": [ModelCase(lambda net: net.Softplus(net.Mul(net.input(4, 8), 100.0)), "fp32")],
    "large-round": [ModelCase(lambda net: net.Round(net.Mul(net.input(4, 8), 1e12)), "fp32")],
    "infinite-operand": [
        ModelCase(lambda net: net.Relu(net.Add(net.input(6, 8), np.triu(np.full((6, 8), -np.inf, np.float32)))), "fp32")
    ],
    "serial-sum": [
        ModelCase(lambda net: net.ReduceSum(net.Max(net.input(2, 48_000), 1013.0), [1]), "fp32", floor_db=100)
    ],
    "inexact-powers": [
        ModelCase(lambda net: net.Floor(net.Pow(net.Ceil(net.Abs(net.input(8, 32))), 7.0)), "fp32", floor_db=150)
    ],
    "inexact-hard-swish": [ModelCase(_hard_swish_over_its_operand, "fp32", hidden_by=["fp32-tables"], scale=30)],
    "truncating-activations": [
        ModelCase(
            lambda net: _uint8(net, net.Sigmoid(net.input(8, 32)), 1 / 16, 0),
            "fp32",
            floor_db=30,
            hidden_by=["mixed-types"],
        )
    ],
    "fp16-sum": [ModelCase(lambda net: net.ReduceSum(net.input(1, 300, 8), [1]), "fp16", floor_db=55)],
    "long-gather": [ModelCase(lambda net: net.Gather(net.input(1, 96, 26, 28), [27, 0, 5], axis=3))],
    "long-16-bit-rows": [
        ModelCase(lambda net: net.Mul(net.input(2, 40_000), net.input(2, 1)), "int16", hidden_by=["long-32-bit-rows"]),
    ],
    "long-32-bit-rows": [ModelCase(lambda net: net.Mul(net.input(2, 20_000), net.input(2, 1)), "fp32")],
    "long-window-rows": [ModelCase(lambda net: net.Conv(net.input(1, 1, 33_000), net.weights(1, 1, 3)), "int16")],
    "long-fused-conversion": [ModelCase(_long_convolution_to_fp32, "fp32")],
    "long-float-product": [
        ModelCase(lambda net: net.MatMul(net.input(1, 70_000), net.weights(70_000, 2, scale=0.01)), "fp16")
    ],
    "long-mixed-convolution": [ModelCase(lambda net: _uint8_to_int16(net, (8200,), (3,)))],
    "deep-mixed-depthwise": [ModelCase(_deep_depthwise)],
    "deep-float-depthwise": [
        ModelCase(lambda net: net.Conv(net.input(1, 33_000, 1, 3), net.weights(33_000, 1, 1, 3), group=33_000), "fp32")
    ],
    "strided-mixed-convolution": [ModelCase(lambda net: _uint8_to_int16(net, (6, 6), (1, 1), strides=[1, 2]))],
    "two-tap-row": [ModelCase(lambda net: _uint8_to_int16(net, (6, 6), (1, 2)))],
    "one-axis-dilation": [ModelCase(lambda net: _uint8_to_int16(net, (256,), (7,), dilations=[12], pads=[36, 36]))],
    "reshaped-concat-part": [ModelCase(_stacked_caches, "fp16")],
    "joined-transposes": [ModelCase(_joined_directions, "fp16")],
    "extreme-rescale": [ModelCase(_sum_of_dead_branches)],
    "reshaped-fused-product": [ModelCase(_gated_flat_image), ModelCase(_gated_flat_image, "int16")],
    "widening-relu": [ModelCase(_widened_and_rectified, "fp32")],
    "narrowing-fused-sum": [ModelCase(_narrowed_and_summed, "fp32")],
    "finer-int16-sum": [ModelCase(_finer_sum, "fp32")],
    "swapped-fused-difference": [ModelCase(_less_a_convolution)],
    "reshaped-fused-relu": [ModelCase(_rectified_sum, "fp16")],
    "rows-padded-average": [ModelCase(_average_of_padded_rows, "fp16")],
    "unlike-int16-sum": [ModelCase(_large_plus_small, "int16")],
    "repeated-operand": [ModelCase(_three_times_a_square), ModelCase(_three_times_a_square, "int16")],
    "concat-meets-summand": [ModelCase(_concat_plus_a_shared_summand)],
    "folded-constant": [ModelCase(_offset_for_each_row), GraphCase(_scalar_added_to_a_slice)],
    "column-convolution": [ModelCase(lambda net: net.Conv(net.input(1, 3, 23, 1), net.weights(2, 3, 20, 1)))],
    "top-padding": [
        ModelCase(
            lambda net: net.Conv(net.input(1, 4, 7, 9), net.weights(4, 1, 3, 3), group=4, pads=[2, 0, 0, 0]), "fp16"
        )
    ],
    "single-int16-relu": [ModelCase(_relu_of_one_mostly_negative_value, "int16", scale=10)],
    "function-after-concat": [ModelCase(_sigmoid_of_two_branches)],
    "fine-int16-tables": [ModelCase(lambda net: net.Erf(net.input(4, 64)), "int16", scale=0.02)],
    "codes-as-fp16": [ModelCase(lambda net: net.Erf(net.input(4, 64)), scale=1e-6)],
    "table-corners": [ModelCase(lambda net: net.Clip(net.input(4, 64), -0.3, 0.45), "int16", floor_db=72)],
    "int16-conversion": [ModelCase(lambda net: net.ReduceSum(net.input(4, 64), [1]), "int16", scale=1e-7)],
    "long-softmax": [ModelCase(lambda net: net.Softmax(net.input(1, 8192)), "fp32")],
}
