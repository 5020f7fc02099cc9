"""Activations, arithmetic, comparisons and reductions."""

import functools

from tvm_vx.errors import UnsupportedError
from tvm_vx.frontend.tflite.site import Site, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders.activations import Activation, elu, log_softmax
from tvm_vx.ir.builders.formulas import cumulative, local_response_norm
from tvm_vx.ir.graph import Node

_SAME_NAME = """
    ABS CEIL COS EQUAL EXP FLOOR GREATER GREATER_EQUAL HARD_SWISH LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT
    LOGICAL_OR MAXIMUM MINIMUM NOT_EQUAL PRELU RELU ROUND RSQRT SIGN SIN SQRT TANH
"""
_DIRECT: dict[str, ops.Operator] = {name: ops.OPERATORS[name.lower()]() for name in _SAME_NAME.split()} | {
    "LOGISTIC": ops.Sigmoid(),
    "NEG": ops.Negative(),
    "POW": ops.Power(),
    "SELECT_V2": ops.Where(),
}
_WITH_ACTIVATION = {"ADD": ops.Add(), "DIV": ops.Divide(), "MUL": ops.Multiply(), "SUB": ops.Subtract()}
_CLIPS = {"RELU6": (0, 6), "RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}
_REDUCTIONS = {
    "MEAN": ops.ReduceMean,
    "REDUCE_MAX": ops.ReduceMax,
    "REDUCE_MIN": ops.ReduceMin,
    "REDUCE_PROD": ops.ReduceProd,
    "SUM": ops.ReduceSum,
}

converts(*_DIRECT)(lambda site: site.build.op(_DIRECT[site.op_type], *site.operands))
converts(*_WITH_ACTIVATION)(lambda site: site.activated(site.build.op(_WITH_ACTIVATION[site.op_type], *site.operands)))
converts(*_CLIPS)(lambda site: site.build.clip(site[0], *_CLIPS[site.op_type]))
converts("ADD_N")(lambda site: functools.reduce(site.build.add, site.operands))
converts("DENSIFY")(lambda site: site[0])  # A sparse constant is made dense as it is read.
converts("DEQUANTIZE", "QUANTIZE")(lambda site: site[0].with_format(None) if site[0].is_const else site[0])
converts("ELU")(lambda site: elu(site.build, site[0], 1.0))
converts("GELU")(lambda site: site.build.op(ops.Gelu(bool(site.option("Approximate"))), site[0]))
converts("LEAKY_RELU")(lambda site: Activation("leakyrelu", site.option("Alpha"))(site.build, site[0]))
converts("LOG_SOFTMAX")(lambda site: log_softmax(site.build, site[0], -1))
converts("SQUARED_DIFFERENCE")(lambda site: site.build.op(ops.Square(), site.build.subtract(*site.operands)))


@converts("SQUARE")
def _square(site: Site) -> Node:
    is_magnitude = site[0].is_a(ops.Sqrt) and site[0].origin.op_type == "COMPLEX_ABS"
    return site[0].args[0] if is_magnitude else site.build.op(ops.Square(), site[0])


@converts("CAST")
def _cast(site: Site) -> Node:
    build, source, wanted = site.build, site.input_infos[0], site.outputs[0]
    # A cast acts on the codes of a quantized tensor, not on what they stand for.
    x = build.op(ops.Quantize(source.format), site[0]) if source and source.format else site[0]
    x = build.astype(x, "float32" if wanted.dtype.startswith("float") else wanted.dtype)
    return build.op(ops.Dequantize(wanted.format), x) if wanted.format else x


def _floor_divide(site: Site) -> Node:
    if any(info and info.format for info in site.input_infos):
        raise UnsupportedError("quantized operands are not supported: LiteRT would ignore their scales")
    return site.build.op(ops.FloorDivide(), *site.operands)


converts("FLOOR_DIV")(_floor_divide)


@converts("FLOOR_MOD")
def _floor_modulo(site: Site) -> Node:
    return site.build.subtract(site[0], site.build.multiply(_floor_divide(site), site[1]))


@converts("SELECT")
def _select(site: Site) -> Node:
    condition, a, b = site.operands
    rows = site.build.reshape(condition, (*condition.shape, *[1] * (a.rank - condition.rank)))
    return site.build.op(ops.Where(), rows, a, b)


@converts("SOFTMAX")
def _softmax(site: Site) -> Node:
    return site.build.op(ops.Softmax(site[0].rank - 1), site.build.linear(site[0], site.option("Beta")))


@converts(*_REDUCTIONS)
def _reduce(site: Site) -> Node:
    return site.build.reduce(_REDUCTIONS[site.op_type], site[0], site.ints(1, "axis"), site.option("KeepDims"))


@converts("REDUCE_ALL", "REDUCE_ANY")
def _reduce_flags(site: Site) -> Node:
    build, kind = site.build, ops.ReduceMax if site.op_type == "REDUCE_ANY" else ops.ReduceMin
    extreme = build.reduce(kind, build.astype(site[0], "float32"), site.ints(1, "axis"), site.option("KeepDims"))
    return build.op(ops.Greater(), extreme, 0.5)


@converts("CUMSUM")
def _cumulative_sum(site: Site) -> Node:
    flags = (bool(site.option(name)) for name in ("Exclusive", "Reverse"))
    return cumulative(site.build, ops.Add(), site[0], site.ints(1, "axis")[0], *flags)


@converts("LOCAL_RESPONSE_NORMALIZATION")
def _local_response_norm(site: Site) -> Node:
    size = 2 * min(site.option("Radius"), site[0].shape[-1]) + 1
    return local_response_norm(site.build, site[0], -1, size, *map(site.option, ("Alpha", "Bias", "Beta")))


@converts("ARG_MAX", "ARG_MIN")
def _arg_extreme(site: Site) -> Node:
    kind = ops.ArgMax if site.op_type == "ARG_MAX" else ops.ArgMin
    index = site.build.reduce(kind, site[0], site.ints(1, "axis")[:1], keep=False)
    return site.build.astype(index, site.outputs[0].dtype)


@converts("L2_NORMALIZATION")
def _l2_norm(site: Site) -> Node:
    build = site.build
    length = build.op(ops.Sqrt(), build.reduce(ops.ReduceSum, build.op(ops.Square(), site[0]), [-1]))
    return site.activated(build.divide(site[0], build.op(ops.Maximum(), length, 1e-6)))
