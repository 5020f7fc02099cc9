"""Data movement that several importers need."""

from collections.abc import Sequence

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Node
from tvm_vx.target.cost import rules


def positions(x: Node, first: int = 0) -> Array:
    """An array like `x` that holds each element's own flat index, counted from `first`."""
    return np.arange(first, first + x.size).reshape(x.shape)


def rearrange(build: Builder, sources: Sequence[Node], picks: Array) -> Node:
    """The elements at the constant flat indices `picks`, counted through `sources` laid end to end."""
    flat = [build.reshape(source, (-1,)) for source in sources]
    wanted, starts = picks.ravel(), np.cumsum([0, *(source.size for source in sources)])
    breaks = np.flatnonzero((np.diff(wanted) != 1) | np.isin(wanted[1:], starts)) + 1
    if not rules.slices_beat_a_gather(len(breaks) + 1) or not wanted.size:
        return build.take(build.concat(flat, 0), picks, 0)
    runs = []
    for run in np.split(wanted, breaks):
        source = int(np.searchsorted(starts, run[0], "right")) - 1
        begin = int(run[0] - starts[source])
        runs.append(build.slice(flat[source], 0, begin, begin + len(run)))
    return build.reshape(build.concat(runs, 0), picks.shape)


def picked(build: Builder, x: Node, picks: Array) -> Node:
    """The same for one source. Where each axis has picks of its own, it is gathered by itself."""
    if picks.ndim != x.rank or not picks.size:
        return rearrange(build, [x], picks)
    edges = (np.moveaxis(picks, axis, 0).reshape(extent, -1)[:, 0] for axis, extent in enumerate(picks.shape))
    along = [np.unravel_index(edge, x.shape)[axis] for axis, edge in enumerate(edges)]
    if not np.array_equal(positions(x)[np.ix_(*along)], picks):
        return rearrange(build, [x], picks)
    for axis in reversed(range(x.rank)):
        x = build.take(x, along[axis], axis)
    return x


def reversed_sequences(build: Builder, x: Node, lengths: Array, batch_axis: int, time_axis: int) -> Node:
    picks = positions(x)
    for sequence, length in zip(np.moveaxis(picks, (batch_axis, time_axis), (0, 1)), lengths, strict=True):
        sequence[:length] = sequence[:length][::-1].copy()
    return rearrange(build, [x], picks)


def depth_to_space(build: Builder, x: Node, block: int, channels_first: bool = False) -> Node:
    """On NCHW. With `channels_first`, the channel is the slowest part of the input's depth."""
    batch, _, height, width = x.shape
    depth, axes = (
        ((-1, block, block), (0, 1, 4, 2, 5, 3)) if channels_first else ((block, block, -1), (0, 3, 4, 1, 5, 2))
    )
    moved = build.transpose(build.reshape(x, (batch, *depth, height, width)), axes)
    return build.reshape(moved, (batch, -1, height * block, width * block))


def space_to_depth(build: Builder, x: Node, block: int, channels_first: bool = False) -> Node:
    batch, channels, height, width = x.shape
    tiles = build.reshape(x, (batch, channels, height // block, block, width // block, block))
    axes = (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4)
    return build.reshape(build.transpose(tiles, axes), (batch, -1, height // block, width // block))
