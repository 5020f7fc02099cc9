"""Resize and Upsample."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tvm_vx import limits
from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.formats import Array
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.ir.builders import resizing
from tvm_vx.ir.builders.builder import normal_axis
from tvm_vx.ir.graph import Node

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_COORDINATES = """
    half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_half_pixel_for_nn tf_crop_and_resize
"""


@dataclass(frozen=True)
class _Axis:
    before: int
    after: int
    scale: float
    crop: tuple[float, float] = (0.0, 1.0)


def _positions(coordinates: str, axis: _Axis) -> Array:
    before, after, scale = axis.before, axis.after, axis.scale
    if coordinates == "tf_crop_and_resize":
        start, end = (np.float32(edge) * np.float32(before - 1) for edge in axis.crop)
        steps = np.arange(after, dtype=np.float32) * (end - start) / np.float32(max(after - 1, 1))
        return start + steps if after > 1 else np.array([(start + end) / 2])
    if coordinates == "align_corners" and not math.isclose(before * scale, after, rel_tol=1e-6):
        raise UnsupportedError(
            "runtimes disagree on align_corners where size times scale is not whole; export it with sizes"
        )
    at = resizing.source_positions(coordinates, before, after, scale)
    if coordinates == "half_pixel_symmetric":
        return at + np.float32(before / 2 * (1 - after / (before * scale)))
    if coordinates == "pytorch_half_pixel" and after == 1:
        return at * 0
    return at + np.float32(0.5) if coordinates == "tf_half_pixel_for_nn" else at


def _axes(site: Site, x: Node, legacy: bool) -> dict[int, _Axis]:
    chosen = [normal_axis(axis, x.rank) for axis in site.attr("axes", range(x.rank))]
    before = [x.shape[axis] for axis in chosen]
    policy = site.one_of("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if sizes := site.setting("sizes", 3, None):
        scales = [size / extent for size, extent in zip(sizes, before, strict=True)]
        if policy != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(scales)
            sizes = [int(scale * extent + 0.5) for scale, extent in zip(scales, before)]
    else:
        scales = site.setting("scales", 1 if legacy else 2)
        sizes = [int(np.float32(scale) * np.float32(extent)) for scale, extent in zip(scales, before, strict=True)]
    if min(sizes) < 1:
        raise InputError(f"it resizes to {sizes}")
    limits.check_shape(sizes, "its result")
    return {axis: _Axis(has, size, scale) for axis, has, size, scale in zip(chosen, before, sizes, scales)}


@converts("Resize", "Upsample")
def _resize(site: Site) -> Node:
    x, legacy = site[0], site.op_type == "Upsample" or site.opset < 11
    mode = site.one_of("mode", "nearest", "linear", "bilinear", "cubic")
    coordinates = "asymmetric" if legacy else site.one_of("coordinate_transformation_mode", *_COORDINATES.split())
    rounding, outside = site.one_of("nearest_mode", *_ROUNDINGS), site.attr("extrapolation_value", 0.0)
    antialias, exclude = site.attr("antialias", 0), bool(site.attr("exclude_outside", 0))
    cubic = functools.partial(resizing.cubic, site.attr("cubic_coeff_a", -0.75))
    kernel, radius = (cubic, 2) if mode == "cubic" else (resizing.triangle, 1)
    axes = _axes(site, x, legacy)
    if mode != "nearest" and not x.is_real:
        raise UnsupportedError("only real numbers can be interpolated")
    if crops := coordinates == "tf_crop_and_resize":
        corners = site.value(1, "region").reshape(2, len(axes)).T.tolist()
        axes = {axis: replace(each, crop=tuple(crop)) for (axis, each), crop in zip(axes.items(), corners)}
    taps = {}
    for axis, each in axes.items():
        if (each.scale, each.crop) == (1, (0, 1)):
            continue
        at = _positions(coordinates, each)
        if mode == "nearest":
            rule = ("floor" if each.scale > 1 else "ceil") if legacy else rounding
            taps[axis] = resizing.nearest(_ROUNDINGS[rule](at), each.before)
        else:
            shrink = min(each.scale, 1) if antialias else 1
            taps[axis] = resizing.filtered(at, each.before, kernel, radius, shrink, exclude)
        if crops:
            inside = (at >= 0) & (at <= each.before - 1)
            taps[axis] = resizing.Taps(taps[axis].indices, taps[axis].weights * inside[:, None], outside * ~inside)
    return resizing.resize(site.build, x, taps)
