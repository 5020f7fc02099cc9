"""Well-known networks with seeded weights, standing in for published models whose files are not at hand."""

from collections.abc import Callable
from functools import partial

from scripts.benchmarks.networks import classifiers, detectors
from scripts.benchmarks.networks.layers import Built

NETWORKS: dict[str, Callable[[], Built]] = {
    "densenet121": classifiers.densenet121,
    "lenet": classifiers.lenet,
    "mobilenet_v1": classifiers.mobilenet_v1,
    "mobilenet_v2": classifiers.mobilenet_v2,
    "resnet18": classifiers.resnet18,
    "resnet50": classifiers.resnet50,
    "squeezenet_v1_0": classifiers.squeezenet_v1_0,
    "squeezenet_v1_1": classifiers.squeezenet_v1_1,
    "vgg16": classifiers.vgg16,
    "yolov3": detectors.yolov3,
    "yolov5s": detectors.yolov5s,
    "yolox_s": detectors.yolox_s,
    **{f"yolov8n_{side}": partial(detectors.yolov8n, side) for side in (160, 320, 480, 640)},
}
