"""Choosing the factors of `Balance` and the groups of `GroupChannels`, from how each channel behaves on samples.

Both go by one model of uint8's noise. A tensor's step follows from its widest channel, and a channel's error counts
by the weights that read it, against the variance of what those make.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.analysis.channel_sets import ChannelSet, is_depthwise
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.builders.weights import along_inputs, along_outputs
from tvm_vx.ir.choices import Price
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.quantization.interpreter import Interpreter, Watchers
from tvm_vx.quantization.plan import Arrangement
from tvm_vx.quantization.rounding.offsets import NOISE_LEFT
from tvm_vx.relay_passes.quantize.balance import norm_before, scalable_sets
from tvm_vx.relay_passes.quantize.group_channels import Chain, chains
from tvm_vx.target.cost import rules

# Other samples will reach this many deviations, even in a channel that these few left quiet.
_DEVIATIONS = 3.5
_LARGEST_FACTOR = 16.0
# The powers of a channel's range, of its weights' peak and of its readers' peak that are tried as its factor.
_POWERS = list(itertools.product((0, 1 / 3, 2 / 3, 1), (0, 1 / 3), (0, -1 / 3)))
_WORTH_BALANCING, _WORTH_A_MULTIPLICATION = 0.8, 0.4
_MOST_GROUPS = 5
# One scale for a whole layer's weights may multiply the noise by this, before the layer counts as needing 16 bits.
_NOISE_FOR_A_WHOLE_LAYER = 30
_CYCLES_WORTH_16_BITS = 100_000
_CYCLES_FOR_A_WIDE_SUM = 0.4
# A group has to take away this share of its chain's noise, and this much of the signal that the readers make.
_WORTH_A_GROUP, _AUDIBLE = 0.3, 10**-2.7

Watch = Callable[[Interpreter, Watchers], None]
"""Runs samples through the interpreter."""


@dataclass
class Channels:
    """Of one tensor."""

    low: Array
    high: Array
    mean: Array
    variance: Array


def _by_channel(values: Array) -> Array:
    rows = values.reshape(*values.shape[:2], -1)
    mean = rows.mean((0, 2), dtype=np.float64)
    centred = rows - mean.astype(np.float32)[:, None]
    variance = np.einsum("ncp,ncp->c", centred, centred) * (len(mean) / rows.size)
    return np.array([rows.min((0, 2)), rows.max((0, 2)), mean, variance])


def _observed(reference: Interpreter, watch: Watch, nodes: Collection[Node]) -> dict[Node, Channels]:
    rows: dict[Node, list[Array]] = {node: [] for node in nodes}

    def take_in(node: Node) -> None:
        rows[node].append(_by_channel(reference[node]))

    watch(reference, {node: functools.partial(take_in, node) for node in nodes})
    found = {}
    for node, each in rows.items():
        low, high, mean, variance = np.swapaxes(each, 0, 1) if each else np.zeros((4, 1, node.shape[1]))
        found[node] = Channels(low.min(0), high.max(0), mean.mean(0), variance.mean(0) + mean.var(0))
    return found


def _by_input(values: Array, layer: Node) -> Array:
    """Values in the shape of a layer's weights, as a row for each input channel."""
    groups = layer.as_(ops.Windowed).groups
    rows = values.reshape(groups, len(values) // groups, values.shape[1], -1).swapaxes(1, 2)
    return rows.reshape(layer.args[0].shape[1], -1)


def _noise(span: Array | float) -> Array:
    return np.asarray((span / 255) ** 2 / 12)


class _NoiseModel:
    def __init__(self, graph: Graph, seen: dict[Node, Channels]) -> None:
        self._graph, self._seen = graph, seen
        self._weights: dict[Node, Array] = {}

    def _of(self, layer: Node) -> Array:
        return self._weights.get(layer, layer.args[1].value)

    def _signal(self, layer: Node) -> float:
        return float(self._seen[layer].variance.sum()) or np.inf

    def _hearing(self, readers: Sequence[Node]) -> Array:
        """How much of a unit of noise in each channel reaches the readers' results."""
        return sum((_by_input(self._of(each), each) ** 2).sum(1) / self._signal(each) for each in readers)  # type: ignore[return-value]

    def _ends(self, node: Node) -> tuple[Array, Array]:
        """Of each channel, as far as its format has to reach."""
        rectified = node.is_a(ops.Relu) and node.args[0] in self._seen
        seen = self._seen[node.args[0] if rectified else node]
        reach = _DEVIATIONS * np.sqrt(seen.variance)
        low, high = np.minimum(seen.low, seen.mean - reach), np.maximum(seen.high, seen.mean + reach)
        return np.minimum(low, 0) * (self._seen[node].low.min() < 0), np.maximum(high, 0)

    def _is_stored(self, node: Node) -> bool:
        """A ReLU shares the format of what it reads, and a copy rounds nothing."""
        return not node.copies_values and not all(user.is_a(ops.Relu, ops.Clip) for user in self._graph.users[node])

    def _making(self, layer: Node) -> tuple[Array, Array]:
        """The peak of each channel's weights, and the summed variance of the inputs that they meet."""
        weights = self._of(layer)
        met = np.broadcast_to(along_inputs(self._seen[layer.args[0]].variance, layer), weights.shape)
        rows = (np.abs(weights), met * NOISE_LEFT)
        return rows[0].reshape(len(weights), -1).max(1), rows[1].reshape(len(weights), -1).sum(1)

    def factors(self, channels: ChannelSet) -> Array:
        stored = filter(self._is_stored, channels.tensors) if channels.makers else channels.tensors
        is_free = channels.makers or norm_before(self._graph, channels)
        hearing, ends = self._hearing(channels.readers), [*map(self._ends, stored)]
        making = [*map(self._making, channels.makers)]
        rows = [np.abs(_by_input(self._of(each), each)) for each in channels.readers]
        reading = [
            (row.max(1), self._seen[each.args[0]].variance * row.shape[1] * NOISE_LEFT / self._signal(each))
            for each, row in zip(channels.readers, rows)
        ]

        def noise(s: Array) -> float:
            stored = sum(_noise((high / s).max() - (low / s).min()) for low, high in ends)
            before = stored + sum(_noise(2 * (peak / s).max()) * met for peak, met in making)
            after = sum(_noise(2 * (peak * s).max()) * (met / s**2).sum() for peak, met in reading)
            return float((before * s**2 * hearing).sum() + after)

        spans, ones = [high - low for low, high in ends], np.ones(len(hearing))
        kinds = (spans or [ones], [peak for peak, _ in making] or [ones], [peak for peak, _ in reading])
        bases = [np.max([each / (each.max() or 1) for each in kind], 0).clip(1 / _LARGEST_FACTOR) for kind in kinds]
        best = min((np.prod(np.power(bases, np.c_[list(powers)]), 0) for powers in _POWERS), key=noise)
        worth = _WORTH_BALANCING if is_free else _WORTH_A_MULTIPLICATION
        return np.asarray(best / np.median(best)) if noise(best) < worth * noise(ones) else ones

    def divide(self, channels: ChannelSet, factors: Array) -> None:
        for layer in channels.makers:
            self._weights[layer] = self._of(layer) / along_outputs(factors, layer.args[1])
        for layer in channels.readers:
            self._weights[layer] = self._of(layer) * along_inputs(factors, layer)
        for node in channels.tensors:
            if not channels.makers:  # Other nodes may read it as it is.
                continue
            seen = self._seen[node]
            self._seen[node] = Channels(
                seen.low / factors, seen.high / factors, seen.mean / factors, seen.variance / factors**2
            )

    def _sources(self, chain: Chain, is_whole: bool) -> list[tuple[Array, Array]]:
        """For each format that groups would part, each channel's span and how much its noise is heard."""
        hearing, sources = self._hearing(chain.around.readers), []
        for node in reversed(chain.nodes[is_whole:]):
            if self._is_stored(node) and node is not chain.nodes[-1]:
                sources.append((np.subtract(*self._ends(node)[::-1]), hearing))
            if node.is_a(ops.Weighted):
                peak, met = self._making(node)
                sources.append((2 * peak, hearing * met))
            if is_depthwise(node):
                hearing = hearing * (self._of(node) ** 2).sum((1, 2, 3))
            elif node.is_a(ops.Unary):
                hearing = hearing * (self._seen[node].variance / self._seen[node.args[0]].variance.clip(1e-30)).clip(
                    0, 1
                )
        return sources

    def _shared_noise(self, chain: Chain) -> float:
        """Of the chain's result, which has one format for all groups."""
        low, high = self._ends(chain.nodes[-1])
        return float(_noise(high.max() - low.min()) * self._hearing(chain.around.readers).sum())

    def can_share_weights(self, chain: Chain, labels: Array) -> bool:
        """Whether one scale for the first layer's weights keeps most of what these groups gain."""
        sources, groups = self._sources(chain, is_whole=False), [labels == each for each in np.unique(labels)]
        parted = [sum(_noise(span[each].max()) * heard[each].sum() for each in groups) for span, heard in sources]
        span, heard = sources[-1]
        added = _noise(span.max()) * heard.sum() - parted[-1]
        return bool(added <= _NOISE_FOR_A_WHOLE_LAYER * (self._shared_noise(chain) + sum(parted)))

    def groups(self, chain: Chain, is_whole: bool) -> Array:
        """Halves the group whose halving takes most noise away, for as long as that is much.

        With `is_whole`, the chain's first layer is not parted.
        """
        if not (sources := self._sources(chain, is_whole)):
            return np.zeros(chain.nodes[0].shape[1], int)
        spans, heard = map(np.array, zip(*sources))
        shared, labels = self._shared_noise(chain), np.zeros(spans.shape[1], int)

        def growing(members: Array) -> Array:
            """The noise of the first member alone, of the first two, and so on."""
            return np.asarray(
                (_noise(np.maximum.accumulate(spans[:, members], 1)) * heard[:, members].cumsum(1)).sum(0)
            )

        def cuts(members: Array) -> Iterable[tuple[float, Array]]:
            for row in spans if len(members) > 1 else ():
                order = members[np.argsort(row[members], kind="stable")]
                first, rest = growing(order), growing(order[::-1])[::-1]
                at = int(np.argmin(left := first[:-1] + rest[1:]))
                yield float(first[-1] - left[at]), order[at + 1 :]

        for label in range(1, _MOST_GROUPS):
            present = [np.flatnonzero(labels == each) for each in range(label)]
            total = shared + sum(growing(members)[-1] for members in present)
            saved, moved = max((cut for each in present for cut in cuts(each)), key=lambda cut: cut[0], default=(0, []))
            if not saved > max(_WORTH_A_GROUP * total, _AUDIBLE):
                break
            labels[moved] = label
        return labels


def _is_dear_to_split(layer: Node, count: int, price: Price, shares_weights: bool) -> bool:
    """Whether its groups cost more than 16 bits, which would do as well: for its sums, or else for all of it."""
    build, (x, *filters) = Builder(layer.origin), layer.args
    ends = np.linspace(0, layer.shape[1], count + 1).round().astype(int).tolist()
    parts = [
        build.op(layer.operator, x, *(build.slice(f, 0, *span) for f in filters)) for span in itertools.pairwise(ends)
    ]
    whole = price([layer], [x]).cautious
    widening = _CYCLES_FOR_A_WIDE_SUM * layer.size if shares_weights else max(whole, _CYCLES_WORTH_16_BITS)
    return price(parts, [x]).cautious - whole > widening


def plan_channels(
    graph: Graph, interpreter: Callable[[], Interpreter], watch: Watch, price: Price | None
) -> Arrangement:
    sets = scalable_sets(graph)
    long = {name: each for name, each in chains(graph).items() if rules.groups_can_pay(each.nodes[0].size)}
    every = [*sets.values(), *(each.around for each in long.values())]
    nodes = {node for each in every for node in (*each.tensors, *each.readers, *(one.args[0] for one in each.makers))}
    seen = _observed(interpreter(), watch, nodes) if nodes else {}
    if not all(np.isfinite(each.variance).all() for each in seen.values()):
        return Arrangement()
    model, factors = _NoiseModel(graph, seen), {}
    for name, each in sets.items():
        factors[name] = [float(f"{value:.3g}") for value in model.factors(each)]
        model.divide(each, np.array(factors[name]))
    groups, whole_layers = {}, []
    for name, chain in long.items():
        groups[name] = (labels := model.groups(chain, is_whole=False)).tolist()
        if not (price and labels.any()):
            continue
        if _is_dear_to_split(chain.nodes[0], int(labels.max()) + 1, price, model.can_share_weights(chain, labels)):
            groups[name] = model.groups(chain, is_whole=True).tolist()
            whole_layers += [name] * any(groups[name])
    return Arrangement(
        {name: tuple(values) for name, values in factors.items() if len(set(values)) > 1},
        {name: tuple(labels) for name, labels in groups.items() if any(labels)},
        tuple(whole_layers),
    )
