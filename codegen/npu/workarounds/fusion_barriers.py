"""Copies that keep the driver from merging calls which it merges wrongly. They depend on a call's neighbours."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

import numpy as np

from tvm_vx.codegen.npu.graph import Operation, Tensor
from tvm_vx.codegen.npu.graph_builder import CONVOLUTIONS, LONGEST_TILE, MAX_EXTENT, REAL_DTYPES, row_bytes
from tvm_vx.target import Chip
from tvm_vx.target.cost.graph import is_view

_CODES = ("uint8", "int16")
_SUMS = ("Add", "Sub")
_AFFINE = (*_SUMS, "Div", "Multiply")
_MAY_BECOME_CONVOLUTIONS = (*CONVOLUTIONS, *_SUMS, "Pool2d")
_FUSING = (*_AFFINE, "Elu", "Erf", "Exp", "HardSwish", "Linear", "Mish", "Rsqrt", "Sigmoid", "Sqrt", "Swish", "Tanh")


class Neighbours:
    def __init__(self, operations: Sequence[Operation]) -> None:
        self._makers = {tensor: call for call in operations for tensor in call.outputs}
        self._sums: dict[Tensor, set[Operation]] = defaultdict(set)
        for call in operations:
            for tensor in call.inputs if call.call in _SUMS else ():
                self._sums[self._source(tensor, "Reshape")].add(call)

    def _source(self, tensor: Tensor, *through: str) -> Tensor:
        while tensor in self._makers and self._makers[tensor].call in through:
            tensor = self._makers[tensor].inputs[0]
        return tensor

    def is_repeated_and_summed(self, call: Operation, at: int) -> bool:
        """Whether this operand holds the same codes as an earlier one, and another call adds them to something.

        A sum of a convolution's result with itself goes wrong too.
        """
        *earlier, own = (self._source(tensor, "Reshape") for tensor in call.inputs[: at + 1])
        if own not in earlier or own.data is not None:
            return False
        convolved = own in self._makers and self._makers[own].call in CONVOLUTIONS
        return (convolved and call.call in _SUMS) or (own.format is not None and bool(self._sums[own] - {call}))

    def _is_joined(self, tensor: Tensor) -> bool:
        maker = self._makers.get(self._source(tensor, "Reshape"))
        return maker is not None and maker.call in ("Concat", "GroupedConv2d")

    def _has_scattered_parts(self, tensor: Tensor) -> bool:
        maker = self._makers.get(self._source(tensor, "Reshape"))
        if maker is None or maker.call != "Concat":
            return False
        return not is_view(maker) or any(map(self._has_scattered_parts, maker.inputs))

    def is_a_reshaped_concat_part(self, call: Operation, at: int) -> bool:
        """Whether the call joins this operand, which is a reshape of a concat whose parts do not lie in one piece."""
        x = call.inputs[at]
        is_reshaped = self._source(x, "Reshape") is not x
        return call.call == "Concat" and is_reshaped and x.dtype in REAL_DTYPES and self._has_scattered_parts(x)

    def joins_reshaped_transposes(self, call: Operation, at: int) -> bool:
        """Whether all that the call joins is transposed, some of it before a reshape, and this is the smallest part."""
        if call.call != "Concat" or at != np.argmin([part.size for part in call.inputs]):
            return False
        sources = [self._source(part, "Reshape") for part in call.inputs]
        are_transposed = all(each in self._makers and self._makers[each].call == "Transpose" for each in sources)
        return are_transposed and any(each is not part for each, part in zip(sources, call.inputs))

    def meets_a_summand(self, call: Operation, at: int) -> bool:
        """Whether this operand is a concat, and the other goes into a sum, of which the driver makes a concat too."""
        if len(call.inputs) != 2 or call.call == "Concat":
            return False
        if not self._is_joined(call.inputs[at]) or self._is_joined(call.inputs[1 - at]):
            return False
        pairs = (each.inputs for each in self._sums[self._source(call.inputs[1 - at], "Reshape")] - {call})
        return any(a.format is not None and (a.dtype, a.size) == (b.dtype, b.size) for a, b in pairs)

    def would_absorb_wrongly(self, call: Operation, at: int) -> bool:
        """Whether the driver may fold the call's constant into what makes this operand, where it does not belong."""
        if call.call not in _AFFINE or call.inputs[1 - at].data is None:
            return False
        x, fixed = call.inputs[at], call.inputs[1 - at]
        whole = self._source(x, "Reshape", "Slice")
        if whole not in self._makers or self._makers[whole].call not in _MAY_BECOME_CONVOLUTIONS:
            return False
        if whole is not self._source(x, "Reshape"):
            return True
        return self._makers[whole].call in CONVOLUTIONS and not _follows_channels(fixed, x, whole)

    def would_fuse_across_a_reshape(self, call: Operation, at: int) -> bool:
        """Whether the call pairs each result of a convolution with another value, in a shape that is not its own."""
        if call.call not in ("Multiply", "Sub") or call.inputs[0].size != call.inputs[1].size:
            return False
        x = self._source(call.inputs[at], "Reshape")
        is_convolved = x in self._makers and self._makers[x].call in (*CONVOLUTIONS, "Matmul", "Pool2d")
        return is_convolved and x.dtype != "float32" and x.shape != call.inputs[at].shape

    def follows_a_mixed_convolution(self, call: Operation, at: int, reads: str, writes: str) -> bool:
        """Whether this operand is the result of a convolution between these two types."""
        maker = self._makers.get(self._source(call.inputs[at], "Reshape", "Relu", "DataConvert"))
        if maker is None or maker.call not in CONVOLUTIONS:
            return False
        return (maker.inputs[0].dtype, call.inputs[at].dtype) == (reads, writes)

    def would_swap_operands(self, call: Operation, at: int) -> bool:
        """Whether the call subtracts this operand, and may be fused with the convolution that makes it."""
        maker = self._makers.get(self._source(call.inputs[at], "Reshape", "Relu"))
        is_convolved = maker is not None and maker.call in (*CONVOLUTIONS, "Matmul", "Pool2d")
        return call.call == "Sub" and at == 1 and is_convolved and call.inputs[0].data is None

    def rectifies_a_reshaped_sum(self, call: Operation) -> bool:
        total = self._source(call.inputs[0], "Reshape")
        is_a_sum = total in self._makers and self._makers[total].call == "Add"
        return call.call == "Relu" and is_a_sum and total.dtype != "float32" and total.shape != call.inputs[0].shape

    def would_fuse_across_tiles(self, call: Operation, at: int) -> bool:
        """Whether the call adds the result of a convolution that is too long for one tile."""
        x = self._source(call.inputs[at], "Reshape")
        is_convolved = x in self._makers and self._makers[x].call in CONVOLUTIONS
        return call.call in _SUMS and is_convolved and x.dtype != "float32" and max(x.shape[2:]) > LONGEST_TILE

    def would_lengthen_rows(self, call: Operation) -> bool:
        """Whether the call widens a convolution's result to fp32, in which its rows would be too long."""
        x = self._source(call.inputs[0], "Reshape")
        is_convolved = x in self._makers and self._makers[x].call in CONVOLUTIONS
        widens = call.call == "DataConvert" and call.outputs[0].dtype == "float32"
        return widens and is_convolved and row_bytes(call.outputs[0].like(x.shape)) > MAX_EXTENT

    def _joins_a_convolution(self, tensor: Tensor, joined: bool = False) -> bool:
        """The driver makes a concat of convolutions from a grouped one too."""
        if (maker := self._makers.get(self._source(tensor, "Reshape"))) is None:
            return False
        if maker.call == "Concat":
            return any(self._joins_a_convolution(part, joined=True) for part in maker.inputs)
        return maker.call == "GroupedConv2d" or (joined and maker.call in CONVOLUTIONS)

    def would_fuse_with_one_part(self, call: Operation, at: int) -> bool:
        """Whether the call is a function of this operand alone, of which a convolution writes only a part."""
        x = call.inputs[at]
        alone = all(each.data is not None or each is x for each in call.inputs)
        return call.call in _FUSING and alone and x.dtype != "float32" and self._joins_a_convolution(x)


def _follows_channels(fixed: Tensor, x: Tensor, image: Tensor) -> bool:
    """Whether `fixed`, broadcast over `x`, has one value in all or one for each channel of the image that `x` is."""
    if fixed.size == 1:
        return True
    if fixed.size != image.shape[1] or np.broadcast_shapes(fixed.shape, x.shape) != x.shape:
        return False
    places = np.broadcast_to(np.arange(fixed.size).reshape(fixed.shape), x.shape).reshape(image.shape)
    return bool((places == np.arange(fixed.size)[:, None, None]).all())


def _copy(tensor: Tensor, source: str) -> Operation:
    return Operation("Linear", [tensor], [tensor.like(tensor.shape)], {"gain": 1.0, "offset": 0.0}, source)


def _copy_on_the_shader(x: Tensor, source: str) -> Operation:
    lowest = x.like((1,) * len(x.shape))
    lowest.data = np.full(lowest.shape, np.iinfo(x.dtype).min if x.format else np.finfo(x.dtype).min, x.dtype)
    return Operation("Maximum", [x, lowest], [x.like(x.shape)], {}, source)


def _needs_a_copy(neighbours: Neighbours, call: Operation, at: int, chip: Chip) -> bool:
    widens, narrows = (neighbours.follows_a_mixed_convolution(call, at, *types) for types in permutations(_CODES))
    return (
        (chip.has_fault("repeated-operand") and neighbours.is_repeated_and_summed(call, at))
        or (chip.has_fault("folded-constant") and neighbours.would_absorb_wrongly(call, at))
        or (chip.has_fault("reshaped-fused-product") and neighbours.would_fuse_across_a_reshape(call, at))
        or (chip.has_fault("concat-meets-summand") and neighbours.meets_a_summand(call, at))
        or (chip.has_fault("reshaped-concat-part") and neighbours.is_a_reshaped_concat_part(call, at))
        or (chip.has_fault("joined-transposes") and neighbours.joins_reshaped_transposes(call, at))
        or (chip.has_fault("widening-relu") and widens and call.call == "Relu")
        or (chip.has_fault("narrowing-fused-sum") and narrows and call.call in _SUMS)
        or (chip.has_fault("swapped-fused-difference") and neighbours.would_swap_operands(call, at))
        or (chip.has_fault("long-fused-conversion") and neighbours.would_lengthen_rows(call))
        or (chip.has_fault("reshaped-fused-relu") and neighbours.rectifies_a_reshaped_sum(call))
    )


def _needs_the_shader(neighbours: Neighbours, call: Operation, at: int, chip: Chip) -> bool:
    return (chip.has_fault("function-after-concat") and neighbours.would_fuse_with_one_part(call, at)) or (
        chip.has_fault("long-fused-sum") and neighbours.would_fuse_across_tiles(call, at)
    )


def needs_a_barrier(neighbours: Neighbours, call: Operation, at: int, chip: Chip) -> bool:
    return _needs_the_shader(neighbours, call, at, chip) or _needs_a_copy(neighbours, call, at, chip)


def with_fusion_barriers(operations: Sequence[Operation], chip: Chip) -> list[Operation]:
    neighbours, result = Neighbours(operations), []
    for call in operations:
        inputs = list(call.inputs)
        for at, tensor in enumerate(call.inputs):
            if _needs_the_shader(neighbours, call, at, chip):
                result.append(_copy_on_the_shader(tensor, call.source))
            elif _needs_a_copy(neighbours, call, at, chip):
                result.append(_copy(tensor, call.source))
            else:
                continue
            (inputs[at],) = result[-1].outputs
        result.append(replace(call, inputs=inputs))
    return result
