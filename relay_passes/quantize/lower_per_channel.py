"""Bring layers with a scale for each output channel to the NN engine, which takes one scale.

    conv(x, w[a scale for each channel])      becomes      conv(x, w[one scale]) * scales

rescale       the codes stay as they are under one scale; the shader multiplies each channel back, or for a large
              result a second convolution does.
split         one layer for each run of channels with equal scales. Exact; for a few long runs.
requantize    new codes under one scale. The cheapest, and the only one that changes the numbers.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tvm_vx.formats import FP16, FP16_SMALLEST, Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.channel_gains import ChannelCodes, accurate_runs, with_gains, with_wide_weights
from tvm_vx.ir.builders.weights import along_outputs
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.ir.relax.passes import GraphPass
from tvm_vx.quantization.plan import LayerPlan, TensorPlan, names
from tvm_vx.quantization.rounding.weights import is_integer, rounded_weights
from tvm_vx.target import Chip
from tvm_vx.target.cost import rules

FORMS = ("rescale", "split", "requantize")
_MOST_RUNS = 4
_FP16_TOP = 2.0**15
_STEP_OF_A_REAL = 2.0**-10


def is_per_channel(node: Node) -> bool:
    if not node.is_a(ops.Weighted) or not is_integer(node.args[0].format):
        return False
    stored = node.args[1].format
    return stored is not None and stored.axis == 0 and stored.dtype in ("int8", "uint8")


def _runs(stored: Format) -> list[int]:
    return [len(list(run)) for _, run in itertools.groupby(zip(stored.scales, stored.zero_points))]


def exact_form(layer: Node) -> str:
    assert layer.args[1].format is not None
    runs = len(_runs(layer.args[1].format))
    cheaper = runs <= _MOST_RUNS and rules.splitting_beats_rescaling(runs, layer.size) and layer.shape[0] == 1
    return "split" if cheaper and layer.as_(ops.Windowed).groups == 1 else "rescale"


def requantized(layer: Node) -> Node:
    return layer.with_args(layer.args[0], *rounded_weights(layer, layer.args[0].format, LayerPlan(TensorPlan("uint8"))))


def _split(layer: Node, stored: Format) -> Node:
    build, (x, weights, bias) = Builder(layer.origin), layer.args
    pairs = zip(build.split(weights, 0, _runs(stored)), build.split(bias, 0, _runs(stored)))
    return build.concat([build.like(layer, x, *pair) for pair in pairs], 1)


def _usable_scales(layer: Node, stored: Format, peak: float, step: float | None) -> Array:
    """A pruned channel has a tiny scale, by which its sums would swamp the others'. It gets a coarser one.

    The new rounding stays far below a step of the result, and below one part in 256 of the channel's bias.
    """
    _, weights, bias = layer.args
    scales, taps = np.array(stored.scales, np.float64), weights.size // bias.size
    unseen = step / (4 * np.sqrt(taps) * peak) if step else scales.max() / 1024
    return np.maximum(scales, np.maximum(np.abs(bias.value) / (128 * taps * peak), min(unseen, scales.max())))


def _rescaled_on_the_engine(layer: Node, codes: ChannelCodes, chip: Chip) -> Node | None:
    x, result, engine = layer.args[0].format, layer.format, chip.convolutions
    if not (x and result and all(each.dtype == "uint8" and each.axis is None for each in (x, result))):
        return None
    if not (layer.is_a(ops.Conv2d) and "int16" in engine["uint8"] and "uint8" in engine.get("int16", ())):
        return None
    conv, (batch, channels, height, width) = layer.as_(ops.Conv2d), layer.shape
    is_depthwise = conv.groups == layer.args[0].shape[1] == channels
    widest = rules.channels_rescaled_together(chip, channels, height * width, is_depthwise and max(conv.strides) == 1)
    if not widest or batch > 1 or not (is_depthwise or conv.groups == 1):
        return None
    widens = conv.groups == 1 == max(conv.strides) and rules.wide_weights_pay(layer.args[0].size, layer.size)
    if widens and (wide := with_wide_weights(layer)):
        return wide
    runs = accurate_runs(codes, x, result, widest)
    return with_gains(layer, codes, runs) if rules.runs_beat_the_shader(len(runs), layer.size) else None


def _rescaled(layer: Node, stored: Format, chip: Chip | None, optimize: bool) -> Node:
    build, (x, weights, bias) = Builder(layer.origin), layer.args
    assert x.format is not None
    peak, result = max(map(abs, x.format.limits)), layer.format if is_integer(layer.format) else None
    scales = _usable_scales(layer, stored, peak, result.scale if result else None)
    steps, offsets = np.rint(weights.value / along_outputs(scales, weights)), bias.value / scales
    low, high = min(steps.min(), 0), max(steps.max(), 0)
    if high - low > 255:
        return layer  # The channels' zero points are too far apart for one.
    codes = ChannelCodes(steps, scales, offsets)
    if optimize and chip and (convolved := _rescaled_on_the_engine(layer, codes, chip)):
        return convolved
    sums = np.abs(steps).reshape(len(steps), -1).sum(1) * peak + np.abs(offsets)
    # The one scale keeps the largest sum inside fp16, and a step of the result well above its smallest number.
    resolving = scales.max() * 16 * FP16_SMALLEST / (result.scale if result else _STEP_OF_A_REAL)
    shared = 2.0 ** np.floor(np.log2(min(_FP16_TOP / (sums.max() or 1), resolving)))
    between = FP16
    if chip and result and not chip.writes_fp16:
        # Sums past the result's range may saturate, which leaves int16 enough bits for the rest.
        between = Format.int16(0, 1.01 * shared * np.minimum(sums, max(map(abs, result.limits)) / scales).max())
    raw = replace(layer.with_args(x, *codes.filters(shared)), format=between)
    gains = const(np.reshape(scales / shared, (1, -1, *[1] * (layer.rank - 2))))
    fits = gains.value.min() >= FP16_SMALLEST and gains.value.max() <= _FP16_TOP
    return build.multiply(raw, gains.with_format(FP16 if fits else None)).with_format(layer.format)


def lower_per_channel(
    graph: Graph, forms: Mapping[str, str] | None = None, chip: Chip | None = None, optimize: bool = True
) -> Graph:
    named = names(graph)

    def rule(node: Node, old: Node) -> Node | None:
        if not is_per_channel(node) or (stored := node.args[1].format) is None:
            return None
        form = (forms or {}).get(named[old]) or exact_form(node)
        if form == "requantize":
            return requantized(node)
        splits = form == "split" and node.as_(ops.Windowed).groups == 1
        return _split(node, stored) if splits else _rescaled(node, stored, chip, optimize)

    return graph.rewrite(rule)


def LowerPerChannel(
    forms: Mapping[str, str] | None = None, chip: Chip | None = None, optimize: bool = True
) -> GraphPass:
    """`forms` gives the form of layers by their name in a plan; the others get the cheaper exact one.

    Without `optimize`, only the shader rescales.
    """
    return GraphPass("LowerPerChannel", lambda graph: lower_per_channel(graph, forms, chip, optimize))
