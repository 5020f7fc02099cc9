"""Warping an image, and putting one together from its windows."""

import functools
import math

import numpy as np
from tvm import relax

from tvm_vx import limits
from tvm_vx.errors import UnsupportedError
from tvm_vx.frontend import regions, sampling
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.ir.builders.builder import const
from tvm_vx.ir.builders.windows import Window
from tvm_vx.ir.graph import Node
from tvm_vx.ir.relax.opaque import relax_op


@converts("GridSample", "com.microsoft.GridSample")
def _grid_sample(site: Site) -> Node:
    mode = site.one_of("mode", "linear", "bilinear", "nearest", "cubic", "bicubic").removeprefix("bi")
    how = sampling.Grid(mode, site.one_of("padding_mode", *sampling.OUTSIDES), bool(site.attr("align_corners", 0)))
    return site.build.astype(how.sampled(site.build, site.real(0), site[1]), site[0].dtype)


def _window(site: Site, kernel: list[int]) -> Window:
    rank = len(kernel)
    pads = site.attr("pads", [0] * 2 * rank)
    return Window(
        kernel, site.attr("strides", [1] * rank), site.attr("dilations", [1] * rank), pads[:rank], pads[rank:]
    )


@converts("RoiAlign")
def _roi_align(site: Site) -> Node:
    modes = ("half_pixel", "output_half_pixel")
    is_aligned = site.one_of("coordinate_transformation_mode", *(modes if site.opset > 15 else modes[::-1])) == modes[0]
    size = site.attr("output_height", 1), site.attr("output_width", 1)
    limits.check_shape((*size, samples := max(site.attr("sampling_ratio", 0), 0), samples), "its result")
    how = regions.RoiAlign(
        size, site.attr("spatial_scale", 1.0), samples, is_aligned, site.one_of("mode", "avg", "max") == "max"
    )
    return how.pooled(site.build, site[0], site[1], site[2])


@converts("DeformConv")
def _deformable_convolution(site: Site) -> Node:
    site.attr("offset_group", 1)  # The offsets' shape says it too.
    window = _window(site, site.attr("kernel_shape", list(site[1].shape[2:])))
    operands = site[0], site[1], site[2], site.optional(3), site.optional(4)
    return regions.deformable_convolution(site.build, *operands, window, site.attr("group", 1))


@converts("Col2Im")
def _columns_to_image(site: Site) -> Node:
    """Each tap's values are gathered into place, with zeros between, and the taps are added."""
    build, x, sizes = site.build, site[0], site.value(1, "image shape").tolist()
    window = _window(site, site.value(2, "block shape").tolist())
    limits.check_shape(padded := np.sum([sizes, window.before, window.after], 0).tolist(), "its result")
    counts = [(size - span) // stride + 1 for size, span, stride in zip(padded, window.spans, window.strides)]
    columns = build.reshape(x, (x.shape[0], -1, math.prod(window.kernel), math.prod(counts)))
    columns, terms = build.pad(columns, [0] * 4, [0, 0, 0, 1]), []
    for number, tap in enumerate(np.ndindex(*window.kernel)):
        picks, steps = np.full(padded, math.prod(counts)), zip(tap, window.dilation, window.strides, counts)
        places = [at * dilation + stride * np.arange(count) for at, dilation, stride, count in steps]
        picks[np.ix_(*places)] = np.arange(math.prod(counts)).reshape(counts)
        kept = picks[tuple(slice(before, before + size) for before, size in zip(window.before, sizes))]
        terms.append(build.take(build.take(columns, const(number), 2), kept, 2))
    return functools.reduce(build.add, terms)


@converts("MaxUnpool")
def _unpool(site: Site) -> Node:
    build, x, window = site.build, site[0], _window(site, site.attr("kernel_shape"))
    sizes = (np.array(x.shape[2:]) - 1) * window.strides + window.kernel - window.before - window.after
    shape = [*x.shape[:2], *sizes.tolist()]
    if site.optional(2) is not None and site.value(2, "output shape").tolist() != shape:
        raise UnsupportedError(
            "runtimes disagree on where its values go in an output_shape that is not the window's own"
        )
    limits.check_shape(shape, "its result")
    zeros, values = const(np.zeros(math.prod(shape), x.dtype)), build.reshape(x, (-1,))
    places = build.clip(build.reshape(site[1], (-1,)), 0, zeros.size - 1)
    return build.reshape(relax_op(build.origin, relax.op.scatter_elements, zeros, places, values), shape)
