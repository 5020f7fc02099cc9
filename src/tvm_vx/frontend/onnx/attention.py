"""Attention, rotary embeddings and cache updates, in the plain operators that exporters also spell them with."""

import functools
import math

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const, normal_axis
from tvm_vx.ir.builders.rearranging import positions, rearrange
from tvm_vx.ir.graph import Node

# Some drivers abort on an infinite operand.
FORBIDDEN = -1e9


def split_heads(build: Builder, x: Node, heads: int) -> Node:
    """As [batch, heads, tokens, features]."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads < 1 or x.shape[2] % heads:
        raise InputError(f"an input of {list(x.shape)} does not divide into {heads} heads")
    return build.transpose(build.reshape(x, (*x.shape[:2], heads, -1)), (0, 2, 1, 3))


def join_heads(build: Builder, x: Node, like: Node) -> Node:
    return x if like.rank == 4 else build.reshape(build.transpose(x, (0, 2, 1, 3)), (*like.shape[:2], -1))


def _restrictions(site: Site, queries: int, keys: int) -> list[Node]:
    """Each says which keys a query may see, going by their positions."""
    build, places = site.build.role("positions"), np.arange(keys, dtype=np.float32)
    first, found = const(float(site[4].shape[2] if site.optional(4) else 0)), []
    if (lengths := site.optional(6)) is not None:
        lengths = build.reshape(build.astype(lengths, "float32"), (-1, 1, 1, 1))
        first = build.linear(lengths, 1, -queries)
        found.append(build.op(ops.Greater(), lengths, places + 0.5))
    ahead = places - np.arange(queries, dtype=np.float32)[:, None]
    left, right = (site.attr(f"{side}_window_size", -1) for side in ("left", "right"))
    if (right := 0 if site.attr("is_causal", 0) else right) >= 0:
        found.append(build.op(ops.Greater(), first, ahead - right - 0.5))
    if left >= 0:
        found.append(build.op(ops.Less(), first, ahead + left + 0.5))
    return found


def _mask(site: Site, queries: int, keys: int, forbidden: float) -> tuple[Node, Node]:
    """What is added to the scores, and for each query 1 if it sees any key, or else 0."""
    build, given, added = site.build.role("mask"), site.optional(3), None
    allowed = _restrictions(site, queries, keys)
    if given is not None:
        given = build.reshape(given, (1,) * (4 - given.rank) + given.shape)
        if missing := keys - given.shape[3]:
            given = build.concat([given, const(np.zeros((*given.shape[:3], missing), given.dtype))], 3)
            allowed.append(const(np.arange(keys) < keys - missing))
        if given.dtype == "bool":
            allowed.append(given)
        else:
            given = build.astype(given, "float32")
            allowed.append(build.op(ops.GreaterEqual(), given, -ops.FLOAT32_MAX))
            # A key with the lowest finite mask still wins over one that is forbidden.
            added = build.op(ops.Maximum(), given, forbidden / 2)
    sees = functools.reduce(functools.partial(build.op, ops.LogicalAnd()), allowed or [const([True])])
    any_key = site.build.role("any key")
    sees_any = any_key.reduce(ops.ReduceMax, any_key.astype(sees, "float32"), [-1])
    return build.op(ops.Where(), sees, added or const(0.0), const(forbidden)), sees_any


def _is_all(x: Node, value: float) -> bool:
    return x.is_const and bool((x.value == value).all())


def _by_group(build: Builder, rows: Node, shared: Node) -> Node:
    """`rows @ shared`. The heads that share keys and values are one taller matrix, so those are not copied."""
    product = build.matmul(build.reshape(rows, (*shared.shape[:2], -1, rows.shape[3])), shared)
    return build.reshape(product, (*rows.shape[:3], -1))


@converts("Attention")
def _attention(site: Site) -> list[Node]:
    site.attr("softmax_precision", 1)  # Every real type is computed in float32.
    role, shown = site.build.role, site.one_of("qk_matmul_output_mode", 0, 1, 2, 3)
    query = split_heads(role("query"), site[0], site.attr("q_num_heads", 0))
    key, value = (
        role(name).concat([*filter(None, [past]), split_heads(role(name), new, site.attr("kv_num_heads", 0))], 2)
        for name, new, past in (("key", site[1], site.optional(4)), ("value", site[2], site.optional(5)))
    )
    if key.shape[:3] != value.shape[:3] or key.shape[0] != query.shape[0] or query.shape[1] % key.shape[1]:
        raise InputError(f"its heads do not fit together: {[list(x.shape) for x in (query, key, value)]}")
    scaled = role("query").linear(query, site.attr("scale", 1 / math.sqrt(query.shape[3])))
    capped = scores = _by_group(role("scores"), scaled, role("key").move_axis(key, 2, 3))
    if (cap := site.attr("softcap", 0.0)) > 0:
        capped = role("capped").linear(role("cap").op(ops.Tanh(), role("cap").linear(scores, 1 / cap)), cap)
    mask, sees_any = _mask(site, query.shape[2], key.shape[2], FORBIDDEN)
    weights = role("weights").op(ops.Softmax(3), capped if _is_all(mask, 0) else role("masked").add(capped, mask))

    def silenced(x: Node) -> Node:
        return x if _is_all(sees_any, 1) else role("silenced").multiply(x, sees_any)

    results = [join_heads(site.build, silenced(_by_group(site.build, weights, value)), site[0]), key, value]
    if site.wants(3):
        exactly_masked = role("shown").add(capped, _mask(site, query.shape[2], key.shape[2], -math.inf)[0])
        results.append((scores, capped, exactly_masked, silenced(weights))[shown])
    return results


@converts("RotaryEmbedding")
def _rotary(site: Site) -> Node:
    settings = (site.attr(name, 0) for name in ("num_heads", "rotary_embedding_dim", "interleaved"))
    return rotated(site.build, site[0], site[1], site[2], site.optional(3), *settings)


def rotated(
    build: Builder, x: Node, cosines: Node, sines: Node, places: Node | None, heads: int, width: int, in_pairs: int
) -> Node:
    """As x * cos + swapped(x) * sin, with whole tables, so that the features are moved once."""
    if x.rank == 3 and (heads < 1 or x.shape[2] % heads):
        raise InputError(f"an input of {list(x.shape)} does not divide into {heads} heads")
    split = build.reshape(x, (*x.shape[:2], heads, -1)) if x.rank == 3 else x
    width = width or split.shape[3]
    if {cosines.shape[-1] * 2, sines.shape[-1] * 2} != {width} or width > split.shape[3]:
        raise InputError(f"its tables of {list(cosines.shape)} do not turn {width} of {split.shape[3]} features")
    features, half = np.arange(width), width // 2
    pair, second = np.divmod(features, 2) if in_pairs else np.divmod(features, half)[::-1]
    tables = []
    for name, given, signs in (("cosines", cosines, np.ones(width)), ("sines", sines, 2.0 * second - 1)):
        part = build.role(name)
        table = part.multiply(part.take(given, pair, -1), signs)
        table = table if places is None else part.take(table, places, 0)
        tables.append(part.unsqueeze(table, -2 if x.rank == 3 else -3))
    turned, partners = build.slice(split, 3, 0, width), np.lexsort((1 - second, pair))[2 * pair + second]
    swapped = build.role("swapped").take(turned, partners, 3)
    terms = [
        build.role(name).multiply(*operands) for name, *operands in zip(("own", "other"), (turned, swapped), tables)
    ]
    return build.reshape(build.concat([build.add(*terms), build.slice(split, 3, width, None)], 3), x.shape)


@converts("TensorScatter")
def _update_cache(site: Site) -> Node:
    build, cache, update, starts = site.build, site[0], site[1], site.optional(2) or const(0)
    axis, wraps = normal_axis(site.attr("axis", -2), cache.rank), site.one_of("mode", "linear", "circular") != "linear"
    size, count = cache.shape[axis], update.shape[axis]
    starts = build.reshape(starts, (-1, *[1] * (cache.rank - 1)))
    places = np.arange(size).reshape(-1, *[1] * (cache.rank - 1 - axis))
    if starts.is_const:
        rows = (places - starts.value) % size if wraps else places - starts.value
        written = np.take_along_axis(positions(update, cache.size), rows.clip(0, count - 1), axis)
        return rearrange(build, [cache, update], np.where((rows >= 0) & (rows < count), written, positions(cache)))
    # The NPU has no scatter, but it can select each new row at the place that is its own.
    where = build.role("place")
    first = where.astype(starts, "float32")
    if wraps:
        first = where.subtract(
            first, where.linear(where.op(ops.Floor(), where.linear(first, 1 / size, 0.5 / size)), size)
        )
    for at, row in enumerate(build.split(update, axis, count)):
        distance = where.op(ops.Abs(), where.subtract(first, (places - at) % size if wraps else places - at))
        cache = build.op(ops.Where(), where.op(ops.Less(), distance, 0.5), row, cache)
    return cache
