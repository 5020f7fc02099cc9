"""Which nodes are computed in fp32 and then rounded, because the driver's call for their formats loses the values."""

from tvm_vx.codegen.lowering import Lowering, float_for, npu_format, stored_format, wider
from tvm_vx.formats import FP32
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node

_TABLES_OF_15_BITS = (ops.Clip, ops.Erf, ops.HardSigmoid, ops.LeakyRelu, ops.Negative, ops.Relu)
_TABLES = (*_TABLES_OF_15_BITS, ops.Abs, ops.HardSwish, ops.Sigmoid, ops.Silu, ops.Tanh)
_THROUGH_FP16 = (*_TABLES, ops.ReduceMax, ops.ReduceMin, ops.Resize2d)
_FINEST_TABLE_STEP = 2.0**-15
_LARGEST_EXPONENT = 80


def goes_through_fp32(lowering: Lowering, node: Node) -> bool:
    if not node.is_a(*_THROUGH_FP16, ops.Softplus) or node.format is None:
        return False
    x, result, chip = lowering.tensor(node.args[0]), npu_format(node), lowering.chip
    stored = stored_format(x)
    if node.is_a(ops.Softplus):
        return stored.limits[1] > _LARGEST_EXPONENT and chip.has_fault("softplus-range")
    if node.is_a(ops.Relu) and stored == result and lowering.is_convolved(x) and lowering.is_only_reader(node):
        return False  # It fuses with the convolution, and needs no table.
    if float_for([each for each in (stored, result) if not each.is_float]) == FP32 and chip.has_fault("codes-as-fp16"):
        return True
    read = wider(x) if (x.dtype, result.dtype) == ("uint8", "int16") else stored
    fine = read.dtype == "int16" and read.scale < _FINEST_TABLE_STEP
    return fine and node.is_a(*_TABLES_OF_15_BITS) and chip.has_fault("fine-int16-tables")
