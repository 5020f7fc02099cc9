"""The layers that image networks are made of."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scripts.common.onnx_graphs import Net

Built = tuple[Net, Sequence[str]]
"""With its outputs."""


class Image(NamedTuple):
    name: str
    channels: int


class Layers:
    def __init__(self, side: int = 224, activation: str = "Relu", channels: int = 3) -> None:
        self.net, self._activation = Net(), activation
        self.input = Image(self.net.input(1, channels, side, side), channels)

    def activated(self, x: Image) -> Image:
        return Image(self.net.node(self._activation, x.name), x.channels)

    def linear(
        self, x: Image, channels: int, kernel: int = 1, stride: int = 1, groups: int = 1, padded: bool = True
    ) -> Image:
        weights = self.net.weights(channels, x.channels // groups, kernel, kernel)
        pads = [(kernel - 1) // 2 * padded] * 4
        return Image(self.net.Conv(x.name, weights, strides=[stride] * 2, pads=pads, group=groups), channels)

    def conv(self, x: Image, channels: int, kernel: int = 1, stride: int = 1, padded: bool = True) -> Image:
        return self.activated(self.linear(x, channels, kernel, stride, padded=padded))

    def depthwise(self, x: Image, stride: int = 1, kernel: int = 3) -> Image:
        return self.activated(self.linear(x, x.channels, kernel, stride, x.channels))

    def pool(self, x: Image, kernel: int, stride: int, padding: int = 0, kind: str = "MaxPool") -> Image:
        window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [padding] * 4}
        return Image(self.net.node(kind, x.name, **window), x.channels)

    def add(self, a: Image, b: Image) -> Image:
        return Image(self.net.Add(a.name, b.name), a.channels)

    def concat(self, *parts: Image) -> Image:
        return Image(self.net.Concat(*(part.name for part in parts), axis=1), sum(part.channels for part in parts))

    def halves(self, x: Image) -> list[Image]:
        return [Image(name, x.channels // 2) for name in self.net.Split(x.name, axis=1, num_outputs=2, outputs=2)]

    def doubled(self, x: Image) -> Image:
        modes = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return Image(self.net.Resize(x.name, None, np.array([1, 1, 2, 2], np.float32), **modes), x.channels)

    def scores(self, x: Image) -> Built:
        pooled = Image(self.net.GlobalAveragePool(x.name), x.channels)
        return self.net, [self.net.Flatten((pooled if x.channels == 1000 else self.linear(pooled, 1000)).name)]
