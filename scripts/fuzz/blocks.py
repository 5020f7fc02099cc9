"""Random graphs made of the blocks of image networks, compiled with the forms that only large ones would get."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from scripts.fuzz.recipe import Recipe
from scripts.fuzz.steps import Made, Maker
from tvm_vx.formats import Shape

FORMS = {
    "depthwise": ["folded"],
    "focus": ["strided"],
    "gate": ["folded"],
    "pointwise": ["first", "last"],
    "shuffle": ["folded"],
    "siblings": ["merged"],
    "sum": ["folded"],
    "affine": ["convolution"],
    "clamp": ["convolution"],
    "stride": ["native", "pool", "space_to_depth"],
    "tiles": ["halves", "quarters"],
    "transposes": ["first"],
}
"""For each choice, the options to force."""
_MODES = ("calibrated", "demanding", "uint8", "uint8", "uint8", "int16", "mixed")
# Tiles need an image that fills half of the SRAM.
_LARGE_SHAPE, _LARGE_IMAGE = (1, 2, 48, 48), 150_000
_LARGE_EVERY = 12


class BlockMaker(Maker):
    """Each block takes one image."""

    def _conv(self, x: str, inputs: int, outputs: int, size: int = 1, groups: int = 1) -> str:
        weights = self.net.weights(outputs, inputs // groups, size, size)
        return str(self.net.Conv(x, weights, self._bias(outputs), group=groups, pads=[size // 2] * 4))

    def _activated(self, x: str) -> str:
        return str(self._pick([self.net.Relu, self.net.HardSwish, lambda x: self.net.Mul(x, self.net.Sigmoid(x))])(x))

    def spelled_activation(self, x: str, shape: Shape) -> Made:
        net = self.net
        x = net.Add(net.Mul(x, self._pick([1.0, 0.7, -1.5])), self._pick([0.0, 0.4 * self.unit]))
        spellings = [
            lambda: net.Div(net.Mul(x, net.Clip(net.Add(x, 3.0), 0.0, 6.0)), 6.0),
            lambda: net.Mul(net.HardSigmoid(x, alpha=self._pick([1 / 6, 0.2])), x),
            lambda: net.Mul(x, net.Tanh(net.Softplus(x))),
            lambda: net.Mish(x),
            lambda: net.Mul(x, net.Sigmoid(net.Mul(x, 1.702))),
            lambda: net.HardSigmoid(x),
        ]
        return net.Add(net.Mul(self._pick(spellings)(), self._pick([1.0, 1.3])), 0.2 * self.unit), shape

    def focus(self, x: str, shape: Shape) -> Made:
        if shape[2] % 2 or shape[3] % 2:
            return None
        phases = self.random.permutation([(0, 0), (1, 0), (0, 1), (1, 1)])
        joined = self.net.Concat(*(self.net.Slice(x, at, shape[2:], [2, 3], [2, 2]) for at in phases), axis=1)
        return self._conv(joined, 4 * shape[1], 5, self._pick([1, 3])), (1, 5, shape[2] // 2, shape[3] // 2)

    def shuffle(self, x: str, shape: Shape) -> Made:
        net, half, plane = self.net, self._int(2, 3), shape[2:]
        kept, worked = (self._activated(self._conv(x, shape[1], half)) for _ in range(2))
        for _ in range(self._int(1, 2)):
            pairs = net.Reshape(net.Concat(kept, worked, axis=1), [1, 2, half, *plane])
            mixed = net.Reshape(net.Transpose(pairs, perm=[0, 2, 1, 3, 4]), [1, 2 * half, *plane])
            kept, worked = net.Split(mixed, [half, half], axis=1, outputs=2)
            worked = self._conv(worked, half, half, 3, half) if self._int(0, 1) else worked
            worked = self._activated(self._conv(worked, half, half))
        return self._conv(net.Concat(kept, worked, axis=1), 2 * half, 4), (1, 4, *plane)

    def squeeze_and_excite(self, x: str, shape: Shape) -> Made:
        x = self._conv(x, shape[1], channels := shape[1] + self._int(0, 3))
        gate = self.net.Sigmoid(self._conv(self.net.GlobalAveragePool(x), channels, channels))
        return self.net.Add(x, self.net.Mul(x, gate)), (1, channels, *shape[2:])

    def bottleneck(self, x: str, shape: Shape) -> Made:
        channels = shape[1]
        wide = _LARGE_IMAGE // (shape[2] * shape[3]) if shape == _LARGE_SHAPE else 2 * channels
        made = self._conv(self.net.Clip(self._conv(x, channels, wide), 0.0, 6.0), wide, wide, 3, wide)
        return self.net.Add(x, self._conv(self.net.Clip(made, 0.0, 6.0), wide, channels)), shape

    def separable(self, x: str, shape: Shape) -> Made:
        channels = shape[1]
        made = self._conv(self._conv(x, channels, channels, 3, channels), channels, channels)
        return self.net.Add(made, x) if self._int(0, 1) else made, shape

    def clamped(self, x: str, shape: Shape) -> Made:
        """A ReLU6 after equalizing. Its loudest channel is not cut, so it has one format on both sides."""
        loudness = np.float32([3, 1, 1, 1])[:, None, None, None]
        weights = np.abs(self.net.weights(1, shape[1], 1, 1)) * loudness
        limits = np.float32([100, *self.random.uniform(0.2, 1, 3)]) * np.float32(self.unit)
        x = self.net.Min(self.net.Relu(self.net.Conv(x, weights)), limits.reshape(1, 4, 1, 1))
        return self._conv(x, 4, 3), (1, 3, *shape[2:])

    def cross_stage(self, x: str, shape: Shape) -> Made:
        """As in YOLOv8."""
        first, second = self.net.Split(self._activated(self._conv(x, shape[1], 4)), [2, 2], axis=1, outputs=2)
        third = self.net.Add(second, self._activated(self._conv(second, 2, 2, 3)))
        return self._conv(self.net.Concat(first, second, third, axis=1), 6, 3), (1, 3, *shape[2:])

    def siblings(self, x: str, shape: Shape) -> Made:
        size, activation = self._pick([1, 3]), self._pick([self.net.Relu, self.net.HardSwish])
        parts = [activation(self._conv(x, shape[1], 3, size)) for _ in range(2)]
        return self._conv(self.net.Add(*parts), 3, 4, self._pick([1, 3])), (1, 4, *shape[2:])

    def upsampled(self, x: str, shape: Shape) -> Made:
        sizes = [1, shape[1], 2 * shape[2], 2 * shape[3]]
        made = self.net.Resize(x, None, None, sizes, mode=self._pick(["linear", "nearest"]))
        made = self._conv(made, shape[1], 2)
        return (self.net.GlobalAveragePool(made), (1, 2, 1, 1)) if self._int(0, 2) == 0 else (made, (1, 2, *sizes[2:]))

    def head(self, x: str, shape: Shape) -> Made:
        levels = [self.net.Reshape(self._conv(x, shape[1], 3), [1, 3, -1]) for _ in range(2)]
        return self.net.Transpose(self.net.Concat(*levels, axis=2), perm=[0, 2, 1]), (1, 2 * shape[2] * shape[3], 3)


BLOCKS = [name for name in vars(BlockMaker) if not name.startswith("_")]


@dataclass(frozen=True)
class Network(Recipe):
    maker = BlockMaker

    @staticmethod
    def drawn(seed: int, chip: str) -> "Network":
        plain, random = Recipe.random(seed, chip=chip), np.random.default_rng([seed, 4])
        is_large = random.integers(_LARGE_EVERY) == 0
        kinds = ["bottleneck"] if is_large else random.choice(BLOCKS, random.integers(1, 4)).tolist()
        blocks = [(kind, int(random.integers(1 << 30))) for kind in kinds]
        scale = 1.0 if random.random() < 0.8 else plain.scale
        settings = {"mode": str(random.choice(_MODES)), "opt_level": 2, "scale": scale, "unit": scale}
        return replace(Network(**vars(plain)), steps=(*blocks, plain.steps[0]), large=bool(is_large), **settings)  # type: ignore[arg-type]

    @property
    def forms(self) -> Mapping[str, str]:
        """The other choices go by cost."""
        random = np.random.default_rng([self.seed, 5])
        return {knob: str(random.choice(options)) for knob, options in FORMS.items() if random.random() < 0.8}

    def _input_shape(self, random: np.random.Generator) -> Shape:
        return _LARGE_SHAPE if self.large else (1, int(random.integers(1, 5)), *(2 * random.integers(1, 5, 2)).tolist())

    def _step(self, maker: Maker, kind: str, x: str, shape: Shape) -> Made:
        takes_it = kind not in BLOCKS or (len(shape) == 4 and shape[0] == 1)
        return super()._step(maker, kind, x, shape) if takes_it else None
