"""A random graph with its inputs and its settings, all from one seed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from scripts.common.onnx_graphs import Net
from scripts.fuzz.modes import MODES
from scripts.fuzz.steps import STEPS, Made, Maker, Value
from tvm_vx.formats import Array, Shape

# The driver merges axes, and changes its kernels where one passes 8,191, 65,535 or as many bytes.
_LARGE_SHAPES = (
    *((1, 2, length) for length in (4100, 9001, 17_000, 33_000)),
    *((1, 1, 9000, 2), (1, 1, 2, 9000), (1, 2, 17_000, 1), (1, 8200, 2), (9000, 3), (2, 33_000), (1, 1, 70_000)),
    *((1, 96, 26, 28), (1, 1, 256, 260), (1, 300, 240, 1), (2, 48, 700), (300, 240)),
)
_LARGEST, _LARGEST_OF_LARGE = 1500, 150_000
# The simulator does a few million a second.
_MOST_PRODUCTS = 700_000


def _products(net: Net, first_node: int, first_constant: int, shapes: tuple[tuple[int, ...], ...]) -> float:
    """About how many a layer takes that reads and writes these shapes."""
    kind, (x, result) = net.nodes[first_node].op_type, shapes
    if kind not in ("Conv", "ConvTranspose", "MatMul"):
        return 0
    weights = math.prod(net.constants[first_constant].dims)
    return weights * (math.prod(x[:-1]) if kind == "MatMul" else math.prod(result) / result[1])


@dataclass(frozen=True)
class Recipe:
    """Each step is its kind and its own seed, so that leaving one out does not change the others."""

    seed: int
    steps: tuple[tuple[str, int], ...]
    large: bool = False
    chip: str = "imx8mp"
    mode: str = "uint8"
    opt_level: int = 2
    scale: float = 1
    """Of the inputs."""
    unit: float = 1
    """The size of biases and other added constants."""
    maker: ClassVar[type[Maker]] = Maker

    @staticmethod
    def random(seed: int, large: bool = False, chip: str = "imx8mp") -> "Recipe":
        random = np.random.default_rng(seed)
        count = random.integers(2, 5 if large else 9)
        steps = tuple((str(random.choice(STEPS)), int(random.integers(1 << 30))) for _ in range(count))
        shares = np.array([mode.share for mode in MODES.values()])
        mode = str(random.choice(list(MODES), p=shares / shares.sum()))
        scale = 1.0 if random.random() < 0.4 else 10.0 ** int(random.integers(-6, 7))
        unit = scale if random.random() < 0.7 else 1.0
        return Recipe(seed, steps, large, chip, mode, int(random.choice([0, 1, 2, 2])), scale, unit)

    @property
    def forms(self) -> Mapping[str, str]:
        """The option to force for some choices."""
        return {}

    def _input_shape(self, random: np.random.Generator) -> Shape:
        shape = (int(random.choice([1, 1, 2])), *random.integers(1, 8, random.choice([1, 2, 3, 3, 3])).tolist())
        return _LARGE_SHAPES[random.integers(len(_LARGE_SHAPES))] if self.large else shape

    def _step(self, maker: Maker, kind: str, x: str, shape: Shape) -> Made:
        made: Made = getattr(maker, kind)(x, shape)
        return made

    def net(self) -> tuple[Net, list[str]]:
        net, random = Net(), np.random.default_rng([self.seed, 1])
        shape = self._input_shape(random)
        values: list[Value] = [(net.input(*shape), shape) for _ in range(random.integers(1, 3))]
        extra, largest = [], _LARGEST_OF_LARGE if self.large else _LARGEST
        for kind, seed in self.steps:
            random = np.random.default_rng(seed)
            x = values[-1] if random.random() < 0.7 else values[random.integers(len(values))]
            nodes, constants = len(net.nodes), len(net.constants)
            made = self._step(self.maker(net, values, random, self.unit), kind, *x)
            fits = made and min(made[1]) > 0 and math.prod(made[1]) <= largest
            if made and fits and _products(net, nodes, constants, (x[1], tuple(made[1]))) <= _MOST_PRODUCTS:
                values.append((made[0], tuple(made[1])))
                extra += [made[0]] * (random.random() < 0.15)
            else:
                del net.nodes[nodes:], net.constants[constants:]
        used = {name for node in net.nodes for name in node.input}
        ends = [name for name, _ in values if name not in used and name not in net.inputs]
        net.random = np.random.default_rng(self.seed)
        return net, list(dict.fromkeys(ends + extra)) or [net.Neg(values[0][0])]

    def samples(self, net: Net) -> dict[str, Array]:
        """Some have a mean, which moves the zero points."""
        mean = net.random.choice([0, 0, 1.5])
        drawn = net.samples(1 if self.large else 3)
        return {name: ((values + mean) * self.scale).astype(np.float32) for name, values in drawn.items()}

    def __str__(self) -> str:
        net, outputs = self.net()
        steps = " ".join(f"{node.op_type}({','.join(node.input)})" for node in net.nodes)
        setting = f"{self.chip} {self.mode} -O{self.opt_level} scale {self.scale:g}"
        return f"seed {self.seed} {setting} {[shape for shape, _ in net.inputs.values()]} {steps} -> {outputs}"


def shrink(recipe: Recipe, fails: Callable[[Recipe], bool]) -> Recipe:
    """A recipe that still fails, from which no step can be left out."""
    for at in reversed(range(len(recipe.steps))):
        if fails(smaller := replace(recipe, steps=recipe.steps[:at] + recipe.steps[at + 1 :])):
            return shrink(smaller, fails)
    return recipe
