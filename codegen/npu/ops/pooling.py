"""Pooling and resizing."""

import numpy as np

from tvm_vx.codegen.npu.graph import Tensor
from tvm_vx.codegen.npu.graph_builder import REAL_DTYPES, Lowering, lowers, npu_format, tensor_in
from tvm_vx.codegen.npu.ops.movement import gathered
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node

_NOT_INT16 = ("uint8", "float16", "float32")


def _pooled(lowering: Lowering, node: Node, x: Tensor, result: Tensor, kind: str) -> Tensor:
    pool = node.as_(ops.Pool)
    window = {"padding": pool.padding, "kernel": pool.kernel, "strides": pool.strides}
    flat = [axis for axis in (2, 3) if x.shape[axis] == 1 == pool.kernel[axis - 2]]
    if not (flat and lowering.chip.has_fault("flat-pool")):
        return lowering.finish(lowering.emit("Pool2d", [x], result, type=kind, **window), node)
    axis = flat[0]
    window["strides"] = [1 if each == axis else stride for each, stride in enumerate(pool.strides, 2)]
    doubled = result.like(tuple(2 if each == axis else extent for each, extent in enumerate(result.shape)))
    lowering.emit("Pool2d", [gathered(lowering, x, np.zeros(2), axis)], doubled, type=kind, **window)
    return lowering.finish(gathered(lowering, doubled, np.zeros(1), axis), node)


@lowers(ops.MaxPool2d)
def max_pool(lowering: Lowering, node: Node) -> Tensor:
    """Padding never wins. Dilated and 3-D windows arrive as slices and maxima."""
    npu_format(node)
    x = lowering.tensor(node.args[0])
    return _pooled(lowering, node, x, x.like(node.shape), "MAX")


@lowers(ops.AvgPool2d)
def average_pool(lowering: Lowering, node: Node) -> Tensor:
    """int16 goes through fp16, because the driver's int16 average is wrong."""
    dtypes: tuple[str, ...] = _NOT_INT16 if lowering.chip.has_fault("int16-average-pool") else REAL_DTYPES
    pool = node.as_(ops.AvgPool2d)
    if pool.count_pad and pool.padding[0] and not pool.padding[1] and lowering.chip.has_fault("rows-padded-average"):
        dtypes = tuple(dtype for dtype in dtypes if dtype != "float16")
    (x,), result = lowering.uniform([lowering.tensor(node.args[0])], npu_format(node), dtypes)
    return _pooled(lowering, node, x, tensor_in(result, node.shape), "AVG" if pool.count_pad else "AVG_ANDROID")


@lowers(ops.Resize2d)
def bilinear(lowering: Lowering, node: Node) -> Tensor:
    """Bilinear. Nearest, cubic and antialiased resizing arrive as gathers and sums."""
    (x,), result = lowering.uniform([lowering.tensor(node.args[0])], npu_format(node))
    resize = node.as_(ops.Resize2d)
    flags = {
        "align_corners": resize.coordinates == "align_corners",
        "half_pixel": resize.coordinates == "half_pixel",
    }
    height, width = resize.size
    resized = tensor_in(result, node.shape)
    return lowering.finish(
        lowering.emit("Resize", [x], resized, type="bilinear", factor=0, height=height, width=width, **flags), node
    )
