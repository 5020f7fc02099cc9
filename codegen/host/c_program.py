"""A host program as the tables and the CPU functions that the C runtime runs, on numbered buffers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm_vx.codegen.host.c_functions import CFunctions, byte_count
from tvm_vx.codegen.host.program import HostCode
from tvm_vx.package.manifest import Manifest
from tvm_vx.package.program import Call

_NONE = -1


@dataclass(frozen=True)
class CCall:
    """A row of `vx_call`."""

    function: str | None = None
    region: int = _NONE
    values: Sequence[int] = ()


class CState(NamedTuple):
    """A row of `vx_state`."""

    input: int
    output: int
    region: int = _NONE
    input_slot: int = 0
    output_slot: int = 0
    spare_value: int = 0


class CProgram(CFunctions):
    def __init__(self, manifest: Manifest, host: HostCode) -> None:
        super().__init__()
        self._manifest, self._program = manifest, host.program
        self._regions = {region.name: region for region in manifest.regions}
        self.inputs = [self.new_value(byte_count(port.shape, port.stored_dtype)) for port in manifest.inputs]
        buffers, self._makers = list(self.inputs), dict[int, tuple[Call, int]]()
        """For a value of the program that a region makes, the call and the slot."""
        slots = []
        for call in host.program.calls:
            given = [buffers[at] for at in call.inputs]
            if call.function:
                made = self.add(call.function, host.functions[call.function], given)
            else:
                made = [self.new_value(byte_count(x.shape, x.dtype)) for x in self._regions[call.name].outputs]
                self._makers |= {len(buffers) + at: (call, len(given) + at) for at in range(len(made))}
            slots.append([*given, *made])
            buffers += made
        self.outputs = [buffers[at] for at in host.program.outputs]
        positions = {port.name: at for at, port in enumerate(manifest.inputs)}
        self.states = [self._state(positions[name], output) for name, output in manifest.feeds.items()]
        self.calls = [self._call(call, values) for call, values in zip(host.program.calls, slots)]

    def _stays_in_its_graph(self, given: int, output: int) -> bool:
        """Whether one call of one region is all that reads this input and that makes this output."""
        program, made = self._program, self._program.outputs[output]
        if made not in self._makers or not self._manifest.inputs[given].stores_like(self._manifest.outputs[output]):
            return False
        call, _ = self._makers[made]
        reads = Counter([*program.outputs, *(value for each in program.calls for value in each.inputs)])
        return self._regions[call.name].runs == 1 and given in call.inputs and reads[given] == reads[made] == 1

    def _state(self, given: int, output: int) -> CState:
        if not self._stays_in_its_graph(given, output):
            return CState(given, output, spare_value=self.new_value(self.value_bytes[self.inputs[given]]))
        call, slot = self._makers[self._program.outputs[output]]
        return CState(given, output, list(self._regions).index(call.name), call.inputs.index(given), slot)

    def _call(self, call: Call, values: list[int]) -> CCall:
        if call.function:
            return CCall(call.function)
        region = list(self._regions).index(call.name)
        kept = {slot for each in self.states if each.region == region for slot in (each.input_slot, each.output_slot)}
        return CCall(region=region, values=[_NONE if slot in kept else value for slot, value in enumerate(values)])
