"""ImageNet's classifiers, and LeNet."""

from collections.abc import Sequence

from scripts.benchmarks.networks.layers import Built, Image, Layers


def mobilenet_v1() -> Built:
    layers = Layers()
    x = layers.conv(layers.input, 32, 3, 2)
    for channels, repeats, stride in ((64, 1, 1), (128, 2, 2), (256, 2, 2), (512, 6, 2), (1024, 2, 2)):
        for at in range(repeats):
            x = layers.conv(layers.depthwise(x, 1 if at else stride), channels)
    return layers.scores(x)


def mobilenet_v2() -> Built:
    layers = Layers()
    x = layers.linear(layers.depthwise(layers.conv(layers.input, 32, 3, 2)), 16)
    for channels, repeats, stride in ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)):
        for at in range(repeats):
            y = layers.linear(layers.depthwise(layers.conv(x, 6 * x.channels), 1 if at else stride), channels)
            x = layers.add(y, x) if at else y
    return layers.scores(layers.conv(x, 1280))


def resnet18() -> Built:
    layers = Layers()
    x = layers.pool(layers.conv(layers.input, 64, 7, 2), 3, 2, 1)
    for channels in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = channels // x.channels
        skipped = layers.linear(x, channels, 1, stride) if stride > 1 else x
        x = layers.activated(layers.add(layers.linear(layers.conv(x, channels, 3, stride), channels, 3), skipped))
    return layers.scores(x)


def resnet50() -> Built:
    layers = Layers()
    x = layers.pool(layers.conv(layers.input, 64, 7, 2), 3, 2, 1)
    for width, repeats, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for at in range(repeats):
            stride = 1 if at else first_stride
            y = layers.linear(layers.conv(layers.conv(x, width, 1, stride), width, 3), 4 * width)
            x = layers.activated(layers.add(y, x if at else layers.linear(x, 4 * width, 1, stride)))
    return layers.scores(x)


def densenet121() -> Built:
    layers = Layers()

    def normalised(x: Image) -> Image:
        return layers.depthwise(x, kernel=1)

    x = layers.pool(layers.conv(layers.input, 64, 7, 2), 3, 2, 1)
    for block, repeats in enumerate((6, 12, 24, 16)):
        if block:
            x = layers.pool(layers.linear(normalised(x), x.channels // 2), 2, 2, kind="AveragePool")
        for _ in range(repeats):
            x = layers.concat(x, layers.linear(layers.conv(normalised(x), 128), 32, 3))
    return layers.scores(normalised(x))


def _squeezenet(layers: Layers, x: Image, stages: Sequence[Sequence[int]]) -> Built:
    for widths in stages:
        x = layers.pool(x, 3, 2)
        for width in widths:
            squeezed = layers.conv(x, width)
            x = layers.concat(layers.conv(squeezed, 4 * width), layers.conv(squeezed, 4 * width, 3))
    return layers.scores(layers.conv(x, 1000))


def squeezenet_v1_0() -> Built:
    layers = Layers(227)
    stem = layers.conv(layers.input, 96, 7, 2, padded=False)
    return _squeezenet(layers, stem, ((16, 16, 32), (32, 48, 48, 64), (64,)))


def squeezenet_v1_1() -> Built:
    layers = Layers()
    return _squeezenet(layers, layers.conv(layers.input, 64, 3, 2), ((16, 16), (32, 32), (48, 48, 64, 64)))


def vgg16() -> Built:
    layers = Layers()
    x = layers.input
    for channels, repeats in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(repeats):
            x = layers.conv(x, channels, 3)
        x = layers.pool(x, 2, 2)
    return layers.net, [layers.linear(layers.conv(layers.conv(x, 4096, 7, padded=False), 4096), 1000).name]


def lenet() -> Built:
    layers = Layers(28, channels=1)
    x = layers.input
    for channels in (20, 50):
        x = layers.pool(layers.linear(x, channels, 5, padded=False), 2, 2)
    logits = layers.linear(layers.conv(x, 500, 4, padded=False), 10)
    return layers.net, [layers.net.Softmax(layers.net.Flatten(logits.name))]
