"""A host program as the tables and the CPU functions that the C runtime runs, on numbered buffers."""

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
        self._manifest = manifest
        self._regions = {region.name: region for region in manifest.regions}
        self.inputs = [self.new_value(byte_count(port.shape, port.stored_dtype)) for port in manifest.inputs]
        buffers, slots = list(self.inputs), []
        for call in host.program.calls:
            given = [buffers[at] for at in call.inputs]
            if call.function:
                made = self.add(call.function, host.functions[call.function], given)
            else:
                made = [self.new_value(byte_count(x.shape, x.dtype)) for x in self._regions[call.name].outputs]
            slots.append([*given, *made])
            buffers += made
        self.outputs = [buffers[at] for at in host.program.outputs]
        positions = {port.name: at for at, port in enumerate(manifest.inputs)}
        self.states = [self._state(positions[name], output) for name, output in manifest.feeds.items()]
        self.calls = [self._call(call, values) for call, values in zip(host.program.calls, slots)]

    def _state(self, given: int, output: int) -> CState:
        if (kept := next((each for each in self._manifest.kept_state if each.output == output), None)) is None:
            return CState(given, output, spare_value=self.new_value(self.value_bytes[self.inputs[given]]))
        return CState(given, output, list(self._regions).index(kept.region), kept.input_slot, kept.output_slot)

    def _call(self, call: Call, values: list[int]) -> CCall:
        if call.function:
            return CCall(call.function)
        region = list(self._regions).index(call.name)
        kept = {slot for each in self.states if each.region == region for slot in (each.input_slot, each.output_slot)}
        return CCall(region=region, values=[_NONE if slot in kept else value for slot, value in enumerate(values)])
