"""Backpropagation: one pass from the outputs tells how much a small error in any tensor moves them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_vx.formats import Array, Shape
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node
from tvm_vx.quantization.evaluation.derivatives import slopes_of
from tvm_vx.quantization.interpreter import Interpreter

Shares = Mapping[int, Array]
"""Of a node's gradient, by the position of the operand that gets each."""


def with_random_signs(weights: Array, random: np.random.Generator) -> Array:
    """A gradient whose product with an error has, on average, the square `sum(weights * error**2)`."""
    signs = 2 * random.integers(0, 2, np.shape(weights), np.int8) - 1
    return np.asarray(np.sqrt(weights).astype(np.float32) * signs)


def _summed_to(values: Array, shape: Shape) -> Array:
    """Undoes broadcasting."""
    axes = tuple(axis for axis, extent in enumerate(shape) if extent != values.shape[axis])
    return values.sum(axes, keepdims=True) if axes else values


def _swapped(weights: Array, groups: int) -> Array:
    """Filters from a layer's outputs to its inputs."""
    by_group = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
    return by_group.reshape(-1, *by_group.shape[2:])


def _through_a_convolution(conv: ops.Convolution, x: Array, weights: Array, gradient: Array) -> Array:
    filters, (top, left, bottom, right) = _swapped(weights, conv.groups), conv.padding
    operands = [gradient, filters, np.zeros(len(filters), np.float32)]
    if isinstance(conv, ops.Conv2dTranspose):
        # Outputs past its end hold only the bias.
        operands[0] = gradient[:, :, : gradient.shape[2] + min(bottom, 0), : gradient.shape[3] + min(right, 0)]
        padding = top, left, max(bottom, 0), max(right, 0)
        return ops.Conv2d(conv.strides, padding, conv.dilation, conv.groups).evaluate(operands)
    uncropped = ops.Conv2dTranspose(conv.strides, (top, left, 0, 0), conv.dilation, conv.groups)
    spare = np.subtract(uncropped.result_shape([each.shape for each in operands])[2:], x.shape[2:])
    return replace(uncropped, padding=(top, left, *spare)).evaluate(operands)


def _through_a_pool(pool: ops.Pool, x: Array, result: Array, gradient: Array) -> Array:
    top, left = pool.padding[:2]
    padded = np.pad(np.zeros_like(x), [(0, 0), (0, 0), pool.padding[::2], pool.padding[1::2]])
    targets = [view for _, _, view in pool.taps(padded, pool.kernel, result.shape[2:])]
    if isinstance(pool, ops.AvgPool2d):
        share = gradient / pool.window_sizes(x.shape)
        for target in targets:
            target += share
    else:
        left_over = gradient
        for target, (_, _, met) in zip(targets, pool.padded_taps(x, pool.kernel, -np.inf)):
            target += (share := left_over * (met == result))
            left_over = left_over - share
    return padded[:, :, top : top + x.shape[2], left : left + x.shape[3]]


def _through_a_norm(norm: ops.LayerNorm, x: Array, gain: Array, gradient: Array) -> Array:
    axes = tuple(norm.axes)
    x = x - x.mean(axes, keepdims=True) if norm.centre else x
    deviation = np.sqrt((x * x).mean(axes, keepdims=True) + norm.epsilon)
    normal, scaled = x / deviation, gradient * gain
    share = (scaled - normal * (scaled * normal).mean(axes, keepdims=True)) / deviation
    return np.asarray(share - share.mean(axes, keepdims=True) if norm.centre else share)


def _through_a_movement(move: ops.Movement, operands: Sequence[Array], gradient: Array) -> Shares:
    x = operands[0]
    match move:
        case ops.Reshape():
            return {0: gradient.reshape(x.shape)}
        case ops.Transpose(inverse=inverse):
            return {0: gradient.transpose(inverse)}
        case ops.Pad(before=before):
            return {0: gradient[tuple(slice(first, first + extent) for first, extent in zip(before, x.shape))]}
        case ops.Concat(axis=axis):
            return dict(enumerate(np.split(gradient, np.cumsum([each.shape[axis] for each in operands[:-1]]), axis)))
    places = move.evaluate([np.arange(x.size).reshape(x.shape), *operands[1:]])
    return {0: np.bincount(places.ravel(), gradient.ravel(), x.size).reshape(x.shape).astype(np.float32)}


def _to_the_first(operator: ops.Operator, operands: Sequence[Array], result: Array, gradient: Array) -> Any:
    """For operators whose other operands are constants. None for one that has no rule."""
    x = operands[0]
    match operator:
        case ops.Dense():
            return gradient @ operands[1]
        case ops.Convolution():
            return _through_a_convolution(operator, x, operands[1], gradient)
        case ops.Pool():
            return _through_a_pool(operator, x, result, gradient)
        case ops.Resize2d():
            rows, columns = (each.astype(np.float32) for each in operator.mixings(x.shape))
            return rows.T @ gradient @ columns
        case ops.Softmax(axis=axis):
            return result * (gradient - (gradient * result).sum(axis, keepdims=True))
        case ops.ReduceSum() | ops.ReduceMean():
            share = result.size / x.size if isinstance(operator, ops.ReduceMean) else 1
            return np.broadcast_to(gradient * share, x.shape)
        case ops.ReduceMax() | ops.ReduceMin():
            return gradient * (x == result)
        case ops.LayerNorm():
            return _through_a_norm(operator, x, operands[1], gradient)
    return None


def _holds_reals(node: Node) -> bool:
    """Codes count as the real values that they stand for."""
    return node.dtype.startswith("float") or node.is_a(ops.Quantize)


def _shares(node: Node, values: Interpreter, gradient: Array) -> Shares | None:
    """None where small errors have no proportional effect, or no rule says what it is."""
    operator, varying = (
        node.operator,
        [at for at, arg in enumerate(node.args) if _holds_reals(arg) and not arg.is_const],
    )
    if node.is_a(ops.Convert, ops.Coding, ops.Cast):
        return dict.fromkeys(varying, gradient) if _holds_reals(node) else None
    if operator.stepped or not _holds_reals(node) or node.is_a(ops.Item, ops.Opaque) or not varying:
        return None
    operands = [values[arg] for arg in node.args]
    if isinstance(operator, ops.Pointwise):
        slopes = slopes_of(operator, operands, varying).items()
        # A slope may be infinite where nothing is asked of the result.
        terms = {at: gradient * slope for at, slope in slopes}
        finite = {at: x if np.isfinite(x.sum()) else np.nan_to_num(x, posinf=0, neginf=0) for at, x in terms.items()}
        return {at: _summed_to(term, operands[at].shape) for at, term in finite.items()}
    if isinstance(operator, ops.Movement):
        return _through_a_movement(operator, operands, gradient)
    if isinstance(operator, ops.Matmul):
        a, b = operands
        products = gradient @ b.swapaxes(-1, -2), a.swapaxes(-1, -2) @ gradient
        return {at: _summed_to(products[at], operands[at].shape) for at in varying}
    share = _to_the_first(operator, operands, values[node], gradient)
    return None if share is None else {0: share}


class Backpropagation:
    def __init__(self, values: Interpreter, random: np.random.Generator) -> None:
        """`values` has run a sample, and kept every tensor."""
        self._values, self._random = values, random
        self._sums: dict[Node, Array] = {}
        self._pieces: dict[Node, list[tuple[ops.Slice, Array]]] = defaultdict(list)
        self._unexplained: set[Node] = set()

    def add(self, node: Node, gradient: Array) -> None:
        if not node.is_const:
            self._sums[node] = self._sums[node] + gradient if node in self._sums else gradient

    def add_unexplained(self, node: Node) -> None:
        """For a tensor that matters in a way that no slope tells. It then counts as if it were an output."""
        if not node.is_const:
            self._unexplained.add(node)

    def _gradient(self, node: Node) -> Array | None:
        if node in self._unexplained and node.is_real:
            values = np.nan_to_num(self._values[node], posinf=0, neginf=0).astype(np.float64)
            signal = values.size * (values.var() or np.mean(values**2) or 1)
            self.add(node, with_random_signs(np.full(node.shape, 1 / signal), self._random))
        if pieces := self._pieces.pop(node, None):
            whole = np.zeros(node.shape, np.float32)
            for cut, piece in pieces:
                cut.evaluate([whole])[...] += piece
            self.add(node, whole)
        return self._sums.pop(node, None)

    def _hand_on(self, node: Node, gradient: Array | None) -> None:
        if gradient is not None and isinstance(node.operator, ops.Slice) and node.rank:
            self._pieces[node.args[0]].append((node.operator, gradient))  # A long sequence has thousands.
            return
        shares = None if gradient is None else _shares(node, self._values, gradient)
        for at, arg in enumerate(node.args):
            if shares is not None and at in shares:
                self.add(arg, shares[at])
            else:
                self.add_unexplained(arg)

    def gradients(self) -> Iterator[tuple[Node, Array]]:
        """Of every tensor that matters, the last first."""
        for node in reversed(self._values.graph.nodes):
            gradient = self._gradient(node)
            if gradient is not None:
                yield node, gradient
            if gradient is not None or node in self._unexplained:
                self._hand_on(node, gradient)
