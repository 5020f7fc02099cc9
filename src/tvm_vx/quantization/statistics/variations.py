"""Varied copies of calibration samples. They show ranges that the samples themselves do not reach."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tvm_vx.formats import Array
from tvm_vx.frontend.model import Model
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.package.preprocessing import Preprocessing
from tvm_vx.runtime.inputs.samples import Sample

_LOUDER_DB = 6
# A logarithm makes the faintest sound as large as any other.
_QUIETER_DB, _QUIETER_UNDER_A_LOG_DB = (-15, -30), (-20, -36, -54)
_FRAMES_AT_A_LEVEL = 8
_SHORTEST_WAVE = 64
_KEEPS_LEVELS = (
    *(ops.Movement, ops.Convert, ops.Linear, ops.Abs, ops.Square, ops.Sqrt, ops.Power, ops.Clip, ops.Relu),
    *(ops.Add, ops.Subtract, ops.Multiply, ops.Maximum, ops.Matmul, ops.ReduceSum, ops.ReduceMean),
)
_FEW_PHOTOS, _ENOUGH_PHOTOS = 24, 128


@dataclass(frozen=True)
class Copy:
    sample: Sample
    """It may leave state out, which is then carried from copy to copy."""
    label: str | None = None
    """Copies that have one are also judged, those of each label apart."""
    is_typical: bool = False
    """Whether real data might look so, and may be as extreme."""


def _following_levels(graph: Graph, given: Node) -> set[Node]:
    """What gets smaller when the input does."""

    def follows(node: Node) -> bool:
        return node.is_a(*_KEEPS_LEVELS) or (node.is_a(ops.Weighted) and not node.args[2].value.any())

    return graph.onwards([given], follows)


def _is_squared(node: Node) -> bool:
    return node.is_a(ops.Square, ops.Power) or (node.is_a(ops.Multiply) and node.args[0] is node.args[1])


def _is_a_power_spectrum(node: Node) -> bool:
    """The sum of a real and an imaginary part's squares."""
    if node.is_a(ops.ReduceSum):
        return _is_squared(node.args[0]) and node.args[0].size == 2 * node.size
    return node.is_a(ops.Add) and all(map(_is_squared, node.args))


def _is_a_wave(samples: Array) -> bool:
    """Whether these swing around zero, each value much like the one before it."""
    if max(samples.shape[1:], default=1) < max(samples[0].size, _SHORTEST_WAVE):
        return False
    rows = samples.reshape(len(samples), -1).astype(np.float64)
    power = float(np.mean(rows**2))
    return bool(np.mean(rows.mean(1) ** 2) < power / 10 and np.mean(rows[:, 1:] * rows[:, :-1]) > power / 2)


def _levels_of(graph: Graph, given: Node, samples: Array) -> Sequence[int]:
    """In decibels. There are none unless the input is sound."""
    following = _following_levels(graph, given)
    if any(user.is_a(ops.Log) for node in following for user in graph.users[node]):
        return (*_QUIETER_UNDER_A_LOG_DB, _LOUDER_DB)
    is_sound = any(map(_is_a_power_spectrum, following)) or _is_a_wave(samples)
    return (*_QUIETER_DB, _LOUDER_DB) if is_sound else ()


def _readers(graph: Graph, given: Node) -> Iterator[tuple[Node, Node]]:
    """Each node that computes with an input's values, and the operand through which it gets them."""
    copies = graph.onwards([given], lambda node: node.is_a(ops.Cast, ops.Movement) and not node.is_a(ops.Take))
    return ((user, node) for node in copies for user in graph.users[node] if user not in copies)


def _choices_of(graph: Graph, given: Node, values: Array) -> int | None:
    """How many values a switch, a mask or an index into a table can take."""
    tables = [
        user.args[0].shape[user.as_(ops.Take).axis]
        for user, operand in _readers(graph, given)
        if user.is_a(ops.Take) and operand is user.args[1] and user.args[0].is_const
    ]
    is_a_mask = "mask" in given.name.lower() or (given.size > 1 and "int" in given.dtype and values.all())
    is_a_switch = given.dtype == "bool" or (is_a_mask and np.isin(values, (0, 1)).all())
    return min(tables) if tables else 2 if is_a_switch else None


def _is_a_first_state(graph: Graph, given: Node) -> bool:
    readers = list(_readers(graph, given))
    are_states = (user.is_a(ops.Recurrent) and operand is not user.args[0] for user, operand in readers)
    return given.is_real and bool(readers) and all(are_states)


def _varied_pixels(pixels: Array, random: np.random.Generator, mirrored: bool) -> Array:
    from PIL import Image, ImageEnhance, ImageOps

    photo = Image.fromarray(np.ascontiguousarray(pixels))
    kept = np.multiply(photo.size, random.uniform(0.5, 1))
    corner = random.uniform(0, np.subtract(photo.size, kept))
    photo = photo.resize(photo.size, Image.Resampling.BILINEAR, (*corner.tolist(), *(corner + kept).tolist()))
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast):
        photo = enhancer(photo).enhance(2 ** random.uniform(-0.6, 0.6))
    return np.asarray(ImageOps.mirror(photo) if mirrored else photo)


class Variations:
    def __init__(
        self, model: Model, prepared: Graph, first: Sequence[Sample], photos: Preprocessing | None, count: int | None
    ) -> None:
        """`first` are the first samples. `photos` and `count` are given where the samples are photos."""
        self._photos, self._copies_of_a_photo = photos, 2 if (count or 0) < _FEW_PHOTOS else 1
        given = {
            node: np.stack([sample[node.name] for sample in first])
            for node in model.graph.inputs
            if node.size and first and all(node.name in sample for sample in first)
        }
        self._levels: dict[str, Sequence[int]] = {}
        for node in prepared.inputs if photos is None else ():
            if node.is_real and node.name not in model.feeds and first and all(node.name in each for each in first):
                found = _levels_of(prepared, node, np.stack([sample[node.name] for sample in first]))
                self._levels |= {node.name: found} if found else {}
        unvaried = {node: values for node, values in given.items() if (values == values.flat[0]).all()}
        self._streamed = {node.name for node in unvaried if node.name in model.feeds}
        free = {node: values for node, values in unvaried.items() if node.name not in model.feeds}
        self._choices = {node.name: n for node, values in free.items() if (n := _choices_of(model.graph, node, values))}
        self._first_states = {node.name for node in free if _is_a_first_state(model.graph, node)}
        self._state = set(model.feeds)

    @property
    def are_of_photos(self) -> bool:
        return self._photos is not None

    @property
    def filled_in(self) -> list[str]:
        """The inputs that never vary in the first samples, and that get other values in the copies."""
        return sorted({*self._streamed, *self._choices, *self._first_states})

    @property
    def known_ranges(self) -> dict[str, Array]:
        """Values that inputs can take, whether or not any sample has them."""
        if self._photos is None or self._photos.camera:
            return {}
        gain, offset = self._photos.line()
        return {self._photos.port.name: np.concatenate([offset, 255 * gain + offset]).astype(np.float32)}

    def _filled(self, sample: Sample, random: np.random.Generator) -> Sample:
        made = {name: values for name, values in sample.items() if name not in self._streamed}
        for name, count in self._choices.items():
            made[name] = random.integers(0, count, sample[name].shape).astype(sample[name].dtype)
            if count == 2 and made[name].ndim and made[name].shape[-1] > 1:
                made[name][..., 0] = sample[name][..., 0]  # A mask that hides everything divides by zero.
        return made | {name: random.uniform(-1, 1, sample[name].shape).astype("f4") for name in self._first_states}

    def _at_a_level(self, sample: Sample, number: int) -> Copy:
        levels = max(self._levels.values(), key=len)
        level = levels[number // (_FRAMES_AT_A_LEVEL if self._state else 1) % len(levels)]
        made = {name: values for name, values in sample.items() if name not in self._state}
        made |= {name: sample[name] * np.float32(10 ** (level / 20)) for name in self._levels}
        return Copy(made, f"on copies {-level} dB quieter" if level < 0 else None)

    def of(self, sample: Sample, number: int) -> Iterator[Copy]:
        """`number` counts the samples that get copies."""
        random = np.random.default_rng(number)
        if (photos := self._photos) and number < _ENOUGH_PHOTOS:
            pixels = photos.pixels(photos.for_source(sample[photos.port.name]))
            for at in range(self._copies_of_a_photo):
                varied = photos.for_package(_varied_pixels(pixels, random, mirrored=at == 0))
                yield Copy(sample | {photos.port.name: varied}, is_typical=True)
        if self._levels:
            yield self._at_a_level(sample, number)
        if self.filled_in:
            yield Copy(self._filled(sample, random), f"with other values of '{self.filled_in[0]}'", is_typical=True)
