"""Making the one node of attention from operands with any leading axes."""

import math

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.graph import Node


def attention(build: Builder, queries: Node, keys: Node, values: Node, mask: Node | None, scale: float) -> Node:
    """`softmax(scale * queries @ keys + mask) @ values`, so `keys` has its tokens last."""
    heads = ops.broadcast_shape(*(each.shape[:-2] for each in (queries, keys, values, *filter(None, [mask]))))

    def by_head(x: Node) -> Node:
        return build.reshape(build.broadcast(x, (*heads, *x.shape[-2:])), (-1, *x.shape[-2:]))

    operands = [*map(by_head, (queries, keys, values))]
    if mask is not None:
        mask = const(mask.value.clip(-ops.FLOAT32_MAX)) if mask.is_const else mask  # Some chips abort on infinity.
        mask = build.reshape(mask, (1,) * (2 - mask.rank) + mask.shape)
        operands.append(
            build.reshape(mask, (1, *mask.shape[-2:])) if math.prod(mask.shape[:-2]) == 1 else by_head(mask)
        )
    result = build.op(ops.Attention(float(scale)), *operands)
    return build.reshape(result, (*heads, *result.shape[1:]))
