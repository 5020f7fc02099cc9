"""Reading the tables of a TFLite file."""

from typing import Any

import numpy as np
import tflite

from tvm_vx import limits
from tvm_vx.errors import InputError, UnsupportedError
from tvm_vx.formats import Array, Format
from tvm_vx.frontend.tflite.site import TensorInfo, enum_names
from tvm_vx.frontend.tflite.sparse import densified

NOT_TENSORS = ("complex64", "resource", "variant")
_DTYPES = ("bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def vector(table: Any, field: str) -> list[Any]:
    return getattr(table, f"{field}AsNumpy")().tolist() if getattr(table, f"{field}Length")() else []


def subgraph_at(model: Any, index: int) -> Any:
    if not 0 <= index < model.SubgraphsLength():
        raise InputError(f"it names the subgraph {index}, which does not exist")
    return model.Subgraphs(index)


def tensor_at(graph: Any, index: int) -> Any:
    if not 0 <= index < graph.TensorsLength():
        raise InputError(f"it names the tensor {index}, which does not exist")
    return graph.Tensors(index)


def tensor_name(graph: Any, index: int) -> str:
    return text(tensor_at(graph, index).Name())


def _format(tensor: Any, dtype: str, rank: int) -> Format | None:
    parameters = tensor.Quantization()
    if parameters is not None and parameters.DetailsType():
        raise UnsupportedError(f"the tensor '{text(tensor.Name())}' is quantized in blocks; quantize it by channel")
    if parameters is None or "int" not in dtype or not (scales := vector(parameters, "Scale")):
        return None
    if not all(0 < scale < np.inf for scale in scales):
        if "int32" in dtype or "int64" in dtype:
            return None if not any(scales) else Format.of(dtype, scales, 0, 0)
        raise InputError(f"a tensor has the scale {min(scales)}")
    zero_points = vector(parameters, "ZeroPoint") or [0]
    if not np.iinfo(dtype).min <= min(zero_points) <= max(zero_points) <= np.iinfo(dtype).max:
        raise InputError(f"a {dtype} tensor has the zero point {max(zero_points, key=abs)}")
    # Old converters give a per-channel bias its weights' axis.
    return Format.of(dtype, scales, zero_points, parameters.QuantizedDimension() if rank > 1 else 0)


def is_narrow(tensor: Any) -> bool:
    """Whether it holds 4-bit codes, which are widened to int8."""
    return bool(tensor.Type() == tflite.TensorType.INT4)


def info_of(tensor: Any) -> TensorInfo:
    name, shape = text(tensor.Name()), tuple(vector(tensor, "Shape"))
    dtype = enum_names(tflite.TensorType).get(tensor.Type(), f"number {tensor.Type()}").lower()
    if (dtype := "int8" if is_narrow(tensor) else dtype) not in (*_DTYPES, *NOT_TENSORS):
        raise UnsupportedError(f"the tensor '{name}' has the type {dtype}, which is not supported")
    limits.check_shape(shape, f"the tensor '{name}'")
    number_format = _format(tensor, dtype, len(shape))
    if number_format and number_format.axis is not None and shape[number_format.axis] != len(number_format.scales):
        raise InputError(f"the tensor '{name}' of {list(shape)} has {len(number_format.scales)} scales")
    return TensorInfo(name, shape, dtype, number_format)


def constant_of(model: Any, content: bytes, tensor: Any, info: TensorInfo) -> Array | None:
    if not 0 <= tensor.Buffer() < model.BuffersLength():
        raise InputError(f"the tensor '{info.name}' names a buffer that does not exist")
    buffer = model.Buffers(tensor.Buffer())
    if buffer.DataLength():
        raw = np.asarray(buffer.DataAsNumpy())
    elif buffer.Offset() > 1:
        raw = np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    else:
        return np.zeros(info.shape, info.dtype) if 0 in info.shape and info.dtype in _DTYPES else None
    if info.dtype in NOT_TENSORS:
        raise UnsupportedError(f"the constant '{info.name}' has the type {info.dtype}, which is not supported")
    if is_narrow(tensor):  # The low half of a byte comes first.
        raw = (np.stack([raw << 4, raw], 1).view(np.int8) >> 4).ravel()[: np.prod(info.shape, dtype=int)]
    values, sparsity = raw.view(info.dtype), tensor.Sparsity()
    return values.reshape(info.shape) if sparsity is None else densified(values, sparsity, info)


def options_of(operator: Any) -> Any:
    for union in ("BuiltinOptions", "BuiltinOptions2"):
        table, kind = getattr(operator, union)(), getattr(operator, f"{union}Type")()
        # Options newer than the schema belong to an operator that is refused by its own name.
        if table is not None and kind and (name := enum_names(getattr(tflite, union)).get(kind)):
            options = getattr(tflite, name)()
            options.Init(table.Bytes, table.Pos)
            return options
    return None


def operator_type(model: Any, operator: Any) -> tuple[str, int]:
    """Its name and its version."""
    if not 0 <= operator.OpcodeIndex() < model.OperatorCodesLength():
        raise InputError("an operator has a code that does not exist")
    code = model.OperatorCodes(operator.OpcodeIndex())
    name = enum_names(tflite.BuiltinOperator).get(code.BuiltinCode(), f"operator {code.BuiltinCode()}")
    return text(code.CustomCode()) if name == "CUSTOM" else name, code.Version()
