"""onnxruntime's own operators for attention."""

import functools
import math

import numpy as np

from tvm_vx.errors import UnsupportedError
from tvm_vx.frontend.onnx.attention import FORBIDDEN, join_heads, rotated, split_heads
from tvm_vx.frontend.onnx.dynamic import real_values
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders.attention import attention
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.builders.caches import written
from tvm_vx.ir.graph import Node


def _allowed(build: Builder, mask: Node, batch: int, keys: int) -> Node:
    """[batch, 1, 1 or queries, keys], from flags, from lengths, or from ends and then starts."""
    mask, places = build.astype(mask, "float32"), np.arange(keys, dtype=np.float32)
    if mask.rank in (2, 3):
        return build.op(ops.Greater(), build.reshape(mask, (mask.shape[0], 1, -1, mask.shape[-1])), 0.0)
    if mask.shape not in ((batch,), (2 * batch,)):
        raise UnsupportedError(f"a mask of {list(mask.shape)} is not supported")
    ends, *starts = build.split(build.reshape(mask, (-1, 1, 1, 1)), 0, mask.size // batch)
    before_the_end = build.op(ops.Greater(), ends, places)
    return (
        build.op(ops.LogicalAnd(), before_the_end, build.op(ops.LessEqual(), starts[0], places))
        if starts
        else before_the_end
    )


def _attended(site: Site, query: Node, key: Node, value: Node, mask: Node | None, bias: Node | None) -> Node:
    """Of operands with heads. The result has its heads joined."""
    build, queries, keys = site.build.role("mask"), query.shape[2], key.shape[2]
    filler, terms = max(site.attr("mask_filter_value", -10_000.0), FORBIDDEN), [*filter(None, [bias])]
    if mask is not None:
        terms.append(build.op(ops.Where(), _allowed(build, mask, query.shape[0], keys), const(0.0), const(filler)))
    if site.attr("unidirectional", 0) and queries > 1:
        terms.append(const(np.where(np.tri(queries, keys, keys - queries, bool), 0, FORBIDDEN), dtype="float32"))
    added = functools.reduce(build.add, terms) if terms else None
    scale = site.attr("scale", 0.0) or 1 / math.sqrt(query.shape[3])
    made = attention(site.build, query, site.build.move_axis(key, 2, 3), value, added, scale)
    return join_heads(site.build, made, site[0])


def _projected(
    site: Site, x: Node, weights: Node, mask: Node | None, past: Node | None, bias: Node | None
) -> list[Node]:
    for name in ("do_rotary", "past_present_share_buffer", "rotary_embedding_dim"):
        site.one_of(name, 0)
    build, sizes, made = site.build, site.attr("qkv_hidden_sizes", None) or 3, []
    offsets = build.split(site.optional(2) or const(np.zeros(weights.shape[1], np.float32)), 0, sizes)
    for name, columns, offset in zip(("query", "key", "value"), build.split(weights, 1, sizes), offsets):
        own = build.role(name)
        made.append(split_heads(own, own.dense(x, own.transpose(columns, (1, 0)), offset), site.attr("num_heads")))
    query, key, value = made
    if past is not None:
        key, value = (build.concat([build.take(past, np.array(at), 0), new], 2) for at, new in enumerate((key, value)))
    return [_attended(site, query, key, value, mask, bias), *([build.stack([key, value])] if site.wants(1) else [])]


@converts("com.microsoft.Attention")
def _self_attention(site: Site) -> list[Node]:
    return _projected(site, site[0], site[1], site.optional(3), site.optional(4), site.optional(5))


@converts("com.microsoft.QAttention")
def _quantized_self_attention(site: Site) -> list[Node]:
    x, weights = real_values(site, 0, 3, 6), real_values(site, 1, 4, 7)
    return _projected(site, x, weights, site.optional(5), site.optional(8), None)


@converts("com.microsoft.MultiHeadAttention")
def _attention(site: Site) -> list[Node]:
    if site[0].rank != 3 or site.optional(2) is None or any(site.inputs[8:]):
        raise UnsupportedError("packed operands, a shared buffer and beams are not supported")
    build, made = site.build, []
    sizes = [site[0].shape[2], site[0].shape[2], site[3].size - 2 * site[0].shape[2]] if site.optional(3) else []
    for at, name in enumerate(("query", "key", "value")):
        own, x = build.role(name), site[at]
        x = own.add(x, build.split(site[3], 0, sizes)[at]) if sizes and x.rank == 3 else x
        x = split_heads(own, x, site.attr("num_heads"))
        made.append(own.concat([site[5 + at], x], 2) if at and site.optional(5 + at) else x)
    query, key, value = made
    return [_attended(site, query, key, value, site.optional(4), site.optional(5)), key, value]


@converts("com.microsoft.RotaryEmbedding")
def _rotary(site: Site) -> Node:
    site.one_of("scale", 1.0)
    site.one_of("is_packed_batching", 0)
    build, x, places, width = site.build, site[0], site[1], site.attr("rotary_embedding_dim", 0)
    heads = site.attr("num_heads", 0) or x.shape[-1] // (width or 2 * site[2].shape[1])
    if places.rank < 2:  # It is only the first.
        places = build.add(build.reshape(places, (1, 1)), np.arange(x.shape[-2])[None])
    return rotated(build, x, site[2], site[3], places, heads, 2 * site[2].shape[1], site.attr("interleaved", 0))


def _cache(build: Builder, past: Node | None, rows: Node, places: Node, least: int) -> Node:
    size = max(past.shape[2] if past else 0, least)
    if size == rows.shape[2]:
        return rows
    past = past if past and past.size else const(np.zeros((*rows.shape[:2], 1, rows.shape[3]), np.float32))
    return written(build, build.pad(past, [0] * 4, [0, 0, size - past.shape[2], 0]), 2, places, rows)


@converts("com.microsoft.GroupQueryAttention")
def _grouped_attention(site: Site) -> list[Node]:
    """For one sequence, whose keys and values go into a cache behind those that it has."""
    site.one_of("softcap", 0.0)
    site.one_of("smooth_softmax", -1, 0)
    if site[0].shape[0] != 1 or any(site.inputs[9:]):
        raise UnsupportedError("it needs a batch of 1, and no positions, bias or sinks")
    build, where, count = site.build, site.build.role("positions"), site[0].shape[1]
    heads = site.attr("num_heads"), site.attr("kv_num_heads"), site.attr("kv_num_heads")
    is_packed = site.optional(1) is None
    given = build.split(split_heads(build, site[0], sum(heads)), 1, heads) if is_packed else [site[0], site[1], site[2]]
    query, key, value = (split_heads(build, x, own) for x, own in zip(given, heads))
    total = int(site[6].value.item()) if site[6].is_const else 0
    first = where.add(where.reshape(site[5], (1,)), 1 - count) if total != count else const([0])
    places, in_pairs = where.add(first, np.arange(count)), site.attr("rotary_interleaved", 0)
    if site.attr("do_rotary", 0):
        turn = site[7], site[8], where.unsqueeze(places, 0), 0, 2 * site[7].shape[1], in_pairs
        query, key = (rotated(build, x, *turn) for x in (query, key))
    key, value = (_cache(build, site.optional(at), x, places, total) for at, x in ((3, key), (4, value)))
    behind = where.subtract(
        where.unsqueeze(where.astype(places, "float32"), 1), np.arange(key.shape[2], dtype=np.float32)
    )
    sees = where.op(ops.Greater(), behind, -0.5)
    if (reach := site.attr("local_window_size", -1)) > 0:
        sees = where.op(ops.LogicalAnd(), sees, where.op(ops.Less(), behind, reach - 0.5))
    # The heads that share keys and values are one taller matrix, so those are not copied.
    rows, shared = build.reshape(query, (1, heads[1], -1, query.shape[3])), heads[0] // heads[1]
    mask = where.take(where.op(ops.Where(), sees, const(0.0), const(FORBIDDEN)), np.tile(np.arange(count), shared), 0)
    scale = site.attr("scale", 0.0) or 1 / math.sqrt(query.shape[3])
    made = attention(build, rows, build.move_axis(key, 2, 3), value, mask, scale)
    return [join_heads(build, build.reshape(made, query.shape), site[0]), key, value]
