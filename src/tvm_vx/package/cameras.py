"""The bytes that a camera gives, to and from pixels of [height, width, channels].

Colours are converted in whole numbers, so that the C runtime gives the same bytes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_vx.errors import InputError, choices_hint
from tvm_vx.formats import Array, Shape

CAMERAS = ("rgb", "bgr", "gray", "nv12", "yuyv")
CHROMA_SPACING = {"nv12": (2, 2), "yuyv": (2, 1)}
"""For the kinds in YUV, how many columns and rows share one sample of U and of V."""
LARGEST_SIDE = 16_384
LUMA = np.array([0.299, 0.587, 0.114])
# BT.601 in limited range.
TO_YUV = (
    np.array([LUMA * 219, ([0, 0, 1] - LUMA) * 112 / (1 - LUMA[2]), ([1, 0, 0] - LUMA) * 112 / (1 - LUMA[0])]) / 255
)
FROM_YUV, YUV_OF_BLACK = np.linalg.inv(TO_YUV), np.array([16, 128, 128], np.int32)
_PIXEL_BYTES = {"rgb": 3, "bgr": 3, "gray": 1, "nv12": 1, "yuyv": 2}


def colour_matrix(given: str, wanted: str) -> Array:
    """From the channels of one order (rgb, bgr or gray) to those of another."""
    to_rgb = {"rgb": np.eye(3), "bgr": np.eye(3)[::-1], "gray": np.ones((3, 1))}[given]
    from_rgb = {"rgb": np.eye(3), "bgr": np.eye(3)[::-1], "gray": LUMA[None]}[wanted]
    return np.asarray(from_rgb @ to_rgb).round(9)


def frame_shape(camera: str, height: int, width: int) -> Shape:
    if camera not in CAMERAS:
        raise InputError(f"--camera '{camera}' is unknown. {choices_hint(str(camera), CAMERAS)}")
    if not (0 < width <= LARGEST_SIDE and 0 < height <= LARGEST_SIDE):
        raise InputError(f"A frame of {width}x{height} is past the limits. Give sides from 1 to {LARGEST_SIDE:,}.")
    across, down = CHROMA_SPACING.get(camera, (1, 1))
    if height % down or width % across:
        raise InputError(f"--camera {camera} needs an even size, and this one is {width}x{height}. Use --camera rgb.")
    return (1, height * 3 // 2, width) if camera == "nv12" else (1, height, width, _PIXEL_BYTES[camera])


@dataclass(frozen=True)
class Frame:
    """A camera's frame. `data` is an array of uint8, or anything that holds bytes."""

    data: Any
    camera: str
    width: int
    height: int
    stride: int | None = None
    """The bytes from one row's start to the next one's, where rows are padded."""

    @staticmethod
    def of(camera: str, packed: Array) -> Frame:
        """From an array of `frame_shape`."""
        return Frame(packed, camera, packed.shape[2], packed.shape[1] * 2 // 3 if camera == "nv12" else packed.shape[1])

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def byte_count(self) -> int:
        shape = frame_shape(self.camera, self.height, self.width)
        row = self.width * _PIXEL_BYTES[self.camera]
        if self.stride is not None and self.stride < row:
            raise InputError(f"The stride is {self.stride}, and a row has {row} bytes. Give the stride in bytes.")
        return shape[1] * (self.stride or row)

    @property
    def packed(self) -> Array:
        """In `frame_shape`, without the rows' padding."""
        data = self.data if isinstance(self.data, np.ndarray) else np.frombuffer(self.data, np.uint8)
        if data.dtype != np.uint8 or data.size != self.byte_count:
            raise InputError(
                f"A frame of {self.width}x{self.height} in {self.camera} has {self.byte_count:,} bytes, and this one "
                f"has {data.size:,} values of {data.dtype}. Check its kind, its size and its stride."
            )
        shape = frame_shape(self.camera, self.height, self.width)
        return np.asarray(data.reshape(shape[1], -1)[:, : self.width * _PIXEL_BYTES[self.camera]].reshape(shape))


def planes_of(camera: str, packed: Array) -> list[Array]:
    """Views of Y, U and V, or else of R, G and B."""
    if camera == "nv12":
        luma, chroma = np.split(packed[0], [packed.shape[1] * 2 // 3])
        return [luma, chroma[:, ::2], chroma[:, 1::2]]
    if camera == "yuyv":
        return [packed[0, ..., 0], packed[0, :, ::2, 1], packed[0, :, 1::2, 1]]
    return [packed[0, ..., at] for at in {"rgb": (0, 1, 2), "bgr": (2, 1, 0), "gray": (0, 0, 0)}[camera]]


def _mixed(sums: Array, matrix: Array, count: int = 1, fraction_bits: int = 16) -> Array:
    """Each of `sums` is that of `count` pixels."""
    unit = count << fraction_bits
    weights = np.rint(matrix.T * (1 << fraction_bits)).astype(np.int32)
    return np.asarray((sums.astype(np.int32) @ weights + unit // 2) // unit)


def _bytes(values: Array) -> Array:
    return np.asarray(np.clip(values, 0, 255), np.uint8)


def recoloured(pixels: Array, given: str, wanted: str) -> Array:
    return pixels if given == wanted else _bytes(_mixed(pixels, colour_matrix(given, wanted)))


def from_yuv(yuv: Array) -> Array:
    return _bytes(_mixed(yuv - YUV_OF_BLACK, FROM_YUV, fraction_bits=13))


def to_frame(camera: str, rgb: Array) -> Array:
    if camera not in CHROMA_SPACING:
        return recoloured(rgb, "rgb", camera)[None]
    (height, width, _), (across, down) = rgb.shape, CHROMA_SPACING[camera]
    luma, u, v = planes_of(camera, packed := np.empty(frame_shape(camera, height, width), np.uint8))
    luma[:] = _mixed(rgb, TO_YUV[0]) + YUV_OF_BLACK[0]
    sums = rgb.reshape(height // down, down, width // across, across, 3).sum((1, 3))
    u[:], v[:] = np.moveaxis(_mixed(sums, TO_YUV[1:], across * down) + YUV_OF_BLACK[1:], -1, 0)
    return packed


def from_frame(camera: str, packed: Array) -> Array:
    """As RGB. Each chroma sample serves its pixels as it is."""
    if camera not in CHROMA_SPACING:
        return recoloured(packed[0], camera, "rgb")
    (luma, *chroma), (across, down) = planes_of(camera, packed), CHROMA_SPACING[camera]
    return from_yuv(np.dstack([luma, *(each.repeat(down, 0).repeat(across, 1) for each in chroma)]))
