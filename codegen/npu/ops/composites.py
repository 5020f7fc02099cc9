"""LayerNorm and GELU, each as one call. `full_precision` spells out those in formats that the calls lack."""

import numpy as np

from tvm_vx.codegen.npu.graph import Tensor
from tvm_vx.codegen.npu.graph_builder import Lowering, constant, lowers, npu_format, tensor_in, within_limit
from tvm_vx.formats import FP16, FP32
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node


@lowers(ops.Gelu)
def gelu(lowering: Lowering, node: Node) -> Tensor:
    """One table on the TP engine. In fp32 it is spelled out."""
    (x,), result = lowering.mixed([lowering.tensor(node.args[0])], npu_format(node))
    x, approximate = lowering.in_planes(x), node.as_(ops.Gelu).approximate
    return lowering.finish(lowering.emit("Gelu", [x], tensor_in(result, x.shape), approximate=approximate), node)


@lowers(ops.LayerNorm)
def layer_norm(lowering: Lowering, node: Node) -> Tensor:
    """One call on the shader, along the last axis of uint8 or fp16. Any other is spelled out in fp32."""
    (source, gain, *offset), width = node.args, node.shape[-1]
    x = lowering.reshape(lowering.tensor(source), (*within_limit(node.size // width), width))
    terms = (offset[0].value if offset else np.zeros(width, np.float32), gain.value)
    wanted = npu_format(node)
    result = tensor_in(wanted if wanted.dtype in ("uint8", "float16") else FP16, x.shape)
    operands = [x, *(constant(each.reshape(width), FP32) for each in terms)]
    epsilon = node.as_(ops.LayerNorm).epsilon
    return lowering.finish(
        lowering.emit("LayerNormalization", operands, result, axis=len(x.shape) - 1, eps=epsilon), node
    )
