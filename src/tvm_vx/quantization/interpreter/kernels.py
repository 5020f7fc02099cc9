"""How the interpreter computes each node. Next to nothing is compiled for a shape, so it starts at once.

An operator's own NumPy arithmetic serves, unless it is listed here for a quicker way.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tvm

from tvm_vx.codegen.cpu import build
from tvm_vx.codegen.cpu.machine import machine_for
from tvm_vx.formats import Array
from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import parameter
from tvm_vx.ir.graph import Graph, Node, items
from tvm_vx.quantization.interpreter.convolution import convolution_steps
from tvm_vx.quantization.interpreter.flat_kernels import formula_kernel
from tvm_vx.quantization.interpreter.storage import Step, Storage, aligned_block
from tvm_vx.target import Host

_UFUNCS: dict[type[ops.Operator], Any] = {
    ops.Add: np.add,
    ops.Divide: np.divide,
    ops.Matmul: np.matmul,
    ops.Multiply: np.multiply,
    ops.Sqrt: np.sqrt,
    ops.Square: np.square,
    ops.Subtract: np.subtract,
}
# NumPy would go over these several times. They have few attributes or none, so few kernels are compiled.
_FORMULAS = (ops.Erf, ops.Gating, ops.Gelu, ops.HardSigmoid, ops.HardSwish, ops.Mish, ops.Relu, ops.Sigmoid, ops.Silu)
_VIEWS = (ops.Flip, ops.Slice, ops.Transpose)


def _evaluate(operator: ops.Operator, operands: Sequence[Array], result: Array) -> None:
    result[...] = operator.evaluate(operands)


def _largest_of(views: Sequence[Array], result: Array) -> list[Step]:
    return [(np.copyto, (result, views[0])), *((partial(np.maximum, out=result), (result, each)) for each in views[1:])]


def _max_pool(pool: ops.MaxPool2d, x: Array, result: Array) -> list[Step]:
    """Down the columns, and then along the rows."""
    (top, left, _, _), (down, across), (height, width) = pool.padding, pool.strides, result.shape[2:]
    padded, steps = x, list[Step]()
    if any(pool.padding):
        padded = np.pad(x, [(0, 0), (0, 0), pool.padding[::2], pool.padding[1::2]], constant_values=-np.inf)
        steps.append((np.copyto, (padded[:, :, top : top + x.shape[2], left : left + x.shape[3]], x)))
    halfway = np.empty((*result.shape[:3], padded.shape[3]), np.float32)
    steps += _largest_of([padded[:, :, row::down][:, :, :height] for row in range(pool.kernel[0])], halfway)
    return steps + _largest_of([halfway[..., column::across][..., :width] for column in range(pool.kernel[1])], result)


def _on_reals(operator: ops.Operator, operands: Sequence[Array], result: Array) -> list[Step] | None:
    x = operands[0]
    match operator:
        case ops.Dense():
            return [(np.matmul, (x, operands[1].T, result)), (np.add, (result, operands[2], result))]
        case ops.Linear(gain=gain, offset=offset):
            return [(np.multiply, (x, np.float32(gain), result)), (np.add, (result, np.float32(offset), result))]
        case ops.Clip(low=low, high=high):
            return [(x.clip, (np.float32(low), np.float32(high), result))]
        case ops.MaxPool2d():
            return _max_pool(operator, x, result)
    return [(_UFUNCS[type(operator)], (*operands, result))] if type(operator) in _UFUNCS else None


def _run_compiled(function: Any, operands: Sequence[Array], results: Sequence[Array]) -> None:
    for result, made in zip(results, function(*(tvm.runtime.tensor(np.asarray(x, order="C")) for x in operands))):
        result[...] = made.numpy()


class Kernels:
    """Working memory and compiled code, shared by the interpreters of one model's variants."""

    def __init__(self) -> None:
        self._compiled: dict[Any, Any] = {}
        self._memory = aligned_block(0)
        self._scratch: dict[int, Storage] = {}

    def memory(self, size: int) -> Array:
        if size > len(self._memory):
            self._memory = aligned_block(2 * size)  # Room for later variants costs nothing until it is written.
        return self._memory

    def _scratch_block(self, number: int, floats: int) -> Storage:
        if number not in self._scratch or self._scratch[number].array.size < floats:
            self._scratch[number] = Storage([2 * floats], "float32")
        return self._scratch[number]

    def compiled_step(self, node: Node, operands: Sequence[Storage], results: Sequence[Storage]) -> Step:
        """For an operator that NumPy has no arithmetic for, or only slow loops."""
        if (key := (node.operator, tuple((arg.shape, arg.dtype) for arg in node.args))) not in self._compiled:
            inputs = tuple(parameter(f"x{at}", arg.shape, arg.dtype) for at, arg in enumerate(node.args))
            graph = Graph(inputs, tuple(items(node.with_args(*inputs).with_format(None))))
            self._compiled[key] = tvm.relax.VirtualMachine(build.build(graph, machine_for(Host())), tvm.cpu())["main"]
        return _run_compiled, (self._compiled[key], [x.array for x in operands], [x.array for x in results])

    def steps(self, node: Node, operands: list[Storage], result: Storage) -> list[Step]:
        """They compute `node` before its rounding."""
        operator, arrays = node.operator, [each.array for each in operands]
        if node.is_a(ops.Opaque, ops.Selection) or type(operator).evaluate is ops.Operator.evaluate:
            return [self.compiled_step(node, operands, [result])]
        if node.is_a(*_VIEWS) and node.rank:
            return [(np.copyto, (result.array, operator.evaluate(arrays)))]
        if isinstance(operator, ops.Concat):
            return [(np.concatenate, (arrays, operator.axis, result.array))]
        if node.is_real and all(arg.is_real for arg in node.args):
            if isinstance(operator, ops.Conv2d):
                return convolution_steps(operator, operands, result, self._scratch_block)
            if isinstance(operator, _FORMULAS) and all(arg.shape == node.shape for arg in node.args):
                return [(formula_kernel(operator, len(operands)), (*(each.flat for each in operands), result.flat))]
            if quicker := _on_reals(operator, arrays, result.array):
                return quicker
        return [(_evaluate, (operator, arrays, result.array))]
