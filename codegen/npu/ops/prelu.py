"""ReLU with a learnt slope for each channel."""

import numpy as np

from tvm_vx.codegen.npu.graph import Tensor
from tvm_vx.codegen.npu.graph_builder import Lowering, Refusal, constant, float_for, lowers, npu_format, tensor_in
from tvm_vx.codegen.npu.ops.elementwise import aligned
from tvm_vx.formats import FP16
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node

# With an input this many times the result's range, fp16's error in a slope is still far below a step of the result.
_LARGEST_NARROWING = 16


def _has_one_call(node: Node) -> bool:
    """The driver's call takes an image in uint8, and an fp16 slope for each channel."""
    (x, slope), formats = node.args, [npu_format(node.args[0]), npu_format(node)]
    return (
        node.rank == 4
        and x.shape == node.shape
        and slope.is_const
        and slope.shape == (1, node.shape[1], 1, 1)
        and all(each.dtype == "uint8" for each in formats)
        and float_for(formats) == FP16
        and formats[0].scale <= _LARGEST_NARROWING * formats[1].scale
        and np.abs(slope.value).max() < FP16.limits[1]
    )


@lowers(ops.PRelu)
def prelu(lowering: Lowering, node: Node) -> Tensor:
    """One call for a uint8 image with a slope for each channel. Otherwise `relu(x) + slope * minimum(x, 0)`, or one
    maximum where no slope is above 1."""
    if _has_one_call(node):
        operands = [lowering.tensor(node.args[0]), constant(node.args[1].value, FP16)]
        return lowering.emit("Prelu", operands, tensor_in(npu_format(node), node.shape), axis=1)
    (x, slope), result = lowering.uniform([*map(lowering.tensor, node.args)], npu_format(node), ("float16", "float32"))
    (x, slope), shape = aligned(lowering, [x, slope], node.shape)

    def call(name: str, *operands: Tensor) -> Tensor:
        return lowering.emit(name, operands, tensor_in(result, shape))

    if x.shape != shape:
        raise Refusal("its slope is larger than its input")
    if node.args[1].is_const and node.args[1].value.max() <= 1:
        return lowering.finish(call("Maximum", x, call("Multiply", x, slope)), node)
    zero = constant(np.zeros([1] * len(shape), np.float32), result)
    return lowering.finish(
        call("Add", call("Maximum", x, zero), call("Multiply", call("Minimum", x, zero), slope)), node
    )
