"""From a region to its NPU graph. Trying this on one node is the test of whether the NPU can run it."""

import tvm_vx.codegen.npu.ops  # noqa: F401  Importing it fills the table.
from tvm_vx.codegen.npu.graph import NpuGraph, needed
from tvm_vx.codegen.npu.graph_builder import OPS, Lowering, Refusal, blank
from tvm_vx.codegen.npu.workarounds.fp32 import goes_through_fp32
from tvm_vx.codegen.npu.workarounds.full_precision import in_full_precision
from tvm_vx.codegen.npu.workarounds.fusion_barriers import with_fusion_barriers
from tvm_vx.codegen.npu.workarounds.unknown_faults import Avoided, Way, way_for
from tvm_vx.ir import ops
from tvm_vx.ir.graph import Graph, Node, in_order
from tvm_vx.target import Chip

_RELAX_CONVOLUTIONS = {f"relax.nn.conv{axes}d{kind}" for axes in (1, 2, 3) for kind in ("", "_transpose")}


def _unlike_convolution(node: Node) -> Refusal:
    if not node.is_real:
        return Refusal("it convolves plain integers", "Compile the float model, or one with QDQ nodes.")
    if node.args[1].is_const:
        return Refusal("it was not lowered to two axes", "Do not disable the pass LowerWindows, or calibrate again.")
    return Refusal("its weights are computed, and it is transposed or too large for a matrix product")


def _lower_node(lowering: Lowering, node: Node, in_fp32: bool = False) -> None:
    if (name := node.name) not in OPS:
        if node.is_a(ops.Coding):
            raise Refusal("the model computes on quantized codes as plain integers")
        if node.is_a(ops.Selection):
            raise Refusal("it chooses and sorts by value, which the NPU cannot", "Accept the CPU, or use --cut-after.")
        if node.is_a(ops.Recurrent):
            raise Refusal("it was not unrolled", "Do not disable the pass UnrollRNN.")
        if name in _RELAX_CONVOLUTIONS:
            raise _unlike_convolution(node)
        raise Refusal(f"the NPU has no operator for {name}")
    lowering.source = node.origin.source
    lowering.in_fp32 = detour = in_fp32 or goes_through_fp32(lowering, node)
    result = in_full_precision(node.with_format(None) if detour else node, lowering.chip)
    for part in in_order([result], stop=node.args.__contains__):
        if part not in node.args and not part.is_const:
            lowering.tensors[part] = OPS[part.name].lower(lowering, part)
    lowering.tensors[node] = lowering.finish(lowering.tensor(result), node) if detour else lowering.tensor(result)


def refusal(node: Node, chip: Chip) -> Refusal | None:
    lowering = Lowering(chip)
    try:
        if node.is_a(ops.Opaque) and node.name not in OPS:
            _lower_node(lowering, node)
        lowering.tensors |= {arg: blank(arg) for arg in node.args if not arg.is_const}
        blank(node)
        _lower_node(lowering, node)
    except Refusal as found:
        return found
    return None


def lower_piece(piece: Graph, chip: Chip) -> NpuGraph:
    """Its calls as they would be inside a region, where it has no inputs or outputs of its own. It is for pricing."""
    lowering = Lowering(chip, piece)
    for node in piece.nodes:
        is_given = node.is_a(ops.Convert) and node.args[0].is_a(ops.Input) and piece.used_once(node.args[0])
        if is_given or node.is_a(ops.Input):
            lowering.tensors[node] = blank(node)
        elif not node.is_const:
            _lower_node(lowering, node)
    lowering.graph.operations = needed(lowering.graph.operations, [lowering.tensor(node) for node in piece.outputs])
    return lowering.graph


def _lower_between_copies(lowering: Lowering, node: Node) -> None:
    lowering.source = node.origin.source
    operands = {arg: lowering.tensor(arg) for arg in node.args if arg.is_real and not arg.is_const}
    lowering.tensors |= {arg: lowering.copy(tensor) for arg, tensor in operands.items()}
    _lower_node(lowering, node)
    lowering.tensors |= operands
    if node.is_real:
        lowering.tensors[node] = lowering.copy(lowering.tensors[node])


def lower_region(region: Graph, chip: Chip, avoided: Avoided | None = None) -> NpuGraph:
    """`region` takes and returns codes: each real input is dequantized first and each real output quantized last."""
    lowering = Lowering(chip, region)
    for node in region.inputs:
        decoded = next((user for user in region.users[node] if user.is_a(ops.Dequantize)), node)
        lowering.tensors[node] = lowering.tensors[decoded] = blank(decoded)
        lowering.graph.inputs.append(lowering.tensors[node])
    for node in region.nodes:
        if node.is_a(ops.Quantize):
            lowering.tensors[node] = lowering.convert(lowering.tensor(node.args[0]), node.as_(ops.Coding).format)
        elif node not in lowering.tensors and not node.is_const:
            if (way := way_for(avoided, node.origin.source)) is Way.COPIES:
                _lower_between_copies(lowering, node)
            else:
                _lower_node(lowering, node, in_fp32=way is Way.FP32 and node.is_real)
    # First, since the copy for one output may be what reads another.
    results = [lowering.copy(each) if lowering.claim(each) else each for each in map(lowering.tensor, region.outputs)]
    for tensor in results:
        unwritten = lowering.is_read(tensor) and chip.has_fault("unwritten-output")
        lowering.graph.outputs.append(lowering.copy(tensor) if unwritten else tensor)
    lowering.graph.operations = with_fusion_barriers(needed(lowering.graph.operations, lowering.graph.outputs), chip)
    return lowering.graph
