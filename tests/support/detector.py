"""A small detector of bright blobs, and photos for it."""

import numpy as np
from PIL import Image


def blob_detector(net, gain=24.0):
    """A YOLOv8 head that finds bright cells, with a class for each colour."""
    x, levels = net.input(1, 3, 64, 64), []
    for stride in (8, 16, 32):
        colours = net.AveragePool(x, kernel_shape=[stride] * 2, strides=[stride] * 2)
        logits = net.Conv(colours, np.eye(3, dtype=np.float32)[:, :, None, None] * gain, np.full(3, -18, np.float32))
        centres = (np.indices((64 // stride,) * 2)[::-1] + 0.5) * stride
        boxes = np.concatenate([centres, np.full_like(centres, stride)])[None].astype(np.float32)
        moved = net.Add(net.Conv(colours, net.weights(4, 3, 1, 1) * gain / 24), boxes)
        levels.append(net.Reshape(net.Concat(moved, net.Sigmoid(logits), axis=1), [1, 7, -1]))
    return net.Concat(*levels, axis=2)


def write_blob_photos(folder, random):
    folder.mkdir(parents=True)
    for at in range(16):
        cells = random.integers(0, 120, (8, 8, 3), np.uint8)
        cells[tuple(random.integers(0, (8, 8, 3), (3, 3)).T)] = random.integers(200, 256, 3)
        Image.fromarray(cells).resize((128, 128), Image.Resampling.NEAREST).save(folder / f"{at}.png")
