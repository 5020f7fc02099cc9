"""The one description of each TIM-VX call, from which the C++ printer and the worker both follow.

The compiler counts axes outermost first and TIM-VX innermost first. This file alone turns them round.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Value = int | float | list[int]


def timvx_axis(axis: int, rank: int) -> int:
    return rank - 1 - axis


def timvx_order(per_axis: Sequence[int]) -> list[int]:
    return [int(value) for value in reversed(per_axis)]


@dataclass(frozen=True)
class Kind:
    """A kind of parameter: how it is converted, passed in C++, and read by the worker."""

    convert: Callable[[Any, int], Value]
    """From our value and the rank of the first input to TIM-VX's value."""
    cpp_type: str
    argument: str
    reader: str


def _scalar(argument: str, convert: Callable[[Any, int], Value] = lambda value, _: int(value)) -> Kind:
    return Kind(convert, "int", argument, "Int")


def _list(argument: str, convert: Callable[[Any, int], Value] = lambda value, _: timvx_order(value)) -> Kind:
    return Kind(convert, "Ints", argument, "IntList")


def _enum(cpp_type: str, *names: str) -> Kind:
    return _scalar(f"{cpp_type}({{}})", lambda name, _: names.index(name))


INT = _scalar("{}")
UNSIGNED = _scalar("uint32_t({})")
BOOL = _scalar("bool({})")
FLOAT = Kind(lambda value, _: float(value), "float", "{}", "Float")
AXIS = _scalar("{}", timvx_axis)
AXES = _list("{}.As<int32_t>()", lambda axes, rank: sorted(timvx_axis(axis, rank) for axis in axes))
PER_AXIS = _list("{}.As<int32_t>()")
SIZES = _list("{}.As<uint32_t>()")
PERMUTATION = _list("{}.As<uint32_t>()", lambda axes, rank: timvx_order([timvx_axis(a, rank) for a in axes]))
HEIGHT_WIDTH = _list("{}.Pair()")
# From top, left, bottom, right to left, right, top, bottom.
PADDING = _list("{}.Quad()", lambda pads, _: [int(pads[side]) for side in (1, 3, 0, 2)])

_WINDOW = {"padding": PADDING, "strides": HEIGHT_WIDTH, "dilation": HEIGHT_WIDTH}
_WITHOUT_PARAMETERS = """
    Abs Add Cast Ceil DataConvert Div Equal Erf Exp Floor FloorDiv Greater GreaterOrEqual HardSwish Less LessOrEqual
    Log LogicalAnd LogicalNot LogicalOr Maximum Minimum Mish Multiply Neg NotEqual Pow Relu Round Rsqrt Select
    Sigmoid Sign Sin SoftRelu Sqrt Square Sub Swish Tanh
"""

BUILTINS = {"CoupledCell": (79, (0, 5)), "LstmCell": (79, ())}
"""Operations of ovxlib that TIM-VX has no class for: each one's number, and the positions of inputs left out."""

CALLS: dict[str, dict[str, Kind]] = {
    **{name: {} for name in BUILTINS},
    **{name: {} for name in _WITHOUT_PARAMETERS.split()},
    **{f"Reduce{name}": {"axes": AXES, "keep_dims": BOOL} for name in ("Max", "Mean", "Min", "Prod", "Sum")},
    "ArgMax": {"axis": AXIS},
    "ArgMin": {"axis": AXIS},
    "Clip": {"low": FLOAT, "high": FLOAT},
    "Concat": {"axis": AXIS, "count": INT},
    "Conv2d": {**_WINDOW, "multiplier": INT},
    "DeConv2d": {
        "channels": INT,
        "pad_type": _enum("tim::vx::PadType", "AUTO"),
        "kernel": HEIGHT_WIDTH,
        "strides": HEIGHT_WIDTH,
        "output_padding": HEIGHT_WIDTH,
        "padding": PADDING,
    },
    "Elu": {"alpha": FLOAT},
    "Gather": {"axis": AXIS},
    "Gelu": {"approximate": BOOL},
    "GroupedConv2d": {**_WINDOW, "groups": INT},
    "HardSigmoid": {"alpha": FLOAT, "beta": FLOAT},
    "LayerNormalization": {"axis": AXIS, "eps": FLOAT},
    "LeakyRelu": {"alpha": FLOAT},
    "Linear": {"gain": FLOAT, "offset": FLOAT},
    "Matmul": {},
    "Pad": {"before": SIZES, "after": SIZES, "fill": INT},
    "Pool2d": {
        "type": _enum("tim::vx::PoolType", "MAX", "AVG", "L2", "AVG_ANDROID"),
        "padding": PADDING,
        "kernel": HEIGHT_WIDTH,
        "strides": HEIGHT_WIDTH,
    },
    "Prelu": {"axis": AXIS},
    "Reshape": {"shape": SIZES},
    "Resize": {
        "type": _enum("tim::vx::ResizeType", "nearest", "bilinear"),
        "factor": FLOAT,
        "align_corners": BOOL,
        "half_pixel": BOOL,
        "height": INT,
        "width": INT,
    },
    "Slice": {"rank": UNSIGNED, "start": PER_AXIS, "length": PER_AXIS},
    "Softmax": {"beta": FLOAT, "axis": AXIS},
    "StridedSlice": {
        "begin": PER_AXIS,
        "end": PER_AXIS,
        "strides": PER_AXIS,
        "begin_mask": INT,
        "end_mask": INT,
        "shrink_mask": INT,
    },
    "Transpose": {"axes": PERMUTATION},
}
