"""Differential testing: seeded random graphs on onnxruntime, the twin and the vendor's simulator.

    python scripts/differential.py --graphs 2000
    python scripts/differential.py --graphs 300 --simulator
    python scripts/differential.py --graphs 100 --simulator --large

A failing graph is shrunk, printed as its list of steps, and saved. Exits with 1 if any failed.
"""

import argparse
import math
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx_graphs import Net
from trial import Trial, worst_db

from tvm_vx.formats import Shape

CHIPS = ("imx8mp", "a733")
PRECISIONS = ("uint8", "auto", "int16", "fp16", "fp32")
# Against onnxruntime, on the calibration samples: far below what rounding costs, far above a wrong answer.
FLOOR_DB = {"uint8": 14, "auto": 14, "int16": 38, "fp16": 38, "fp32": 75}
# A stream processor looks its functions up in tables, even in fp32.
_TABLES_DB = 55
_LARGEST = 1500
# The driver merges axes, and changes its kernels where a merged one passes 65,535.
_LARGE_SHAPES = ((1, 96, 26, 28), (1, 2, 256, 260), (1, 300, 240, 2), (2, 48, 700), (300, 240), (1, 3, 70_000))
_LARGEST_OF_LARGE = 300_000
Value = tuple[str, Shape]
Made = tuple[str, Sequence[int]] | None


class Maker:
    """Each method adds one step on `x`, or returns None if `x` does not suit it."""

    def __init__(self, net: Net, values: list[Value], random: np.random.Generator) -> None:
        self.net, self.values, self.random = net, values, random
        net.random = random

    def _int(self, low: int, high: int) -> int:
        return int(self.random.integers(low, high + 1))

    def _pick(self, options: Sequence[Any]) -> Any:
        return options[self._int(0, len(options) - 1)]

    def _window(self, shape: Shape) -> tuple[dict[str, Any], list[int]] | None:
        rank = len(shape) - 2
        kernel, strides = ([self._int(1, top) for _ in range(rank)] for top in (3, 2))
        pads = [self._int(0, size - 1) for size in kernel * 2]
        sizes = [(shape[2 + a] + pads[a] + pads[rank + a] - kernel[a]) // strides[a] + 1 for a in range(rank)]
        return (
            ({"kernel_shape": kernel, "strides": strides, "pads": pads}, sizes)
            if rank in (1, 2) and min(sizes) > 0
            else None
        )

    def _filters(self, channels: int) -> tuple[int, int]:
        groups = self._pick([1, 1, channels, *(n for n in (2, 3) if channels % n == 0)])
        return groups, groups * self._int(1, 2 if groups > 1 else 7)

    def activation(self, x: str, shape: Shape) -> Made:
        names = "Relu Relu Sigmoid Tanh HardSwish HardSigmoid LeakyRelu Abs Neg Elu Softplus Softsign Erf Sin"
        return self.net.node(self._pick(names.split()), x), shape

    def clip(self, x: str, shape: Shape) -> Made:
        return self.net.Clip(x, *self._pick([(0.0, 6.0), (-1.0, 1.0), (-0.3, 2.0)])), shape

    def with_constant(self, x: str, shape: Shape) -> Made:
        size = [self._pick([1, extent]) for extent in shape]
        values = (self.random.uniform(0.5, 1.5, size) * self.random.choice([-1, 1], size)).astype(np.float32)
        return self.net.node(self._pick(["Add", "Mul", "Sub", "Div", "PRelu"]), x, values), shape

    def combine(self, x: str, shape: Shape) -> Made:
        fitting = [
            name
            for name, other in self.values
            if len(other) == len(shape) and all(b in (1, a) for a, b in zip(shape, other))
        ]
        others = [name for name in fitting if name != x]
        operands = [x, self._pick(others or fitting)][:: self._pick([1, -1])]
        return self.net.node(self._pick(["Add", "Add", "Mul", "Max", "Min", *["Sub"] * bool(others)]), *operands), shape

    def convolution(self, x: str, shape: Shape) -> Made:
        if len(shape) < 3 or not (window := self._window(shape)):
            return None
        (attrs, sizes), (groups, outputs) = window, self._filters(shape[1])
        weights = self.net.weights(outputs, shape[1] // groups, *attrs["kernel_shape"])
        return self.net.Conv(x, weights, self.net.weights(outputs, scale=0.3), group=groups, **attrs), (
            shape[0],
            outputs,
            *sizes,
        )

    def dilated(self, x: str, shape: Shape) -> Made:
        if len(shape) != 4:
            return None
        groups, outputs = self._filters(shape[1])
        weights, step = self.net.weights(outputs, shape[1] // groups, 3, 2), self._int(2, 3)
        return self.net.Conv(x, weights, group=groups, dilations=[step, 2], pads=[step, 1, step, 1]), (
            shape[0],
            outputs,
            *shape[2:],
        )

    def transposed(self, x: str, shape: Shape) -> Made:
        if len(shape) < 3 or not (window := self._window(shape)):
            return None
        (attrs, _), (groups, outputs), rank = window, self._filters(shape[1]), len(shape) - 2
        spans = zip(shape[2:], attrs["strides"], attrs["kernel_shape"], attrs["pads"], attrs["pads"][rank:])
        sizes = [(size - 1) * stride + kernel - before - after for size, stride, kernel, before, after in spans]
        weights = self.net.weights(shape[1], outputs // groups, *attrs["kernel_shape"], scale=0.5)
        made = self.net.ConvTranspose(x, weights, self.net.weights(outputs, scale=0.3), group=groups, **attrs)
        return made, (shape[0], outputs, *sizes)

    def pool(self, x: str, shape: Shape) -> Made:
        if len(shape) < 3 or not (window := self._window(shape)):
            return None
        kind, more = self._pick([("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})])
        return self.net.node(kind, x, **window[0], **more), (*shape[:2], *window[1])

    def dense(self, x: str, shape: Shape) -> Made:
        outputs = self._int(1, 13)
        return self.net.MatMul(x, self.net.weights(outputs, shape[-1]).T.copy()), (*shape[:-1], outputs)

    def recurrent(self, x: str, shape: Shape) -> Made:
        if len(shape) != 3 or shape[0] > 5:
            return None
        (kind, gates), size = self._pick([("LSTM", 4), ("GRU", 3), ("RNN", 1)]), self._int(2, 7)
        direction, count = self._pick([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
        weights = [self.net.weights(count, gates * size, width, scale=width**-0.5) for width in (shape[2], size)]
        return self.net.node(kind, x, *weights, hidden_size=size, direction=direction), (
            shape[0],
            count,
            shape[1],
            size,
        )

    def reshape(self, x: str, shape: Shape) -> Made:
        left, sizes = math.prod(shape), []
        for _ in range(self._int(0, 3)):
            sizes.append(self._pick([n for n in range(1, min(left, 12) + 1) if left % n == 0]))
            left //= sizes[-1]
        return self.net.Reshape(x, [*sizes, left]), (*sizes, left)

    def transpose(self, x: str, shape: Shape) -> Made:
        axes = self.random.permutation(len(shape)).tolist()
        return self.net.Transpose(x, perm=axes), [shape[axis] for axis in axes]

    def _along(self, shape: Shape, axis: int, extent: int) -> Shape:
        return (*shape[:axis], extent, *shape[axis + 1 :])

    def slice(self, x: str, shape: Shape) -> Made:
        axis, step = self._int(0, len(shape) - 1), self._pick([1, 1, 1, 2])
        begin = self._int(0, shape[axis] - 1)
        end = self._int(begin + 1, shape[axis])
        return self.net.Slice(x, [begin], [end], [axis], [step]), self._along(shape, axis, len(range(begin, end, step)))

    def concat(self, x: str, shape: Shape) -> Made:
        axis = self._int(0, len(shape) - 1)
        fitting = [
            each
            for each in self.values
            if len(each[1]) == len(shape) and self._along(each[1], axis, 0) == self._along(shape, axis, 0)
        ]
        parts = [(x, shape), *(self._pick(fitting) for _ in range(self._int(1, 2)))]
        return self.net.Concat(*(name for name, _ in parts), axis=axis), self._along(
            shape, axis, sum(each[axis] for _, each in parts)
        )

    def pad(self, x: str, shape: Shape) -> Made:
        axis, mode = self._int(0, len(shape) - 1), self._pick(["constant", "constant", "edge"])
        amounts = [self._int(0, 2), self._int(0, 2)]
        return self.net.Pad(x, amounts, self._pick([0.0, 0.5]), [axis], mode=mode), self._along(
            shape, axis, shape[axis] + sum(amounts)
        )

    def gather(self, x: str, shape: Shape) -> Made:
        axis = self._int(0, len(shape) - 1)
        picks = self.random.integers(0, shape[axis], self._int(1, 5))
        return self.net.Gather(x, picks, axis=axis), self._along(shape, axis, len(picks))

    def reduce(self, x: str, shape: Shape) -> Made:
        axes = sorted({self._int(0, len(shape) - 1) for _ in range(2)})
        made = self.net.node(self._pick(["ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum"]), x, axes)
        return made, [1 if axis in axes else extent for axis, extent in enumerate(shape)]

    def softmax(self, x: str, shape: Shape) -> Made:
        return self.net.Softmax(x, axis=self._int(0, len(shape) - 1)), shape

    def resize(self, x: str, shape: Shape) -> Made:
        sizes = [*shape[:2], self._int(2, 9), self._int(2, 9)]
        mode, coordinates = self._pick(
            [("linear", "half_pixel"), ("linear", "align_corners"), ("nearest", "asymmetric")]
        )
        attrs = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
        return (self.net.Resize(x, None, None, sizes, **attrs), sizes) if len(shape) == 4 else None


_STEPS = [name for name in vars(Maker) if not name.startswith("_")] + [
    "convolution",
    "combine",
    "activation",
    "slice",
    "dense",
]


@dataclass(frozen=True)
class Recipe:
    """Each step is its kind and its own seed, so that leaving one out does not change the others."""

    seed: int
    steps: tuple[tuple[str, int], ...]
    large: bool = False

    @staticmethod
    def random(seed: int, large: bool = False) -> "Recipe":
        random = np.random.default_rng(seed)
        count = random.integers(2, 5 if large else 11)
        return Recipe(
            seed, tuple((str(random.choice(_STEPS)), int(random.integers(1 << 30))) for _ in range(count)), large
        )

    @property
    def setting(self) -> tuple[str, str]:
        return CHIPS[self.seed % len(CHIPS)], PRECISIONS[self.seed % len(PRECISIONS)]

    def net(self) -> tuple[Net, list[str]]:
        net, random = Net(), np.random.default_rng(self.seed)
        shape = (int(random.choice([1, 1, 2])), *random.integers(1, 8, random.choice([1, 2, 3, 3, 3])).tolist())
        shape = _LARGE_SHAPES[random.integers(len(_LARGE_SHAPES))] if self.large else shape
        values: list[Value] = [(net.input(*shape), shape) for _ in range(random.integers(1, 3))]
        extra = []
        for kind, seed in self.steps:
            random = np.random.default_rng(seed)
            x = values[-1] if random.random() < 0.7 else values[random.integers(len(values))]
            count = len(net.nodes)
            made = getattr(Maker(net, values, random), kind)(*x)
            if made and min(made[1]) > 0 and math.prod(made[1]) <= (_LARGEST_OF_LARGE if self.large else _LARGEST):
                values.append((made[0], tuple(made[1])))
                extra += [made[0]] * (random.random() < 0.15)
            else:
                del net.nodes[count:]
        used = {name for node in net.nodes for name in node.input}
        ends = [name for name, _ in values if name not in used and name not in net.inputs]
        net.random = np.random.default_rng(self.seed)
        return net, list(dict.fromkeys(ends + extra)) or [net.Neg(values[0][0])]


def _rounding_explains(trial: Trial) -> bool:
    """A chain can amplify rounding. Then the same passes, with nothing rounded, still have to be exact."""
    return trial.options["precision"] != "fp32" and worst_db(trial.expected(), trial.unrounded()) >= FLOOR_DB["fp32"]


def failure(recipe: Recipe, simulator: bool) -> str | None:
    chip, precision = recipe.setting
    net, outputs = recipe.net()
    samples = net.samples(1 if recipe.large else 3)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            options = {"precision": precision, "calibration": samples, "opt_level": recipe.seed // 10 % 3}
            trial = Trial(net.save(outputs, Path(scratch) / "model.onnx"), samples, chip, options)
            expected, twin = trial.expected(), trial.twin()
            if (found := worst_db(expected, twin)) < FLOOR_DB[precision] and not _rounding_explains(trial):
                return f"the twin is at {found:.1f} dB"
            if trial.fallbacks and not recipe.large:
                return f"it falls back: {trial.fallbacks[0]['reason']}"
            if not simulator:
                return None
            # Where rounding alone is this harmful, a last-bit difference is too.
            if (apart := worst_db(twin, trial.simulated())) < min(FLOOR_DB[precision] + 6, found - 6, _TABLES_DB):
                return f"the simulator is {apart:.1f} dB from the twin, which is at {found:.1f} dB"
            if trial.uses_software:
                return "the driver used its software path"
            return next((f"the simulator leaves the twin: {each}" for each in trial.departures()), None)
        except Exception as error:
            return f"{error!r} in {traceback.extract_tb(error.__traceback__)[-1].name}"


def shrink(recipe: Recipe, fails: Callable[[Recipe], bool]) -> Recipe:
    """A recipe that still fails, from which no step can be left out."""
    for at in reversed(range(len(recipe.steps))):
        if fails(smaller := replace(recipe, steps=recipe.steps[:at] + recipe.steps[at + 1 :])):
            return shrink(smaller, fails)
    return recipe


def failures(seeds: Sequence[int], simulator: bool, large: bool = False) -> Iterator[tuple[Recipe, str]]:
    for seed in seeds:
        if reason := failure(recipe := Recipe.random(seed, large), simulator):
            smallest = shrink(recipe, lambda each: failure(each, simulator) is not None)
            yield smallest, failure(smallest, simulator) or f"only once: {reason}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--graphs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--simulator", action="store_true")
    parser.add_argument("--large", action="store_true", help="tensors of 70,000 elements and more")
    parser.add_argument("--keep", type=Path, default=Path("build/differential"), help="where failing models go")
    arguments, count = parser.parse_args(), 0
    for recipe, reason in failures(
        range(arguments.first_seed, arguments.first_seed + arguments.graphs), arguments.simulator, arguments.large
    ):
        count += 1
        net, outputs = recipe.net()
        arguments.keep.mkdir(parents=True, exist_ok=True)
        net.save(outputs, arguments.keep / f"{recipe.seed}.onnx")
        steps = " ".join(f"{node.op_type}({','.join(node.input)})" for node in net.nodes)
        print(
            f"seed {recipe.seed} {recipe.setting} "
            f"{[shape for shape, _ in net.inputs.values()]} {steps} -> {outputs}: {reason}",
            flush=True,
        )
    print(f"{arguments.graphs} graphs, {count} failed")
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
