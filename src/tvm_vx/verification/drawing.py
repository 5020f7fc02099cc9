"""Photos with the source's results and ours drawn on them."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from tvm_vx.formats import Array
from tvm_vx.package.decoders.boxes import Found
from tvm_vx.package.decoders.results import label_of
from tvm_vx.package.fitting import Placement
from tvm_vx.runtime.drawing import line_width
from tvm_vx.tasks.detect.detections import CONFIDENT, partners

SOURCE_COLOUR, OUR_COLOUR, WRONG_COLOUR = "#00d040", "#2080ff", "#ff2020"
_LEAST_MASK_SIDE = 16
_MOST_CLASSES = 256
_UNLIKE_SHAPES = 0.2


def with_boxes(
    photo: Image.Image, sides: Sequence[Found], placed: Placement, names: Sequence[str], confident: float = CONFIDENT
) -> Image.Image:
    """`placed` is the photo's place among the boxes. Red marks the lost and the invented."""
    drawn = photo.copy()
    pen, thick = ImageDraw.Draw(drawn), line_width(photo)
    for is_ours, (own, others) in enumerate((sides, sides[::-1])):
        shown = {at: partner for at, partner, _ in partners(own, others, confident)}
        shown |= {partner: at for at, partner, _ in partners(others, own, confident) if partner is not None}
        for at, partner in shown.items():
            corners = np.nan_to_num([span.to_picture(own.boxes[at, axis::2]) for axis, span in enumerate(placed)]).T
            x0, y0, x1, y1 = np.sort(corners.clip(0, np.subtract(photo.size, 1)), 0).ravel().tolist()
            colour = WRONG_COLOUR if partner is None else OUR_COLOUR if is_ours else SOURCE_COLOUR
            pen.rectangle((x0, y0, x1, y1), outline=colour, width=thick * (1 if is_ours else 3))
            who = ("invented" if is_ours else "lost") if partner is None else "ours" if is_ours else "source"
            label, size = f"{who} {label_of(names, own.classes[at])}: {own.scores[at]:.2f}", 11 * thick
            place = (x0 + 3 * thick, y0 + 3 * thick + is_ours * (size + 2))
            pen.text(place, label, "white", font_size=size, stroke_width=2, stroke_fill=colour)
    return drawn


def class_planes(values: Array, size: tuple[int, int]) -> Array | None:
    """A segmenter's output as [classes, height, width]. It has about the shape of its input, of this `size`."""
    planes = values.squeeze()
    planes = planes[None] if planes.ndim == 2 else planes
    if planes.ndim != 3:
        return None
    # The classes are along the end whose extent is less like the middle one.
    first, middle, last = np.log(planes.shape)
    planes = np.moveaxis(planes, -1, 0) if abs(last - middle) > abs(first - middle) else planes
    is_alike = abs(np.log(planes.shape[1] * size[0] / (planes.shape[2] * size[1]))) < _UNLIKE_SHAPES
    return planes if is_alike and min(planes.shape[1:]) >= _LEAST_MASK_SIDE and len(planes) <= _MOST_CLASSES else None


def side_by_side(left: Image.Image, right: Image.Image) -> Image.Image:
    both = Image.new("RGB", (2 * left.width, left.height))
    for at, (picture, name) in enumerate(((left, "source"), (right, "ours"))):
        both.paste(picture, (at * left.width, 0))
        ImageDraw.Draw(both).text(
            ((at + 1) * left.width - 4, left.height - 4),
            name,
            "white",
            anchor="rd",
            stroke_width=1,
            stroke_fill="black",
        )
    return both


def with_masks(photo: Image.Image, sides: Sequence[Array]) -> Image.Image:
    """The source's on the left and ours on the right, from their `class_planes`."""
    drawn, expected = [], sides[0]
    palette = np.random.default_rng(0).integers(40, 256, (_MOST_CLASSES, 3), np.uint8)
    palette[:2] = (0, 0, 0), (0, 208, 64)
    for planes in sides:
        if len(planes) > 1:
            classes = planes.argmax(0)
        elif (expected == expected.round()).all() and expected.min() >= 0:
            classes = np.nan_to_num(planes[0]).astype(int) % _MOST_CLASSES
        else:
            classes = (planes[0] > (0.5 if expected.min() >= 0 else 0)).astype(int)
        mask = Image.fromarray(palette[classes]).resize(photo.size, Image.Resampling.NEAREST)
        drawn.append(Image.blend(photo, mask, 0.55))
    return side_by_side(*drawn)
