"""How a kernel's loops are tiled: the defaults, and the options that tuning searches."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any

from tvm_vx.codegen.cpu.loops import blocks
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node

# Waking the thread pool costs about as much as this many multiply-accumulates.
_WORTH_THREADS = 200_000
_ACCUMULATORS = 12
_CACHED_FLOATS = 64_000
_NEAR_FLOATS = 3_000
_STRIPS = (1, 2, 4, 8, 16)
_NAMED = ("unroll", "channels_outside", "parallel", "planes", "strip")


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
    strip: int = 0
    """A pointwise layer copies this many tiles of its input at a time into the cache. With 0 it reads in place."""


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
    """What tuning may choose for each field of a layer's schedule."""
    return {
        "lanes": ["channels"] if node.is_a(ops.Dense) else ["pixels", "channels"],
        "rows": [1, 2, 3, 4, 5, 6, 7, 8, 10, 12],
        "vectors": [1, 2, 3, 4, 5, 6, 7, 8, 10, 12],
        "unroll": [1, 2, 4, 8],
        "channels_outside": [False, True],
        "parallel": [False, True],
        "planes": [1, 2, 4, 8, 16] if node.as_(ops.Windowed).groups > 1 else [1],
        "strip": [0, *_STRIPS] if is_pointwise(node) else [0],
    }


def effective(node: Node, schedule: Schedule, lanes: int) -> Schedule:
    """Without what makes no difference to this layer's kernel."""
    rows, vectors, _ = _shape_of_work(node, schedule.lanes, lanes)
    _, inputs, *kernel = node.args[1].shape
    unroll = (
        math.gcd(inputs, schedule.unroll) if math.prod(kernel) == 1 else 4 if schedule.unroll > 2 and inputs > 1 else 1
    )
    outside = schedule.channels_outside and schedule.rows < rows and schedule.vectors < vectors
    planes = min(schedule.planes, node.as_(ops.Windowed).groups)
    tile = min(schedule.rows, rows), min(schedule.vectors, vectors)
    strip = schedule.strip * (schedule.strip * schedule.vectors * lanes < math.prod(node.shape[2:]))
    return Schedule(schedule.lanes, *tile, unroll, outside, schedule.parallel, planes, strip)


def as_choices(schedule: Schedule) -> dict[str, Any]:
    lanes, rows, vectors, *rest = astuple(schedule)
    return {"tiling": f"{lanes} {rows} {vectors}", **dict(zip(_NAMED, rest))}


def from_choices(choices: Mapping[str, Any], node: Node) -> Schedule | None:
    """None for what this version cannot build. The first records have no `planes` and no `strip`."""
    tiling = str(choices.get("tiling")).split()
    if len(tiling) != 3 or not all(each.isdecimal() for each in tiling[1:]):
        return None
    named: dict[str, Any] = {"planes": _planes(node), "strip": 0, **choices}
    schedule = Schedule(tiling[0], int(tiling[1]), int(tiling[2]), *(named.get(name, "") for name in _NAMED))
    offered = options(node)
    return schedule if all(value in offered[name] for name, value in vars(schedule).items()) else None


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
    best = min(candidates, key=lambda schedule: cycles_per_product(anchor, schedule, lanes))
    # Planes that lie a multiple of a kilobyte apart push each other out of the cache.
    if is_pointwise(anchor) and best.lanes == "pixels" and math.prod(anchor.shape[2:]) % 256 == 0:
        fitting = [each for each in _STRIPS if each * best.vectors * lanes * weights.shape[1] <= 2 * _NEAR_FLOATS]
        return replace(best, strip=max(fitting, default=1), channels_outside=True)
    return best
