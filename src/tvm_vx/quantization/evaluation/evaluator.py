"""How much noise reaches a model's outputs: from one tensor or layer alone, or from a whole plan."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from tvm_vx.formats import Array, Format
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.progress import progress
from tvm_vx.quantization.interpreter import Interpreter, Kernels, Step, Storage, execute, rounding_step
from tvm_vx.quantization.statistics.observation import Numbered, Observed, SampleGroup
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.tasks.detect.measure import DetectorMeasure
from tvm_vx.verification.measure.parts import WELL_ABOVE_THE_FLOOR_DB, PartAccuracy

# Work is counted in multiply-accumulates, so that the same model always gets the same plan.
_WORK_PER_NODE, _WORK_PER_ELEMENT = 15_000, 12
_SENSITIVITY_WORK, _CHECK_WORK = 4e11, 2.5e10
# Making a plan's weights takes this much for each, so running it on more samples then adds little.
_WORK_PER_WEIGHT = 5_000
# Tensors that a trial overwrites are copied and put back, or past this size computed again.
_MOST_SAVED_BYTES = 24 << 20


@dataclass
class Change:
    """A departure from the real-valued graph."""

    roundings: dict[Node, Format] = field(default_factory=dict)
    input_roundings: dict[Node, Format] = field(default_factory=dict)
    weights: dict[Node, tuple[Node, Node]] = field(default_factory=dict)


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

    def figures(self, noise: Array) -> list[PartAccuracy]: ...


MeasureOf = Callable[[Sequence[Sequence[Array]], SampleGroup | None], Noise]
"""From the expected outputs of some samples, and the group that they are if they are judged apart."""
_USUAL_TARGET_DB = 30.0


def _weighted(measure: Noise, at: int, outputs: Sequence[Array]) -> float:
    """The noise of all parts. Those of which less is asked count for less, and so do those that only guide."""
    asked = np.clip(np.nan_to_num(measure.ceilings, neginf=WELL_ABOVE_THE_FLOOR_DB), 0, _USUAL_TARGET_DB)
    return float(measure.noise(at, outputs) @ 10 ** ((asked - _USUAL_TARGET_DB) / 10))


def _work_of(graph: Graph) -> int:
    nodes = (node for node in graph.nodes if not node.is_const)
    return sum(_WORK_PER_NODE + _WORK_PER_ELEMENT * node.size + node.products for node in nodes)


def affordable_samples(graph: Graph, observed: Observed) -> tuple[list[Numbered], int]:
    """As many as each plan can be run on, and how many of the first of them were set aside."""
    weights = sum(each.size for each in {node.args[1] for node in graph.nodes if node.is_a(ops.Weighted)})
    room = max(int(max(_CHECK_WORK, _WORK_PER_WEIGHT * weights) / _work_of(graph)), 6)
    aside = observed.set_aside[: max(room // 2, 3)]
    return [*aside, *observed.fitted[: room - len(aside)]], len(aside)


class PlanEvaluator:
    """Compares variants of a graph with the graph itself, on the samples that were set aside and some others."""

    def __init__(
        self,
        reference: Interpreter,
        kernels: Kernels,
        kept: Sequence[Numbered],
        set_aside: int,
        measure: MeasureOf,
        feeds: Mapping[str, int],
        apart: Sequence[SampleGroup] = (),
    ) -> None:
        """`feeds` gives, for each input that a stream carries, the position of its next value among the outputs."""
        self._reference, self._kernels, self._feeds = reference, kernels, feeds
        self._work = _work_of(reference.graph)
        self.samples, self.set_aside = [sample for _, sample in kept], set_aside
        self._frames = [sample for _, sample in sorted(kept, key=lambda each: each[0])] if feeds else []
        self.measure = measure(self._expected(self.samples), None)
        self.stream_measure = measure(list(self._stream(reference)), None) if feeds else None
        self.apart = [(group, measure(self._expected(group.samples), group)) for group in apart]

    def _expected(self, samples: Sequence[Sample]) -> list[list[Array]]:
        return [[each.copy() for each in self._reference.run(sample)] for sample in samples]

    def _stream(self, interpreter: Interpreter) -> Iterator[list[Array]]:
        state: Sample = {}
        for sample in self._frames:
            outputs = [each.copy() for each in interpreter.run(sample | state)]
            state = {name: outputs[at] for name, at in self._feeds.items()}
            yield outputs

    def errors(self, variant: Graph) -> Errors:
        interpreter = Interpreter(variant, self._kernels, read_only=True, reuse_buffers=True)
        alone, found = [], []
        for at, sample in enumerate(self.samples):
            alone.append(self.measure.noise(at, outputs := interpreter.run(sample)))
            found += [self.measure.detections(outputs)] if isinstance(self.measure, DetectorMeasure) else []
        streaming = self.stream_measure
        return Errors(
            np.array(alone),
            np.array([streaming.noise(*x) for x in enumerate(self._stream(interpreter))]) if streaming else None,
            [
                np.array([measure.noise(at, interpreter.run(sample)) for at, sample in enumerate(group.samples)])
                for group, measure in self.apart
            ],
            self.measure.score(found) if isinstance(self.measure, DetectorMeasure) else None,
        )

    def _steps(self, change: Change, tables: dict[Any, Any]) -> Mapping[Node, list[Step]]:
        reference, steps = self._reference, dict[Node, list[Step]]()
        for node in {*change.weights, *change.input_roundings}:
            x: Node | Storage = node.args[0]
            steps[node] = []
            if stored := change.input_roundings.get(node):
                x = Storage(node.args[0].shape, "float32")
                steps[node].append(rounding_step(reference.storage(node.args[0]), stored, x))
            steps[node].append(reference.kernel_step(node, (x, *change.weights.get(node, node.args[1:])), tables))
        for node, stored in change.roundings.items():
            if not node.is_a(ops.Reshape):
                place = reference.storage(node)
                steps[node] = [*steps.get(node, reference.steps[node]), rounding_step(place, stored, place)]
        return steps

    def sensitivities(self, changes: Sequence[Change]) -> list[float]:
        """The noise that each change makes alone, summed over the parts."""
        reference, nodes = self._reference, self._reference.graph.nodes
        position = {node: at for at, node in enumerate(nodes)}
        count = min(max(int(_SENSITIVITY_WORK / (self._work * max(len(changes), 1))), 3), len(self.samples))
        # Both kinds of samples take part; those set aside show what a tight range cuts off.
        chosen = np.unique(np.linspace(0, len(self.samples) - 1, count).round().astype(int)).tolist()
        plain = [step for node in nodes for step in reference.steps[node]]
        starts = np.cumsum([0, *(len(reference.steps[node]) for node in nodes)]).tolist()
        programs, tables = [], dict[Any, Any]()
        for number, change in enumerate(changes):
            own, program = self._steps(change, tables), list[Step]()
            places = sorted(position[node] for node in own)
            for at, following in zip(places, [*places[1:], len(nodes)]):
                program += own[nodes[at]] + plain[starts[at + 1] : starts[following]]
            if program:
                programs.append((starts[places[0]], number, program, reference.at_risk(places[0], own)))
        errors = np.zeros(len(changes))
        trials = [(self.measure, at, self.samples[at], 1 / len(chosen)) for at in chosen]
        for group, measure in self.apart:
            taken = group.samples[: max(count // len(self.apart), 1)]
            trials += [(measure, at, sample, 1 / len(taken)) for at, sample in enumerate(taken)]
        for measure, at, sample, share in progress(trials, "Measuring sensitivity"):
            # One plain run advances to each change in turn, which then runs from there to the end.
            outputs, done = reference.run(sample, []), 0
            for start, number, program, at_risk in sorted(programs, key=lambda each: each[0]):
                execute(plain[done:start])
                is_small = sum(each.nbytes for each in at_risk) <= _MOST_SAVED_BYTES
                saved, done = [each.copy() for each in at_risk if is_small], start
                execute(program)
                errors[number] += share * _weighted(measure, at, outputs)
                for array in at_risk if is_small else ():
                    array[...] = saved.pop(0)
                if not is_small:
                    reference.run(sample, plain[:start])
        return list(errors)
