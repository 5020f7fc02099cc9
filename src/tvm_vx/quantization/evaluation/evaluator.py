"""Running a variant of a graph on calibration samples, and comparing its outputs with the graph's own."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph
from tvm_vx.package.state import State
from tvm_vx.parallel import in_two_halves
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.statistics.observation import Numbered, Observed, SampleGroup
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.tasks.measure import TaskMeasure
from tvm_vx.tasks.task import Score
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
    scores: Sequence[Score] = ()
    """A task's, on the samples as they were given."""
    other_scores: Sequence[Score] = ()
    """On the stream, and on the groups that are judged apart."""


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
_Judged = tuple[Array, Any]
"""One sample's noise, and its task's result."""


def _in_parts(rows: Sequence[_Judged], lengths: Sequence[int]) -> Iterator[Sequence[_Judged]]:
    for end, length in zip(itertools.accumulate(lengths), lengths):
        yield rows[end - length : end]


def _judged(measure: Noise, at: int, outputs: Sequence[Array]) -> _Judged:
    return measure.noise(at, outputs), measure.result(outputs) if isinstance(measure, TaskMeasure) else None


def _summed(measure: Noise, judged: Sequence[_Judged]) -> tuple[Array, list[Score]]:
    noises, results = zip(*judged)
    return np.array(noises), measure.scores(results) if isinstance(measure, TaskMeasure) else []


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

    def _streamed(self, interpreter: Interpreter) -> tuple[Array | None, list[Score]]:
        if (measure := self.stream_measure) is None:
            return None, []
        return _summed(measure, [_judged(measure, at, x) for at, (_, x) in enumerate(self._stream(interpreter))])

    def interpreter(self, variant: Graph) -> Interpreter:
        return Interpreter(variant, self.kernels, read_only=True, reuse_buffers=True)

    def _errors(self, interpreter: Interpreter, run: Run, may_fork: bool) -> Errors:
        def job(measure: Noise, at: int, sample: Sample) -> _Judged:
            return _judged(measure, at, run(sample))

        sets = [(self.measure, self.samples), *((measure, group.samples) for group, measure in self.apart)]
        jobs = [partial(job, measure, *each) for measure, samples in sets for each in enumerate(samples)]
        judged = _in_parts(in_two_halves(jobs, may_fork and self.is_worth_a_fork), [len(each) for _, each in sets])
        (alone, scores), *apart = (_summed(measure, rows) for (measure, _), rows in zip(sets, judged))
        streamed, others = self._streamed(interpreter)
        return Errors(
            alone, streamed, [noise for noise, _ in apart], scores, others + [x for _, own in apart for x in own]
        )

    def errors(self, variant: Graph, may_fork: bool = True) -> Errors:
        interpreter = self.interpreter(variant)
        return self._errors(interpreter, interpreter.run, may_fork)

    def errors_of(self, variant: KeptOutputs) -> Errors:
        return self._errors(variant.interpreter, lambda sample: variant.of([sample])[0], may_fork=True)
