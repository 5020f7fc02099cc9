"""The NBG that the VX delegate can load in place of a file's own operators, as if it had cached it.

The delegate binds it by position, and converts nothing. So it has the file's inputs and outputs, in their order.
"""

from dataclasses import dataclass, replace

from tvm_vx import stages
from tvm_vx.codegen.host.program import host_code
from tvm_vx.codegen.npu.graph import NpuGraph, Operation, Tensor
from tvm_vx.codegen.npu.workarounds.unknown_faults import Avoided
from tvm_vx.errors import UnsupportedError
from tvm_vx.export.acceptance import Wanted, accepted
from tvm_vx.export.tflite.delegated import Delegated
from tvm_vx.ir.graph import Node
from tvm_vx.package.manifest import StoredEstimate
from tvm_vx.runtime.driver import precompiled, sdk
from tvm_vx.stages import Fixed, Lowered, Placement, Planned


@dataclass(frozen=True)
class CachedNbg:
    binary: bytes
    stand_in: bytes | None
    """What the simulator runs, where it cannot run the board's."""
    estimate: StoredEstimate
    notes: tuple[str, ...]


def _as_in_the_file(own: Tensor, port: Node) -> Tensor:
    """The NPU's own tensor, or else an int8 one that is converted from or to it."""
    if (own.dtype, own.format) == (port.dtype, port.format):
        return own
    if not (port.format and port.format.as_uint8() == own.format):
        raise UnsupportedError(f"the NPU cannot take or give '{port.origin.source}' as {port.dtype}")
    return Tensor(own.shape, port.dtype, port.format)


def _with_the_files_ports(lowered: Lowered, file: Delegated) -> Lowered:
    program, count = host_code(lowered.partitioned.main).program, len(lowered.inputs)
    if program.functions or len(program.calls) != 1 or sorted(program.calls[0].inputs) != [*range(count)]:
        raise UnsupportedError("the model is not one graph of the NPU")
    if sorted(program.outputs) != [*range(count, count + len(program.outputs))]:
        raise UnsupportedError("an output needs no work of the NPU")
    ((name, graph),), (call,) = lowered.npu_graphs.items(), program.calls
    read = [graph.inputs[call.inputs.index(at)] for at in range(count)]
    written = [graph.outputs[value - count] for value in program.outputs]
    inputs, outputs = (
        list(map(_as_in_the_file, *side)) for side in ((read, file.graph.inputs), (written, file.graph.outputs))
    )
    before = [Operation("DataConvert", [x], [own]) for x, own in zip(inputs, read) if x is not own]
    after = [Operation("DataConvert", [own], [x]) for x, own in zip(outputs, written) if x is not own]
    return replace(lowered, npu_graphs={name: NpuGraph(inputs, outputs, [*before, *graph.operations, *after])})


def cached_nbg(planned: Planned, fixed: Fixed, file: Delegated, version: int | None) -> CachedNbg:
    """`planned` is for the chip itself. If there can be none, `UnsupportedError` has the reason as a phrase."""
    if [each.is_delegated for each in file.partitions.values()] != [True]:
        raise UnsupportedError("the delegate would load it for each partition, and the file is not one")
    imported = planned.imported
    assert imported.target.chip is not None
    pipeline = replace(imported.pipeline, disabled=(*imported.pipeline.disabled, "KeepCodes"))
    quantized = stages.quantize(replace(planned, imported=replace(imported, pipeline=pipeline)))

    def lower(avoided: Avoided) -> Lowered:
        return _with_the_files_ports(stages.lower(quantized, fixed, Placement(False, True, avoided, True)), file)

    taken = accepted(lower, sdk.require(), imported.target.chip, Wanted(True, version, one_graph=True))
    (name,) = taken.lowered.npu_graphs
    estimate = replace(taken.lowered.estimate(taken.schedules), converted=0).stored()
    stand_in = taken.nbgs.get(precompiled.simulator_member(name))
    return CachedNbg(taken.nbgs[precompiled.member(name)], stand_in, estimate, taken.notes)
