"""Photos with the source's results and ours drawn on them."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from tvm_vx.destinations import SEAL, sealed
from tvm_vx.formats import Array
from tvm_vx.tasks.detect.detections import CONFIDENT, partners
from tvm_vx.tasks.detect.heads import Found

SOURCE_COLOUR, OUR_COLOUR, WRONG_COLOUR = "#00d040", "#2080ff", "#ff2020"
_LEAST_MASK_SIDE = 16
_MOST_CLASSES = 256
_THUMBNAIL = (720, 480)


def with_boxes(
    photo: Image.Image, sides: Sequence[Found], placed: Sequence[float], confident: float = CONFIDENT
) -> Image.Image:
    """`placed` is the photo's left, top, width and height among the boxes. Red marks the lost and the invented."""
    drawn, (left, top, width, height) = photo.copy(), placed
    pen, thick = ImageDraw.Draw(drawn), max(max(photo.size) // 400, 1)
    for is_ours, (own, others) in enumerate((sides, sides[::-1])):
        shown = {at: partner for at, partner, _ in partners(own, others, confident)}
        shown |= {partner: at for at, partner, _ in partners(others, own, confident) if partner is not None}
        for at, partner in shown.items():
            corners = np.nan_to_num(own.boxes[at].reshape(2, 2) - (left, top)) * photo.size / (width, height)
            x0, y0, x1, y1 = np.sort(corners.clip(0, np.subtract(photo.size, 1)), 0).ravel().tolist()
            colour = WRONG_COLOUR if partner is None else OUR_COLOUR if is_ours else SOURCE_COLOUR
            pen.rectangle((x0, y0, x1, y1), outline=colour, width=thick * (1 if is_ours else 3))
            who = ("invented" if is_ours else "lost") if partner is None else "ours" if is_ours else "source"
            label, size = f"{who} {own.classes[at]}: {own.scores[at]:.2f}", 11 * thick
            place = (x0 + 3 * thick, y0 + 3 * thick + is_ours * (size + 2))
            pen.text(place, label, "white", font_size=size, stroke_width=2, stroke_fill=colour)
    return drawn


def class_planes(values: Array) -> Array | None:
    """A segmenter's output as [classes, height, width]."""
    planes = values.squeeze()
    planes = planes[None] if planes.ndim == 2 else planes
    if planes.ndim != 3:
        return None
    # The classes are along the end whose extent is less like the middle one.
    first, middle, last = np.log(planes.shape)
    planes = np.moveaxis(planes, -1, 0) if abs(last - middle) > abs(first - middle) else planes
    return planes if min(planes.shape[1:]) >= _LEAST_MASK_SIDE and len(planes) <= _MOST_CLASSES else None


def with_masks(photo: Image.Image, sides: Sequence[Array]) -> Image.Image:
    """The source's on the left and ours on the right, from their `class_planes`."""
    both, expected = Image.new("RGB", (2 * photo.width, photo.height)), sides[0]
    palette = np.random.default_rng(0).integers(40, 256, (_MOST_CLASSES, 3), np.uint8)
    palette[:2] = (0, 0, 0), (0, 208, 64)
    for at, planes in enumerate(sides):
        if len(planes) > 1:
            classes = planes.argmax(0)
        elif (expected == expected.round()).all() and expected.min() >= 0:
            classes = np.nan_to_num(planes[0]).astype(int) % _MOST_CLASSES
        else:
            classes = (planes[0] > (0.5 if expected.min() >= 0 else 0)).astype(int)
        mask = Image.fromarray(palette[classes]).resize(photo.size, Image.Resampling.NEAREST)
        both.paste(Image.blend(photo, mask, 0.55), (at * photo.width, 0))
        ImageDraw.Draw(both).text((at * photo.width + 4, 4), ("source", "ours")[at], "white")
    return both


def jpeg(picture: Image.Image, small: bool = False) -> bytes:
    picture, stream = picture.copy(), io.BytesIO()
    if small:
        picture.thumbnail(_THUMBNAIL)
    picture.save(stream, "JPEG", quality=88, comment=SEAL)
    return sealed(stream.getvalue())
