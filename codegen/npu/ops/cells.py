"""Recurrent cells, through the one shader call that the driver's own LSTM uses."""

from collections.abc import Sequence

from tvm_vx.codegen.npu.graph import Tensor
from tvm_vx.codegen.npu.graph_builder import Lowering, Refusal, lowers, npu_format, stored_format, tensor_in
from tvm_vx.codegen.npu.workarounds.full_precision import has_fp32_sums
from tvm_vx.formats import FP16, FP32, Format
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Node

Pair = Sequence[Tensor]
"""A gate's sums from the input and from the last step."""


def _matrix(lowering: Lowering, tensor: Tensor, node: Node) -> Tensor:
    if tensor.size != node.size:
        raise Refusal("its operands differ in shape")
    extents = [extent for extent in node.shape if extent > 1] or [1]
    return lowering.reshape(tensor, (node.size // extents[-1], extents[-1]))


def _pairs(lowering: Lowering, node: Node, operands: Sequence[Node]) -> list[Pair]:
    """The call takes all its sums in fp16. Those that fp16 would not hold are spelled out, and do not get here."""
    sums = [_matrix(lowering, lowering.convert(lowering.tensor(each), FP16), node) for each in operands]
    return list(zip(sums[::2], sums[1::2]))


def _cell(
    lowering: Lowering, node: Node, state: Tensor, gates: Sequence[Pair], hidden: Format
) -> tuple[Tensor, Tensor]:
    """The hidden and the cell state. `gates` are the forget gate, the candidate, the output gate and any input gate."""
    forget, candidate, output, *taking = gates
    in_order = [*taking, forget, candidate, output]
    state = _matrix(lowering, lowering.convert(state, FP16 if npu_format(node) == FP16 else FP32), node)
    written = FP16 if hidden == FP32 else hidden
    results = [tensor_in(written, state.shape), state.like(state.shape), tensor_in(written, state.shape)]
    operands = [*(pair[0] for pair in in_order), state, *(pair[1] for pair in in_order)]
    lowering.emit("LstmCell" if taking else "CoupledCell", operands, results[0], *results[1:])
    return results[0], results[1]


@lowers(ops.GatedSum)
def gated_sum(lowering: Lowering, node: Node) -> Tensor:
    """An LSTM's cell state, or half of a GRU step."""
    forget, candidate, *taking = _pairs(lowering, node, node.args[1:])
    _, state = _cell(lowering, node, lowering.tensor(node.args[0]), [forget, candidate, forget, *taking], FP16)
    return lowering.finish(state, node)


@lowers(ops.GatedOutput)
def gated_output(lowering: Lowering, node: Node) -> Tensor:
    """An LSTM's hidden state, in the same call as its cell state."""
    state = node.args[0]
    has_operands = state.is_a(ops.GatedSum) and all(arg.is_const or arg in lowering.tensors for arg in state.args)
    if not has_operands or has_fp32_sums(state):
        gate, x = _pairs(lowering, node, node.args[1:])[0], _matrix(lowering, lowering.tensor(state), node)
        x = lowering.convert(x, stored_format(gate[0]))
        opened = lowering.emit("Sigmoid", [lowering.emit("Add", gate, x.like(x.shape))], x.like(x.shape))
        squashed = lowering.emit("Tanh", [x], x.like(x.shape))
        return lowering.finish(lowering.emit("Multiply", [opened, squashed], x.like(x.shape)), node)
    forget, candidate, *taking, output = _pairs(lowering, node, [*state.args[1:], *node.args[1:]])
    given = lowering.tensor(state.args[0])
    hidden, made = _cell(lowering, state, given, [forget, candidate, output, *taking], npu_format(node))
    # Later readers take the state from this call, and its own call is dropped if nothing has read it.
    lowering.tensors[state] = lowering.finish(made, state)
    return lowering.finish(hidden, node)
