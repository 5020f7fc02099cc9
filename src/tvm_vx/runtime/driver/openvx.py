"""Running a precompiled graph (NBG) through the board's OpenVX library, with no compiler and no headers.

It runs in the driver's process, and uses only the standard library. TIM-VX's own NBG operation aborts on several chips.
"""

from __future__ import annotations

import ctypes
import math
import os
import re
from collections.abc import Mapping, Sequence
from ctypes import byref, c_float, c_int8, c_int32, c_size_t, c_uint32, c_void_p
from typing import Any

_TYPES = {
    "int8": (0x2, 1),
    "uint8": (0x3, 1),
    "int16": (0x4, 2),
    "int32": (0x6, 4),
    "float32": (0xA, 4),
    "float16": (0xF, 2),
    "bool": (0x11, 1),
}
"""OpenVX's number for each type, and its bytes."""
DRIVER_FLAGS = ("-swPipeline:0", "-conv2fc:0", "-mergeTranspose:0", "-deleteReshape:0")
"""As in `vx_region.h`. Regions that are built later in this process get those that its first context had."""
_FIXED_POINT, _AFFINE = 1, 2
_READ, _WRITE, _HOST_MEMORY = 0x11001, 0x11002, 0xE001
_TENSOR_DIMS = 0x81501
_LAST_NBG_WITHOUT_BOOLEANS = 0x10014


class _Affine(ctypes.Structure):
    _fields_ = (("scale", c_float), ("zero_point", c_int32))


class _PerChannel(ctypes.Structure):
    """Unused, but the driver checks the size of what holds it."""

    _fields_ = (
        ("axis", c_uint32),
        ("scale_count", c_uint32),
        ("scales", c_void_p),
        ("zero_point_count", c_uint32),
        ("zero_points", c_void_p),
    )


class _Quantization(ctypes.Union):
    _fields_ = (("fraction_bits", c_int8), ("affine", _Affine), ("per_channel", _PerChannel))


class _TensorParameters(ctypes.Structure):
    _fields_ = (
        ("rank", c_uint32),
        ("sizes", c_void_p),
        ("type", c_int32),
        ("scheme", c_int32),
        ("quantization", _Quantization),
    )


class RefusedError(Exception):
    """The driver did not take a call."""


def _set_driver_flags() -> None:
    name, ours = "VIV_VX_ENABLE_GRAPH_TRANSFORM", "|".join(flag[:-1] + r"\S*" for flag in DRIVER_FLAGS)
    os.environ[name] = " ".join([*re.sub(ours, "", os.environ.get(name, "")).split(), *DRIVER_FLAGS])
    os.environ.setdefault("VIV_VX_DYNAMIC_KERNEL_COUNT", "16384")


class Context:
    def __init__(self, path: str, stock_flags: bool = False) -> None:
        if not stock_flags:
            _set_driver_flags()
        self.library = ctypes.CDLL(path)
        self.handle = self.create("vxCreateContext")
        self._size_type = self._find_size_type()

    def _find_size_type(self) -> Any:
        """A driver that was built for 40-bit addresses keeps a tensor's sizes in 64 bits, and no call says so.

        One size reads alike in both widths. Asked to give it back, such a driver finds 32 bits too few.
        """
        probe = self._create_tensor((c_size_t * 1)(1), _TensorParameters(type=_TYPES["uint8"][0]))
        fitting = [
            kind
            for kind in (c_uint32, c_size_t)
            if not self.library.vxQueryTensor(probe, _TENSOR_DIMS, byref(c_size_t()), c_size_t(ctypes.sizeof(kind)))
        ]
        self.library.vxReleaseTensor(byref(probe))
        return fitting[0] if fitting else c_uint32

    def _create_tensor(self, sizes: ctypes.Array[Any], parameters: _TensorParameters) -> c_void_p:
        parameters.rank, parameters.sizes = len(sizes), ctypes.addressof(sizes)
        return self.create("vxCreateTensor2", self.handle, byref(parameters), c_size_t(ctypes.sizeof(parameters)))

    def create_tensor(self, sizes: Sequence[int], parameters: _TensorParameters) -> c_void_p:
        return self._create_tensor((self._size_type * len(sizes))(*sizes), parameters)

    def create(self, function: str, *arguments: Any) -> c_void_p:
        call = self.library[function]
        call.restype = c_void_p
        handle = c_void_p(call(*arguments))
        if not handle or self.library.vxGetStatus(handle):
            raise RefusedError(function)
        return handle

    def call(self, function: str, *arguments: Any) -> None:
        if self.library[function](*arguments):
            raise RefusedError(function)

    def chip_id(self) -> int | None:
        """None if the driver does not tell."""
        query, words = getattr(self.library, "vxQueryHardwareCaps", None), (c_uint32 * 16)()
        # The answer has four words or five, by the driver's age, and the driver insists on its own size.
        return words[1] if query and any(not query(self.handle, words, c_size_t(size)) for size in (20, 16)) else None


class _Tensor:
    def __init__(self, context: Context, described: Mapping[str, Any]) -> None:
        sizes, (kind, width) = described["sizes"], _TYPES[described["dtype"]]
        parameters = _TensorParameters(type=kind)
        if "fraction_bits" in described:
            parameters.scheme, parameters.quantization.fraction_bits = _FIXED_POINT, described["fraction_bits"]
        elif "affine" in described:
            parameters.scheme, parameters.quantization.affine = _AFFINE, _Affine(*described["affine"])
        self.handle = context.create_tensor(sizes, parameters)
        self.bytes = width * math.prod(sizes)
        row = c_size_t * len(sizes)
        strides = row(*(width * math.prod(sizes[:axis]) for axis in range(len(sizes))))
        self._context, self._whole = context, (c_size_t(len(sizes)), row(), row(*sizes), strides)

    def write(self, content: bytes) -> None:
        if len(content) != self.bytes:
            raise RefusedError("an input of another size")
        self._context.call("vxCopyTensorPatch", self.handle, *self._whole, content, _WRITE, _HOST_MEMORY)

    def read(self) -> bytes:
        content = ctypes.create_string_buffer(self.bytes)
        self._context.call("vxCopyTensorPatch", self.handle, *self._whole, content, _READ, _HOST_MEMORY)
        return content.raw


def _as_labelled(described: Mapping[str, Any], binary: bytes) -> Mapping[str, Any]:
    is_early = int.from_bytes(binary[4:8], "little") <= _LAST_NBG_WITHOUT_BOOLEANS
    return {**described, "dtype": "uint8"} if is_early and described["dtype"] == "bool" else described


class Precompiled:
    """Its slots are numbered through its inputs, and then its outputs."""

    def __init__(
        self,
        context: Context,
        binary: bytes,
        inputs: Sequence[Mapping[str, Any]],
        outputs: Sequence[Mapping[str, Any]],
    ) -> None:
        self._context, self._binary = context, ctypes.create_string_buffer(binary)
        self._kernel = context.create("vxImportKernelFromURL", context.handle, b"vx_vivante_pointer", self._binary)
        self._graph = context.create("vxCreateGraph", context.handle)
        self._node = context.create("vxCreateGenericNode", self._graph, self._kernel)
        self._slots = [_Tensor(context, _as_labelled(each, binary)) for each in (*inputs, *outputs)]
        self._bind(range(len(self._slots)))
        self.compile()

    def _bind(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._context.call("vxSetParameterByIndex", self._node, slot, self._slots[slot].handle)

    def compile(self) -> None:
        self._context.call("vxVerifyGraph", self._graph)

    def export(self) -> bytes:
        return self._binary.raw[:-1]

    def write(self, slot: int, content: bytes) -> None:
        self._slots[slot].write(content)

    def read(self, slot: int) -> bytes:
        return self._slots[slot].read()

    def swap(self, first: int, second: int) -> None:
        self._slots[first], self._slots[second] = self._slots[second], self._slots[first]
        self._bind([first, second])

    def process(self, _inputs: int, _output_bytes: Sequence[int]) -> None:
        self._context.call("vxProcessGraph", self._graph)

    def close(self) -> None:
        library = self._context.library
        library.vxReleaseNode(byref(self._node))
        library.vxReleaseGraph(byref(self._graph))
        library.vxReleaseKernel(byref(self._kernel))
        for tensor in self._slots:
            library.vxReleaseTensor(byref(tensor.handle))
