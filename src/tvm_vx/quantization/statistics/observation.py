"""What calibration remembers of each tensor, in memory that does not grow with the samples."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.frontend.model import Model
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node
from tvm_vx.progress import progress
from tvm_vx.quantization.interpreter import Interpreter
from tvm_vx.quantization.plan import names
from tvm_vx.quantization.statistics.distribution import Distribution
from tvm_vx.quantization.statistics.masks import Masks
from tvm_vx.quantization.statistics.samples import Samples
from tvm_vx.quantization.statistics.stream import KEPT_SAMPLES, Run, room_for, streamed
from tvm_vx.quantization.statistics.unvaried import Unvaried
from tvm_vx.quantization.statistics.variations import Variations
from tvm_vx.runtime.inputs.samples import Sample
from tvm_vx.verification.measure.levels import Levels, band_name, level_of

Numbered = tuple[int, Sample]
"""A sample with its place in the data."""
_KEPT_APART = 6


@dataclass(frozen=True)
class SampleGroup:
    """Samples that are judged by themselves."""

    label: str
    samples: list[Sample]
    is_made_up: bool


@dataclass
class Observed:
    distributions: dict[str, Distribution]
    input_means: dict[str, Array]
    """For each layer, of each input channel."""
    neighbours: dict[str, Array]
    """For each layer, its input's summed variance, and the covariances of neighbours down and across."""
    fitted: list[Numbered]
    """Some of the samples that the ranges come from, each with every input."""
    set_aside: list[Numbered]
    mask_tensors: set[Node]
    apart: list[SampleGroup] = field(default_factory=list)
    unvaried: list[str] = field(default_factory=list)
    """The inputs that set no range."""
    input_levels: dict[str, tuple[float, float]] = field(default_factory=dict)
    fitted_count: int = 0


def _neighbour_moments(images: Array) -> list[float]:
    pairs = (images, images), (images[:, :, 1:], images[:, :, :-1]), (images[..., 1:], images[..., :-1])
    return [float(np.einsum("nchw,nchw", a, b)) / max(a.size, 1) for a, b in pairs]


class _Reservoir:
    """A fair choice of the samples that it is offered."""

    def __init__(self, most: int) -> None:
        self.kept: list[Numbered] = []
        self._most, self._offered, self._random = most, 0, np.random.default_rng(0)

    def offer(self, run: Run) -> None:
        self._offered += 1
        room = room_for(run.sample, self._most)
        if (slot := len(self.kept) if len(self.kept) < room else int(self._random.integers(self._offered))) < room:
            self.kept[slot : slot + 1] = [(run.number, {name: array.copy() for name, array in run.sample.items()})]

    @property
    def samples(self) -> list[Sample]:
        return [sample for _, sample in self.kept]


class _Tensors:
    """The statistics of every real tensor."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter, self._steps = interpreter, defaultdict[str, list[Node]](list)
        for node, name in names(interpreter.graph).items():
            if node.is_real:
                self._steps[name].append(node)
        self._arrays = {name: [interpreter[x].reshape(-1) for x in nodes] for name, nodes in self._steps.items()}
        layers = [name for name, nodes in self._steps.items() if nodes[0].is_a(ops.Weighted)]
        self._operands = {name: [interpreter[node.args[0]] for node in self._steps[name]] for name in layers}
        self.distributions = {name: Distribution() for name in self._steps}
        self.means, self.neighbours = dict.fromkeys(layers, np.zeros(())), dict.fromkeys(layers, np.zeros(3))
        self.count, self._run = 0, Run(0, {})
        self._program = interpreter.watched({nodes[-1]: partial(self._take_in, x) for x, nodes in self._steps.items()})

    def _take_in(self, name: str) -> None:
        parts, copy = self._arrays[name], self._run.copy
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if self._run.is_set_aside:
            self.distributions[name].add_aside(values)
            return
        self.distributions[name].add(values, is_typical=copy is None or copy.is_typical)
        if copy is None and (inputs := self._operands.get(name)):
            stacked = inputs[0] if len(inputs) == 1 else np.concatenate(inputs)
            mean = stacked.mean((0, *range(2, stacked.ndim)))
            self.means[name] = self.means[name] + (mean - self.means[name]) / self.count
            if stacked.ndim == 4 and math.prod(self._steps[name][0].args[1].shape[2:]) > 1:
                self.neighbours[name] = self.neighbours[name] + _neighbour_moments(
                    stacked - self.means[name][:, None, None]
                )

    def run(self, run: Run) -> list[Array]:
        self._run = run
        self.count += run.copy is None and not run.is_set_aside
        return self._interpreter.run(run.sample, self._program)

    def finish(self, known: Mapping[str, Array]) -> None:
        for name, (node, *_) in self._steps.items():
            self.distributions[name].admit_surprises(always=node.is_a(ops.Input))
            if node.is_a(ops.Input) and node.name in known:
                self.distributions[name].fix_ends(known[node.name])


def _quiet_samples(levels: Levels, octaves: Mapping[int, _Reservoir]) -> list[SampleGroup]:
    found = defaultdict[int, list[Sample]](list)
    for band, kept in zip(levels.bands([2 ** (octave + 0.5) for octave in octaves]), octaves.values()):
        found[band] += kept.samples
    step = {band: math.ceil(len(samples) / _KEPT_APART) for band, samples in found.items()}
    return [SampleGroup(band_name(band), found[band][:: step[band]], False) for band in sorted(found) if band]


def _two_digits(value: float) -> float:
    return float(f"{min(max(value, 1e-29), 1e29):.2g}")


def observe(interpreter: Interpreter, samples: Samples, model: Model, variations: Variations) -> Observed:
    first = next(iter(samples)).sample
    masks, tensors, unvaried = Masks(interpreter.graph, first), _Tensors(interpreter), Unvaried(first)
    fitted, set_aside, levels = (
        _Reservoir(KEPT_SAMPLES),
        _Reservoir(KEPT_SAMPLES),
        Levels(model.inputs, [*model.feeds]),
    )
    copies, octaves = (defaultdict[Any, _Reservoir](partial(_Reservoir, _KEPT_APART)) for _ in range(2))
    excused = {*model.feeds, *masks.all_inputs, *variations.filled_in}
    heard: dict[str, list[float]] = {
        x.name: [] for x in interpreter.graph.inputs if x.is_real and x.name not in excused
    }
    given, gave_state = progress(samples, "Calibrating"), True
    for run in streamed(tensors.run, given, model.inputs, model.feeds, masks, variations):
        for name, ends in heard.items():
            ends += filter(None, [level_of(run.sample[name])])
            ends[:] = [min(ends), max(ends)] if ends else []
        if run.copy is None:
            (set_aside if run.is_set_aside else fitted).offer(run)
        elif run.copy.label:
            copies[run.copy.label].offer(run)
        if run.given is not None:
            unvaried.add(run.given)
            gives_state = any(name in run.given for name in model.feeds)
            if gives_state and not gave_state:
                levels.start_a_stream()
            gave_state = gives_state
            if (level := levels.add(run.sample)) and not variations.are_of_photos:
                octaves[math.floor(math.log2(level))].offer(run)
    tensors.finish(variations.known_ranges)
    return Observed(
        *(tensors.distributions, tensors.means, tensors.neighbours, fitted.kept, set_aside.kept, masks.tensors),
        [*_quiet_samples(levels, octaves), *(SampleGroup(label, kept.samples, True) for label, kept in copies.items())],
        unvaried.names(excused),
        {name: (_two_digits(ends[0]), _two_digits(ends[1])) for name, ends in heard.items() if ends},
        tensors.count,
    )
