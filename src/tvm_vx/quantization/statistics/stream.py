"""Calibration samples in order, with their state carried and their copies between them."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.formats import Array
from tvm_vx.frontend.model import Model
from tvm_vx.ir.graph import Graph
from tvm_vx.package.ports import Port
from tvm_vx.package.state import State
from tvm_vx.quantization.interpreter import Interpreter, Watchers
from tvm_vx.quantization.statistics.masks import Masks
from tvm_vx.quantization.statistics.variations import Copy, Variations
from tvm_vx.runtime.inputs.samples import Sample

KEPT_SAMPLES = 64
_KEPT_BYTES = 64 << 20
_SET_ASIDE_EVERY = 4
_PREVIEWED_VALUES = 1 << 21


def _checked(sample: Sample, number: int, masks: Collection[str]) -> Sample:
    for name, array in sample.items():
        if array.dtype.kind == "f" and not (np.isfinite(array) | (np.isneginf(array) & (name in masks))).all():
            raise InputError(f"--calibration: sample {number} of '{name}' holds NaN or infinity. Clean or remove it.")
    return sample


@dataclass(frozen=True)
class Run:
    """A sample with every input, ready to be run."""

    number: int
    sample: Sample
    given: Sample | None = None
    """What the user gave, unless it is made from another."""
    copy: Copy | None = None

    @property
    def is_set_aside(self) -> bool:
        return self.number % _SET_ASIDE_EVERY == _SET_ASIDE_EVERY - 1


def streamed(
    run: Callable[[Run], Sequence[Array]],
    samples: Iterable[Sample],
    ports: Sequence[Port],
    feeds: Mapping[str, int],
    masks: Masks | None = None,
    variations: Variations | None = None,
) -> Iterator[Run]:
    """Runs each sample and its copies, carrying the state that they lack, and yields each after `run` has had it."""
    state, copies_state, fitted = State.of(ports, feeds), State.of(ports, feeds), itertools.count()
    resettable = {port.name: state.starts[port.name] for port in ports if port.internal}
    for number, given in enumerate(samples):
        _checked(given, number, masks.inputs if masks else ())
        # Users may reset state that lives inside the model before each sample, or never.
        others = [state.completed(resettable | given)] if resettable and number else []
        for sample in (*others, *(masks.padded(state.completed(given), number) if masks else ())):
            run(other := Run(number, sample))
            yield other
        state.advance(run(own := Run(number, state.completed(given), given)))
        yield own
        for copy in variations.of(given, next(fitted)) if variations and not own.is_set_aside else ():
            copies_state.advance(run(varied := Run(number, copies_state.completed(copy.sample), copy=copy)))
            yield varied


def room_for(sample: Sample, most: int) -> int:
    return min(most, max(_KEPT_BYTES // max(sum(each.nbytes for each in sample.values()), 1), 2))


class Previewed:
    """Samples that can be gone through only once, of which the first few can be looked at beforehand."""

    def __init__(self, samples: Iterable[Sample], count: int | None = None) -> None:
        self._rest, self._first, self._count = iter(samples), list[Sample](), count

    def __length_hint__(self) -> int:
        """For progress bars."""
        return self._count or 0

    def __iter__(self) -> Iterator[Sample]:
        while self._first:
            yield self._first.pop(0)
        yield from self._rest

    def first(self, graph: Graph) -> list[Sample]:
        largest = max(node.size for node in graph.nodes if not node.is_const)
        for sample in self._rest if not self._first else ():
            self._first.append({name: array.copy() for name, array in sample.items()})
            if len(self._first) >= room_for(sample, min(max(_PREVIEWED_VALUES // largest, 12), KEPT_SAMPLES)):
                break
        return self._first

    def watch(self, interpreter: Interpreter, model: Model, variations: Variations, watchers: Watchers) -> None:
        """Runs the first samples. None watches those that are set aside."""
        first, watched = self.first(interpreter.graph), interpreter.watched(watchers)

        def run(each: Run) -> list[Array]:
            return interpreter.run(each.sample, None if each.is_set_aside else watched)

        masks = Masks(interpreter.graph, first[0]) if first else None
        for _ in streamed(run, first, model.inputs, model.feeds, masks, variations):
            pass
