"""PyTorch's quantization: the fake kind that training uses, and the operators of `quantized_decomposed`."""

import contextlib
from typing import Any

import numpy as np
import torch

from tvm_vx.errors import UnsupportedError
from tvm_vx.formats import Format
from tvm_vx.frontend.pytorch.layers import CONVERTERS, converts
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder, normal_axis
from tvm_vx.ir.graph import Node

_CODE_TYPES = ("uint8", "int8", "uint16", "int16")


def _format(x: Node, scale: Any, zero: Any, axis: int | None, dtype: str) -> Format:
    if any(isinstance(each, Node) and not each.is_const for each in (scale, zero)):
        raise UnsupportedError("its scale is known only at run time; export the float model, and calibrate that")
    scales, zeros = (np.ravel(each.value if isinstance(each, Node) else each or 0) for each in (scale, zero))
    if dtype not in (*_CODE_TYPES, "int32") or (zeros % 1).any() or not (scales > 0).all():
        raise UnsupportedError(f"it needs whole zero points, positive scales and codes of 8 or 16 bits, not {dtype}")
    return Format.of(dtype, scales, zeros, normal_axis(axis, x.rank) if axis is not None and scales.size > 1 else None)


def _codes(build: Builder, x: Node, stored: Format, low: int, high: int) -> Node:
    """Fewer levels than the type has are a clip."""
    if (low, high) != (np.iinfo(stored.dtype).min, np.iinfo(stored.dtype).max):
        least, most = (stored.decode(np.full([1] * x.rank, end)) for end in (low, high))
        if stored.axis is None:
            x = build.clip(x, least.item(), most.item())
        else:
            x = build.op(ops.Minimum(), build.op(ops.Maximum(), x, least), most)
    return build.op(ops.Quantize(stored), x)


def _faked(build: Builder, x: Node, scale: Any, zero: Any, axis: int | None, low: int, high: int) -> Node:
    fitting = (name for name in _CODE_TYPES if np.iinfo(name).min <= low and high <= np.iinfo(name).max)
    stored = _format(x, scale, zero, axis, next(fitting, "int64"))
    return build.op(ops.Dequantize(stored), _codes(build, x, stored, low, high))


@converts("fake_quantize_per_tensor_affine.default", "fake_quantize_per_tensor_affine.tensor_qparams")
def _fake_per_tensor(build: Builder, x: Node, scale: Any, zero: Any, low: int, high: int) -> Node:
    return _faked(build, x, scale, zero, None, low, high)


converts("fake_quantize_per_channel_affine.default", "fake_quant_per_channel.default")(_faked)
converts("fake_quantize_per_tensor_affine_cachemask.default")(lambda *given: [_fake_per_tensor(*given)])
converts("fake_quantize_per_channel_affine_cachemask.default")(lambda *given: [_faked(*given)])
converts("_fake_quantize_learnable_per_tensor_affine.default")(lambda *given: _fake_per_tensor(*given[:-1]))
converts("_fake_quantize_learnable_per_channel_affine.default")(lambda *given: _faked(*given[:-1]))


@converts("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default")
def _fake_if_enabled(build: Builder, x: Node, scale: Node, zero: Node, is_enabled: Node, *levels: int) -> list[Node]:
    return [_fake_per_tensor(build, x, scale, zero, *levels) if is_enabled.value.all() else x]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@converts("quantize_per_channel.default")
def _quantize(
    build: Builder, x: Node, scale: Any, zero: Any, axis: int | None, low: int, high: int, dtype: Any
) -> Node:
    return _codes(build, x, _format(x, scale, zero, axis, _name(dtype)), low, high)


@converts("dequantize_per_channel.default")
def _dequantize(build: Builder, x: Node, scale: Any, zero: Any, axis: int | None, *_: Any) -> Node:
    real = build.op(ops.Dequantize(_format(x, scale, zero, axis, x.dtype)), x)
    return real.with_format(None) if x.dtype == "int32" else real


@converts(*(f"quantize_per_tensor.{form}" for form in ("default", "tensor", "tensor2")))
def _quantize_per_tensor(build: Builder, x: Node, scale: Any, zero: Any, low: Any, high: Any, dtype: Any) -> Node:
    low, high = (int(each.value.item() if isinstance(each, Node) else each) for each in (low, high))
    return _quantize(build, x, scale, zero, None, low, high, dtype)


@converts(*(f"dequantize_per_tensor.{form}" for form in ("default", "tensor", "tensor2")))
def _dequantize_per_tensor(build: Builder, x: Node, scale: Any, zero: Any, *_: Any) -> Node:
    return _dequantize(build, x, scale, zero, None)


KEEP_FORMATS = frozenset(name for name in CONVERTERS if "quant" in name)
"""PyTorch would fold these on weights, and their scales would be lost."""


def _with_a_mask(x: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


# PyTorch does not know these operators' shapes, and without them cannot trace a program again.
for _masking in (name.removesuffix(".default") for name in CONVERTERS if "cachemask" in name):
    with contextlib.suppress(RuntimeError):
        torch.library.register_fake(f"aten::{_masking}", _with_a_mask)
