"""Convolutions, products, pooling and resizing."""

from dataclasses import replace
from typing import Any

import numpy as np

from tvm_vx.codegen.tflite import builtins
from tvm_vx.codegen.tflite.builtins import CHANNELS_FIRST, REAL, SAME, VALID, Stored, constant, ints
from tvm_vx.codegen.tflite.writer import Laid, Writer, as_int8, has_8_bits, writes
from tvm_vx.formats import Array, Shape
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node


def _window(node: Node, kernel: Shape) -> tuple[dict[str, Any], bool]:
    """Its options, and whether they say all of its padding."""
    window, (x, *_) = node.as_(ops.Windowed), node.args
    covered = [(taps - 1) * step + 1 for taps, step in zip(kernel, window.dilation)]
    same = [*map(builtins.same_padding, x.shape[2:], covered, window.strides)]
    # Padding after the last window is never read.
    is_same = [before for before, _ in same] == list(window.padding[:2]) and all(
        made == -(-has // stride) for made, has, stride in zip(node.shape[2:], x.shape[2:], window.strides)
    )
    is_same = is_same and any(window.padding)
    down, across = window.strides
    return {"padding": SAME if is_same else VALID, "strideH": down, "strideW": across}, is_same or not any(
        window.padding
    )


def _padded(writer: Writer, x: Node, node: Node) -> Node:
    top, left, bottom, right = node.as_(ops.Windowed).padding
    return writer.emit.pad(x, (0, top, left, 0), (0, bottom, right, 0))


def _types(writer: Writer, layer: Node) -> tuple[Stored, Stored, Stored]:
    """Of the input, the weights and the result. int8 weights have to be symmetric, and uint8 ones per tensor."""
    x, weights, _ = layer.args
    if not (x.format and weights.format and layer.format and has_8_bits(x) and has_8_bits(layer)):
        return REAL, REAL, REAL
    stored = weights.format.as_uint8()
    if set(stored.zero_points) == {128} and writer.coded(stored).dtype == "int8":
        return as_int8(x.format), as_int8(stored), as_int8(layer.format)
    return x.format, stored, layer.format


def _filters(values: Array, stored: Stored, depthwise: bool) -> Node:
    """From [outputs, inputs, rows, columns]."""
    codes = constant(values, stored)
    arranged = codes.value.transpose((1, 2, 3, 0) if depthwise else (0, 2, 3, 1))
    coding = codes.format and replace(codes.format, axis=None if codes.format.axis is None else 3 * depthwise)
    return replace(codes, shape=arranged.shape, data=arranged, format=coding)


@writes(ops.Conv2d)
def convolution(writer: Writer, node: Node) -> Laid:
    (source, weights, bias), conv = node.args, node.as_(ops.Conv2d)
    given, stored, result = _types(writer, node)
    window, pads_itself = _window(node, weights.shape[2:])
    x = writer.operand(source, CHANNELS_FIRST, given)
    dilation = {"dilationHFactor": conv.dilation[0], "dilationWFactor": conv.dilation[1]}
    filters = _filters(weights.value, stored, depthwise := conv.groups > 1)
    x = x if pads_itself else _padded(writer, x, node)
    return Laid(
        writer.emit.convolution(x, filters, bias.value, result, depthwise, **window, **dilation), CHANNELS_FIRST
    )


@writes(ops.Dense)
def dense(writer: Writer, node: Node) -> Node:
    """As a 1x1 convolution, whose pixels are the rows."""
    (source, weights, bias), (given, stored, result) = node.args, _types(writer, node)
    x = writer.emit.reshape(writer.operand(source, stored=given), (1, 1, *source.shape))
    return writer.emit.convolution(
        x, _filters(weights.value[..., None, None], stored, False), bias.value, result, False
    )


@writes(ops.Matmul)
def product(writer: Writer, node: Node) -> Node:
    """In floating point: TFLite has no uint8 kernel for it."""
    a, b = (writer.operand(arg, stored=REAL) for arg in node.args)
    return writer.emit.op("BATCH_MATMUL", a, b, shape=node.shape)


def _image(writer: Writer, node: Node) -> Node:
    """For a kernel that works on codes and cannot rescale them."""
    (x,) = node.args
    return writer.operand(x, CHANNELS_FIRST, None if x.format == node.format or node.copies_values else REAL)


def _with_lowest_edges(writer: Writer, x: Node, node: Node) -> Node:
    """Copies of the edge change no maximum, where zeros could."""
    padding = node.as_(ops.Pool).padding
    if x.format and x.format.limits[0] == 0:
        return _padded(writer, x, node)
    for axis, before, after in ((1, *padding[::2]), (2, *padding[1::2])):
        if before or after:
            x = writer.emit.gather(x, ints(np.pad(np.arange(x.shape[axis]), (before, after), "edge")), axis)
    return x


@writes(ops.MaxPool2d, ops.AvgPool2d)
def pool(writer: Writer, node: Node) -> Laid:
    """TFLite's average leaves out the padding `SAME`."""
    emit, operator, x = writer.emit, node.as_(ops.Pool), _image(writer, node)
    window, pads_itself = _window(node, tuple(operator.kernel))
    gains = None
    if isinstance(operator, ops.AvgPool2d) and any(operator.padding) and (operator.count_pad or not pads_itself):
        if not operator.count_pad:
            gains = np.prod(operator.kernel) / operator.window_sizes(node.args[0].shape)
            x = emit.convert(x, REAL)
        x, window = _padded(writer, x, node), window | {"padding": VALID}
    elif not pads_itself:
        x = _with_lowest_edges(writer, x, node)
    name = "MAX_POOL_2D" if node.is_a(ops.MaxPool2d) else "AVERAGE_POOL_2D"
    shape = [node.shape[axis] for axis in builtins.CHANNELS_LAST]
    pooled = emit.op(name, x, shape=shape, filterHeight=operator.kernel[0], filterWidth=operator.kernel[1], **window)
    scaled = pooled if gains is None else emit.binary("MUL", pooled, constant(gains[None, :, :, None], REAL))
    return Laid(scaled, CHANNELS_FIRST)


@writes(ops.Resize2d)
def bilinear(writer: Writer, node: Node) -> Laid:
    resize, x = node.as_(ops.Resize2d), _image(writer, node)
    flags: dict[str, Any] = {
        "alignCorners": resize.coordinates == "align_corners",
        "halfPixelCenters": resize.coordinates == "half_pixel",
    }
    shape = (x.shape[0], *resize.size, x.shape[3])
    return Laid(writer.emit.op("RESIZE_BILINEAR", x, ints(resize.size), shape=shape, **flags), CHANNELS_FIRST)
