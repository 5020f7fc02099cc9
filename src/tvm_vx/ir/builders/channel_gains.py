"""A layer with a scale for each channel, as two convolutions that the NN engine runs.

    conv(x, w[a scale for each channel])      becomes      depthwise_1x1(conv(x, w[one scale])[int16], scales[int16])

The codes stay as they are. One int16 grid serves all the sums, so it suits only channels of like scale.
Where the input is the smaller image, it takes the 16 bits, and so do the weights:

    conv(x, w[a scale for each channel])      becomes      conv(depthwise_1x1(x)[int16], w[int16])
"""

from dataclasses import dataclass, replace

import numpy as np

from tvm_vx.formats import Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.graph import Node

_SUMS = Format.of("int16", 2.0**-15)
_CODE = Format.of("int16", 2.0**-8)
# The engine's multiplier is not exact, so the largest sum stays a little under the top code.
_TOP_CODE = 32_700
# At worst. On real inputs this changes about as many results as sums in fp16 do.
_LARGEST_ERROR_IN_STEPS = 0.25
# Beside sums in `_SUMS`, a bias has 31 bits if it is at most this many times the largest gain.
_LARGEST_BIAS = 1.99


@dataclass(frozen=True)
class ChannelCodes:
    """For each output channel, its weights as whole steps, the size of a step, and its bias in steps."""

    steps: Array
    scales: Array
    offsets: Array

    def __getitem__(self, channels: slice) -> "ChannelCodes":
        return ChannelCodes(self.steps[channels], self.scales[channels], self.offsets[channels])

    def filters(self, shared: float) -> tuple[Node, Node]:
        """The weights and bias, with `shared` as every channel's scale."""
        stored = Format.of("uint8", shared, -min(self.steps.min(), 0))
        return const(self.steps * stored.scale, stored), const(self.offsets * stored.scale)

    def spans(self, x: Format, result: Format) -> tuple[Array, Array]:
        """The middle of each channel's sums and their reach from it. Those past the result's range may saturate."""
        products = self.steps.reshape(len(self.steps), -1, 1) * np.array(x.limits)
        ends = np.array([products.min(2).sum(1), products.max(2).sum(1)]) + self.offsets
        ends = np.clip(ends, *(limit / self.scales for limit in result.limits))
        middles = np.rint(ends.mean(0) / x.scale) * x.scale  # On the bias's own grid.
        return middles, np.abs(ends - middles).max(0)


@dataclass(frozen=True)
class _Grid:
    """How channels share int16, each centred on the middle of its sums."""

    scales: Array
    middles: Array
    reach: Array

    @property
    def unit(self) -> float:
        """The sum that one code stands for."""
        return float(self.reach.max() or 1) / _TOP_CODE

    @property
    def gains(self) -> Array:
        return self.scales * self.unit / _SUMS.scale

    @property
    def bias(self) -> Array:
        return np.asarray(self.scales * self.middles)

    @property
    def gain_format(self) -> Format:
        return Format.int16(0, 1.001 * max(self.gains.max(), np.abs(self.bias).max() / _LARGEST_BIAS))

    @property
    def largest_error(self) -> float:
        """From the rounding of sums and gains, for any input."""
        return float((self.gains + self.gain_format.scale * self.reach / self.unit).max()) * _SUMS.scale / 2


def accurate_runs(codes: ChannelCodes, x: Format, result: Format, widest: int) -> list[slice]:
    """The fewest runs of neighbouring channels that can each share a grid. A channel on its own needs none."""
    (middles, reach), runs = codes.spans(x, result), [slice(0, 1)]
    for channel in range(1, len(reach)):
        longer = slice(runs[-1].start, channel + 1)
        grid = _Grid(codes.scales[longer], middles[longer], reach[longer])
        if len(grid.scales) <= widest and grid.largest_error <= _LARGEST_ERROR_IN_STEPS * result.scale:
            runs[-1] = longer
        else:
            runs.append(slice(channel, channel + 1))
    return runs


def _run(layer: Node, x: Node, codes: ChannelCodes) -> Node:
    assert x.format is not None
    assert layer.format is not None
    build, conv, channels = Builder(layer.origin), layer.as_(ops.Conv2d), len(codes.scales)
    conv = replace(conv, groups=1 if conv.groups == 1 else channels)
    if channels == 1:
        return build.like(layer, x, *codes.filters(codes.scales[0]), operator=conv)
    grid = _Grid(codes.scales, *codes.spans(x.format, layer.format))
    centred = replace(codes, offsets=codes.offsets - grid.middles)
    sums = build.op(conv, x, *centred.filters(_SUMS.scale / grid.unit)).with_format(_SUMS)
    gains = const(grid.gains.reshape(-1, 1, 1, 1)).with_format(grid.gain_format)
    return build.like(layer, sums, gains, const(grid.bias), operator=ops.Conv2d(groups=channels))


def with_gains(layer: Node, codes: ChannelCodes, runs: list[slice]) -> Node:
    """`layer` is a plain convolution, or a depthwise one with one result for each channel."""
    build, x, is_plain = Builder(layer.origin), layer.args[0], layer.as_(ops.Conv2d).groups == 1
    return build.concat(
        [_run(layer, x if is_plain else build.slice(x, 1, run.start, run.stop), codes[run]) for run in runs], 1
    )


def _in_int16(layer: Node, x: Node) -> Node:
    """Each step of `x` becomes one step of `_CODE`."""
    assert x.format is not None
    channels, weight = x.shape[1], Format.of("uint8", _CODE.scale / x.format.scale)
    ones = const(np.full((channels, 1, 1, 1), weight.scale), weight)
    return Builder(layer.origin).op(ops.Conv2d(groups=channels), x, ones, const(np.zeros(channels))).with_format(_CODE)


def with_wide_weights(layer: Node) -> Node | None:
    """None where one int16 scale is too coarse for the weights."""
    x, weights, bias = layer.args
    assert x.format is not None
    assert layer.format is not None
    wide = weights.value.astype(np.float64) * (x.format.scale / _CODE.scale)
    largest_bias = np.abs(bias.value).max() / _CODE.scale * 2.0**-16  # It then has 31 bits.
    stored = Format.int16(0, 1.001 * max(np.abs(wide).max(), largest_bias))
    errors = (stored.round(wide) - wide).reshape(len(wide), -1)
    peak = max(map(abs, x.format.limits)) * _CODE.scale / x.format.scale
    # With every input at an end of its range. The weights' errors are independent of the inputs.
    if np.linalg.norm(errors, axis=1).max() * peak > _LARGEST_ERROR_IN_STEPS * layer.format.scale:
        return None
    return layer.with_args(_in_int16(layer, x), const(wide).with_format(stored), bias)
