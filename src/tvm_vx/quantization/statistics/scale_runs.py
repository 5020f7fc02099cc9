"""Choosing the orders and the runs of `PartByScale`: the fewest parts whose new rounding stays within a tolerance.

A channel's error follows from its part's step, and from how much its inputs vary. It is counted in steps of the
layer's result, and only where that does not saturate.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.builders.weights import along_inputs
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.plan import Arrangement, names
from tvm_vx.quantization.rounding.offsets import NOISE_LEFT
from tvm_vx.quantization.statistics.channels import Watch
from tvm_vx.relay_passes.delegates.part_by_scale import can_be_parted, movable_sets
from tvm_vx.relay_passes.quantize.lower_per_channel import is_per_channel

# Other samples will wake a channel that these left saturated or flat.
_LEAST_AWAKE, _LEAST_VARIANCE_IN_STEPS = 0.05, 1.0
_MOST_GROUPS = 24


@dataclass(frozen=True)
class _Layer:
    low: Array
    high: Array
    """Of each output channel's weights."""
    scales: Array
    gain: Array
    """Each channel's share of the tolerance, for a step of one."""

    def growing(self, channels: Array) -> Array:
        """The share of the first of these channels as a part, of the first two, and so on."""
        span = np.maximum.accumulate(self.high[channels]) - np.minimum.accumulate(self.low[channels])
        keeps_its_codes = np.logical_and.accumulate(self.scales[channels] == self.scales[channels[0]])
        return np.where(keeps_its_codes, 0, (span / 255) ** 2 * self.gain[channels].cumsum())


def _statistics(layer: Node, reference: Interpreter) -> tuple[Array, ...]:
    """The mean and the mean square of each input channel, and how often each result is inside its range."""
    x, y = (np.moveaxis(reference[node], 1, 0).reshape(node.shape[1], -1) for node in (layer.args[0], layer))
    low, high = layer.format.limits if layer.format else (-np.inf, np.inf)
    return x.mean(1, dtype=np.float64), np.square(x).mean(1, dtype=np.float64), ((y > low) & (y < high)).mean(1)


def _layer(node: Node, seen: Sequence[tuple[Array, ...]], tolerance: float) -> _Layer:
    (x, weights, _), window = node.args, node.as_(ops.Windowed)
    assert x.format is not None and weights.format is not None
    mean, square, awake = (np.mean(each, 0) for each in zip(*seen))
    # The bias makes up for the mean, except where taps meet padding.
    at_an_edge = min(sum(window.padding) / sum(x.shape[2:], 1), 1)
    variance = np.maximum(square - (1 - at_an_edge) * mean**2, _LEAST_VARIANCE_IN_STEPS * x.format.scale**2)
    met = np.broadcast_to(along_inputs(variance, node), weights.shape).reshape(len(awake), -1).sum(1)
    step = node.format.scale if node.format else float(np.sqrt((met * np.square(weights.format.scales)).mean()))
    gain = met * (NOISE_LEFT if window.groups == 1 else 1) * np.maximum(awake, _LEAST_AWAKE) / 12
    rows = weights.value.reshape(len(awake), -1)
    ends = np.minimum(rows.min(1), 0), np.maximum(rows.max(1), 0)
    return _Layer(*ends, np.array(weights.format.scales), gain / (len(awake) * (tolerance * step) ** 2))


def _order(layers: Sequence[_Layer]) -> Array:
    """Halves the group whose halving helps most, until groups that all the layers share would do for each."""
    groups = [np.arange(len(layers[0].gain))]
    while len(groups) < _MOST_GROUPS:
        noisy = [each for each in layers if sum(each.growing(group)[-1] for group in groups) > 1]
        cuts = []
        for at, group in enumerate(groups):
            for layer in noisy if len(group) > 1 else ():
                order = group[np.argsort((layer.high - layer.low)[group], kind="stable")]
                first, rest = (np.sum([each.growing(order[::way]) for each in noisy], 0)[::way] for way in (1, -1))
                cut = int(np.argmin(left := first[:-1] + rest[1:]))
                cuts.append((first[-1] - left[cut], at, np.split(order, [cut + 1])))
        if not cuts:
            break
        _, at, halves = max(cuts, key=lambda cut: cut[0])
        groups[at : at + 1] = halves
    return np.concatenate(groups)


def _runs(layer: _Layer, order: Array) -> tuple[int, ...]:
    """By dynamic programming over where the last part starts. A part of one channel is exact, so it ends."""
    count = len(order)
    shares = np.full((count, count + 1), np.inf)
    for start in range(count):
        shares[start, start + 1 :] = layer.growing(order[start:])
    best, starts = shares[0], []
    while best[count] > 1:
        totals = best[:count, None] + shares
        best = totals.min(0)
        starts.append(totals.argmin(0))
    ends = [count]
    for each in reversed(starts):
        ends.append(int(each[ends[-1]]))
    return tuple(np.diff([0, *reversed(ends)]).tolist())


def plan_runs(graph: Graph, reference: Interpreter, watch: Watch, tolerance: float) -> Arrangement:
    """`tolerance` is the root mean square error that each layer may add, in steps of its result."""
    named, seen = names(graph), {node: list[tuple[Array, ...]]() for node in graph.nodes if can_be_parted(node)}

    def take_in(layer: Node) -> None:
        seen[layer].append(_statistics(layer, reference))

    watch(reference, {layer: functools.partial(take_in, layer) for layer in seen})
    layers = {node: _layer(node, each, tolerance) for node, each in seen.items()}
    orders, order_of = dict[str, tuple[int, ...]](), dict[Node, Array]()
    for name, channels in movable_sets(graph).items():
        members = [node for node in channels.tensors if node in layers]
        order = _order([layers[node] for node in members]) if members else np.zeros(0, int)
        if (np.diff(order) < 0).any():
            orders[name] = tuple(order.tolist())
            order_of |= dict.fromkeys(members, order)
    runs: dict[str, tuple[int, ...]] = {named[node]: (node.shape[1],) for node in graph.nodes if is_per_channel(node)}
    runs |= {named[x]: _runs(layer, order_of.get(x, np.arange(x.shape[1]))) for x, layer in layers.items()}
    return Arrangement(orders=orders, runs=runs)
