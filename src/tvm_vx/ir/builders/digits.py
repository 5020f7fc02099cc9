"""A dense layer with 8-bit weights whose input keeps about 24 bits.

The NN engine takes only weights of its input's type. So the input goes through it as columns of 8-bit digits, whose
results are then weighed and added. The weights are read once, and that is what a layer of few rows spends its time on.
"""

from weakref import WeakKeyDictionary

import numpy as np

from tvm_vx.formats import FP16, Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const
from tvm_vx.ir.graph import Node

DIGITS = "digits"
"""The role of the nodes that make them."""
# A digit lies within half the base of zero, and a little more after rounding.
_BASE, _COUNT = 250, 3
_WHOLE_STEPS = Format.of("uint8", 1, 128)
_LARGEST_SUM = 2.0**14
# The search quantizes one graph many times, and a tied table is both an embedding and a layer.
_ROWS: WeakKeyDictionary[Node, tuple[Node, Node]] = WeakKeyDictionary()


def in_8_bit_rows(table: Node) -> tuple[Node, Node]:
    """Its codes, and a column with the step of each row."""
    if table not in _ROWS:
        steps = np.maximum(table.value.max(1), -table.value.min(1))[:, None].clip(1e-30) / 127
        _ROWS[table] = const(np.rint(codes := table.value / steps, codes), _WHOLE_STEPS), const(steps)
    return _ROWS[table]


def _digits(build: Builder, x: Node, gains: Array, unit: float) -> Node:
    """An image with a channel for each input, a row for each of `x`, and a column for each digit."""
    columns = build.reshape(build.transpose(x, (1, 0)), (1, 1, -1, 1))
    rounded = build.op(ops.Floor(), build.linear(build.multiply(columns, gains.astype(np.float32)), 1, 0.5))
    # Each digit is what its rounding adds to the one before it.
    taps = const(np.array([[[[-_BASE * unit, unit]]]], np.float32))
    digits = build.op(ops.Conv2d(padding=(0, 1, 0, 0)), rounded, taps, const(np.zeros(1, np.float32)))
    return build.rounded(build.reshape(digits, (1, *x.shape[::-1], _COUNT)), Format.of("uint8", unit, 128))


def in_digits(layer: Node, peak: float) -> Node:
    """The input has to stay within `peak` of zero."""
    (x, weights, bias), build = layer.args, Builder(layer.origin)
    (codes, steps), count = in_8_bit_rows(weights), bias.size
    # A power of two, with which no sum can leave fp16.
    unit = 2.0 ** -np.ceil(np.log2(127 * 128 * x.shape[1] / _LARGEST_SUM))
    gains = _BASE / 2 / peak * _BASE ** np.arange(_COUNT, dtype=np.float64)
    filters, zeros = build.reshape(codes, (*codes.shape, 1, 1)), const(np.zeros(count, np.float32))
    sums = build.op(ops.Conv2d(), _digits(build.role(DIGITS), x, gains, unit), filters, zeros).with_format(FP16)
    worths = const((steps.value / unit / gains).astype(np.float32).reshape(count, 1, 1, _COUNT))
    total = build.role("total").op(ops.Conv2d(groups=count), build.op(ops.Convert(), sums), worths, bias)
    return build.transpose(build.reshape(total, layer.shape[::-1]), (1, 0))
