"""Giving a picture the model's size, and the way back to the picture's pixels.

The *canvas* is the image that the compiled code takes. `vx_fit.c` does the same sums.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tvm_vx.errors import InputError
from tvm_vx.formats import Array
from tvm_vx.package import cameras
from tvm_vx.package.cameras import CHROMA_SPACING, LARGEST_SIDE, Frame

Size = tuple[int, int]
"""Width and height."""
_WHOLE = 256
"""Positions between two pixels are counted in so many steps."""


@dataclass(frozen=True)
class Span:
    """One axis: the picture's pixels from `start` on, `length` of them, lie at `at` and cover `placed`."""

    start: int
    length: int
    at: float
    placed: float
    picture: int
    canvas: int

    @property
    def inside(self) -> tuple[int, int]:
        """The part of those pixels that the picture has."""
        return max(self.start, 0), min(self.start + self.length, self.picture)

    def to_picture(self, places: Array) -> Array:
        return (places - self.at) * self.length / self.placed + self.start

    def to_canvas(self, places: Array) -> Array:
        return (places - self.start) * self.placed / self.length + self.at

    def covered(self, spacing: int = 1) -> slice:
        """The canvas's samples, one for each `spacing` pixels, whose centres lie on the picture."""
        ends = np.ceil(self.to_canvas(np.array(self.inside)) / spacing - 0.5)
        return slice(*np.clip(ends, 0, self.canvas // spacing).astype(int).tolist())

    def taps(self, read: int, written: int) -> tuple[Array, Array, Array]:
        """For each covered sample, the two that it is mixed from and the second's weight. Both sides have a spacing."""
        covered, (low, high) = self.covered(written), self.inside
        centres = self.to_picture((np.arange(covered.start, covered.stop) + 0.5) * written) / read - 0.5
        first, last = low // read, (high - 1) // read
        places = np.clip(np.floor(centres * _WHOLE + 0.5), first * _WHOLE, last * _WHOLE).astype(np.int32)
        return places // _WHOLE, np.minimum(places // _WHOLE + 1, last), places % _WHOLE

    def through(self, inner: Span) -> Span:
        """Onto the canvas of `inner`, whose picture is this one's canvas."""
        at, placed = float(inner.to_canvas(np.array(self.at))), self.placed * inner.placed / inner.length
        return replace(self, at=at, placed=placed, canvas=inner.canvas)


Placement = tuple[Span, Span]
"""Across, and down."""


def _checked(region: Sequence[float], picture: Size) -> list[int]:
    corners = np.asarray(region, np.float64)
    if corners.shape == (4,) and (np.abs(corners) <= 4 * LARGEST_SIDE).all():
        left, top, right, bottom = np.rint(corners).astype(int).tolist()
        if max(left, 0) < min(right, picture[0]) and max(top, 0) < min(bottom, picture[1]):
            return [left, top, right, bottom]
    raise InputError(
        f"The region {corners.tolist()} holds nothing of a picture of {picture[0]}x{picture[1]}, or is too large. "
        "Give its left, top, right and bottom in the picture's pixels."
    )


def placement(fit: str, picture: Size, canvas: Size, region: Sequence[float] | None = None) -> Placement:
    """`region` is a box of the picture. What it has outside the picture becomes padding."""
    left, top, right, bottom = (0, 0, *picture) if region is None else _checked(region, picture)
    lengths = right - left, bottom - top
    ratio = (min if fit == "letterbox" else max)(canvas[0] / lengths[0], canvas[1] / lengths[1])

    def span(axis: int, start: int) -> Span:
        placed = canvas[axis] if fit == "stretch" else max(round(lengths[axis] * ratio), 1)
        return Span(start, lengths[axis], int((canvas[axis] - placed) / 2), placed, picture[axis], canvas[axis])

    return span(0, left), span(1, top)


def _mixed(first: Array, second: Array, weight: Array) -> Array:
    return np.asarray((first * (_WHOLE - weight) + second * weight + _WHOLE // 2) // _WHOLE)


def _resampled(plane: Array, placed: Placement, read: Size, written: Size) -> Array:
    """Bilinear, from the four nearest samples, as OpenCV's usual resize."""
    (left, right, across), (upper, lower, down) = map(Span.taps, placed, read, written)
    rows = _mixed(plane[upper], plane[lower], down[:, None])
    return _mixed(rows[:, left], rows[:, right], across)


def _spacings(camera: str) -> list[Size]:
    return [(1, 1), *[CHROMA_SPACING.get(camera, (1, 1))] * 2]


def padding(placed: Placement, value: int) -> Array:
    return np.full((placed[1].canvas, placed[0].canvas, 3), value, np.uint8)


def as_pixels(frame: Frame, placed: Placement, pad_value: int) -> Array:
    """The canvas in RGB."""
    planes = cameras.planes_of(frame.camera, frame.packed)
    seen = np.dstack([_resampled(each, placed, read, (1, 1)) for each, read in zip(planes, _spacings(frame.camera))])
    canvas = padding(placed, pad_value)
    canvas[placed[1].covered(), placed[0].covered()] = (
        cameras.from_yuv(seen) if frame.camera in CHROMA_SPACING else seen
    )
    return canvas


def as_frame(frame: Frame, placed: Placement, pad_value: int, camera: str) -> Array:
    """The canvas as a frame of this kind. YUV stays YUV."""
    if frame.camera not in CHROMA_SPACING or camera not in CHROMA_SPACING:
        return cameras.to_frame(camera, as_pixels(frame, placed, pad_value))
    canvas = cameras.to_frame(camera, padding(placed, pad_value))
    planes = cameras.planes_of(frame.camera, frame.packed), cameras.planes_of(camera, canvas)
    for source, result, read, written in zip(*planes, _spacings(frame.camera), _spacings(camera)):
        result[placed[1].covered(written[1]), placed[0].covered(written[0])] = _resampled(source, placed, read, written)
    return canvas
