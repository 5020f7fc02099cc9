"""How a kernel's loops are tiled: the defaults, and the options that tuning searches."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

from tvm_vx.codegen.cpu.loops import blocks
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node

# Waking the thread pool costs about as much as this many multiply-accumulates.
_WORTH_THREADS = 200_000
_ACCUMULATORS = 12
_CACHED_FLOATS = 64_000
_NEAR_FLOATS = 3_000


@dataclass(frozen=True)
class Schedule:
    lanes: str = "pixels"
    """What a vector holds: neighbouring "pixels" of a row, or neighbouring output "channels"."""
    rows: int = 1
    """How many of the other kind a register tile holds."""
    vectors: int = 4
    unroll: int = 1
    channels_outside: bool = False
    """Keep a block of weights in the cache while the pixels pass, rather than the reverse."""
    parallel: bool = False
    planes: int = 1
    """How many groups are padded before the first is computed. A load soon after the stores that it spans stalls."""


def is_pointwise(node: Node) -> bool:
    """Such a convolution takes a whole plane as one row."""
    if not node.is_a(ops.Conv2d):
        return False
    conv = node.as_(ops.Conv2d)
    return node.args[1].shape[2:] == (1, 1) and max(conv.strides) == 1 and not any(conv.padding)


def _shape_of_work(node: Node, kind: str, lanes: int) -> tuple[int, int, float]:
    """The rows and the vectors to be covered, and the share of the lanes that do useful work."""
    channels = node.shape[1] // node.as_(ops.Windowed).groups
    if kind == "channels":
        return node.size // node.shape[1], blocks(channels, lanes), channels / lanes / blocks(channels, lanes)
    height, width = (1, math.prod(node.shape[2:])) if is_pointwise(node) else node.shape[2:]
    return channels, height * blocks(width, lanes), width / lanes / blocks(width, lanes)


def cycles_per_product(node: Node, schedule: Schedule, lanes: int) -> float:
    """Two loads or two multiply-adds start in a cycle, and a sum takes four."""
    all_rows, all_vectors, useful = _shape_of_work(node, schedule.lanes, lanes)
    rows, vectors = min(schedule.rows, all_rows), min(schedule.vectors, all_vectors)
    step = max(rows * vectors / 2, (rows + vectors) / 2, 4) + 0.3 * (rows + vectors) / _ACCUMULATORS
    tiles = blocks(all_rows, rows) * blocks(all_vectors, vectors)
    scattered = 1.5 * lanes / node.args[1].value[0].size if schedule.lanes == "channels" and node.rank == 4 else 0
    return (step * tiles / (all_rows * all_vectors) + scattered) / useful


def tilings(node: Node) -> list[tuple[str, int, int]]:
    kinds = ["channels"] if node.is_a(ops.Dense) else ["pixels", "channels"]
    shapes = [(6, 2), (4, 3), (5, 2), (4, 2), (3, 3), (3, 4), (2, 4), (2, 5), (8, 1), (1, 4), (1, 8), (1, 10)]
    return [(kind, *shape) for kind in kinds for shape in shapes]


def options(node: Node) -> dict[str, list[Any]]:
    """What tuning may choose for a layer."""
    tiles = [" ".join(map(str, tiling)) for tiling in tilings(node)]
    return {"tiling": tiles, "unroll": [1, 2, 4], "channels_outside": [False, True], "parallel": [False, True]}


def as_choices(schedule: Schedule) -> dict[str, Any]:
    lanes, rows, vectors, *rest, _ = astuple(schedule)
    return {"tiling": f"{lanes} {rows} {vectors}", **dict(zip(("unroll", "channels_outside", "parallel"), rest))}


def from_choices(choices: Mapping[str, Any]) -> Schedule:
    lanes, rows, vectors = choices["tiling"].split()
    return Schedule(lanes, int(rows), int(vectors), choices["unroll"], choices["channels_outside"], choices["parallel"])


def _planes(node: Node) -> int:
    groups = node.shape[1] if node.is_a(ops.Pool) else node.as_(ops.Windowed).groups
    each = math.prod(node.args[0].shape[1:]) // groups
    return max(count for count in (1, 2, 4, 8) if count == 1 or (groups % count == 0 and count * each <= _NEAR_FLOATS))


def default_schedule(anchor: Node | None, size: int, lanes: int, threads: bool = True) -> Schedule:
    work = 8 * size + (max(anchor.products, 4 * anchor.args[0].size) if anchor else 0)
    parallel = threads and work > _WORTH_THREADS
    if anchor is None or not anchor.is_a(ops.Weighted):
        return Schedule(parallel=parallel, planes=_planes(anchor) if anchor and anchor.is_a(ops.Pool) else 1)
    x, weights, _ = anchor.args
    outside = (weights.size > _CACHED_FLOATS and weights.size > math.prod(x.shape[1:])) or x.size <= _CACHED_FLOATS // 8
    candidates = [Schedule(*tiling, 2, outside, parallel, _planes(anchor)) for tiling in tilings(anchor)]
    return min(candidates, key=lambda schedule: cycles_per_product(anchor, schedule, lanes))
