"""Running a variant of a graph on calibration samples, and comparing its outputs with the graph's own."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph
from tvm_vx.package.state import State
from tvm_vx.parallel import in_two_halves
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.statistics.observation import Numbered, Observed, SampleGroup
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.tasks.detect.heads import Found
from tvm_vx.tasks.detect.measure import DetectorMeasure
from tvm_vx.verification.measure.parts import PartAccuracy

# Work is counted in multiply-accumulates, so that the same model always gets the same plan.
_WORK_PER_NODE, _WORK_PER_ELEMENT = 15_000, 12
_WORK_TO_BUILD_A_NODE = 2_000_000
_CHECK_WORK, _WORK_WORTH_A_FORK = 2.5e10, 1e9
# Making a plan's weights takes this much for each, so running it on more samples then adds little.
_WORK_PER_WEIGHT = 5_000
# A fork makes its own copies of the weights.
_MOST_WEIGHTS_IN_A_FORK = 30_000_000


@dataclass(frozen=True)
class Errors:
    """Each array has a row for each sample and a column for each part, as `Measure.noise` gives them."""

    alone: Array
    streamed: Array | None
    """Where the samples run in a row, each on the state that the last one left."""
    apart: Sequence[Array] = ()
    """For each group of samples that is judged apart."""
    task_score: float | None = None


class Noise(Protocol):
    """What a `Measure` offers, as far as a search needs it."""

    owners: Array
    ceilings: Array

    def noise(self, at: int, outputs: Sequence[Array]) -> Array: ...

    def weights(self, at: int, outputs: Sequence[Array], of_parts: Array) -> dict[int, Array]: ...

    def figures(self, noise: Array) -> list[PartAccuracy]: ...


MeasureOf = Callable[[Sequence[Sequence[Array]], SampleGroup | None], Noise]
"""From the expected outputs of some samples, and the group that they are if they are judged apart."""


Run = Callable[[Sample], Sequence[Array]]


def _in_parts(rows: Sequence[Array], lengths: Sequence[int]) -> Iterator[Sequence[Array]]:
    for end, length in zip(itertools.accumulate(lengths), lengths):
        yield rows[end - length : end]


def work_of(graph: Graph) -> int:
    nodes = (node for node in graph.nodes if not node.is_const)
    return sum(_WORK_PER_NODE + _WORK_PER_ELEMENT * node.size + node.products for node in nodes)


def _weights_in(graph: Graph) -> int:
    return sum(each.size for each in {node.args[1] for node in graph.nodes if node.is_a(ops.Weighted)})


def is_worth_a_fork(graph: Graph, runs: int) -> bool:
    weights = _weights_in(graph)
    return runs * work_of(graph) + _WORK_PER_WEIGHT * weights > _WORK_WORTH_A_FORK and weights < _MOST_WEIGHTS_IN_A_FORK


def affordable_samples(graph: Graph, observed: Observed) -> tuple[list[Numbered], int]:
    """As many as each plan can be run on, and how many of the first of them were set aside."""
    room = max(int(max(_CHECK_WORK, _WORK_PER_WEIGHT * _weights_in(graph)) / work_of(graph)), 6)
    aside = observed.set_aside[: max(room // 2, 3)]
    return [*aside, *observed.fitted[: room - len(aside)]], len(aside)


def _copied_outputs(interpreter: Interpreter, sample: Sample) -> list[Array]:
    return [each.copy() for each in interpreter.run(sample)]


class KeptOutputs:
    """A graph's outputs, for those who ask about the same samples."""

    def __init__(self, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        self._kept: dict[int, tuple[Sample, list[Array]]] = {}

    def of(self, samples: Sequence[Sample]) -> list[list[Array]]:
        missing = [sample for sample in samples if id(sample) not in self._kept]
        jobs = [partial(_copied_outputs, self.interpreter, sample) for sample in missing]
        made = in_two_halves(jobs, is_worth_a_fork(self.interpreter.graph, len(jobs)))
        self._kept |= {id(sample): (sample, outputs) for sample, outputs in zip(missing, made)}
        return [self._kept[id(sample)][1] for sample in samples]


class PlanEvaluator:
    def __init__(
        self,
        reference: KeptOutputs,
        kept: Sequence[Numbered],
        set_aside: int,
        measure: MeasureOf,
        feeds: Mapping[str, int],
        apart: Sequence[SampleGroup] = (),
    ) -> None:
        """The first `set_aside` of `kept` set no range.

        `feeds` gives, for each input that a stream carries, the position of its next value among the outputs.
        """
        self.graph, self.kernels, self.feeds = reference.interpreter.graph, reference.interpreter.kernels, feeds
        self.samples, self.set_aside = [sample for _, sample in kept], set_aside
        self.work, self.is_worth_a_fork = work_of(self.graph), is_worth_a_fork(self.graph, len(kept))
        self.is_slow_to_build = _WORK_TO_BUILD_A_NODE * len(self.graph.nodes) > self.work * len(kept)
        """Whether making a variant takes longer than running it."""
        self._frames = [sample for _, sample in sorted(kept, key=lambda each: each[0])] if feeds else []
        self.measure = measure(reference.of(self.samples), None)
        stream = list(self._stream(reference.interpreter))
        self.stream_measure = measure([outputs for _, outputs in stream], None) if feeds else None
        self.streamed_samples = [sample for sample, _ in stream]
        """Each with the state that the graph itself left."""
        self.apart = [(group, measure(reference.of(group.samples), group)) for group in apart]

    def _stream(self, interpreter: Interpreter) -> Iterator[tuple[Sample, list[Array]]]:
        state = State({}, self.feeds)
        for frame in self._frames:
            sample = frame | state.values
            outputs = _copied_outputs(interpreter, sample)
            state.advance(outputs)
            yield sample, outputs

    def _streamed_noise(self, interpreter: Interpreter) -> Array | None:
        if (measure := self.stream_measure) is None:
            return None
        return np.array([measure.noise(at, outputs) for at, (_, outputs) in enumerate(self._stream(interpreter))])

    def interpreter(self, variant: Graph) -> Interpreter:
        return Interpreter(variant, self.kernels, read_only=True, reuse_buffers=True)

    def _judged(self, run: Run, measure: Noise, at: int, sample: Sample) -> tuple[Array, Found | None]:
        outputs = run(sample)
        return measure.noise(at, outputs), measure.detections(outputs) if isinstance(measure, DetectorMeasure) else None

    def _errors(self, interpreter: Interpreter, run: Run, may_fork: bool) -> Errors:
        sets = [(self.measure, self.samples), *((measure, group.samples) for group, measure in self.apart)]
        jobs = [partial(self._judged, run, measure, *each) for measure, samples in sets for each in enumerate(samples)]
        noises, found = zip(*in_two_halves(jobs, may_fork and self.is_worth_a_fork))
        alone, *apart = (np.array(rows) for rows in _in_parts(noises, [len(samples) for _, samples in sets]))
        score = self.measure.score(found[: len(alone)]) if isinstance(self.measure, DetectorMeasure) else None
        return Errors(alone, self._streamed_noise(interpreter), apart, score)

    def errors(self, variant: Graph, may_fork: bool = True) -> Errors:
        interpreter = self.interpreter(variant)
        return self._errors(interpreter, interpreter.run, may_fork)

    def errors_of(self, variant: KeptOutputs) -> Errors:
        return self._errors(variant.interpreter, lambda sample: variant.of([sample])[0], may_fork=True)
