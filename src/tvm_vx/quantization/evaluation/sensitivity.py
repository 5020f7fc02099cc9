"""How much noise reaches a model's outputs from rounding one tensor or one layer alone.

For each sample, one pass back from the outputs gives every tensor's gradient. A change's own error times that
gradient is what it does to the outputs, so the rest of the graph is never run for a change.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tvm_vx.formats import Array, Format, Shape
from tvm_vx.ir import ops
from tvm_vx.ir.builders.activations import clip_limits
from tvm_vx.ir.graph import Node
from tvm_vx.parallel import in_two_halves
from tvm_vx.quantization.evaluation.evaluator import Noise, PlanEvaluator
from tvm_vx.quantization.evaluation.gradients import Backpropagation, with_random_signs
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.interpreter.flat_kernels import rounding_step
from tvm_vx.quantization.interpreter.storage import Constant, Step, Storage, execute
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.verification.measure.parts import WELL_ABOVE_THE_FLOOR_DB

_WORK, _FEWEST_PASSES, _MOST_PASSES = 4e9, 12, 48
_WORK_BACK_THROUGH_A_NODE = 500_000
_USUAL_TARGET_DB = 30.0
# With fewer channels than this, columns are told apart too, so that chance averages out.
_ENOUGH_CHANNELS = 8
_RUINED = 1e100
_LONGEST_STREAM = 64


@dataclass
class Change:
    """A departure from the real-valued graph."""

    roundings: dict[Node, Format] = field(default_factory=dict)
    input_roundings: dict[Node, Format] = field(default_factory=dict)
    weights: dict[Node, tuple[Node, Node]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Pass:
    measure: Noise
    samples: Mapping[int, Sample]
    """By their number in the measure. Several are a stream, in which an error lives on in the state."""
    share: float


def _part_weights(measure: Noise) -> Array:
    """Parts of which less is asked count for less, and so do those that only guide."""
    asked = np.clip(np.nan_to_num(measure.ceilings, neginf=WELL_ABOVE_THE_FLOOR_DB), 0, _USUAL_TARGET_DB)
    return np.asarray(10 ** ((asked - _USUAL_TARGET_DB) / 10))


def _by_channel(gradient: Array, error: Array) -> Array:
    """Errors within a channel may add up, as a wrong bias does. Those of different channels are taken as unrelated."""
    if gradient.ndim < 2 or (gradient.ndim == 2 and len(gradient) == 1):
        return np.asarray(gradient * error, np.float64)
    axes = [*range(gradient.ndim)]
    kept = [1] if gradient.shape[1] >= _ENOUGH_CHANNELS else [1, 0 if gradient.ndim == 2 else axes[-1]]
    return np.asarray(np.einsum(gradient, axes, error, axes, kept), np.float64)


def _adds_rounding(node: Node, change: Change) -> bool:
    """A copy or a clip of what is already rounded adds none."""
    is_a_copy = node.copies_values or clip_limits(node) is not None
    return not (is_a_copy and all(arg in change.roundings for arg in node.data_args))


class _Probes:
    """Computes what each change does to the nodes that it touches."""

    def __init__(self, evaluator: PlanEvaluator, changes: Sequence[Change]) -> None:
        graph, self._kernels = evaluator.graph, evaluator.kernels
        self._values, self._next_state = (
            Interpreter(graph, self._kernels, read_only=True),
            graph.carried(evaluator.feeds),
        )
        self._spare: dict[tuple[str, Shape], Storage] = {}
        self._constants: dict[Node, Storage] = {}
        self._count, self._probes = len(changes), defaultdict[Node, list[tuple[int, Callable[[], Array]]]](list)
        for number, change in enumerate(changes):
            rounded = (node for node in change.roundings if _adds_rounding(node, change))
            for node in dict.fromkeys([*change.weights, *change.input_roundings, *rounded]):
                self._probes[node].append((number, partial(self._error, node, *self._changed(node, change))))

    def _storage(self, role: str, shape: Shape) -> Storage:
        if (role, shape) not in self._spare:
            self._spare[role, shape] = Storage(shape, "float32")
        return self._spare[role, shape]

    def _layer_steps(self, layer: Node, change: Change, result: Storage) -> list[Step]:
        x, steps = self._values.storage(layer.args[0]), []
        if stored := change.input_roundings.get(layer):
            steps.append(rounding_step(x, stored, x := self._storage("input", layer.args[0].shape)))
        operands = change.weights.get(layer, layer.args[1:])
        constants = [self._constants.setdefault(each, Constant(each.value)) for each in operands]
        return [*steps, *self._kernels.steps(layer, [x, *constants], result)]

    def _changed(self, node: Node, change: Change) -> tuple[list[Step], Array]:
        """Steps that give the node's value under the change, and where they leave it."""
        result, source, steps = self._storage("result", node.shape), self._values.storage(node), []
        if node in change.weights or node in change.input_roundings:
            steps, source = self._layer_steps(node, change, result), result
        if stored := change.roundings.get(node):
            steps.append(rounding_step(source, stored, result))
        if isinstance(concat := node.operator, ops.Concat):
            ends = np.cumsum([arg.shape[concat.axis] for arg in node.args[:-1]])
            parts = zip(node.args, np.split(result.array, ends, concat.axis))
            steps += [(np.copyto, (part, self._values[arg])) for arg, part in parts if arg in change.roundings]
        return steps, result.array

    def _error(self, node: Node, steps: list[Step], changed: Array) -> Array:
        execute(steps)
        return np.asarray(np.subtract(changed, self._values[node], changed))

    def _backpropagation(self, measure: Noise, at: int, sample: Sample, random: np.random.Generator) -> Backpropagation:
        weights = measure.weights(at, self._values.run(sample), _part_weights(measure))
        backwards = Backpropagation(self._values, random)
        for position, node in enumerate(self._values.graph.outputs):
            if position in weights:
                backwards.add(node, with_random_signs(weights[position], random))
            elif position in measure.owners:
                backwards.add_unexplained(node)
        return backwards

    def _gradients(self, each: _Pass, seed: int) -> Iterator[tuple[Node, Array]]:
        """From the last sample to the first, which is backpropagation through time."""
        random, of_state = np.random.default_rng(seed), dict[Node, Array]()
        for at, sample in reversed(list(each.samples.items())):
            backwards = self._backpropagation(each.measure, at, sample, random)
            while of_state:
                state, gradient = of_state.popitem()
                backwards.add(self._next_state[state], gradient)
            for node, gradient in backwards.gradients():
                if node in self._next_state:
                    of_state[node] = gradient
                yield node, gradient

    def noises(self, each: _Pass, seed: int) -> Array:
        # The time steps of a layer add up, since they share their weights' errors.
        effects: dict[tuple[int, str, str, Shape], Array | float] = defaultdict(float)
        for node, gradient in self._gradients(each, seed):
            for number, error in self._probes.get(node, ()):
                effects[number, node.origin.role, node.op, node.shape] += _by_channel(gradient, error())
        noises = np.zeros(self._count)
        for (number, *_), effect in effects.items():
            noises[number] += np.sum(np.square(effect))
        return each.share * np.nan_to_num(noises, nan=_RUINED, posinf=_RUINED)


def _stream_passes(measure: Noise, stream: Sequence[Sample], frames: int) -> list[_Pass]:
    """At least two stretches of the stream, with about this many frames in all."""
    length = min(len(stream), frames // 2, _LONGEST_STREAM)
    starts = np.linspace(0, len(stream) - length, frames // length).round().astype(int).tolist()
    share = 1 / (length * len(starts))
    return [_Pass(measure, {at: stream[at] for at in range(first, first + length)}, share) for first in starts]


def _passes(evaluator: PlanEvaluator) -> list[_Pass]:
    """Samples of every kind take part. Those that were set aside show what a tight range cuts off."""
    work = evaluator.work + _WORK_BACK_THROUGH_A_NODE * len(evaluator.graph.nodes)
    count = int(np.clip(_WORK / work, _FEWEST_PASSES, _MOST_PASSES))
    samples, apart = evaluator.samples, evaluator.apart
    chosen = np.linspace(0, len(samples) - 1, count).round().astype(int).tolist()
    passes = [_Pass(evaluator.measure, {at: samples[at]}, 1 / count) for at in chosen]
    if evaluator.stream_measure:
        passes += _stream_passes(evaluator.stream_measure, evaluator.streamed_samples, 4 * count)
    for group, measure in apart:
        taken = group.samples[: max(count // len(apart), 1)]
        passes += [_Pass(measure, {at: sample}, 1 / len(taken)) for at, sample in enumerate(taken)]
    return passes


@np.errstate(all="ignore")
def sensitivities(evaluator: PlanEvaluator, changes: Sequence[Change]) -> list[float]:
    """The noise that each change makes alone, summed over the parts of the outputs."""
    probes = _Probes(evaluator, changes)
    jobs = [partial(probes.noises, each, seed) for seed, each in enumerate(_passes(evaluator))]
    return [float(each) for each in np.sum(in_two_halves(jobs, evaluator.is_worth_a_fork), 0)]
