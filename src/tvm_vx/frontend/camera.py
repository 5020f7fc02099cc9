"""Putting a model's preprocessing in front of it, so that it takes a camera's bytes."""

from dataclasses import replace

import numpy as np

from tvm_vx.formats import Array, Format
from tvm_vx.frontend.model import Model
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, const, parameter
from tvm_vx.ir.builders.frames import luma_and_chroma
from tvm_vx.ir.graph import Graph, Node, Origin, in_order, redirect
from tvm_vx.package import cameras
from tvm_vx.package.ports import Port
from tvm_vx.package.preprocessing import Preprocessing
from tvm_vx.quantization.rounding.weights import is_integer
from tvm_vx.relay_passes.canonical.fold_colours import CAMERA

_PIXELS = Format.of("uint8", 1, 0)
_EVERY_PIXEL = np.arange(256)[:, None]


def _closest_codes(matrix: Array) -> Node:
    """Of a few numbers, for which some scales fit much better than others."""
    formats = [Format.uint8(matrix.min(), matrix.max(), levels) for levels in np.linspace(255, 128, 1_000)]
    return const(matrix).with_format(min(formats, key=lambda each: np.abs(each.round(matrix) - matrix).max()))


def _mixed(build: Builder, x: Node, matrix: Array, offsets: Array, result: Format | None) -> Node:
    """A convolution of one pixel. With a format for its result it is quantized here, and otherwise by the plan."""
    filters = matrix[:, :, None, None]
    weights = _closest_codes(filters) if result else const(filters)
    # The weights' rounding should cost nothing at mid grey.
    bias = offsets + 128 * (filters.astype(np.float32) - weights.value).sum((1, 2, 3))
    return build.op(ops.Conv2d(), x, weights, const(bias)).with_format(result)


def _yuv_planes(build: Builder, frame: Node, camera: str, size: tuple[int, int]) -> list[Node]:
    """Y, and then U and V at the same size."""
    (width, height), (across, down) = size, cameras.CHROMA_SPACING[camera]
    (luma, pairs), build = luma_and_chroma(build, frame, camera, size), build.role("chroma")
    return [luma, build.take(build.take(pairs, np.arange(width) // across, 3), np.arange(height) // down, 2)]


def _from_yuv(build: Builder, planes: list[Node], wants_gray: bool, pixels: Format) -> Node:
    """RGB or grey pixels as the codes of `pixels`, whose ends clip them."""
    count = 1 if wants_gray else 3
    matrix, build = cameras.FROM_YUV[:count, :count] * pixels.scale, build.role("from yuv")
    offsets = pixels.limits[0] - matrix @ cameras.YUV_OF_BLACK[:count]
    return _mixed(build, build.concat(planes[:count], 1), matrix, offsets, pixels)


def first_real(graph: Graph, given: Node) -> Node:
    """The end of the conversions of the source model's input."""
    while graph.used_once(given) and graph.users[given] and not is_integer(given.format):
        (user,) = graph.users[given]
        if not (user.is_a(ops.Convert, ops.Dequantize, ops.Cast) and user.is_real):
            break
        given = user
    return given


def _as_codes(gain: Array, offset: Array, wanted: Format | None) -> Format | None:
    """The format under which the pixels are the input's codes as they are, if there is one."""
    real = _EVERY_PIXEL * gain + offset
    if wanted is None:
        wanted = Format.of("uint8", abs(gain[0]), np.clip(round(-offset[0] / gain[0]), 0, 255))
        return wanted if np.allclose(wanted.decode(_EVERY_PIXEL), real, atol=1e-3 * wanted.scale, rtol=0) else None
    wanted = wanted.as_uint8()
    return wanted if wanted.dtype == "uint8" and (wanted.encode(real) == _EVERY_PIXEL).all() else None


def with_camera(model: Model, preprocessing: Preprocessing) -> Model:
    assert preprocessing.camera is not None
    camera, order, graph = preprocessing.camera, preprocessing.channel_order, model.graph
    at = [port.name for port in model.inputs].index(preprocessing.port.name)
    port = Port(preprocessing.port.name, cameras.frame_shape(camera, *preprocessing.size[::-1]), "uint8")
    frame, build = parameter(port.name, port.shape, port.dtype), Builder(Origin(f"{camera} camera", CAMERA))
    first, (gain, offset) = first_real(graph, graph.inputs[at]), preprocessing.line()
    if (coded := preprocessing.port.format) and not any(x.is_a(ops.Dequantize) for x in in_order([first])):
        gain, offset = gain / coded.scale, offset / coded.scale + coded.zero_point  # The model reads the bare codes.
    wanted = first.format if is_integer(first.format) else None
    own = _as_codes(gain, offset, wanted)
    x = build.op(ops.Dequantize(own if own and camera not in cameras.CHROMA_SPACING else _PIXELS), frame)
    if camera in cameras.CHROMA_SPACING:
        planes = _yuv_planes(build, x, camera, preprocessing.size)
        x, given = _from_yuv(build, planes, order == "gray", own or _PIXELS), "gray" if order == "gray" else "rgb"
    else:
        x, given = build.transpose(x, (0, 3, 1, 2)), camera
    matrix = cameras.colour_matrix(given, order)
    if not own:
        x = _mixed(build.role("colours"), x, gain[:, None] * matrix, offset, wanted)
    elif given != order:
        exact = const(matrix[:, :, None, None], Format.uint8(0, 1) if wanted and order != "gray" else None)
        x = build.role("colours").op(ops.Conv2d(), x, exact, const(0 * offset)).with_format(wanted)
    x = build.reshape(x if preprocessing.layout == "NCHW" else build.transpose(x, (0, 2, 3, 1)), first.shape)
    if not first.is_real:
        x = build.op(ops.Quantize(Format(first.dtype)), x)
    inputs = (*graph.inputs[:at], frame, *graph.inputs[at + 1 :])
    ports = (*model.inputs[:at], port, *model.inputs[at + 1 :])
    whole = redirect(Graph(inputs, graph.outputs), {first: x})
    made = Model.of(model.path, model.model_format, whole, ports, model.outputs, model.state, model.frozen)
    return replace(made, cuts=model.cuts)
