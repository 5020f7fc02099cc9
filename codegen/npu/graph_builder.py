"""What an operator's lowering works with: the table of operators, and a graph under construction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_vx.codegen.npu.graph import NpuGraph, Operation, Tensor
from tvm_vx.formats import FP16, FP16_PEAKS, FP32, Array, Format, Shape
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node
from tvm_vx.target import Chip
from tvm_vx.target.cost import rules
from tvm_vx.target.cost.schedule import TP_CORES

MAX_EXTENT = 65_535
MAX_RANK = 4
LONGEST_TILE = 8191
_SMALLEST_PLANE = 16
_COARSEST_INT16_STEP = 2.0**49
_MOST_TP_GAIN = 2.0**56
REAL_DTYPES = ("uint8", "int16", "float16", "float32")
CONVOLUTIONS = ("Conv2d", "DeConv2d", "GroupedConv2d")
_WINDOWED = (*CONVOLUTIONS, "Pool2d")


class Refusal(Exception):
    """Why a node cannot run on the NPU, and what the user can do about it."""

    def __init__(self, reason: str, remedy: str = "Rewrite this part of the model, or accept the CPU.") -> None:
        super().__init__(reason)
        self.remedy = remedy


Lower = Callable[["Lowering", Node], Tensor]


@dataclass(frozen=True)
class NpuOp:
    name: str
    lower: Lower

    @property
    def note(self) -> str:
        """The lowering's docstring, which the operator page prints."""
        return " ".join((self.lower.__doc__ or "").split())


OPS: dict[str, NpuOp] = {}


def lowers(*operators: type[ops.Operator] | str) -> Callable[[Lower], Lower]:
    """Register how graph operators, or Relax operators by their full names, become TIM-VX calls."""

    names = [each if isinstance(each, str) else each.op for each in operators]

    def register(lower: Lower) -> Lower:
        OPS.update({name: NpuOp(name, lower) for name in names})
        return lower

    return register


def stored_format(tensor: Tensor) -> Format:
    return tensor.format or Format(tensor.dtype)


def tensor_in(number_format: Format, shape: Sequence[int]) -> Tensor:
    return Tensor(tuple(shape) or (1,), number_format.dtype, None if number_format.is_float else number_format)


def npu_format(node: Node) -> Format:
    """How the NPU stores a node's real values."""
    if node.dtype in ("float16", "float64"):
        raise Refusal(f"it makes the {node.dtype} that the model gives, and the host converts to that", "That is free.")
    if not node.is_real:
        raise Refusal(
            f"it works on {node.dtype}, and the NPU computes only on real numbers",
            "At the model's start or end, as with token numbers, that costs little. Elsewhere, compute in float.",
        )
    stored = (node.format or FP32).as_uint8()
    if stored.axis is not None:
        raise Refusal("its activations have a scale for each channel", "Give --calibration, with which they get one.")
    if stored.dtype not in REAL_DTYPES or (stored.dtype == "int16" and stored.fraction_bits is None):
        raise Refusal(
            f"the NPU takes 16-bit codes only with a power-of-two scale, not this {stored.dtype} format",
            "Compile the float model with --precision int16.",
        )
    if stored.dtype == "int16" and stored.scale > _COARSEST_INT16_STEP:
        raise Refusal("its values pass 10¹⁹, where the driver's shifts for int16 overflow", "Use fp32 for it.")
    return stored


def blank(node: Node) -> Tensor:
    """A tensor for a node's value."""
    if node.dtype == "bool":
        return Tensor(node.shape or (1,), "bool")
    if node.dtype == "int32" or (node.is_a(ops.ArgMax, ops.ArgMin)) or (node.is_a(ops.Reshape) and is_index(node)):
        return Tensor(node.shape or (1,), "int32")
    return tensor_in(npu_format(node), node.shape)


def is_index(node: Node) -> bool:
    """Whether an int64 node holds positions, which the NPU keeps as int32."""
    while node.is_a(ops.Reshape):
        node = node.args[0]
    return node.is_a(ops.ArgMax, ops.ArgMin)


def constant(values: Array, number_format: Format) -> Tensor:
    tensor = tensor_in(number_format, values.shape)
    tensor.data = np.ascontiguousarray(number_format.encode(values) if number_format != FP32 else values, tensor.dtype)
    tensor.data = tensor.data.reshape(tensor.shape)
    return tensor


def scalar(value: float, number_format: Format, beside: Tensor) -> Tensor:
    return constant(np.full((1,) * len(beside.shape), value, np.float32), number_format)


def wider(tensor: Tensor) -> Format:
    """The int16 format that covers a uint8 tensor."""
    return Format.int16(*(1.001 * limit for limit in stored_format(tensor).limits))


def float_for(formats: Sequence[Format]) -> Format:
    """The float that values pass through on their way between these formats."""
    peaks = [max(map(abs, each.limits)) for each in formats if not each.is_float]
    return FP16 if FP32 not in formats and all(FP16_PEAKS[0] < peak < FP16_PEAKS[1] for peak in peaks) else FP32


def _has_an_extreme_step(tensor: Tensor) -> bool:
    return tensor.dtype == "int16" and not 2.0**-30 <= stored_format(tensor).scale <= 2.0**15


def row_bytes(image: Tensor) -> int:
    """The driver lays a single column on its side."""
    return (image.shape[-1] if image.shape[-1] > 1 else image.shape[-2]) * np.dtype(image.dtype).itemsize


class Lowering:
    """Builds the NPU graph of one region."""

    def __init__(self, chip: Chip, region: Graph | None = None) -> None:
        self._region = region
        self.chip, self.graph = chip, NpuGraph()
        self.tensors: dict[Node, Tensor] = {}
        self.source = ""
        self.in_fp32 = False
        """Whether the node at hand is computed in fp32, whatever its formats."""
        element_bytes = 4 if chip.has_fault("long-32-bit-rows") else 2 if chip.has_fault("long-16-bit-rows") else 1
        self.longest_row = MAX_EXTENT // element_bytes
        """For arithmetic, which the driver may give to an engine that counts the limit in bytes."""
        self._converted: dict[tuple[Tensor, Format], Tensor] = {}
        self._widened_from: dict[Tensor, Tensor] = {}
        self._reshaped_from: dict[Tensor, Tensor] = {}
        self._claimed: set[Tensor] = set()
        self._data_converted: set[Tensor] = set()
        self._convolved: set[Tensor] = set()
        self._read: set[Tensor] = set()
        self.picks: dict[Tensor, tuple[Tensor, Array]] = {}
        """For the result of a flat gather, its source and positions."""
        self.shared: dict[Any, Tensor] = {}
        """Constants that several nodes use, such as the weights of an unrolled layer."""

    def tensor(self, node: Node) -> Tensor:
        if node not in self.tensors:
            assert node.is_const, f"{node} is used before it is made"
            self.tensors[node] = tensor = blank(node)
            tensor.data = (
                constant(node.value, npu_format(node)).data if node.is_real else node.value.reshape(tensor.shape)
            )
        return self.tensors[node]

    def emit(self, call: str, inputs: Sequence[Tensor], output: Tensor, *more: Tensor, **parameters: Any) -> Tensor:
        for tensor in () if call == "Reshape" else (*inputs, output):
            if max(tensor.shape) > MAX_EXTENT or len(tensor.shape) > MAX_RANK:
                raise Refusal(
                    f"it needs a tensor of {list(tensor.shape)}, and the NPU takes {MAX_RANK} axes of {MAX_EXTENT:,}",
                    "Use smaller inputs, or split the tensor.",
                )
        if (
            call in _WINDOWED
            and self.chip.has_fault("long-window-rows")
            and max(map(row_bytes, (inputs[0], output))) > MAX_EXTENT
        ):
            raise Refusal(f"its rows pass the NPU's {MAX_EXTENT:,} bytes", "Use shorter inputs, or uint8.")
        if call in CONVOLUTIONS:
            self._convolved.add(output)
        self._read.update(self.base(each) for each in inputs if call != "Reshape")
        self.graph.operations.append(Operation(call, list(inputs), [output, *more], parameters, self.source))
        return output

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        wanted: Shape = tuple(map(int, shape)) or (1,)
        if wanted == tensor.shape:
            return tensor
        if tensor.data is not None:
            return Tensor(wanted, tensor.dtype, tensor.format, tensor.data.reshape(wanted))
        tensor = self.base(tensor)
        if wanted == tensor.shape:
            return tensor
        result = self.emit("Reshape", [tensor], tensor.like(wanted), shape=wanted)
        self._reshaped_from[result] = tensor
        return result

    def claim(self, tensor: Tensor) -> bool:
        """Note that a tensor is to lie inside a concat's result or an output. True if it cannot, and needs a copy."""
        base = self.base(tensor)
        taken = base in self._claimed or base in self.graph.inputs or base.data is not None
        self._claimed.add(base)
        return taken

    def in_its_own_right(self, image: Tensor) -> Tensor:
        """The driver tiles no layer that reads a reshape. A concat of one part copies nothing, and is no reshape."""
        base = self.base(image)
        if (base, image.shape) not in self.shared and base is not image and not self.claim(image):
            self.shared[base, image.shape] = self.emit("Concat", [image], image.like(image.shape), axis=1, count=1)
            self._claimed.add(self.shared[base, image.shape])
        return self.shared.get((base, image.shape), image)

    def is_only_reader(self, node: Node) -> bool:
        """Whether nothing else reads the result of the call that makes `node`'s first operand."""
        source = node.args[0]
        while self._region and self._region.used_once(source):
            if not source.is_a(ops.Reshape):
                return not source.is_a(ops.Dequantize, ops.Input)
            source = source.args[0]
        return False

    def is_convolved(self, tensor: Tensor) -> bool:
        """Whether a convolution writes this very tensor."""
        return tensor in self._convolved

    def is_read(self, tensor: Tensor) -> bool:
        """Whether any call so far does more with a tensor's data than reshape it."""
        return self.base(tensor) in self._read

    def base(self, tensor: Tensor) -> Tensor:
        """The tensor that this one is a reshape of, or itself."""
        return self._reshaped_from.get(tensor, tensor)

    def in_planes(self, tensor: Tensor) -> Tensor:
        """A shape for work on single elements. The TP engine's cores share planes, and images can be tiled."""
        size, shape = tensor.size, tensor.shape
        if rules.one_tp_core_suffices(size):
            return self.reshape(tensor, (1, size))
        if len(shape) == MAX_RANK and shape[0] == 1 and shape[1] >= TP_CORES and max(shape) <= LONGEST_TILE:
            return tensor
        columns = next(n for n in range(min(size // TP_CORES, LONGEST_TILE), 0, -1) if size % n == 0)
        lines = size // columns
        rows = next(n for n in range(min(lines // TP_CORES, LONGEST_TILE), 0, -1) if lines % n == 0)
        if columns * rows < _SMALLEST_PLANE and size <= LONGEST_TILE:
            return self.reshape(tensor, (1, size))
        return self.reshape(tensor, (1, lines // rows, rows, columns)) if lines // rows <= MAX_EXTENT else tensor

    def _converts_on_the_tp(self, tensor: Tensor, result: Tensor) -> bool:
        if tensor.format and result.format and self.chip.has_fault("extreme-rescale"):
            gain = tensor.format.scale / result.format.scale
            if not 1 / _MOST_TP_GAIN < gain < _MOST_TP_GAIN:
                return False
        return rules.converts_on_the_tp(self.chip, tensor.dtype, result.dtype, tensor.size)

    def copy(self, tensor: Tensor, number_format: Format | None = None) -> Tensor:
        """A new tensor with the same values."""
        flat = self.in_planes(tensor)
        result = tensor_in(number_format, flat.shape) if number_format else flat.like(flat.shape)
        kinds = {tensor.dtype, result.dtype}
        by_shader = (len(kinds) == 1 and tensor.dtype in REAL_DTYPES) or kinds <= {"uint8", "int16", "float16"}
        if kinds == {"uint8", "int16"}:  # Add is the one shader operation that takes this pair.
            zero = scalar(0, stored_format(tensor), flat)
            self.emit("Add", [flat, zero], result)
        elif by_shader and not self._converts_on_the_tp(tensor, result):
            self.emit("Linear", [flat], result, gain=1.0, offset=0.0)
        elif _has_an_extreme_step(tensor) and self.chip.has_fault("int16-conversion"):
            step = stored_format(tensor).scale
            codes = self.emit("Linear", [flat], tensor_in(Format.of("int16", 1), flat.shape), gain=1 / step, offset=0.0)
            self.emit("Linear", [self.copy(codes, FP32)], result, gain=step, offset=0.0)
        else:
            chained = self.base(tensor) in self._data_converted and tensor.dtype in REAL_DTYPES
            source = self.copy(flat) if chained and self.chip.has_fault("chained-conversions") else flat
            self._data_converted.add(self.emit("DataConvert", [source], result))
        return self.reshape(result, tensor.shape)

    def convert(self, tensor: Tensor, number_format: Format) -> Tensor:
        if stored_format(tensor) == number_format:
            return tensor
        if (narrow := self._widened_from.get(self.base(tensor))) is not None:
            return self.convert(self.reshape(narrow, tensor.shape), number_format)
        if (tensor, number_format) not in self._converted:
            fixed = tensor.data is not None and constant(stored_format(tensor).decode(tensor.data), number_format)
            self._converted[tensor, number_format] = result = fixed or self.copy(tensor, number_format)
            if (tensor.dtype, result.dtype) == ("float16", "float32") and not fixed:
                self._widened_from[self.base(result)] = tensor
        return self._converted[tensor, number_format]

    def before_widening(self, tensor: Tensor) -> Tensor | None:
        """The fp16 tensor of which this one is the fp32 copy."""
        return self._widened_from.get(self.base(tensor))

    def finish(self, tensor: Tensor, node: Node) -> Tensor:
        """`tensor` in the node's shape and format."""
        shaped = self.reshape(tensor, node.shape)
        return self.convert(shaped, npu_format(node)) if node.is_real else shaped

    def mixed(self, inputs: Sequence[Tensor], wanted: Format) -> tuple[list[Tensor], Format]:
        """Operands and a result format that an elementwise call takes together.

        fp16 goes with uint8 or with int16. Those two do not go together, and fp32 goes with nothing else.
        """
        if not self.chip.has_fault("mixed-types"):
            return list(inputs), wanted
        kinds = {tensor.dtype for tensor in inputs}
        narrowing = "int16" in kinds and wanted.dtype == "uint8"
        if "float32" in (*kinds, wanted.dtype) or (narrowing and float_for([wanted]) == FP32):
            return [self.convert(tensor, FP32) for tensor in inputs], FP32
        if "int16" not in (*kinds, wanted.dtype):
            return list(inputs), wanted
        widened = [self.convert(tensor, wider(tensor)) if tensor.dtype == "uint8" else tensor for tensor in inputs]
        return widened, FP16 if wanted.dtype == "uint8" else wanted

    def uniform(
        self, inputs: Sequence[Tensor], wanted: Format, dtypes: Sequence[str] = REAL_DTYPES
    ) -> tuple[list[Tensor], Format]:
        """Operands and a result format of one type, which is among `dtypes`."""
        kinds = {wanted.dtype, *(tensor.dtype for tensor in inputs)}
        if len(kinds) == 1 and wanted.dtype in dtypes:
            return list(inputs), wanted
        common = float_for([wanted, *map(stored_format, inputs)]) if "float16" in dtypes else FP32
        return [self.convert(tensor, common) for tensor in inputs], common


def within_limit(extent: int, limit: int = MAX_EXTENT) -> Shape:
    """One axis, or two with this product where it is too long for the NPU."""
    columns = next(n for n in range(min(extent, limit), 0, -1) if extent % n == 0)
    if columns == 1 < extent:
        raise Refusal(f"it needs an axis of {extent:,}, and the NPU takes {limit:,}", "Use a size that is no prime.")
    return (extent,) if columns == extent else (extent // columns, columns)


def with_short_axes(shape: Shape, axes: Sequence[int], limit: int = MAX_EXTENT) -> tuple[Shape, Shape]:
    """The shape with every axis within the limit, and what `axes` are in it."""
    parts = [within_limit(extent, limit) for extent in shape]
    return sum(parts, ()), tuple(sum(map(len, parts[:axis])) + at for axis in axes for at in range(len(parts[axis])))


def merged_axes(
    kinds: Sequence[Any], mergeable: Callable[[Any], bool], shape: Shape, limit: int = MAX_EXTENT
) -> list[list[int]]:
    """Runs of neighbouring axes of one mergeable kind, with unit axes left out, within the extent limit."""
    runs: list[list[int]] = []
    for axis, kind in enumerate(kinds):
        if shape[axis] == 1 and mergeable(kind):
            continue
        fits = runs and int(np.prod([shape[each] for each in runs[-1]])) * shape[axis] <= limit
        if fits and mergeable(kind) and kinds[runs[-1][0]] == kind:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def merged_shape(shape: Shape, runs: Sequence[Sequence[int]]) -> Shape:
    return tuple(int(np.prod([shape[axis] for axis in run])) for run in runs) or (1,)
