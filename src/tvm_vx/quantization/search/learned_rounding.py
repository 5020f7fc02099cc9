"""Rounding a layer's weights so that their errors cancel on the inputs that the layer really gets.

The weights of one input after another are rounded, and those still to come make up for each error as far as their
inputs predict its own. (Frantar et al., "GPTQ".)
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from tvm_vx.formats import Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node
from tvm_vx.parallel import Job
from tvm_vx.progress import progress
from tvm_vx.quantization.evaluation.evaluator import is_worth_a_fork
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.plan import TensorPlan, names
from tvm_vx.quantization.rounding.offsets import packed_offsets
from tvm_vx.quantization.rounding.weights import keeps_its_numbers, weight_format
from tvm_vx.runtime.inputs.samples import Sample

# Inputs make up for each other in blocks of at most this many, which bounds time and memory.
_WIDEST_BLOCK = 768
_ROWS_FOR_AN_INPUT, _LEAST_ROWS = 16, 4_096
_DAMPING = 0.01
_MOST_STEPS = 128
_COLUMNS_AT_ONCE = 32


def _patches(layer: Node, x: Array, most: int, random: np.random.Generator) -> Array:
    """[rows, inputs]: what the weights meet at some of the layer's positions."""
    if layer.is_a(ops.Dense):
        return x[random.permutation(len(x))[:most]]
    conv, (batch, _, height, width) = layer.as_(ops.Conv2d), layer.shape
    places = random.choice(batch * height * width, min(most, batch * height * width), replace=False)
    image, *corners = np.unravel_index(places, (batch, height, width))
    rows, columns = (
        corner[:, None] * stride - before + np.arange(taps) * dilation
        for corner, stride, before, taps, dilation in zip(
            corners, conv.strides, conv.padding, layer.args[1].shape[2:], conv.dilation
        )
    )
    rows, columns = rows[:, :, None], columns[:, None, :]
    inside = (rows >= 0) & (rows < x.shape[2]) & (columns >= 0) & (columns < x.shape[3])
    met = x[image[:, None, None], :, rows.clip(0, x.shape[2] - 1), columns.clip(0, x.shape[3] - 1)] * inside[..., None]
    return np.asarray(met.transpose(0, 3, 1, 2).reshape(len(places), -1))


class Covariance:
    """Of a layer's inputs. Arrays have a leading axis for each block of each group."""

    def __init__(self, layer: Node) -> None:
        self._groups, self._inputs = layer.as_(ops.Windowed).groups, math.prod(layer.args[1].shape[1:])
        self._blocks = -(-self._inputs // _WIDEST_BLOCK)
        self.width = -(-self._inputs // self._blocks)
        self._count, self._origin = 0, np.zeros((), np.float32)
        self._sums = np.zeros((self._groups * self._blocks, self.width))
        self._products = np.zeros((*self._sums.shape, self.width), np.float32)
        self._waiting: list[Array] = []
        self._order = np.zeros((), int)

    def _blocked(self, rows: Array) -> Array:
        """From [groups, rows, inputs]."""
        padded = np.pad(rows, [(0, 0), (0, 0), (0, self._blocks * self.width - self._inputs)])
        blocks = padded.reshape(self._groups, -1, self._blocks, self.width).swapaxes(1, 2)
        return blocks.reshape(self._groups * self._blocks, -1, self.width)

    def add(self, patches: Array) -> None:
        self._waiting.append(patches)
        if sum(map(len, self._waiting)) >= self.width // 4:
            self._take_in()

    def _take_in(self) -> None:
        patches, self._waiting = np.concatenate(self._waiting), []
        rows = self._blocked(patches.reshape(len(patches), self._groups, -1).swapaxes(0, 1))
        # Around a first guess of the mean, since float32 would lose a small variance beside a large offset.
        self._origin = self._origin if self._count else rows.mean(1, keepdims=True)
        rows = rows - self._origin
        self._count += len(patches)
        self._sums += rows.sum(1)
        self._products += rows.swapaxes(1, 2) @ rows

    def finish(self) -> bool:
        """Turns the sums into the factors by which errors are handed on. False if the inputs tell nothing."""
        if self._waiting:
            self._take_in()
        matrix = self._products - self._sums[:, :, None] * self._sums[:, None, :] / self._count
        spreads = np.diagonal(matrix, axis1=1, axis2=2).clip(0)
        if not np.isfinite(matrix).all() or not spreads.any():
            return False
        spreads = spreads + _DAMPING * np.where(spreads.any(1), spreads.mean(1), 1)[:, None]
        # Few samples show correlations that are chance. This is the share of them to distrust (Chen et al., "OAS").
        seen = (matrix**2 / spreads[:, :, None] / spreads[:, None, :] * (1 - np.eye(self.width))).sum((1, 2))
        chance = np.minimum((seen + self.width**2) / ((self._count + 1) * seen.clip(1e-9)), 1)
        matrix *= 1 - chance[:, None, None]
        matrix[:, range(self.width), range(self.width)] = spreads
        # The liveliest inputs go first, while there are many left to make up for them.
        self._order = np.argsort(-spreads, 1, kind="stable")
        last_first, blocks = self._order[:, ::-1], np.arange(len(matrix))[:, None, None]
        try:
            lower = np.linalg.cholesky(matrix[blocks, last_first[:, :, None], last_first[:, None, :]])[:, ::-1, ::-1]
        except np.linalg.LinAlgError:  # The inputs are so small that float32 has lost their products.
            return False
        self._products = (lower / np.diagonal(lower, axis1=1, axis2=2)[:, None, :]).astype(np.float32)
        return True

    def codes(self, weights: Array, stored: Format) -> Array:
        low, high = np.divide(stored.limits, stored.scale).round()
        steps = self._blocked((weights / np.float32(stored.scale)).reshape(self._groups, -1, self._inputs))
        exact = np.take_along_axis(steps, self._order[:, None, :], 2).swapaxes(1, 2).copy()
        errors, shares = np.zeros_like(exact), self._products.swapaxes(1, 2)
        for first in range(0, self.width, _COLUMNS_AT_ONCE):
            wanted = shares[:, first : first + _COLUMNS_AT_ONCE, :first] @ errors[:, :first]
            for at in range(first, first + wanted.shape[1]):
                recent = shares[:, at : at + 1, first:at] @ errors[:, first:at]
                errors[:, at] = exact[:, at] - np.rint(exact[:, at] + wanted[:, at - first] + recent[:, 0]).clip(
                    low, high
                )
        np.put_along_axis(steps, self._order[:, None, :], np.rint(exact - errors).swapaxes(1, 2), 2)
        rows = steps.reshape(self._groups, self._blocks, -1, self.width).swapaxes(1, 2)
        return np.asarray(rows.reshape(len(weights), -1)[:, : self._inputs].reshape(weights.shape) + stored.zero_point)


class LearnedRounding:
    """Looks at the samples when it is first asked."""

    def __init__(self, reference: Interpreter, samples: Sequence[Sample]) -> None:
        self._reference, self._samples = reference, samples
        self._known: dict[tuple[str, Format], bytes] = {}
        self._covariances: dict[str, Covariance] | None = None
        self._steps: dict[str, list[Node]] = defaultdict(list)
        for node, name in names(reference.graph).items():
            if node.is_a(ops.Conv2d, ops.Dense) and not keeps_its_numbers(node):
                self._steps[name].append(node)

    @contextlib.contextmanager
    def learning_meanwhile(self, is_wanted: bool) -> Iterator[None]:
        """Looks at the samples on another core, while the caller does something else."""
        is_worth_it = (
            is_wanted and self._covariances is None and is_worth_a_fork(self._reference.graph, len(self._samples))
        )
        with Job(self._learned, is_worth_it) as job:
            yield
            if job.is_started:
                self._covariances = job.result()

    def _learned(self) -> dict[str, Covariance]:
        shared = {name: steps for name, steps in self._steps.items() if len({step.args[1] for step in steps}) == 1}
        # A long sequence has more steps than its layer needs rows.
        shared = {name: steps[:: -(-len(steps) // _MOST_STEPS)] for name, steps in shared.items()}
        random = np.random.default_rng(0)
        found = {name: Covariance(steps[0]) for name, steps in shared.items()}

        def take_in(name: str) -> None:
            rows = max(_ROWS_FOR_AN_INPUT * found[name].width, _LEAST_ROWS) // len(self._samples) // len(shared[name])
            for step in shared[name]:
                found[name].add(_patches(step, self._reference[step.args[0]], rows + 1, random))

        program = self._reference.watched({steps[-1]: partial(take_in, name) for name, steps in shared.items()})
        for sample in progress(self._samples, "Learning the rounding"):
            self._reference.run(sample, program)
        return {name: covariance for name, covariance in found.items() if covariance.finish()}

    def rounding_offsets(self, layer: str, given: TensorPlan, levels: int) -> bytes:
        if layer not in self._steps or given.format is None:
            return b""
        if self._covariances is None:
            self._covariances = self._learned()
        if layer not in self._covariances:
            return b""
        _, weights, bias = self._steps[layer][0].args
        stored = weight_format(weights.value, bias.value, given.format, levels)
        if (layer, stored) not in self._known:
            codes = self._covariances[layer].codes(weights.value, stored)
            self._known[layer, stored] = packed_offsets(codes, stored.encode(weights.value))
        return self._known[layer, stored]
