"""Pooling and resizing."""

import numpy as np

from tvm_vx.codegen.lowering import Lowering, lowers, npu_format, tensor_in
from tvm_vx.codegen.npu_graph import Tensor
from tvm_vx.codegen.ops.movement import gathered
from tvm_vx.relay_passes.graph import Node

_NOT_INT16 = ("uint8", "float16", "float32")


def _window(node: Node) -> dict[str, object]:
    return {name: node[name] for name in ("padding", "kernel", "strides")}


@lowers("max_pool2d")
def max_pool(lowering: Lowering, node: Node) -> Tensor:
    """Padding never wins. Dilated and 3-D windows arrive as slices and maxima."""
    npu_format(node)
    x, window = lowering.tensor(node.args[0]), _window(node)
    if lowering.chip.stream_processor:  # There it can win, so the edges are repeated instead.
        for axis, amounts in ((2, node["padding"][::2]), (3, node["padding"][1::2])):
            x = gathered(lowering, x, np.pad(np.arange(x.shape[axis]), amounts, "edge"), axis) if any(amounts) else x
        window["padding"] = (0, 0, 0, 0)
    return lowering.finish(lowering.emit("Pool2d", [x], x.like(node.shape), type="MAX", **window), node)


@lowers("avg_pool2d")
def average_pool(lowering: Lowering, node: Node) -> Tensor:
    """int16 goes through fp16, because the driver's int16 average is wrong."""
    (x,), result = lowering.uniform([lowering.tensor(node.args[0])], npu_format(node), _NOT_INT16)
    kind = "AVG" if node["count_pad"] else "AVG_ANDROID"
    return lowering.finish(
        lowering.emit("Pool2d", [x], tensor_in(result, node.shape), type=kind, **_window(node)), node
    )


@lowers("resize2d")
def bilinear(lowering: Lowering, node: Node) -> Tensor:
    """Bilinear. Nearest, cubic and antialiased resizing arrive as gathers and sums."""
    (x,), result = lowering.uniform([lowering.tensor(node.args[0])], npu_format(node))
    flags = {"align_corners": node["coordinates"] == "align_corners", "half_pixel": node["coordinates"] == "half_pixel"}
    height, width = node["size"]
    resized = tensor_in(result, node.shape)
    return lowering.finish(
        lowering.emit("Resize", [x], resized, type="bilinear", factor=0, height=height, width=width, **flags), node
    )
