"""Which nodes are computed in fp32 and then rounded, because the driver's call for their formats loses the values."""

from tvm_vx.codegen.npu.graph_builder import Lowering, float_for, npu_format, stored_format, wider
from tvm_vx.codegen.npu.workarounds.full_precision import has_fp32_sums
from tvm_vx.formats import FP32
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node
from tvm_vx.relay_passes.canonical.recognise_composites import is_one_call

_TABLES_OF_15_BITS = (ops.Clip, ops.Elu, ops.Erf, ops.HardSigmoid, ops.LeakyRelu, ops.Mish, ops.Negative, ops.Relu)
_TABLES = (*_TABLES_OF_15_BITS, ops.Abs, ops.Gelu, ops.HardSwish, ops.Sigmoid, ops.Silu, ops.Tanh)
_THROUGH_FP16 = (*_TABLES, ops.AvgPool2d, ops.ReduceMax, ops.ReduceMin, ops.Resize2d)
_FINEST_TABLE_STEP = 2.0**-15
_LARGEST_EXPONENT = 80
# Half the ratio that fails, since uint8 codes are widened on the way.
_MOST_UNLIKE_STEPS = 2**14
_LEAST_PRODUCT_GAIN, _MOST_PRODUCT_GAIN = 2.0**-46, 2.0**15
# The driver may make a convolution of another call, with weights of 8 or 16 bits.
_LEAST_GAIN, _MOST_GAIN = 2.0**-30, 2.0**22


def _adds_unlike_steps(node: Node) -> bool:
    steps = [arg.format.scale for arg in node.args if arg.format and not arg.format.is_float]
    has_int16 = any(each.format and each.format.dtype == "int16" for each in (node, *node.args))
    return has_int16 and len(steps) == 2 and max(steps) >= _MOST_UNLIKE_STEPS * min(steps)


def _step(node: Node) -> float | None:
    return max(node.format.scales) if node.is_real and node.format and not node.format.is_float else None


def _adds_into_finer_steps(node: Node) -> bool:
    made, *given = (_step(each) for each in (node, *node.args))
    is_int16 = node.format is not None and node.format.dtype == "int16"
    return is_int16 and all(made and step and made < step for step in given)


def _rescales_too_far(node: Node) -> bool:
    """As in the dead branches of a model that was trained with quantization, where a step can be 10⁻³⁵."""
    if (made := _step(node)) is None:
        return False
    if node.is_a(ops.Weighted):
        x, weights = map(_step, node.args[:2])
        return bool(x and weights and not _LEAST_PRODUCT_GAIN <= x * weights / made <= _MOST_PRODUCT_GAIN)
    steps = filter(None, (_step(arg) for arg in node.args if not arg.is_const))
    return not all(_LEAST_GAIN <= step / made <= _MOST_GAIN for step in steps)


def goes_through_fp32(lowering: Lowering, node: Node) -> bool:
    if _rescales_too_far(node) and lowering.chip.has_fault("extreme-rescale"):
        return True
    if node.is_a(ops.Gating):
        return has_fp32_sums(node)
    if node.is_a(ops.LayerNorm):
        formats = [npu_format(node.args[0]), npu_format(node)]
        return not is_one_call(node) or formats[0].dtype == "int16" or float_for(formats) == FP32
    if node.is_a(ops.Add, ops.Subtract) and node.format is not None:
        return (_adds_unlike_steps(node) and lowering.chip.has_fault("unlike-int16-sum")) or (
            _adds_into_finer_steps(node) and lowering.chip.has_fault("finer-int16-sum")
        )
    if not node.is_a(*_THROUGH_FP16, ops.Softplus) or node.format is None:
        return False
    x, result, chip = lowering.tensor(node.args[0]), npu_format(node), lowering.chip
    stored = stored_format(x)
    if node.is_a(ops.Softplus):
        return stored.limits[1] > _LARGEST_EXPONENT and chip.has_fault("softplus-range")
    if node.is_a(ops.Erf, ops.Gelu) and "int16" in (x.dtype, result.dtype) and chip.has_fault("int16-erf"):
        return True
    if node.is_a(ops.Relu) and stored == result and lowering.is_convolved(x) and lowering.is_only_reader(node):
        return False  # It fuses with the convolution, and needs no table.
    clips_one_value = node.is_a(ops.Relu, ops.Clip) and node.size == 1
    if clips_one_value and result.dtype == "int16" and chip.has_fault("single-int16-relu"):
        return True
    if float_for([each for each in (stored, result) if not each.is_float]) == FP32 and chip.has_fault("codes-as-fp16"):
        return True
    read = wider(x) if (x.dtype, result.dtype) == ("uint8", "int16") else stored
    fine = read.dtype == "int16" and read.scale < _FINEST_TABLE_STEP
    return fine and node.is_a(*_TABLES_OF_15_BITS) and chip.has_fault("fine-int16-tables")
