"""YOLOs for 80 classes, with their heads left raw. Hard-swish stands in for SiLU: each is one table."""

from collections.abc import Callable, Sequence

from scripts.benchmarks.networks.layers import Built, Image, Layers

Stage = Callable[[Layers, Image, int, int, bool], Image]
"""From an image to so many channels, through so many bottlenecks, with or without their shortcuts."""


def _c3(layers: Layers, x: Image, channels: int, repeats: int, shortcut: bool) -> Image:
    y = layers.conv(x, channels // 2)
    for _ in range(repeats):
        made = layers.conv(layers.conv(y, y.channels), y.channels, 3)
        y = layers.add(y, made) if shortcut else made
    return layers.conv(layers.concat(y, layers.conv(x, channels // 2)), channels)


def _c2f(layers: Layers, x: Image, channels: int, repeats: int, shortcut: bool) -> Image:
    parts = layers.halves(layers.conv(x, channels))
    for _ in range(repeats):
        made = layers.conv(layers.conv(parts[-1], channels // 2, 3), channels // 2, 3)
        parts.append(layers.add(parts[-1], made) if shortcut else made)
    return layers.conv(layers.concat(*parts), channels)


def _backbone(layers: Layers, x: Image, stage: Stage, repeats: Sequence[int]) -> list[Image]:
    """From the stem's result to the images at strides 8, 16 and 32."""
    levels = []
    for count in repeats:
        levels.append(x := stage(layers, layers.conv(x, 2 * x.channels, 3, 2), 2 * x.channels, count, True))
    pooled = [layers.conv(x, x.channels // 2)]
    for _ in range(3):
        pooled.append(layers.pool(pooled[-1], 5, 1, 2))
    return [*levels[1:3], layers.conv(layers.concat(*pooled), x.channels)]


def _neck(layers: Layers, levels: Sequence[Image], stage: Stage, narrows: bool) -> list[Image]:
    x, laterals = levels[-1], []
    for finer in levels[1::-1]:
        laterals.append(layers.conv(x, finer.channels) if narrows else x)
        x = stage(layers, layers.concat(layers.doubled(laterals[-1]), finer), finer.channels, 1, False)
    results = [x]
    for lateral in reversed(laterals):
        x = stage(layers, layers.concat(layers.conv(x, x.channels, 3, 2), lateral), 2 * x.channels, 1, False)
        results.append(x)
    return results


def _branch(layers: Layers, x: Image, width: int, results: int) -> Image:
    return layers.linear(layers.conv(layers.conv(x, width, 3), width, 3), results)


def yolov8n(side: int) -> Built:
    layers = Layers(side, "HardSwish")
    levels = _neck(layers, _backbone(layers, layers.conv(layers.input, 16, 3, 2), _c2f, (1, 2, 2, 1)), _c2f, False)
    return layers.net, [_branch(layers, x, width, width).name for x in levels for width in (64, 80)]


def yolov5s() -> Built:
    layers = Layers(640, "HardSwish")
    levels = _neck(layers, _backbone(layers, layers.conv(layers.input, 32, 6, 2), _c3, (1, 2, 3, 1)), _c3, True)
    return layers.net, [layers.linear(x, 255).name for x in levels]


def yolox_s() -> Built:
    layers = Layers(640, "HardSwish")
    levels = _neck(layers, _backbone(layers, layers.conv(layers.input, 32, 6, 2), _c3, (1, 3, 3, 1)), _c3, True)
    stems = [layers.conv(x, 128) for x in levels]
    return layers.net, [_branch(layers, x, 128, results).name for x in stems for results in (5, 80)]


def yolov3() -> Built:
    layers, levels, outputs = Layers(416, "LeakyRelu"), [], []
    x = layers.conv(layers.input, 32, 3)
    for repeats in (1, 2, 8, 8, 4):
        x = layers.conv(x, 2 * x.channels, 3, 2)
        for _ in range(repeats):
            x = layers.add(x, layers.conv(layers.conv(x, x.channels // 2), x.channels, 3))
        levels.append(x)
    for level in levels[:1:-1]:
        width = level.channels // 2
        x = layers.conv(x if x is level else layers.concat(layers.doubled(layers.conv(x, width)), level), width)
        for _ in range(2):
            x = layers.conv(layers.conv(x, 2 * width, 3), width)
        outputs.append(layers.linear(layers.conv(x, 2 * width, 3), 255).name)
    return layers.net, outputs
