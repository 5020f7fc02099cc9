"""The bytes that a camera gives, to and from pixels of [height, width, channels]."""

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.formats import Array, Shape

CAMERAS = ("rgb", "bgr", "gray", "nv12")
LUMA = np.array([0.299, 0.587, 0.114])
# BT.601 in limited range.
_TO_YUV = (
    np.array([LUMA * 219, ([0, 0, 1] - LUMA) * 112 / (1 - LUMA[2]), ([1, 0, 0] - LUMA) * 112 / (1 - LUMA[0])]) / 255
)
FROM_YUV, YUV_OF_BLACK = np.linalg.inv(_TO_YUV), np.array([16, 128, 128])


def colour_matrix(given: str, wanted: str) -> Array:
    """From the channels of one order (rgb, bgr or gray) to those of another."""
    to_rgb = {"rgb": np.eye(3), "bgr": np.eye(3)[::-1], "gray": np.ones((3, 1))}[given]
    from_rgb = {"rgb": np.eye(3), "bgr": np.eye(3)[::-1], "gray": LUMA[None]}[wanted]
    return np.asarray(from_rgb @ to_rgb).round(9)


def frame_shape(camera: str, height: int, width: int) -> Shape:
    if camera != "nv12":
        return 1, height, width, 1 if camera == "gray" else 3
    if height % 2 or width % 2:
        raise InputError(f"--camera nv12 needs an even size, and the model takes {width}x{height}. Use --camera rgb.")
    return 1, height * 3 // 2, width


def _bytes(values: Array) -> Array:
    return np.asarray(np.clip(np.rint(values), 0, 255), np.uint8)


def recoloured(pixels: Array, given: str, wanted: str) -> Array:
    return pixels if given == wanted else _bytes(pixels @ colour_matrix(given, wanted).T)


def to_frame(camera: str, rgb: Array) -> Array:
    if camera != "nv12":
        return recoloured(rgb, "rgb", camera)[None]
    (height, width, _), yuv = rgb.shape, rgb @ _TO_YUV.T + YUV_OF_BLACK
    chroma = yuv[..., 1:].reshape(height // 2, 2, width // 2, 2, 2).mean((1, 3))
    return _bytes(np.concatenate([yuv[..., 0], chroma.reshape(-1, width)]))[None]


def from_frame(camera: str, frame: Array) -> Array:
    """As RGB. Each chroma sample of NV12 serves its four pixels as it is."""
    if camera != "nv12":
        return recoloured(frame[0], camera, "rgb")
    height = frame.shape[1] * 2 // 3
    chroma = frame[0, height:].reshape(height // 2, -1, 2).repeat(2, 0).repeat(2, 1)
    return _bytes((np.dstack([frame[0, :height], chroma]) - YUV_OF_BLACK) @ FROM_YUV.T)
