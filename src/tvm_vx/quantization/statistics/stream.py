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
from tvm_vx.quantization.statistics.samples import Given, Samples
from tvm_vx.quantization.statistics.variations import Copy, Variations
from tvm_vx.runtime.inputs.samples import Sample

KEPT_SAMPLES = 64
_KEPT_BYTES = 64 << 20
_PREVIEWED_VALUES = 1 << 21


def checked(sample: Sample, number: int, masks: Collection[str] = ()) -> Sample:
    for name, array in sample.items():
        if array.dtype.kind == "f" and not (np.isfinite(array) | (np.isneginf(array) & (name in masks))).all():
            raise InputError(f"--calibration: sample {number} of '{name}' holds NaN or infinity. Clean or remove it.")
    return sample


@dataclass(frozen=True)
class Run:
    """A sample with every input, ready to be run."""

    number: int
    sample: Sample
    is_set_aside: bool = False
    given: Sample | None = None
    """What the user gave, unless it is made from another."""
    copy: Copy | None = None


def streamed(
    run: Callable[[Run], Sequence[Array]],
    samples: Iterable[Given],
    ports: Sequence[Port],
    feeds: Mapping[str, int],
    masks: Masks | None = None,
    variations: Variations | None = None,
) -> Iterator[Run]:
    """Runs each sample and its copies, carrying the state that they lack, and yields each after `run` has had it."""
    state, copies_state, fitted = State.of(ports, feeds), State.of(ports, feeds), itertools.count()
    resettable = {port.name: state.starts[port.name] for port in ports if port.internal}
    for number, each in enumerate(samples):
        given = checked(each.sample, each.position, masks.inputs if masks else ())
        # Users may reset state that lives inside the model before each sample, or never.
        others = [state.completed(resettable | given)] if resettable and number else []
        for sample in (*others, *(masks.padded(state.completed(given), number) if masks else ())):
            run(other := Run(number, sample, each.is_set_aside))
            yield other
        state.advance(run(own := Run(number, state.completed(given), each.is_set_aside, given)))
        yield own
        for copy in variations.of(given, next(fitted)) if variations and not own.is_set_aside else ():
            copies_state.advance(run(varied := Run(number, copies_state.completed(copy.sample), copy=copy)))
            yield varied


def room_for(sample: Sample, most: int) -> int:
    return min(most, max(_KEPT_BYTES // max(sum(each.nbytes for each in sample.values()), 1), 2))


def first_few(samples: Samples, graph: Graph) -> list[Given]:
    """For what has to be known before all the samples are observed."""
    largest = max(node.size for node in graph.nodes if not node.is_const)
    most = min(max(_PREVIEWED_VALUES // largest, 12), KEPT_SAMPLES)
    remaining = iter(samples)
    first = next(remaining)
    return [first, *itertools.islice(remaining, room_for(first.sample, most) - 1)]


def watch(
    first: Sequence[Given], model: Model, variations: Variations, interpreter: Interpreter, watchers: Watchers
) -> None:
    """Runs these samples. None watches those that are set aside."""
    watched = interpreter.watched(watchers)

    def run(each: Run) -> list[Array]:
        return interpreter.run(each.sample, None if each.is_set_aside else watched)

    # Only state makes a sample depend on those before it.
    needed = first if model.feeds else [each for each in first if not each.is_set_aside]
    masks = Masks(interpreter.graph, first[0].sample)
    for _ in streamed(run, needed, model.inputs, model.feeds, masks, variations):
        pass
