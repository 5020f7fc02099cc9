"""Models whose outputs are given, so that each kind of head can be tried with one object in a known place.

Every model takes 64x32 pixels. Its object is of class 2, and its box is (12, 4) to (28, 20).
"""

import numpy as np

from scripts.common.onnx_graphs import Net

SIZE, STRIDES, CELLS = (64, 32), (8, 16, 32), 42
BOX, CENTRED = [12, 4, 28, 20], [20, 12, 16, 16]
SCORE = 1 / (1 + np.exp(-2))
POINTS = [[16, 8, SCORE], [24, 16, 1 - SCORE]]


def giving(outputs, path, **metadata):
    """The input still reaches each output, by a convolution that adds nothing that matters."""
    net = Net()
    x = net.input(1, 3, *SIZE[::-1])
    faint = net.ReduceMean(net.Conv(x, np.full((1, 3, 1, 1), 1e-7, np.float32)), keepdims=0)
    model = net.model([net.Add(np.float32(each), faint) for each in outputs])
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())
    return path


def _table(rows, usual, own):
    table = np.tile(np.float32(usual), (rows, 1))
    table[10] = own
    return table


def _images(usual, own):
    """The object is in column 2 and row 1 at a stride of 8."""
    images = [np.tile(np.float32(usual)[:, None, None], (1, 1, SIZE[1] // each, SIZE[0] // each)) for each in STRIDES]
    images[0][0, :, 1, 2] = own
    return images


def stock_v8(extras=(), unit=1):
    usual = [*np.divide([30, 20, 5, 5], unit), 0, 0, 0, *np.full(len(extras), 0.5 if np.any(unit != 1) else 9)]
    return _table(CELLS, usual, [*np.divide(CENTRED, unit), 0, 0, SCORE, *extras]).T[None]


def prototypes():
    """The first is above zero left of x = 20."""
    images = np.zeros((1, 4, SIZE[1] // 4, SIZE[0] // 4))
    images[0, 0] = np.where(np.arange(SIZE[0] // 4) < 5, 1, -1)
    return images


def _raw_v8(extras=()):
    bins = np.tile(30 * np.eye(16)[1], 4)
    return _images([*np.full(64, 0.1), -9, -9, -9, *np.full(len(extras), 0.1)], [*bins, -9, -9, 2, *extras])


def _rockchip():
    parts = [(x[:, :64], 1 / (1 + np.exp(-x[:, 64:]))) for x in _raw_v8()]
    return [each for box, scores in parts for each in (box, scores, scores.sum(1, keepdims=True))]


def _raw_v5():
    """The second anchor of the finest grid is 16x30."""
    logit = -np.log(2 / np.sqrt(16 / 30) - 1)
    empty = [0.1, 0.1, 0.1, 0.1, -9, -9, -9, -9]
    return _images(empty * 3, [*empty, 0, 0, 0, logit, 20, -9, -9, 2, *empty])


def _anchor_corners(count=128):
    centres = np.indices((8, 16))[::-1].reshape(2, count).T * 4 + 2
    return np.hstack([centres - 4, centres + 4]) / (SIZE * 2)


def _ssd(boxes, own, background=1.0):
    boxes[10] = own
    return [boxes[None], _table(len(boxes), [background, 0, 0], [1 - SCORE, 0, SCORE])[None]]


def _st_ssd():
    anchors = _anchor_corners()
    offsets = (np.divide(BOX, SIZE * 2) - anchors[10]) / np.tile(anchors[10, 2:] - anchors[10, :2], 2)
    return [*_ssd(np.tile([0.1, 0.1, -0.1, -0.1], (128, 1)), offsets), anchors[None]]


def _raw_ssd():
    logits = _table(128, [5, -9, -9], [-9, -9, 2])
    return [_table(128, [0.1, 0.1, -1, -1], [5, 2.5, 5 * np.log(2), 0])[None], logits[None]]


RAW_SSD_ANCHORS = np.tile([8 / 32, 16 / 64, 8 / 32, 16 / 64], 128).tolist()
DETECTORS = {
    "yolov8": [stock_v8()],
    "yolov8 from 0 to 1": [stock_v8(unit=np.array(SIZE * 2))],
    "yolov8, transposed": [_table(CELLS, [30, 20, 5, 5, 1e-4, 1e-4, 1e-4], [*CENTRED, 0, 0, SCORE])[None]],
    "yolox, decoded": [_table(CELLS, [30, 20, 5, 5, 1e-4, 0.2, 0, 0], [*CENTRED, 1, 0, 0, SCORE])[None]],
    "yolov10 before its ranking": [_table(CELLS, [5, 5, 9, 9, 0, 0, 0], [*BOX, 0, 0, SCORE]).T[None]],
    "yolov5": [_table(3 * CELLS, [30, 20, 5, 5, 0, 0, 0, 0], [*CENTRED, 1, 0, 0, SCORE])[None]],
    "yolox": [_table(CELLS, [-0.1, 0.5, 0, 0, 0, 0, 0, 0], [0.5, 0.5, np.log(2), np.log(2), 1, 0, 0, SCORE])[None]],
    "raw yolov8": _raw_v8(),
    "raw yolov8, channels last": [each.transpose(0, 2, 3, 1) for each in _raw_v8()],
    "raw yolov8 with its scores' sums": _rockchip(),
    "raw yolo26": _images([2, 2, 2, 2, -9, -9, -9], [1, 1, 1, 1, -9, -9, 2]),
    "raw yolox": _images([0.1] * 4 + [-9] * 4, [0.5, 0.5, np.log(2), np.log(2), 20, -9, -9, 2]),
    "raw yolov5": _raw_v5(),
    "ssd": _ssd(_anchor_corners(), np.divide(BOX, SIZE * 2)),
    "ssd with y first": _ssd(_anchor_corners()[:, [1, 0, 3, 2]], np.divide([4, 12, 20, 28], [32, 64, 32, 64])),
    "ssd with its anchors": _st_ssd(),
    "raw ssd": _raw_ssd(),
}
V5_ANCHORS = [10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326]
OPTIONS = {"raw yolov5": {"anchors": V5_ANCHORS}, "raw ssd": {"anchors": RAW_SSD_ANCHORS}}
POSES = {
    "stock": [stock_v8(np.ravel(POINTS))],
    "from 0 to 1": [stock_v8(np.ravel(np.divide(POINTS, [*SIZE, 1])), np.array(SIZE * 2))],
    "raw": _raw_v8([0, 0, 2, 0.5, 0.5, -2]),
}
SEGMENTERS = {
    "stock": [stock_v8([3, 0, 0, 0]), prototypes()],
    "raw": [*_raw_v8([3, 0, 0, 0]), prototypes()],
    "channels last": [stock_v8([3, 0, 0, 0]), prototypes().transpose(0, 2, 3, 1)],
}


def class_map(classes):
    """Logits. The last class has the box."""
    logits = np.full((1, classes, *SIZE[::-1]), -2.0)
    logits[0, 0] = 0 if classes > 1 else -2
    logits[0, -1, BOX[1] : BOX[3], BOX[0] : BOX[2]] = 2
    return logits


def steps_of(classes, count=6):
    return (0.02 + 0.88 * np.eye(count)[classes])[None]
