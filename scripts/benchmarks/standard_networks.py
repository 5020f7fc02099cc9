"""Well-known ImageNet networks with seeded weights, standing in for published models whose files are not at hand."""

from scripts.common.onnx_graphs import Net


class Classifier:
    """Follows one tensor, and its channel count, from a 224x224 image to 1,000 scores."""

    def __init__(self) -> None:
        self.net = Net()
        self.x, self.channels = self.net.input(1, 3, 224, 224), 3

    def conv(self, channels: int, kernel: int = 1, stride: int = 1, groups: int = 1, relu: bool = True) -> str:
        weights = self.net.weights(channels, self.channels // groups, kernel, kernel)
        x = self.net.Conv(self.x, weights, strides=[stride] * 2, pads=[kernel // 2] * 4, group=groups)
        self.x, self.channels = self.net.Relu(x) if relu else x, channels
        return self.x

    def depthwise(self, stride: int) -> None:
        self.conv(self.channels, 3, stride, self.channels)

    def pool(self, padding: int) -> None:
        self.x = self.net.MaxPool(self.x, kernel_shape=[3, 3], strides=[2, 2], pads=[padding] * 4)

    def scores(self) -> tuple[Net, str]:
        self.x = self.net.GlobalAveragePool(self.x)
        if self.channels != 1000:
            self.conv(1000, relu=False)
        return self.net, self.net.Flatten(self.x)


def mobilenet_v1() -> tuple[Net, str]:
    model = Classifier()
    model.conv(32, 3, 2)
    for channels, repeats, stride in ((64, 1, 1), (128, 2, 2), (256, 2, 2), (512, 6, 2), (1024, 2, 2)):
        for at in range(repeats):
            model.depthwise(1 if at else stride)
            model.conv(channels)
    return model.scores()


def mobilenet_v2() -> tuple[Net, str]:
    model = Classifier()
    model.conv(32, 3, 2)
    model.depthwise(1)
    model.conv(16, relu=False)
    for channels, repeats, stride in ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)):
        for at in range(repeats):
            skipped = model.x
            model.conv(6 * model.channels)
            model.depthwise(1 if at else stride)
            model.conv(channels, relu=False)
            if at:
                model.x = model.net.Add(model.x, skipped)
    model.conv(1280)
    return model.scores()


def resnet18() -> tuple[Net, str]:
    model = Classifier()
    model.conv(64, 7, 2)
    model.pool(1)
    for channels in (64, 64, 128, 128, 256, 256, 512, 512):
        start, skipped, stride = (model.x, model.channels), model.x, channels // model.channels
        if stride > 1:
            skipped = model.conv(channels, 1, stride, relu=False)
            model.x, model.channels = start
        model.conv(channels, 3, stride)
        model.x = model.net.Relu(model.net.Add(model.conv(channels, 3, relu=False), skipped))
    return model.scores()


def squeezenet_v1_1() -> tuple[Net, str]:
    model = Classifier()
    model.conv(64, 3, 2)
    for widths in ((16, 16), (32, 32), (48, 48, 64, 64)):
        model.pool(0)
        for width in widths:
            squeezed, narrow = model.conv(width), model.conv(4 * width)
            model.x, model.channels = squeezed, width
            model.x, model.channels = model.net.Concat(narrow, model.conv(4 * width, 3), axis=1), 8 * width
    model.conv(1000)
    return model.scores()


NETWORKS = {build.__name__: build for build in (mobilenet_v1, mobilenet_v2, resnet18, squeezenet_v1_1)}
